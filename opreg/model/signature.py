"""The Python parameters of an op function."""

from typing import NamedTuple

from opreg.model.attrs import Attr
from opreg.model.names import make_unique_name, to_python_name
from opreg.model.spec import OpSpec, Port


class Signature(NamedTuple):
    """Inputs are positional or keyword parameters; all others are keyword-only."""

    inputs: tuple[str, ...]
    keywords: dict[str, Attr]
    """The attrs, then the regions, then the keywords for output types, counts and dtypes."""
    kernel_keyword_count: int
    """The number of leading keywords that every kernel receives."""
    first_omittable_index: int
    """The index of the first input from which all may be omitted."""
    dtype_keywords: dict[int, str]
    """For each output whose dtype the inputs may not determine, the keyword that selects it."""
    count_keywords: dict[int, str]
    """For each dynamic output with no count rule, the keyword that gives its length."""
    type_keywords: dict[int, str]
    """For each declared output, the keyword that specifies its type."""


def build_signature(spec: OpSpec) -> Signature:
    """Return the Python signature of `spec`."""
    inputs = tuple([to_python_name(port.name) for port in spec.inputs])
    keywords: dict[str, Attr] = {}
    used_names = set(inputs)

    def add_keyword(attr: Attr) -> str:
        name = make_unique_name(to_python_name(attr.name), used_names)
        used_names.add(name)
        keywords[name] = attr
        return name

    for attr in spec.attrs:
        add_keyword(attr)
    for region in spec.regions:
        add_keyword(Attr(region.name, "list[graph]" if region.kind == "dynamic" else "graph"))
    type_keywords = {}
    for index, port in enumerate(spec.outputs):
        if port.declared:
            is_inferable = "constant" in spec.traits or not _may_have_free_dtype(spec, port)
            kind = "list[type]" if port.kind == "dynamic" else "type"
            doc = f"The type of {port.name}."
            type_keywords[index] = add_keyword(
                Attr(f"{port.name}_type", kind, not is_inferable, doc=doc)
            )
    kernel_keyword_count = len(keywords)

    refs = spec.refs
    dtype_keywords, count_keywords = {}, {}
    for index, port in enumerate(spec.outputs):
        if index in refs or port.declared or (spec.regions and is_yielded(spec, port)):
            continue
        if port.kind == "dynamic" and port.count is None and spec.infer is None:
            doc = f"How many tensors {port.name} has."
            count_keywords[index] = add_keyword(Attr(f"{port.name}_count", "int", min=0, doc=doc))
        if _may_have_free_dtype(spec, port) and not spec.has_inferred_dtypes:
            doc = f"The dtype of {port.name}, where the inputs leave it open."
            dtype_keywords[index] = add_keyword(Attr(f"{port.name}_dtype", "dtype", False, doc=doc))

    first_omittable_index = len(inputs)
    while first_omittable_index and is_omittable(spec.inputs[first_omittable_index - 1]):
        first_omittable_index -= 1
    return Signature(
        inputs,
        keywords,
        kernel_keyword_count,
        first_omittable_index,
        dtype_keywords,
        count_keywords,
        type_keywords,
    )


def is_omittable(port: Port) -> bool:
    """Return whether an input has a default: None if optional, or an empty list of scalars."""
    return port.kind == "optional" or (port.kind == "dynamic" and port.holds != "tensor")


def is_yielded(spec: OpSpec, output: Port) -> bool:
    """Return whether `output` receives the results of a region."""
    return any(region.results == output.name for region in spec.regions)


def _may_have_free_dtype(spec: OpSpec, output: Port) -> bool:
    if not isinstance(output.dtype, str):
        return len(output.dtype) > 1
    if any(port.dtype == output.dtype and port.kind != "optional" for port in spec.inputs):
        return False
    variable = spec.get_type_variable(output.dtype)
    return len(variable.dtypes) > 1 and not (variable.promotes or variable.attr or variable.rule)
