"""The golden of SoftCap, registered as ops-test-kit expects."""

import numpy as np

__golden__ = {"kernel": {"soft_cap": "compute_soft_cap"}}


def compute_soft_cap(x, bias=None, cap=50.0, **kwargs):
    logits = x.astype(np.float32) + (0 if bias is None else bias)
    y = cap * np.tanh(logits / cap)
    return [y.astype(x.dtype), y.max(axis=-1)]
