"""Emits the check of a typical call's results on device arrays."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from opreg.support.compiling import compile_source

type ResultGuard = Callable[[Any, Sequence[object], Sequence[object]], bool]
"""Takes what a kernel returned, its inputs, and the inferred shapes."""


def make_result_guard(
    results: Sequence[Any], input_indices: Sequence[int], get_memory: Callable[[Any], object]
) -> ResultGuard:
    """Return a test for new arrays of the inferred shapes, and the types and dtypes of `results`.

    `input_indices` are the indices of the inputs that are present, each of which is one array.
    """
    make_guard = _compile_guard_factory(len(results), tuple(input_indices))
    guard: ResultGuard = make_guard(get_memory, *map(type, results), *[r.dtype for r in results])
    return guard


@cache
def _compile_guard_factory(output_count: int, input_indices: tuple[int, ...]) -> Any:
    outputs = range(output_count)
    results = ", ".join(f"result_{index}" for index in outputs)
    expected = [f"{name}_{index}" for name in ("type", "dtype") for index in outputs]
    tests = [
        f"type(result_{i}) is type_{i} and result_{i}.dtype == dtype_{i} "
        f"and result_{i}.shape == shapes[{i}]"
        for i in outputs
    ]
    # The set has None, which stands for unknown memory, and then one item per result.
    memory = ", ".join(["None", *(f"get_memory(result_{index})" for index in outputs)])
    tests.append(f"len(used := {{{memory}}}) == {output_count + 1}")
    tests += [f"get_memory(inputs[{index}]) not in used" for index in input_indices]
    lines = [f"def make_guard(get_memory, {', '.join(expected)}):"]
    lines.append("    def guard(returned, inputs, shapes):")
    if output_count > 1:
        lines.append(f"        if type(returned) is not tuple or len(returned) != {output_count}:")
        lines.append("            return False")
    lines += [f"        {results} = returned", f"        return {' and '.join(tests)}"]
    source = "\n".join([*lines, "    return guard", ""])
    title = f"result guard for {output_count} outputs and inputs {input_indices}"
    return compile_source(source, title, {})["make_guard"]
