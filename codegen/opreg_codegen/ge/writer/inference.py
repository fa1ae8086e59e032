"""Writes an op's InferShape, InferShapeRange and InferDataType, and their runtime header."""

from collections.abc import Iterator
from typing import NamedTuple

from opreg.infer.rules.nodes import OutputShape, Program, Variable, iter_subexpressions
from opreg.infer.rules.program import DATA_DEPENDENT_DIM
from opreg.model.dtypes import ALL_DTYPES, DTYPES, promote_dtypes
from opreg.model.formats import FORMATS
from opreg.model.layouts import RANKS_BY_FORMAT
from opreg.model.names import make_unique_name
from opreg.model.signature import build_signature
from opreg.model.spec import OpSpec, Port, TypeVariable
from opreg.support.messages import join_words
from opreg_codegen.cpp.formatting import format_string_literal
from opreg_codegen.ge.spellings import SPELLING_BY_ATTR_TYPE
from opreg_codegen.ge.writer.cpp_emitter import CppEmitter, format_constant, read_runtime_template
from opreg_codegen.ge.writer.interface import WarningCallback
from opreg_codegen.ge.writer.text import format_braced_list, wrap_line

RUNTIME_HEADER_NAME = "opreg_rules.h"

_UNREADABLE_ATTR_TYPES = (
    *("Tensor", "Bytes", "NamedAttrs"),
    *("ListString", "ListTensor", "ListNamedAttrs"),
)


class _OpRules(NamedTuple):
    spec: OpSpec
    ge_spec: OpSpec
    """`spec` with the attr types that GE declares."""
    program: Program


def render_runtime_header() -> str:
    """Return the source of opreg_rules.h, with the tables of dtypes, formats and promotions."""
    import jinja2  # Only this one file needs it.

    promotions = [
        (DTYPES[left].code, DTYPES[right].code, DTYPES[result].code)
        for left in DTYPES
        for right in DTYPES
        if DTYPES[left].code < DTYPES[right].code and (result := promote_dtypes(left, right))
    ]
    names = {dtype.code: name for name, dtype in DTYPES.items()}
    tables = {
        "dtypes": [format_string_literal(names.get(code, "")) for code in range(max(names) + 1)],
        "formats": map(format_string_literal, FORMATS),
        "promotions": [format_braced_list(map(str, codes)) for codes in promotions],
    }
    texts = {key: "\n".join(wrap_line(f"    {', '.join(items)}")) for key, items in tables.items()}
    template: jinja2.Template = jinja2.Template(read_runtime_template(), keep_trailing_newline=True)
    return template.render(texts)


def list_data_dependent_outputs(program: Program) -> list[int]:
    """Return the positions of the outputs whose shape rule has a `_` dim."""
    outputs = [statement for statement in program.statements if isinstance(statement, OutputShape)]
    return [o.position for o in outputs if DATA_DEPENDENT_DIM in iter_subexpressions(o.shape)]


def render_inference(
    spec: OpSpec, ge_spec: OpSpec, program: Program, warn: WarningCallback
) -> str | None:
    """Return the source of OP_infershape.cpp, or None if no rule can be translated."""
    rules = _OpRules(spec, ge_spec, program)
    functions: list[_FunctionBuilder] = []
    for builder_class in (_ShapeFunctionBuilder, _DtypeFunctionBuilder):
        try:
            functions.append(builder_class(rules, warn))
        except ValueError as error:
            warn(f"no {builder_class.ge_name} is generated: {error}")
    if not any(isinstance(function, _ShapeFunctionBuilder) for function in functions):
        unchecked = [f"the limits of {attr.name}" for attr in spec.attrs if attr.has_limits]
        unchecked += [requirement.rule for requirement in spec.require]
        if unchecked:
            warn(f"nothing checks {join_words(unchecked, 'or')}")
    for target in spec.targets:
        if target.require:
            texts = join_words((requirement.rule for requirement in target.require), "and")
            warn(f"InferShape does not know the chip, so nothing checks {texts} on {target.name}")
    if not functions:
        return None

    lines = [f'#include "../../{RUNTIME_HEADER_NAME}"\n', "namespace opreg_rules {"]
    calls = [f"IMPL_OP_INFERSHAPE({spec.name})"]
    for function in functions:
        lines += function.render_definitions()
        calls += function.render_registration()
    return "\n".join([*lines, "\n    ".join(calls) + ";", "}  // namespace opreg_rules\n"])


def _format_dim_order(port: Port) -> str:
    """Return the C++ `DimOrder` of a port. See Note [dim order] in the runtime header."""
    has_named_axes = any(format in RANKS_BY_FORMAT for format in port.formats)
    return "DimOrder::logical" if has_named_axes else "DimOrder::unchanged"


class _FunctionBuilder:
    """Builds one C++ function, which reads from GE's context only what its statements use."""

    ge_name: str
    """The name of the function in GE's registry."""

    def __init__(self, rules: _OpRules) -> None:
        self.spec, self._ge_spec, self.program = rules
        self.signature = build_signature(self.spec)
        self.emitter = CppEmitter(self.declare_variable, self.declare_output)
        self.value_inputs: set[int] = set()
        self.body: list[str] = []
        self._names: dict[tuple[str, int], str] = {}
        self._used_names: set[str] = set()
        self._context_reads: list[str] = []
        self._locals: list[str] = []

    def render_definitions(self) -> list[str]:
        return self.render_entry_point(self.ge_name, "run_rule", self.render_body())

    def render_registration(self) -> list[str]:
        return [f".{self.ge_name}({self.ge_name}For{self.spec.name})"]

    def render_body(self) -> list[str]:
        declaration = wrap_line(f"Value {', '.join(self._locals)};") if self._locals else []
        return [*self._context_reads, *declaration, *self.body]

    def render_entry_point(self, ge_name: str, runner: str, body: list[str]) -> list[str]:
        step = " step" if any("step =" in line or ", step)" in line for line in body) else ""
        return [
            f"static ge::graphStatus {ge_name}For{self.spec.name}(gert::{ge_name}Context* context)",
            "{",
            f'    return {runner}("{self.spec.name}", [context](const char*&{step}) {{',
            *(f"        {line}" for line in body),
            "    });",
            "}\n",
        ]

    def begin_step(self, description: str) -> None:
        """Set the description that the function logs if a following statement fails."""
        self.body.append(f"step = {format_string_literal(description)};")

    def _reserve_name(self, key: tuple[str, int], label: str) -> str:
        # The trailing underscore avoids every C++ keyword, macro and runtime function.
        self._names[key] = name = make_unique_name(f"{label}_", self._used_names)
        self._used_names.add(name)
        return name

    def declare_local(self, key: tuple[str, int], label: str) -> str:
        if key not in self._names:
            self._locals.append(self._reserve_name(key, label))
        return self._names[key]

    def declare_output(self, position: int) -> str:
        return self.declare_local(("output", position), f"{self.spec.outputs[position].name}_out")

    def declare_variable(self, variable: Variable) -> str:
        role, position, name, _ = variable
        if role in ("loop", "tensor_index"):
            return f"{role}_{position}"
        if role in ("dim", "let"):
            return self.declare_local((role, position), name or f"dim_{position}")
        return self.declare_context_value(role, position)

    def declare_context_value(self, role: str, position: int) -> str:
        """Return the name of an attr, or of an input's shape, dtype, format or values."""
        if (role, position) not in self._names:
            if role == "attr":
                label, source = self._format_keyword_read(position)
            else:
                port = self.spec.inputs[position]
                label = port.name if role == "shape" else f"{port.name}_{role}"
                order = f", {_format_dim_order(port)}" if role == "shape" else ""
                source = f"read_{role}(context, {position}, Port::{port.kind}{order})"
                if role == "values":
                    self.value_inputs.add(position)
            name = self._reserve_name((role, position), label)
            self._context_reads.append(f"const Value {name} = {source};")
        return self._names[role, position]

    def _format_keyword_read(self, position: int) -> tuple[str, str]:
        """Return a label for the keyword at `position`, and the C++ that reads it."""
        name, attr = list(self.signature.keywords.items())[position]
        for output_position, count_keyword in self.signature.count_keywords.items():
            if name == count_keyword:
                return name, f"get_output_count(context, {output_position})"
        if name in self.signature.dtype_keywords.values():
            return name, "make_none()"
        ge_attrs = self._ge_spec.attrs
        ge_attr = ge_attrs[position] if position < len(ge_attrs) else attr
        spelling = SPELLING_BY_ATTR_TYPE.get(ge_attr.type)
        if spelling is None or spelling in _UNREADABLE_ATTR_TYPES or attr.type == "index_map":
            raise ValueError(f"it cannot read {attr.name}, which is {attr.type}")
        default = "" if attr.required else f", {format_constant(attr.default)}"
        return attr.name, f"read_attr(context, {position}, Attr::{spelling}{default})"

    def set_output(self, setter: str, position: int, *arguments: str) -> None:
        """Append a call of `setter` (set_shape or set_dtype) for the output at `position`."""
        outputs = self.spec.outputs
        # GE indexes output tensors, so a dynamic output shifts the indices that follow it.
        is_shifted = any(port.kind == "dynamic" for port in outputs[: position + 1])
        index = f"get_output_start(context, {position})" if is_shifted else str(position)
        if outputs[position].kind == "dynamic":
            setter, arguments = f"{setter}s", (f"get_output_count(context, {position})", *arguments)
        is_optional = outputs[position].kind == "optional"
        guard = f"if (has_output(context, {index})) " if is_optional else ""
        self.body.append(f"{guard}{setter}(context, {index}, {', '.join(arguments)});")


class _ShapeFunctionBuilder(_FunctionBuilder):
    """Builds a function template, which serves both InferShape and InferShapeRange."""

    ge_name = "InferShape"

    def __init__(self, rules: _OpRules, warn: WarningCallback) -> None:
        super().__init__(rules)
        spec = self.spec
        if spec.infer is not None:
            name = getattr(spec.infer, "__qualname__", spec.infer)
            raise ValueError(f"its rule is the Python function {name}, which cannot be translated")
        if not spec.outputs and not spec.inputs:
            raise ValueError("it has no ports")
        new_outputs = [port for index, port in enumerate(spec.outputs) if index not in spec.refs]
        unshaped = [port.name for port in new_outputs if port.shape is None]
        if new_outputs and len(unshaped) == len(new_outputs):
            raise ValueError("its outputs have no shape rule")
        if self.program.errors:
            _, message = self.program.errors[0]
            raise ValueError(message)

        self._check_attr_limits()
        for statement in self.program.statements:
            self.begin_step(statement.context.description)
            self.body += self.emitter.emit_statement(statement)
        for position in range(len(spec.outputs)):
            shape = self.declare_output(position)
            self.set_output("set_shape", position, shape, self._format_output_order(position))
        if unshaped:
            names = join_words(unshaped, "and")
            warn(f"{names} has no shape rule, so InferShape gives an unknown rank")
        if positions := list_data_dependent_outputs(self.program):
            names = join_words((spec.outputs[position].name for position in positions), "and")
            warn(f"the shape of {names} depends on data, so InferShapeRange gives no upper bound")

    def _check_attr_limits(self) -> None:
        for position, attr in enumerate(self.spec.attrs):
            if attr.has_limits:
                self.begin_step(f"attr {attr.name!r} must be within its limits")
                limits = ", ".join(map(format_constant, (attr.min, attr.max, attr.choices)))
                value = self.declare_context_value("attr", position)
                self.body.append(f"check_limits({value}, {limits});")

    def _format_output_order(self, position: int) -> str:
        """Return the C++ `OutputOrder` of an output."""
        spec = self.spec
        input_position = spec.refs.get(position, 0)
        port = spec.inputs[input_position] if position in spec.refs else spec.outputs[position]
        order = _format_dim_order(port)
        if not spec.inputs or port.format or order == "DimOrder::unchanged":
            return f"{{{order}}}"
        source_order = _format_dim_order(spec.inputs[input_position])
        return f"{{{order}, find_input_axes(context, {input_position}, {source_order})}}"

    def render_definitions(self) -> list[str]:
        template_name = f"ApplyShapeRulesFor{self.spec.name}"
        call = [f"{template_name}(context, step);"]
        return [
            "template <typename Context>",
            f"static void {template_name}(Context* context, const char*& step)",
            "{",
            '    step = "reading the node";',
            *(f"    {line}" for line in self.render_body() or ["(void)context;"]),
            "}\n",
            *self.render_entry_point("InferShape", "run_rule", call),
            *self.render_entry_point("InferShapeRange", "run_range_rule", call),
        ]

    def render_registration(self) -> list[str]:
        calls = super().render_registration()
        calls.append(f".InferShapeRange(InferShapeRangeFor{self.spec.name})")
        for method, positions in (
            ("InputsDataDependency", sorted(self.value_inputs)),
            ("OutputShapeDependOnCompute", list_data_dependent_outputs(self.program)),
        ):
            if positions:
                calls.append(f".{method}({format_braced_list(map(str, positions))})")
        return calls


class _DtypeFunctionBuilder(_FunctionBuilder):
    ge_name = "InferDataType"

    def __init__(self, rules: _OpRules, warn: WarningCallback) -> None:
        super().__init__(rules)
        spec = self.spec
        if not spec.outputs:
            raise ValueError("it has no outputs")
        self._variable_names: dict[str, str | None] = {}
        self._ambiguous_outputs: list[str] = []
        tables = [spec.rows, *(target.rows for target in spec.targets)]
        are_rows_complete = bool(spec.rows) or all(tables[1:])
        all_rows = [row for rows in tables for row in rows] if are_rows_complete else []
        self._rows = list(dict.fromkeys(all_rows))
        dtypes = [self._emit_output_dtype(*output) for output in enumerate(spec.outputs)]
        open_outputs = [p.name for p, dtype in zip(spec.outputs, dtypes, strict=True) if not dtype]
        if not any(dtypes):
            raise ValueError(f"nothing fixes the dtype of {join_words(open_outputs)}")
        for position, dtype in enumerate(dtypes):
            if dtype:
                self.set_output("set_dtype", position, dtype)
        if open_outputs := open_outputs + self._ambiguous_outputs:
            names = join_words(open_outputs, "and")
            warn(f"where the inputs leave the dtype of {names} open, InferDataType does not set it")

    def _declare_input_dtype(self, port: Port) -> str:
        return self.declare_context_value("dtype", self.spec.inputs.index(port))

    def _emit_output_dtype(self, position: int, port: Port) -> str | None:
        if position in self.spec.refs:
            return self.declare_context_value("dtype", self.spec.refs[position])
        if isinstance(port.dtype, str) and (name := self._emit_type_variable(port.dtype)):
            return name
        if len(dtypes := self.spec.dtypes_of(port)) == 1:
            return format_string_literal(dtypes[0])
        return self._emit_row_lookup(position, port)

    def _emit_type_variable(self, name: str) -> str | None:
        """Return the C++ name of a type variable, or None if nothing determines its dtype."""
        if name not in self._variable_names:
            self._variable_names[name] = None  # Ends a cycle of defaults.
            variable = self.spec.get_type_variable(name)
            uses = [self._declare_input_dtype(p) for p in self.spec.inputs if p.dtype == name]
            sources = [*self._emit_derived_dtype(variable), *uses]
            if not sources and variable.default:  # In GE, a caller cannot request another dtype.
                sources = list(filter(None, [self._emit_type_variable(variable.default)]))
            if sources:
                cpp_name = self.declare_local(("type", self.spec.types.index(variable)), name)
                self._variable_names[name] = cpp_name
                unify = "common" if variable.per_tensor else "unify_dtypes"
                self.begin_step(f"{name} must be one dtype of those that it allows")
                self.body.append(f"{cpp_name} = {unify}(make_list({format_braced_list(sources)}));")
                if variable.dtypes != ALL_DTYPES:
                    limits = ", ".join(map(format_constant, (None, None, variable.dtypes)))
                    self.body += wrap_line(f"check_limits({cpp_name}, {limits});")
        return self._variable_names[name]

    def _emit_derived_dtype(self, variable: TypeVariable) -> Iterator[str]:
        if variable.attr is not None:
            position = [attr.name for attr in self.spec.attrs].index(variable.attr)
            yield f"convert_dtype_attr({self.declare_context_value('attr', position)})"
        elif variable.rule is not None:
            rule = self.program.type_rules[variable.rule].value
            for node in iter_subexpressions(rule):
                if isinstance(node, Variable) and node.role == "format":
                    raise ValueError(f"GE does not tell it the formats that {variable.rule} reads")
            yield self.emitter.emit_expression(rule)
        elif variable.promotes:
            names = map(self._emit_type_variable, variable.promotes)
            operands = [name or "make_unknown()" for name in names]
            yield f"promote_dtypes(make_list({format_braced_list(operands)}))"

    def _emit_row_lookup(self, position: int, output: Port) -> str | None:
        """Look the output's dtype up by those of the inputs, in the rows of all targets."""
        rows = [{cell.port: cell.dtype for cell in row} for row in self._rows]
        if not rows or not all(output.name in row for row in rows):
            return None
        key_ports = [port for port in self.spec.inputs if any(port.name in row for row in rows)]
        columns = [port.name for port in (*key_ports, output)]
        table = dict.fromkeys(tuple(row.get(column, "") for column in columns) for row in rows)
        key_count = len({row[:-1] for row in table})
        if key_ports and key_count == 1 and len(table) > 1:
            return None
        if key_count < len(table):
            self._ambiguous_outputs.append(output.name)
        key = f"make_list({format_braced_list(map(self._declare_input_dtype, key_ports))})"
        name = self.declare_output(position)
        self.begin_step(f"the input dtypes must match a row, which gives that of {output.name!r}")
        self.body += wrap_line(f"{name} = look_up_row({key}, {{")
        for row in table:
            self.body += wrap_line(f"    {format_braced_list(map(format_string_literal, row))},")
        self.body.append("});")
        return name
