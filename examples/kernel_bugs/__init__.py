"""Correct kernels with bugs that can be switched on. examples/planted_bugs.py runs them."""

from . import (
    activations,
    attention,
    builtin_ops,
    convolution,
    losses,
    matmul,
    norms,
    paging,
    quantization,
    reductions,
    rotary,
    softmax,
)

FAMILIES = [
    builtin_ops,
    norms,
    softmax,
    attention,
    paging,
    rotary,
    quantization,
    matmul,
    activations,
    reductions,
    losses,
    convolution,
]
SUBJECTS = {subject.op.spec.name: subject for family in FAMILIES for subject in family.SUBJECTS}
