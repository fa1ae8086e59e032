"""`from_torch`: an op function for an op that is registered with torch."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.util import find_spec
from sys import _getframe
from types import ModuleType
from typing import Any

from opreg.backends.torch import TORCH_MISSING_MESSAGE
from opreg.define.builder import build_spec
from opreg.define.decorator import get_caller_location
from opreg.define.located_data import RawDefinition
from opreg.define.python_reader import get_active_loader
from opreg.infer.importing import resolve_function
from opreg.interop.torch.function_schema import FunctionSchema, SchemaError, parse_schema
from opreg.interop.torch.translation import Translation, translate_schema
from opreg.model.signature import build_signature
from opreg.model.spec import OpSpec
from opreg.runtime.kernels import check_kernel_signature
from opreg.runtime.operator import Op, Operator
from opreg.runtime.registry import register_operator
from opreg.support.errors import (
    BackendError,
    CallError,
    DefinitionError,
    DefinitionWarning,
    Location,
    Problem,
)
from opreg.support.messages import join_words, truncate_repr


def from_torch(
    torch_op: object,
    reference: Callable[..., object] | str | Mapping[str, object] | None = None,
    *,
    definition: Op[..., Any] | Mapping[str, object] | None = None,
    contiguous: bool = False,
    alignment: int | None = None,
) -> Op[..., Any]:
    """Define an op from a torch op, which becomes its `torch` kernel and keeps its own autograd.

    The schema gives the ports, refs and attrs, and the fake gives the outputs' shapes and dtypes.

    Args:
        torch_op: An op or overload under `torch.ops`, or a `torch.library.custom_op`.
        reference: A function of the inputs, with the attrs as keywords. It receives NumPy arrays if
            its body uses the module `numpy`, and otherwise CPU tensors. To choose explicitly, pass
            `{"function": function, "arrays": "numpy"}`, or "torch".
        definition: What the schema cannot state: keys as in YAML, such as `inputs` and `require`,
            or an op with the same inputs, attrs and refs, such as one that extends the C++ source.
        contiguous: Whether the torch op needs contiguous inputs, as for `Op.kernel`.
        alignment: The alignment in bytes that it needs of its inputs, as for `Op.kernel`.

    Returns:
        The op function. Its dialect is the torch op's namespace, and it has the torch op's name.

    Raises:
        BackendError: torch is not installed.
        CallError: `torch_op` is not a torch op, or names several overloads and no default.
        DefinitionError: opreg cannot represent the schema, or another argument does not match it.
    """
    if not find_spec("torch"):
        raise BackendError(TORCH_MISSING_MESSAGE)
    location, overload = get_caller_location(1), _find_overload(torch_op)
    problems: list[Problem] = []
    schema, translation = _translate_overload(overload, location, problems)
    spec = _apply_definition(translation.spec, definition, reference, location, problems)
    modules = [*_find_defining_modules(schema), _getframe(1).f_globals.get("__name__", "")]
    operator: Operator[Any] = Operator(_add_torch_functions(spec, schema, translation, modules))
    if contiguous or alignment is not None:
        register_kernel = operator.kernel("torch", contiguous=contiguous, alignment=alignment)
        register_kernel(resolve_function(operator.spec.kernels["torch"], spec))
    _register_imported_op(operator, location, problems)
    return operator.call


def _register_imported_op(
    operator: Operator[Any], location: Location, problems: list[Problem]
) -> None:
    spec = operator.spec
    if callable(spec.reference):
        try:
            check_kernel_signature(spec.reference, operator.signature)
        except ValueError as error:
            raise DefinitionError(Problem(location, f"the reference {error}", spec.name)) from None
    if loader := get_active_loader(location.file):
        loader.problems += problems
        loader.add_operator(operator)
        return
    for problem in problems:
        warnings.warn(str(problem), DefinitionWarning, stacklevel=3)
    register_operator(operator)


def _find_overload(torch_op: Any) -> Any:
    from torch._ops import OpOverload, OpOverloadPacket

    torch_op = getattr(torch_op, "__dict__", {}).get("_opoverload", torch_op)
    if isinstance(torch_op, OpOverloadPacket):
        names = torch_op.overloads()  # type: ignore[no-untyped-call]
        if "default" not in names and len(names) != 1:
            raise CallError(f"from_torch: select an overload of {torch_op}: {join_words(names)}")
        return getattr(torch_op, "default" if "default" in names else names[0])
    if not isinstance(torch_op, OpOverload):
        raise CallError(
            "from_torch takes an op under torch.ops or a torch.library.custom_op, "
            f"got {truncate_repr(torch_op)}"
        )
    return torch_op


def _translate_overload(
    overload: Any, location: Location, problems: list[Problem]
) -> tuple[FunctionSchema, Translation]:
    try:
        schema = parse_schema(str(overload._schema))  # noqa: SLF001
    except SchemaError as error:
        raise DefinitionError(Problem(location, str(error), overload.name())) from None
    translation = translate_schema(schema, schema.namespace, location, problems)
    if translation is None:
        raise _make_definition_error(problems)
    for result in schema.returns:
        if result.base_type in ("str", "Device", "Dimname", "Layout", "MemoryFormat"):
            message = f"it returns {result.type_text}, which no torch tensor can hold"
            raise DefinitionError(Problem(location, message, schema.name))
    return schema, translation


def _make_definition_error(problems: list[Problem]) -> DefinitionError:
    return DefinitionError(*[problem for problem in problems if not problem.warning])


def _find_defining_modules(schema: FunctionSchema) -> list[str]:
    from torch._library.custom_ops import OPDEFS

    definition = OPDEFS.get(f"{schema.namespace}::{schema.name}")
    return [definition._init_fn.__module__] if definition else []  # noqa: SLF001


def _uses_numpy(function: object) -> bool:
    if not inspect.isfunction(function := inspect.unwrap(function)):  # type: ignore[arg-type]
        return type(function).__module__ == "numpy"
    variables = inspect.getclosurevars(function)
    modules = {
        value.__name__.partition(".")[0]
        for value in (*variables.globals.values(), *variables.nonlocals.values())
        if isinstance(value, ModuleType)
    }
    return "numpy" in modules and "torch" not in modules


def _apply_definition(
    base: OpSpec, definition: Any, reference: object, location: Location, problems: list[Problem]
) -> OpSpec:
    """Return the contract that `definition` and `reference` add to the schema's."""
    keys: dict[str, object] = {}
    if isinstance(definition, Mapping):
        keys |= definition
    elif definition is not None:
        if not isinstance(getattr(definition, "spec", None), OpSpec):
            actual = truncate_repr(definition)
            raise CallError(f"from_torch: definition must be an op or a mapping, got {actual}")
        _check_same_signature(base, definition.spec)
    if callable(reference):
        reference = {
            "function": reference,
            "arrays": "numpy" if _uses_numpy(reference) else "torch",
        }
    if reference is not None:
        keys["reference"] = reference
    spec = build_spec(RawDefinition(base.dialect, base.name, keys, location), problems, {}, [base])
    if spec is None:
        raise _make_definition_error(problems)
    if definition is None or isinstance(definition, Mapping):
        return spec
    own: OpSpec = definition.spec
    own = replace(own, backward=definition.operator.registered_backward or own.backward)
    if spec.reference:
        return replace(own, reference=spec.reference, reference_arrays=spec.reference_arrays)
    return own


def _list_fresh_outputs(spec: OpSpec) -> list[str]:
    return [port.name for index, port in enumerate(spec.outputs) if index not in spec.refs]


def _check_same_signature(schema_spec: OpSpec, spec: OpSpec) -> None:
    def describe_signature(spec: OpSpec) -> dict[str, object]:
        return {
            "inputs": sorted(port.name for port in spec.inputs),
            "attrs": sorted(attr.name for attr in spec.attrs),
            "refs": sorted(spec.outputs[index].name for index in spec.refs),
            "number of other outputs": len(_list_fresh_outputs(spec)),
        }

    expected = describe_signature(schema_spec)
    for label, actual in describe_signature(spec).items():
        if actual != expected[label]:
            message = f"the definition has {label} {actual}, but the schema has {expected[label]}"
            raise DefinitionError(Problem(spec.location, message, spec.name))


def _add_torch_functions(
    spec: OpSpec, schema: FunctionSchema, translation: Translation, modules: list[str]
) -> OpSpec:
    """Make the torch op the kernel, and its fake the `infer` function if no rule replaces it."""
    from opreg.interop.torch.fake_inference import FakeInference, has_fake
    from opreg.interop.torch.live_op import TorchOpKernel

    outputs = _list_fresh_outputs(spec)
    new_names = dict(zip(_list_fresh_outputs(translation.spec), outputs, strict=True))
    return_ports = [new_names.get(name, name) for name in translation.return_ports]
    kernel = TorchOpKernel(schema, spec, return_ports, modules)
    spec = replace(spec, kernels={**spec.kernels, "torch": kernel})
    signature = build_signature(spec)
    lacks_shapes = any(port.shape is None for port in spec.outputs if port.name in outputs)
    is_open = lacks_shapes or signature.dtype_keywords or signature.count_keywords
    if is_open and not spec.infer and has_fake(kernel):
        return replace(spec, infer=FakeInference(kernel))
    return spec
