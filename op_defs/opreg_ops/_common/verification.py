"""Verifier checks that several MLIR dialects share. Each raises ValueError."""

from collections.abc import Sequence

import opreg
from opreg.model.ir_types import erase_symbolic_dims


def check_types(
    description: str, values: Sequence[opreg.Value], expected: Sequence[opreg.TensorType]
) -> None:
    """Require equal types, as MLIR does. opreg's own shape rules require only compatible ones."""
    actual_types, expected_types = (
        [erase_symbolic_dims(value.type) for value in values],
        list(map(erase_symbolic_dims, expected)),
    )
    if actual_types != expected_types:
        raise ValueError(
            f"{description} must be ({', '.join(map(str, expected_types))}), "
            f"got ({', '.join(map(str, actual_types))})"
        )


def verify_one_region(node: opreg.Node) -> None:
    if len(node.regions) != 1:
        raise ValueError(f"it must have one region of one block, got {len(node.regions)}")


def verify_ranked(node: opreg.Node) -> None:
    for value in node.operands + node.results:
        if value.shape is None:
            raise ValueError(f"its tensors must have a rank, got {value.type}")


def verify_same_type(node: opreg.Node) -> None:
    verify_ranked(node)
    check_types("the result", node.results, [node.operands[0].type])
