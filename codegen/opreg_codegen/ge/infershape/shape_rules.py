"""Derives shape rules from an InferShape whose every successful path gives the same shapes."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from opreg.model.dims import compare_less_equal
from opreg.model.signature import build_signature
from opreg.model.spec import OpSpec, Port
from opreg_codegen.cpp.symbolic import Symbolic
from opreg_codegen.ge.infershape.abstract_run import AbstractRun
from opreg_codegen.ge.infershape.tensors import InvalidExpression, Number, Shape, Tensor


class _Rule(NamedTuple):
    shape: str | None = None
    """None for an output that the function leaves alone."""
    tensor_count: str | None = None


def derive_shape_rules(spec: OpSpec, runs: Iterable[AbstractRun]) -> OpSpec | None:
    """Return `spec` with a rule for each output that `runs` set, or None if one has no rule.

    The result keeps its `infer` function only if that rejects some calls.
    """
    indices = [index for index in range(len(spec.outputs)) if index not in spec.refs]
    input_names = build_signature(spec).inputs
    candidates: dict[int, list[_Rule]] | None = None
    failed_runs = []
    for run in runs:
        if not run.is_successful or _has_unset_tensors(run):
            failed_runs.append(run)
            continue
        rules = {index: _list_port_rules(spec, input_names, run, index) for index in indices}
        candidates = {
            index: [rule for rule in (candidates or rules)[index] if rule in rules[index]]
            for index in indices
        }
        if not all(candidates.values()):
            return None
    if candidates is None:
        return None
    outputs = list(spec.outputs)
    for index, [rule, *_] in candidates.items():
        outputs[index] = outputs[index]._replace(shape=rule.shape, count=rule.tensor_count)
    if indices and not any(outputs[index].shape for index in indices) and not spec.refs:
        return None
    has_checks = any(
        _has_expected_counts(run, input_names, candidates) and not _fails_in_rule(run, outputs)
        for run in failed_runs
    )
    has_counts = all(outputs[i].count or outputs[i].kind != "dynamic" for i in indices)
    return replace(
        spec, outputs=tuple(outputs), infer=spec.infer if has_checks and has_counts else None
    )


def _has_unset_tensors(run: AbstractRun) -> bool:
    """Return whether a dynamic output is longer than the function expects."""
    ports = run.context.outputs.created.values()
    return any(
        tensors[0].shape.is_written and not tensors[-1].shape.is_written for tensors in ports
    )


def _fails_in_rule(run: AbstractRun, outputs: list[Port]) -> bool:
    """Return whether `run` fails in an expression that a rule of `outputs` also evaluates."""
    return any(
        isinstance(subject, InvalidExpression) and option and subject.text in (port.shape or "")
        for subject, option, _ in run.path.decisions
        for port in outputs
    )


def _has_expected_counts(
    run: AbstractRun, input_names: tuple[str, ...], candidates: dict[int, list[_Rule]]
) -> bool:
    """Return whether the dynamic outputs of `run` have the lengths that the rules give."""
    context = run.context
    lengths = {
        f"len({input_names[i]})": len(tensors) for i, tensors in context.inputs.created.items()
    }
    return all(
        lengths.get(candidates[index][0].tensor_count or "", len(tensors)) == len(tensors)
        for index, tensors in context.outputs.created.items()
        if index in candidates
    )


def _list_port_rules(
    spec: OpSpec, input_names: tuple[str, ...], run: AbstractRun, index: int
) -> list[_Rule]:
    """Return the rules that give the output `index` the shapes that it has after `run`."""
    tensors, inputs = run.context.outputs.created.get(index), run.context.inputs.created
    if tensors is None or not tensors[0].shape.is_written:
        return [_Rule()]
    if spec.outputs[index].kind != "dynamic":
        sources = [tensor for port in inputs.values() for tensor in port if "[" not in tensor.name]
        return list(map(_Rule, _list_spellings(tensors[0].shape, sources)))
    return [
        _Rule(f"[*{input_names[input_index]}[i].shape]", f"len({input_names[input_index]})")
        for input_index, sources in inputs.items()
        if spec.inputs[input_index].kind == "dynamic"
        and len(sources) == len(tensors)
        and all(
            f"[*{source.name}.shape]" in _list_spellings(tensor.shape, [source])
            for tensor, source in zip(tensors, sources, strict=True)
        )
    ]


def _list_spellings(shape: Shape, sources: list[Tensor]) -> list[str]:
    """Return the ways to write `shape` as a rule, the most general first."""
    if shape.expression is not None:
        return [f"[*{shape.expression.text}]"]
    if not all(map(_is_size, shape.dims)):
        return []
    text = str(shape)
    # An input whose rank the function has chosen is the list of its own dims.
    copies = [
        f"[*{s.name}.shape]" for s in sources if not s.shape.expression and str(s.shape) == text
    ]
    return [*copies, text]


def _is_size(dim: Number) -> bool:
    return compare_less_equal(0, dim.size if isinstance(dim, Symbolic) else dim) is True
