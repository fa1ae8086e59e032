"""Checks the dtypes and formats of a call, and selects those of its outputs."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from opreg.infer.rules.operators import RULE_FAILURES
from opreg.infer.rules.program import list_type_rules, parse_type_rule
from opreg.infer.rules.python_emitter import CompiledRule, PythonEmitter
from opreg.infer.rules.scope import Scope
from opreg.model.dims import UNKNOWN
from opreg.model.dtypes import ALL_DTYPES, DTYPE_BY_CODE, make_dtype_set, promote_all_dtypes
from opreg.model.formats import ND, get_format_name
from opreg.model.signature import Signature
from opreg.model.spec import OpSpec, Port, Row, Target, TypeVariable
from opreg.model.tensor_type import TensorType
from opreg.support.caches import put_bounded
from opreg.support.messages import join_words

type Argument = TensorType | tuple[TensorType, ...] | None
"""The type of one input or output: a tuple for a dynamic one, and None for an absent one."""

type _Keywords = Mapping[str, Any]
type _DtypeList = tuple[str | None, ...]


def get_rule_context(inputs: Sequence[Argument], keywords: _Keywords) -> tuple[object, ...]:
    """Return `attrs, dtypes, formats` for a compiled rule. See Note [rule arguments]."""
    dtypes: list[object] = []
    formats: list[object] = []
    for argument in inputs:
        if isinstance(argument, TensorType):
            dtypes.append(argument.dtype or UNKNOWN)
            formats.append(argument.format)
        elif argument is None:
            dtypes.append(UNKNOWN)
            formats.append(UNKNOWN)
        else:
            dtypes.append(tuple([tensor.dtype or UNKNOWN for tensor in argument]))
            formats.append(tuple([tensor.format for tensor in argument]))
    return tuple(keywords.values()), dtypes, formats


class OutputTypeSelection(NamedTuple):
    """The dtype and format of one output."""

    dtypes: tuple[str, ...]
    """The candidate dtypes: exactly one, unless the call leaves the dtype open."""
    format: str = ND
    per_tensor: _DtypeList | None = None
    """The dtype of each tensor of a dynamic output, where these may differ."""

    def get_tensor_dtypes(self, tensor_index: int) -> tuple[str, ...]:
        """Return the candidate dtypes of one tensor of the output."""
        dtype = self.per_tensor[tensor_index] if self.per_tensor else None
        return (dtype,) if dtype else self.dtypes


type _InputTensor = tuple[str, Port, str | None, str]
"""The label for messages, such as "xs[0]", and the port, dtype and format."""


class _TypeBindings:
    """What one call determines. None stands for a dtype or format that it leaves open."""

    __slots__ = ("dtype_lists", "dtypes", "rule_results")

    def __init__(self, rule_results: Mapping[str, str | None]) -> None:
        self.rule_results = rule_results
        self.dtypes: dict[str, str | None] = {}
        self.dtype_lists: dict[str, _DtypeList | None] = {}


class Selector:
    """The dtype and format constraints of one op on one target. Violations raise ValueError."""

    def __init__(self, spec: OpSpec, signature: Signature, target: Target | None) -> None:
        self._spec = spec
        self._signature = signature
        self._target_dtypes = dict(target.types) if target else {}
        self.rows = (target and target.rows) or spec.rows
        self._type_rules = _compile_type_rules(spec, signature)
        dtype_attrs = {variable.attr for variable in spec.types}
        self._key_keywords = [
            *[name for name, attr in signature.keywords.items() if attr.name in dtype_attrs],
            *signature.dtype_keywords.values(),
            *signature.type_keywords.values(),
        ]
        """The keywords that a selection depends on, unless the op has type rules."""
        self._cache: dict[Hashable, list[OutputTypeSelection]] = {}
        # Without a target, a format is allowed if any target allows it.
        tables = [self.rows] if target else [spec.rows, *(other.rows for other in spec.targets)]
        self._row_formats: dict[str, dict[str, None]] = {}
        for table in tables:
            for cell in (cell for row in table for cell in row if cell.format):
                self._row_formats.setdefault(cell.port, {})[cell.format or ND] = None

    def get_allowed_dtypes(self, port: Port) -> tuple[str, ...]:
        """Return the dtypes that `port` allows on this target, regardless of the other ports."""
        dtypes = self._spec.dtypes_of(port)
        if not self._target_dtypes:
            return dtypes
        variable_names = {variable.name for variable in self._spec.types}
        for name in (port.dtype, None if port.name in variable_names else port.name):
            if isinstance(name, str) and name in self._target_dtypes:
                dtypes = tuple([dtype for dtype in dtypes if dtype in self._target_dtypes[name]])
        return dtypes

    def get_allowed_formats(self, port: Port) -> tuple[str, ...]:
        """Return the formats that `port` allows on this target."""
        return port.formats or tuple({ND: None} | self._row_formats.get(port.name, {}))

    def select_output_types(
        self, inputs: Sequence[Argument], keywords: _Keywords
    ) -> list[OutputTypeSelection]:
        """Check the inputs, and return the dtype and format of each output."""
        if self._type_rules:
            return self._select_uncached(inputs, keywords)
        key = tuple(map(_strip_shapes, [*inputs, *map(keywords.get, self._key_keywords)]))
        if (selections := self._cache.get(key)) is None:
            selections = self._select_uncached(inputs, keywords)
            put_bounded(self._cache, key, selections)
        return selections

    def _select_uncached(
        self, inputs: Sequence[Argument], keywords: _Keywords
    ) -> list[OutputTypeSelection]:
        tensors = list(self._iter_input_tensors(inputs))
        for tensor in tensors:
            self._check_tensor(*tensor)
        bindings = self._bind_variables(tensors, inputs, keywords)
        first_format = tensors[0][3] if tensors else None
        refs = self._spec.refs
        selections = [
            _select_ref(inputs[refs[index]], self.get_allowed_dtypes(port))
            if index in refs
            else self._select_output(index, port, bindings, keywords, first_format)
            for index, port in enumerate(self._spec.outputs)
        ]
        return self._apply_rows(tensors, selections) if self.rows else selections

    def _iter_input_tensors(self, inputs: Sequence[Argument]) -> Iterator[_InputTensor]:
        for port, argument in zip(self._spec.inputs, inputs, strict=True):
            if isinstance(argument, tuple):
                for index, tensor in enumerate(argument):
                    yield f"{port.name}[{index}]", port, tensor.dtype, tensor.format
            elif argument is not None:
                yield port.name, port, argument.dtype, argument.format

    def _check_tensor(self, label: str, port: Port, dtype: str | None, format: str) -> None:
        if dtype is not None and dtype not in (dtypes := self.get_allowed_dtypes(port)):
            raise ValueError(f"input {label!r} must be {join_words(dtypes)}, got {dtype}")
        is_forwarded = "terminator" in self._spec.traits and port.holds == "any"
        if format not in (formats := self.get_allowed_formats(port)) and not is_forwarded:
            raise ValueError(
                f"input {label!r} must be in format {join_words(formats)}, got {format}"
            )

    def _evaluate_type_rules(
        self, inputs: Sequence[Argument], keywords: _Keywords
    ) -> dict[str, str | None]:
        # These rules see which inputs are present, and nothing of their shapes.
        shapes = [(UNKNOWN,) * len(a) if isinstance(a, tuple) else a and UNKNOWN for a in inputs]
        results = {}
        for text, rule in self._type_rules.items():
            try:
                result = rule(*get_rule_context(inputs, keywords), *shapes)
            except RULE_FAILURES as error:
                raise ValueError(f"{error}: {text}") from None
            results[text] = None if result is UNKNOWN else result
        return results

    def _bind_variables(
        self, tensors: list[_InputTensor], inputs: Sequence[Argument], keywords: _Keywords
    ) -> _TypeBindings:
        bindings = _TypeBindings(self._evaluate_type_rules(inputs, keywords))
        for variable in sorted(self._spec.types, key=lambda variable: bool(variable.promotes)):
            name = variable.name
            if variable.per_tensor:
                bindings.dtype_lists[name] = self._bind_dtype_list(name, inputs)
                continue
            uses = {label: own for label, port, own, _ in tensors if port.dtype == name and own}
            source, dtype = self._derive_dtype(variable, bindings, keywords)
            for label, actual in uses.items():
                if dtype is None:
                    source, dtype = label, actual
                elif actual != dtype:
                    raise ValueError(
                        f"{label} is {actual}, but {source} set {name} to {dtype}. Nearest "
                        f"supported: {', '.join(uses)}{' all' * (len(uses) > 1)} {dtype}."
                    )
            bindings.dtypes[name] = dtype
        return bindings

    def _bind_dtype_list(self, name: str, inputs: Sequence[Argument]) -> _DtypeList | None:
        source, expected = "", None
        for port, argument in zip(self._spec.inputs, inputs, strict=True):
            if port.dtype == name and isinstance(argument, tuple):
                actual = [tensor.dtype for tensor in argument]
                if expected is None:
                    source, expected = port.name, actual
                pairs = zip(actual, expected, strict=False)
                if len(actual) != len(expected) or any(a and b and a != b for a, b in pairs):
                    raise ValueError(
                        f"{port.name} is {actual}, but {source} set {name} to {expected}"
                    )
        return None if expected is None else tuple(expected)

    def _derive_dtype(
        self, variable: TypeVariable, bindings: _TypeBindings, keywords: _Keywords
    ) -> tuple[str, str | None]:
        """Return the source and the dtype of a variable that an attr, rule or promotion sets."""
        source, dtype = "", None
        if variable.attr is not None:
            source = f"attr {variable.attr!r}"
            attrs = self._signature.keywords.items()
            dtype = next(keywords[name] for name, attr in attrs if attr.name == variable.attr)
            if isinstance(dtype, int):
                dtype = DTYPE_BY_CODE.get(dtype, f"{dtype}, which is no dtype's number")
        elif variable.rule is not None:
            source, dtype = variable.rule, bindings.rule_results[variable.rule]
        elif variable.promotes:
            operands = list(filter(None, map(bindings.dtypes.get, variable.promotes)))
            if len(operands) == len(variable.promotes):
                source, dtype = (
                    f"promoting {join_words(operands, 'and')}",
                    promote_all_dtypes(operands),
                )
                if dtype is None:
                    raise ValueError(f"{join_words(operands, 'and')} have no common dtype")
        if dtype is not None:
            target_dtypes = self._target_dtypes.get(variable.name, ALL_DTYPES)
            allowed = [candidate for candidate in variable.dtypes if candidate in target_dtypes]
            if dtype not in allowed:
                raise ValueError(f"{source} must give {join_words(allowed)}, got {dtype}")
        return source, dtype

    def _select_output(
        self,
        index: int,
        port: Port,
        bindings: _TypeBindings,
        keywords: _Keywords,
        first_input_format: str | None,
    ) -> OutputTypeSelection:
        dtypes, formats = self.get_allowed_dtypes(port), self.get_allowed_formats(port)
        # Unless a rule or a row decides, an output keeps the format of the first input.
        format = formats[0]
        if port.format is not None:
            format = get_format_name(bindings.rule_results[port.format])
            if format not in formats:
                raise ValueError(
                    f"output {port.name!r} must be in {join_words(formats)}, not {format}"
                )
        elif first_input_format is not None and first_input_format in formats:
            format = first_input_format
        variable_name = port.dtype if isinstance(port.dtype, str) else ""
        if (dtype_list := bindings.dtype_lists.get(variable_name)) is not None:
            return OutputTypeSelection(dtypes, format, dtype_list)
        requested = keywords.get(self._signature.dtype_keywords.get(index, ""))
        if declared := keywords.get(self._signature.type_keywords.get(index, "")):
            if isinstance(declared, tuple):
                return OutputTypeSelection(
                    dtypes, format, tuple([tensor.dtype for tensor in declared])
                )
            requested, format = declared.dtype, declared.format
        if requested is None and variable_name:
            requested = bindings.dtypes.get(
                self._spec.get_type_variable(variable_name).default or ""
            )
        for dtype in (bindings.dtypes.get(variable_name), requested):
            if dtype is not None:
                if dtype not in dtypes:
                    raise ValueError(
                        f"output {port.name!r} must be {join_words(dtypes)}, not {dtype}"
                    )
                dtypes = (dtype,)
        return OutputTypeSelection(dtypes, format)

    def _count_mismatches(
        self, row: Row, tensors: list[_InputTensor], selections: list[OutputTypeSelection]
    ) -> int:
        cells = {cell.port: cell for cell in row}
        count = 0
        for _, port, dtype, format in tensors:
            if cell := cells.get(port.name):
                count += dtype not in (None, cell.dtype)
                count += format not in ((cell.format,) if cell.format else port.formats or (ND,))
        for port, selection in zip(self._spec.outputs, selections, strict=True):
            count += port.name in cells and cells[port.name].dtype not in selection.dtypes
        return count

    def _apply_rows(
        self, tensors: list[_InputTensor], selections: list[OutputTypeSelection]
    ) -> list[OutputTypeSelection]:
        """Narrow `selections` to the rows that match the call."""
        mismatch_counts = [self._count_mismatches(row, tensors, selections) for row in self.rows]
        rows = [row for row, count in zip(self.rows, mismatch_counts, strict=True) if not count]
        outputs = list(zip(self._spec.outputs, selections, strict=True))
        if not rows:
            call = {
                label: f"{dtype} {format}".removesuffix(f" {ND}")
                for label, _, dtype, format in tensors
            }
            for port, selection in outputs:
                if len(selection.dtypes) == 1:
                    call.setdefault(port.name, selection.dtypes[0])
            nearest = self.rows[mismatch_counts.index(min(mismatch_counts))]
            raise ValueError(
                f"no row has {', '.join(f'{name} {text}' for name, text in call.items())}. "
                f"Nearest supported: {', '.join(f'{cell.port} {cell}' for cell in nearest)}."
            )
        narrowed = []
        for port, selection in outputs:
            cells = [cell for row in rows for cell in row if cell.port == port.name]
            if len(cells) == len(rows):
                format = cells[0].format or (selection.format if port.formats else ND)
                dtypes = make_dtype_set(cell.dtype for cell in cells)
                selection = selection._replace(dtypes=dtypes, format=format)
            narrowed.append(selection)
        return narrowed


def _compile_type_rules(spec: OpSpec, signature: Signature) -> dict[str, CompiledRule]:
    """Compile each dtype or format rule, by its text."""
    compiled = {}
    for position, (path, text) in enumerate(list_type_rules(spec)):
        expression = parse_type_rule(Scope(spec, signature), path, text, position).value
        title = f"rule {text} of {spec.qualified_name}"
        compiled[text] = PythonEmitter().compile_expression(expression, spec.inputs, title)
    return compiled


def _strip_shapes(value: object) -> object:
    if isinstance(value, TensorType):
        return value.dtype, value.format
    return tuple(map(_strip_shapes, value)) if type(value) is tuple else value


def _select_ref(argument: Argument, allowed_dtypes: tuple[str, ...]) -> OutputTypeSelection:
    """Return the selection for a ref output, which has the dtype and format of its input."""
    if isinstance(argument, tuple):
        format = argument[0].format if argument else ND
        return OutputTypeSelection(
            allowed_dtypes, format, tuple([tensor.dtype for tensor in argument])
        )
    if argument is None or argument.dtype is None:
        return OutputTypeSelection(allowed_dtypes, argument.format if argument else ND)
    return OutputTypeSelection((argument.dtype,), argument.format)
