"""ge.If, ge.Case and ge.While, for arrays of any backend."""

import math
from collections.abc import Callable, Sequence

import opreg
from opreg import Array
from opreg.device.tensors import as_tensor, copy_tensor, get_tensor_type
from opreg.support.arguments import flatten_argument
from opreg.support.messages import format_count
from opreg_ops import ge

type _Subgraph = Callable[..., object]


def _is_true(cond: object) -> bool:
    shape = getattr(cond, "shape", ())
    return math.prod(shape) > 0 if len(shape) else bool(cond)


def _run_subgraph(subgraph: _Subgraph, inputs: Sequence[Array]) -> list[Array]:
    results = [as_tensor(result, None) for result in flatten_argument(subgraph(*inputs))]
    if getattr(subgraph, "is_region", False):
        return results
    # A Python function may return an array that it captured, which the output must not alias.
    input_ids = set(map(id, inputs))
    return [result if id(result) in input_ids else copy_tensor(result) for result in results]


def if_(
    cond: Array, input: Sequence[Array], *, then_branch: _Subgraph, else_branch: _Subgraph
) -> list[Array]:
    return _run_subgraph(then_branch if _is_true(cond) else else_branch, input)


def case(
    branch_index: opreg.Tensor, input: Sequence[Array], *, branches: Sequence[_Subgraph]
) -> list[Array]:
    if not 0 <= (index := int(branch_index)) < len(branches):
        raise opreg.CallError(f"branch_index must be 0 to {len(branches) - 1}, got {index}")
    return _run_subgraph(branches[index], input)


def while_(
    input: Sequence[Array], *, parallel_iterations: int, cond: _Subgraph, body: _Subgraph
) -> Sequence[Array]:
    values, dtypes = input, [value.dtype for value in input]
    while True:
        if len(conditions := flatten_argument(cond(*values))) != 1:
            raise opreg.CallError(f"cond must return one value, got {len(conditions)}")
        if not _is_true(conditions[0]):
            return values
        results = _run_subgraph(body, values)
        if [getattr(result, "dtype", None) for result in results] != dtypes:
            raise opreg.CallError(
                f"body must return the dtypes of its arguments ({_format_types(values)}), "
                f"got ({_format_types(results)})"
            )
        values = results


def _format_types(values: Sequence[Array]) -> str:
    return ", ".join(str(get_tensor_type(value)) for value in values)


def verify_while(node: ge.While) -> None:
    if (count := len(node.regions[0].terminator.operands)) != 1:
        raise ValueError(f"cond must return one value, got {format_count(count, 'value')}")
