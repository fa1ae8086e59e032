"""The references of ops.yaml. opreg gives them float32, and rounds what they return."""

import numpy as np


def swi_glu(x, *, beta):
    gate, up = np.split(x, 2, axis=-1)
    return up * gate / (1 + np.exp(-beta * gate))


def row_scale(x, scale, bias, *, limit):
    y = x * scale[..., None]
    return np.clip(y if bias is None else y + bias, -limit, limit)
