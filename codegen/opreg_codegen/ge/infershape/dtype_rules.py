"""Derives dtype rules from the paths of an InferDataType, for outputs whose dtype is open."""

from dataclasses import replace
from itertools import groupby

from opreg.model.dtypes import DTYPE_BY_CODE, DTYPES
from opreg.model.names import make_unique_name
from opreg.model.signature import build_signature
from opreg.model.spec import OpSpec, Port, TypeVariable
from opreg_codegen.cpp.errors import SymbolicValueError
from opreg_codegen.cpp.symbolic import Condition, Symbolic
from opreg_codegen.ge.infershape.abstract_run import Absence, AbstractRun


def list_open_outputs(spec: OpSpec) -> list[int]:
    """Return the single outputs whose dtype neither a type variable nor the rows determine."""
    return [
        index
        for index in build_signature(spec).dtype_keywords
        if (port := spec.outputs[index]).kind != "dynamic"
        and not isinstance(port.dtype, str)
        and not _is_determined_by_rows(spec, port)
    ]


def _is_determined_by_rows(spec: OpSpec, output: Port) -> bool:
    required = {port.name for port in spec.inputs if port.kind != "optional"}
    rows = [
        row for table in (spec.rows, *(target.rows for target in spec.targets)) for row in table
    ]
    dtypes_by_inputs: dict[frozenset[tuple[str, str]], set[str]] = {}
    for row in rows:
        key = frozenset((cell.port, cell.dtype) for cell in row if cell.port in required)
        own = [cell.dtype for cell in row if cell.port == output.name]
        dtypes_by_inputs.setdefault(key, set()).update(own or spec.dtypes_of(output))
    return bool(rows) and all(len(dtypes) == 1 for dtypes in dtypes_by_inputs.values())


def add_dtype_rule(spec: OpSpec, index: int, rule: str) -> OpSpec:
    """Return `spec` with `rule` for the dtype of the output `index`.

    A rule that reads no attr is only a default, as the definition lets the caller pick another.
    """
    port, keywords = spec.outputs[index], build_signature(spec).keywords
    dtypes = spec.dtypes_of(port)
    names = {
        *(v.name for v in spec.types),
        *(item.name for item in spec.inputs + spec.outputs),
        *keywords,
    }
    name = make_unique_name(f"T_{port.name}", names)
    if rule in keywords:
        variables = [TypeVariable(name, dtypes, attr=keywords[rule].name)]
    elif not keywords.keys().isdisjoint(rule.replace("(", " ").replace(")", " ").split()):
        variables = [TypeVariable(name, dtypes, rule=rule)]
    else:
        inferred = TypeVariable(make_unique_name(f"{name}_inferred", names), rule=rule)
        variables = [inferred, TypeVariable(name, dtypes, default=inferred.name)]
    outputs = (*spec.outputs[:index], port._replace(dtype=name), *spec.outputs[index + 1 :])
    return replace(spec, types=tuple(sorted([*spec.types, *variables])), outputs=outputs)


class DtypeRuleBuilder:
    """Writes the decision tree of the runs of an InferDataType as a conditional expression."""

    def __init__(self, spec: OpSpec, output_index: int) -> None:
        signature = build_signature(spec)
        self._output_index = output_index
        self._output_dtypes = spec.dtypes_of(spec.outputs[output_index])
        self._attr_types = {name: attr.type for name, attr in signature.keywords.items()}
        self._allowed_dtypes = {
            f"{name}.dtype": spec.dtypes_of(port)
            for name, port in zip(signature.inputs, spec.inputs, strict=True)
        }

    def build_rule(self, runs: list[AbstractRun]) -> str | None:
        """Return the rule, or None if the rule language cannot express a choice that matters."""
        try:
            return self._format_tree(runs, 0)
        except SymbolicValueError:
            return None

    def _format_tree(self, runs: list[AbstractRun], depth: int) -> str | None:
        """Return the rule for `runs`, which share `depth` decisions, or None if they all fail."""
        if len(runs[0].path.decisions) == depth:
            return self._format_result(runs[0])
        subject = runs[0].path.decisions[depth].subject
        groups = [list(g) for _, g in groupby(runs, lambda run: run.path.decisions[depth].option)]
        if self._is_impossible(subject):
            return self._format_tree(groups[0], depth + 1)
        branches = [self._format_tree(group, depth + 1) for group in groups]
        if len(distinct := set(filter(None, branches))) < 2:
            return distinct.pop() if distinct else None
        test = self._format_test(subject)
        if_false, if_true = [self._expand_int_attr(branch or "") for branch in branches]
        return f"{f'({if_true})' if ' if ' in if_true else if_true} if {test} else {if_false}"

    def _format_result(self, run: AbstractRun) -> str | None:
        if not run.is_successful:
            return None
        tensors = run.context.outputs.created.get(self._output_index)
        dtype = tensors[0].dtype if tensors else None
        if isinstance(dtype, int):  # A dtype that the output lacks is no valid call.
            return (
                repr(DTYPE_BY_CODE[dtype])
                if DTYPE_BY_CODE.get(dtype) in self._output_dtypes
                else None
            )
        text = str(dtype)
        if isinstance(dtype, Symbolic) and (
            self._is_dtype(text) or self._attr_types.get(text) == "int"
        ):
            return text
        raise SymbolicValueError("the dtype is not set, or is computed")

    def _is_dtype(self, text: str) -> bool:
        return text.endswith(".dtype") or self._attr_types.get(text) == "dtype"

    def _is_impossible(self, subject: object) -> bool:
        """Return whether `subject` compares an input with a dtype that it cannot have."""
        match subject:
            case Condition(left, "==", int(code)) | Condition(int(code), "==", left):
                allowed = self._allowed_dtypes.get(str(left))
                return allowed is not None and DTYPE_BY_CODE.get(code) not in allowed
        return False

    def _expand_int_attr(self, branch: str) -> str:
        """Convert an int attr, which the rule language does not take for a dtype."""
        if self._attr_types.get(branch) != "int":
            return branch
        tests = [
            f"{name!r} if {branch} == {DTYPES[name].code} else " for name in self._output_dtypes
        ]
        return f"{''.join(tests)}'undefined'"

    def _format_test(self, subject: object) -> str:
        if isinstance(subject, Absence):
            return f"{subject.input_name} is None"
        if not isinstance(subject, Condition):
            raise SymbolicValueError("the dtype depends on something that rules cannot read")
        left, right = sorted([subject.left, subject.right], key=lambda side: isinstance(side, int))
        if (
            self._attr_types.get(str(left)) == "bool"
            and subject.operator == "=="
            and right in (0, 1)
        ):
            return str(left) if right == 1 else f"not {left}"
        if not (self._is_dtype(str(left)) or self._is_dtype(str(right))):
            return f"{subject.left} {subject.operator} {subject.right}"
        other = (
            repr(DTYPE_BY_CODE[right])
            if isinstance(right, int) and right in DTYPE_BY_CODE
            else right
        )
        if subject.operator != "==" or not (isinstance(other, str) or self._is_dtype(str(other))):
            raise SymbolicValueError("a dtype is used as a number")
        return f"{left} == {other}"
