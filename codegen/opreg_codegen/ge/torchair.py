"""Writes the converters that turn each torch op into its GE op in torchair's graph mode."""

from collections.abc import Iterator, Sequence
from itertools import product

from opreg.define.output import MARK, Output, by_file
from opreg.interop.torch.schema import get_integer_type, make_overloads, needs_functional_form
from opreg.model.attrs import Attr, parse_attr_type
from opreg.model.dtypes import DTYPES
from opreg.model.names import to_function_name, to_python_name
from opreg.model.signature import build_signature
from opreg.model.spec import OpSpec
from opreg_codegen.ge.spellings import SPELLING_BY_ATTR_TYPE, TOKEN_BY_DTYPE
from opreg_codegen.ge.writer.interface import convert_to_ge_spec, is_required
from opreg_codegen.python import assign_op_names
from opreg_codegen.torch import writer as torch

_BUILDERS = {"String": "Str", "Type": "DataType"}
# Parameters have the names of the op's inputs and attrs, none of which starts with "__".
_PREAMBLE = '''# {mark}
# fmt: off
# ruff: noqa
"""Importing this lets torchair compile the ops of the dialect {dialect}."""

from builtins import float as __float, getattr as __getattr, len as __len

import torch as __torch
import torchair as __torchair
from torch._higher_order_ops.effects import with_effects as __with_effects

if __package__:  # It registers the torch ops.
    from . import {module}
else:
    import {module}

__ge = __torchair.ge
__DTYPES = {dtypes}
# torchair has one converter for with_effects, so the modules of all dialects share this table.
__CONVERTERS = vars(__with_effects).setdefault("opreg_converters", {{}})


def __register_converter(name, overload):
    op = __getattr(__getattr(__torch.ops, {dialect!r}), name)
    target = __getattr(op, overload)

    def register(converter):
        __CONVERTERS[target] = converter
        return __torchair.register_fx_node_ge_converter(target)(converter)

    return register


@__torchair.register_fx_node_ge_converter(__with_effects)
def __convert_with_effects(token, target, *inputs, meta_outputs=None, **attrs):
    """Convert the node that orders an op with an effect. Its token becomes control edges."""
    if target not in __CONVERTERS:
        raise NotImplementedError(f"{{target}} has an effect, and no converter that orders it")
    outputs = meta_outputs[1] if __len(meta_outputs) == 2 else meta_outputs[1:]
    inputs = [__copy(argument, [token]) for argument in inputs]
    results = __CONVERTERS[target](*inputs, **attrs, meta_outputs=outputs)
    groups = [results] if __len(meta_outputs) == 2 else results
    tensors = [t for g in groups for t in (g if isinstance(g, (list, tuple)) else [g])]
    return (__ge.Clone(token, dependencies=[t for t in tensors if t is not None]), *groups)


def __dtype(dtype):
    """Return GE's code for a torch or opreg dtype."""
    return __DTYPES[str(dtype).removeprefix("torch.").removesuffix("_x2")]


def __constant(integers, dtype):
    is_ready = integers is None or isinstance(integers, __ge.Tensor)
    return integers if is_ready else __ge.Const(integers, dtype=dtype)


def __copy(value, dependencies=()):
    if isinstance(value, (list, tuple)):
        return [__copy(item, dependencies) for item in value]
    is_tensor = isinstance(value, __ge.Tensor)
    return __ge.Clone(value, dependencies=list(dependencies)) if is_tensor else value


def __require_attr(value, name):
    if value is None:
        raise ValueError(f"attr {{name}} cannot be None in GE")
    return value
'''


def write(specs: Sequence[OpSpec], output: Output) -> None:
    torch.write(specs, output)
    dtypes = {name: dtype.code for name, dtype in DTYPES.items() if dtype.kind != "opaque"}
    for file_name, ops in by_file(specs, "_torchair.py").items():
        dialect = ops[0].dialect
        module = f"{to_python_name(dialect)}_torch"
        parts = [_PREAMBLE.format(mark=MARK, dialect=dialect, module=module, dtypes=dtypes)]
        for spec, names in zip(ops, assign_op_names(ops), strict=True):
            notes: list[str] = []
            try:
                parts.append("\n".join(_emit_converter(spec, names.function, notes)) + "\n")
            except ValueError as error:
                notes = [f"it gets no converter: {error}"]
            output.warn(spec, *notes)
        output.files[file_name] = "\n\n".join(parts)


def _emit_converter(spec: OpSpec, name: str, notes: list[str]) -> Iterator[str]:
    view, signature = convert_to_ge_spec(spec, lambda _: None), build_signature(spec)
    # torch traces the functional form of such an op, which returns new values for its refs.
    is_functional = needs_functional_form(spec)
    overload = _select_overload(spec, view, is_functional, notes)
    if spec.effect and not spec.outputs:
        raise ValueError("torchair drops a node that has an effect and no output; give it a ref")
    meta = "meta_outputs"
    if meta in (*signature.inputs, *signature.keywords):
        raise ValueError(f"torchair keeps the name {meta} for itself")
    inputs = [
        f"{parameter}=None" if index >= signature.first_omittable_index else parameter
        for index, parameter in enumerate(signature.inputs)
    ]
    keywords = [
        keyword if attr.required else f"{keyword}=None"
        for keyword, attr in signature.keywords.items()
    ]
    torch_name = to_function_name(spec.name) + ("__pure" if is_functional else "")
    yield f"@__register_converter({torch_name!r}, {overload!r})"
    yield f"def convert_{name}({', '.join([*inputs, '*', *keywords, f'{meta}=None'])}):"

    returned = [
        index for index in range(len(spec.outputs)) if is_functional or index not in spec.refs
    ]
    yield f"    __results = __ge.custom_op(\n        {spec.name!r},\n        inputs={{"
    for index, (argument, port) in enumerate(zip(signature.inputs, spec.inputs, strict=True)):
        if get_integer_type(spec, port):
            dtypes = spec.dtypes_of(port)
            token = TOKEN_BY_DTYPE["int64" if "int64" in dtypes else dtypes[-1]]
            argument = f"__constant({argument}, __ge.DataType.{token})"
        elif is_functional and index in spec.refs.values():
            argument = f"__copy({argument})"
        yield f"            {port.name!r}: {argument},"
    yield "        },\n        attrs={"
    for argument, attr in zip(signature.keywords, view.attrs, strict=False):
        yield f"            {attr.name!r}: {_emit_attr(argument, attr)},"
    yield "        },\n        outputs=["
    for index, port in enumerate(spec.outputs):
        count = _emit_output_count(spec, index, returned) if port.kind == "dynamic" else None
        yield f"            ({port.name!r}, {count})," if count else f"            {port.name!r},"
    yield "        ],\n    )"
    if len(returned) == len(spec.outputs):
        yield "    return __results"
    else:  # torch does not return refs.
        yield f"    return {', '.join(f'__results[{index}]' for index in returned) or None}"
    for keyword in signature.dtype_keywords.values():
        notes.append(f"GE has no attr for {keyword}; its InferDataType must pick the dtype")


def _select_overload(spec: OpSpec, view: OpSpec, is_functional: bool, notes: list[str]) -> str:
    """Return the name of the torch overload whose attr types are those of the GE op."""
    overloads = make_overloads(spec, build_signature(spec), is_functional)
    members = [
        [str(part) for part in attr_type.parts if part.name != "None"]
        if (attr_type := parse_attr_type(attr.type)).name == "union"
        else [declared.type]
        for attr, declared in zip(spec.attrs, view.attrs, strict=True)
    ]
    if overloads[1:]:
        types = [
            f"{attr.name} as {attr.type}"
            for attr, alternatives in zip(view.attrs, members, strict=True)
            if alternatives[1:]
        ]
        notes.append(f"GE has no unions, so only calls with {' and '.join(types)} are converted")
    selected_index = list(product(*members)).index(tuple(attr.type for attr in view.attrs))
    return overloads[selected_index].name or "default"


def _emit_attr(argument: str, attr: Attr) -> str:
    spelling = SPELLING_BY_ATTR_TYPE[attr.type]
    if is_required(attr):
        value = f"__require_attr({argument}, {attr.name!r})"
    else:
        value = f"{_emit_literal(attr.default)} if {argument} is None else {argument}"
    if attr.type == "dtype":
        value = f"__dtype({value})"
    elif attr.type == "list[dtype]":
        value = f"[__dtype(__item) for __item in ({value})]"
    head, _, element = spelling.rpartition("List")
    builder = f"{head}{'List' * (element != spelling)}{_BUILDERS.get(element, element)}"
    return f"__ge.attr.{builder}({value})"


def _emit_literal(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_emit_literal, value))}]"
    return f"__float({text!r})" if (text := repr(value)) in ("inf", "-inf", "nan") else text


def _emit_output_count(spec: OpSpec, index: int, returned: list[int]) -> str:
    signature = build_signature(spec)
    if index in spec.refs:
        return f"__len({signature.inputs[spec.refs[index]]})"
    if index in signature.count_keywords:
        return signature.count_keywords[index]
    if spec.refs and len(returned) < len(spec.outputs):
        raise ValueError(
            f"torchair does not tell it how many tensors {spec.outputs[index].name} has"
        )
    return f"__len(meta_outputs{f'[{returned.index(index)}]' * (len(returned) > 1)})"
