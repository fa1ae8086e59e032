"""The records that describe a planted bug and the op that it is planted in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import opreg

HALF_FLOATS = ["float16", "bfloat16"]
FLOATS = [*HALF_FLOATS, "float32"]
GROUPS = ["synthetic", "development", "held-out"]


@dataclass(frozen=True)
class Bug:
    """One defect that `Subject.make_kernel(name)` switches on.

    Attributes:
        name: The argument of `make_kernel`.
        kind: What a test needs in order to expose the bug, such as "size" or "layout".
        report: The GitHub report that it is rebuilt from, as "owner/repository#number".
        is_held_out: Whether the bug was first run after the conformance checks were written.
    """

    name: str
    kind: str
    report: str | None = None
    is_held_out: bool = False

    @property
    def group(self) -> str:
        if self.report is None:
            return "synthetic"
        return "held-out" if self.is_held_out else "development"


@dataclass(frozen=True)
class Subject:
    """An op, a correct kernel for it, and the bugs of that kernel.

    Attributes:
        op: The contract and the reference.
        make_kernel: Maps a bug's name to the kernel with that bug, and None to the correct kernel.
        make_sample: Maps `randn(*shape)` to the NumPy inputs and the attrs of one typical call.
        bugs: The bugs that `make_kernel` accepts.
        arrays: The kernel's array library, "torch" or "numpy".
        has_autograd: Whether the kernel has a backward pass to test.
    """

    op: opreg.Op
    make_kernel: Callable
    make_sample: Callable
    bugs: Sequence[Bug]
    arrays: str = "torch"
    has_autograd: bool = False
