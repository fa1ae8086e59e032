"""Type inference for calls and graph nodes: input types and attrs to output types, or CallError."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from math import prod
from typing import Any

from opreg.infer.importing import resolve_function
from opreg.infer.rules.operators import RULE_FAILURES, ConstraintError, unify_shapes
from opreg.infer.selection import Argument, OutputTypeSelection, Selector, get_rule_context
from opreg.infer.shapes import ShapeRule
from opreg.infer.source_functions import InferRequest, SourceFunction, load_source_function
from opreg.infer.validity import ElementBounds
from opreg.model.dims import UNKNOWN
from opreg.model.limits import MAX_LIST_LENGTH
from opreg.model.signature import Signature
from opreg.model.spec import OpSpec, TensorValue
from opreg.model.tensor_type import TensorType, format_shape
from opreg.numerics.cast import make_array
from opreg.numerics.storage import NDArray
from opreg.support.arguments import flatten_argument, unpack_results
from opreg.support.errors import CallError, DefinitionError, Problem
from opreg.support.messages import format_count, format_unknown_name, truncate_repr

type RuleValues = tuple[Any, ...]
"""Shapes or element values, one entry per port. See Note [rule values]."""


class Checker:
    """The contract of one op on one target.

    A check has two stages, so that callers can cache the first: `ResolvedCall` holds everything
    that follows from dtypes, formats and attrs, and its `infer_shapes` does the rest.
    """

    def __init__(self, spec: OpSpec, signature: Signature, target: str | None = None) -> None:
        targets = {candidate.name: candidate for candidate in spec.targets}
        if target is not None and targets and target not in targets:
            raise CallError(f"{spec.name}: {format_unknown_name('target', target, targets)}")
        self.spec = spec
        self.signature = signature
        self.target = target
        self.is_plain = spec.is_plain
        self.title = f"{spec.name} on {target}" if target else spec.name
        self.rule = ShapeRule(spec, signature, target)
        self.selector = Selector(spec, signature, targets.get(target or ""))

    def make_call_error(self, reason: object) -> CallError:
        """Make the CallError for an invalid call, prefixed with the op and target."""
        return CallError(f"{self.title}: {reason}")

    def check_keywords(self, values: Sequence[object]) -> dict[str, Any]:
        """Validate and normalize the value of every keyword, in the signature's order."""
        keywords = {}
        for (name, attr), value in zip(self.signature.keywords.items(), values, strict=True):
            try:
                keywords[name] = attr.validate_value(
                    make_default_array(value) if type(value) is TensorValue else value
                )
            except ValueError as error:
                raise self.make_call_error(f"attr {attr.name!r} {error}") from None
        return keywords

    def infer(self, inputs: Sequence[Argument], keywords: Sequence[object]) -> list[Argument]:
        """Return the type of each output."""
        return ResolvedCall(self, inputs, keywords).infer_types(inputs)

    @cached_property
    def source_function(self) -> SourceFunction | None:
        """The `infer` function, if it is in another language."""
        return load_source_function(self.spec)

    @cached_property
    def infer_function(self) -> Callable[..., object] | SourceFunction | None:
        """The function that the definition names under `infer`."""
        if not self.spec.infer:
            return None
        return self.source_function or resolve_function(self.spec.infer, self.spec)


class ResolvedCall:
    """A call whose attrs, dtypes and formats have been checked."""

    def __init__(
        self, checker: Checker, inputs: Sequence[Argument], keyword_values: Sequence[object]
    ) -> None:
        self.checker = checker
        self.keywords = checker.check_keywords(keyword_values)
        try:
            self.output_selections = checker.selector.select_output_types(inputs, self.keywords)
        except ValueError as error:
            raise checker.make_call_error(error) from None
        if checker.spec.has_inferred_dtypes:
            self._narrow_output_dtypes(inputs)
        self._inputs = inputs
        self.rule_context = get_rule_context(inputs, self.keywords)
        self._run_rule = checker.rule.run
        self._needs_refinement = checker.spec.infer is not None or checker.signature.type_keywords

    def infer_shapes(self, rule_arguments: RuleValues) -> RuleValues:
        """Return the shape of each output, from the result of `get_rule_arguments`."""
        try:
            shapes: RuleValues = self._run_rule(*self.rule_context, *rule_arguments)
        except RULE_FAILURES:
            if source := self.checker.source_function:
                # If it rejects the call too, its error has a location and the vendor's message.
                unknown_shapes = (UNKNOWN,) * len(self.output_selections)
                self._apply_infer_function(source, rule_arguments, unknown_shapes)
            reason = self.checker.rule.describe_violation(*self.rule_context, *rule_arguments)
            raise self.checker.make_call_error(reason) from None
        if not self._needs_refinement:
            return shapes
        if function := self.checker.infer_function:
            shapes = self._apply_infer_function(function, rule_arguments, shapes)
        return self._apply_declared_types(shapes)

    def infer_types(self, inputs: Sequence[Argument]) -> list[Argument]:
        """Return the type of each output, for inputs of the dtypes and formats of this call."""
        return self.make_output_types(
            self.infer_shapes(get_rule_arguments(self.checker.spec, inputs))
        )

    def compute_element_bounds(
        self, rule_arguments: RuleValues
    ) -> tuple[list[ElementBounds] | None, ...]:
        """Return, for each input that has `valid`, the element bounds of each of its tensors."""
        compute_bounds = self.checker.rule.compute_element_bounds
        try:
            bounds: tuple[list[ElementBounds] | None, ...] = compute_bounds(
                *self.rule_context, *rule_arguments
            )
        except RULE_FAILURES as error:
            raise self.checker.make_call_error(
                f"cannot evaluate a bound of 'valid': {error}"
            ) from None
        return bounds

    def make_output_types(self, shapes: Sequence[Any]) -> list[Argument]:
        """Combine the output `shapes` with the selected dtypes and formats."""
        checker = self.checker
        types: list[Argument] = []
        for port, selection, shape in zip(
            checker.spec.outputs, self.output_selections, shapes, strict=True
        ):
            if port.kind != "dynamic":
                types.append(None if shape is None else _make_tensor_type(selection, 0, shape))
                continue
            if shape is UNKNOWN:
                raise checker.make_call_error(f"cannot tell yet how many tensors {port.name!r} has")
            if selection.per_tensor is not None and len(selection.per_tensor) != len(shape):
                expected = format_count(len(selection.per_tensor), "tensor")
                raise checker.make_call_error(
                    f"{port.name!r} must have {expected}, not {len(shape)}"
                )
            types.append(tuple([_make_tensor_type(selection, *item) for item in enumerate(shape)]))
        return types

    def _narrow_output_dtypes(self, inputs: Sequence[Argument]) -> None:
        """Select each open dtype with the `infer_dtypes` method of the op's `infer` function."""
        selections = self.output_selections = list(self.output_selections)
        if all(len(selection.dtypes) == 1 or selection.per_tensor for selection in selections):
            return
        try:
            dtypes = self.checker.infer_function.infer_dtypes(inputs, self.keywords)  # type: ignore[union-attr]
        except CallError as error:
            raise self.checker.make_call_error(error) from error
        for index, dtype in enumerate(dtypes):
            if dtype in selections[index].dtypes:
                selections[index] = selections[index]._replace(dtypes=(dtype,))

    def _apply_declared_types(self, inferred_shapes: RuleValues) -> RuleValues:
        shapes = list(inferred_shapes)
        for index, keyword in self.checker.signature.type_keywords.items():
            if (declared := self.keywords[keyword]) is not None:
                try:
                    shapes[index] = unify_shapes(shapes[index], _get_rule_shape(declared))
                except ConstraintError:
                    raise self.checker.make_call_error(
                        f"output {self.checker.spec.outputs[index].name!r} must have shape "
                        f"{format_shape(shapes[index])}, but is declared as {declared}"
                    ) from None
        return tuple(shapes)

    def _apply_infer_function(
        self,
        function: Callable[..., object] | SourceFunction,
        rule_arguments: RuleValues,
        rule_shapes: RuleValues,
    ) -> RuleValues:
        """Refine `rule_shapes` with the op's `infer` function, if enough is known to call it."""
        checker, ports = self.checker, self.checker.spec.inputs
        values = iter(rule_arguments[len(ports) :])
        inputs = [
            _replace_shape(argument, shape, next(values) if port.values else UNKNOWN)
            for port, argument, shape in zip(ports, self._inputs, rule_arguments, strict=False)
        ]
        tensors = [
            (port, tensor)
            for port, argument in zip(ports, inputs, strict=True)
            for tensor in flatten_argument(argument)
        ]
        if not isinstance(function, SourceFunction) and any(
            t.shape is None or (port.values and t.values is None) for port, t in tensors
        ):
            return rule_shapes
        attrs = list(self.keywords.items())[: checker.signature.kernel_keyword_count]
        try:
            if isinstance(function, SourceFunction):
                shapes = function.infer_shapes(self._make_request(inputs, dict(attrs), rule_shapes))
                result = shapes[0] if len(shapes) == 1 else shapes or None
            else:
                result = function(*inputs, **dict(attrs))
        except (CallError, ValueError, IndexError) as error:
            raise checker.make_call_error(error) from error
        except Exception as error:
            if isinstance(error, TypeError) and not all(t.is_static for _, t in tensors):
                return rule_shapes  # The function used a size that is not known yet.
            raise self._make_function_error(f"raised {type(error).__name__}: {error}") from error
        try:
            return self._merge_function_result(result, rule_shapes)
        except ConstraintError:
            reason = "which its shape rule contradicts"
        except (CallError, TypeError, ValueError):
            reason = "not one shape for each output"
        raise self._make_function_error(f"returned {truncate_repr(result)}, {reason}")

    def _make_request(
        self, inputs: list[Any], attrs: dict[str, object], rule_shapes: RuleValues
    ) -> InferRequest:
        outputs = [
            _make_tensor_type(s._replace(per_tensor=None), 0, UNKNOWN)
            for s in self.output_selections
        ]
        counts = [len(shape) if isinstance(shape, tuple) else None for shape in rule_shapes]
        return InferRequest(inputs, attrs, outputs, counts, self.checker.target)

    def _merge_function_result(self, result: object, rule_shapes: RuleValues) -> RuleValues:
        ports = self.checker.spec.outputs
        merged = []
        results = [None] * len(ports) if result is None else unpack_results(ports, result)
        outputs = zip(ports, self.output_selections, results, rule_shapes, strict=True)
        for port, selection, port_result, rule_shape in outputs:
            if port.kind != "dynamic":
                shape = _convert_function_result(port_result, selection)
            elif port_result is None:
                shape = UNKNOWN
            else:
                shape = tuple([_convert_function_result(item, selection) for item in port_result])
            merged.append(None if rule_shape is None else unify_shapes(rule_shape, shape))
        return tuple(merged)

    def _make_function_error(self, behavior: str) -> DefinitionError:
        spec = self.checker.spec
        return DefinitionError(Problem(spec.location, f"the infer function {behavior}", spec.name))


def get_rule_arguments(spec: OpSpec, inputs: Sequence[Argument]) -> RuleValues:
    """Return the shape of each input, then the elements of those that have `values: true`."""
    pairs = zip(spec.inputs, inputs, strict=True)
    values = [_get_rule_values(argument) for port, argument in pairs if port.values]
    return (*map(_get_rule_shape, inputs), *values)


def make_default_array(default: TensorValue) -> NDArray:
    """Make the read-only array for the default of a tensor attr."""
    array = make_array(default.data, default.dtype).reshape(default.shape)
    array.flags.writeable = False  # Every call shares it.
    return array


def _convert_function_result(result: Any, selection: OutputTypeSelection) -> object:
    """Return the rule shape of a shape or TensorType that an `infer` function returned."""
    if not isinstance(result, TensorType):
        result = TensorType(None, result)
    if result.dtype not in (None, *selection.dtypes):
        raise ConstraintError
    return _get_rule_shape(result)


def _get_rule_shape(argument: Argument) -> object:
    """Return the shape of `argument` with UNKNOWN, not None, for an unknown dim or rank."""
    if not isinstance(argument, TensorType):
        return argument and tuple(map(_get_rule_shape, argument))
    shape = argument.shape
    if shape is None:
        return UNKNOWN
    return tuple([UNKNOWN if dim is None else dim for dim in shape]) if None in shape else shape


def _get_rule_values(argument: Argument) -> object:
    if not isinstance(argument, TensorType):
        return UNKNOWN
    if argument.values is not None:
        return argument.values
    sizes: Any = argument.shape
    if argument.is_static and prod(sizes) <= MAX_LIST_LENGTH:
        return (UNKNOWN,) * prod(sizes)  # The element count alone often determines a rank.
    return UNKNOWN


def _to_public_shape(shape: Any) -> Any:
    """Invert `_get_rule_shape`."""
    if shape is UNKNOWN:
        return None
    return tuple([None if dim is UNKNOWN else dim for dim in shape]) if UNKNOWN in shape else shape


def _make_tensor_type(
    selection: OutputTypeSelection, tensor_index: int, shape: object
) -> TensorType:
    dtypes = selection.get_tensor_dtypes(tensor_index)
    dtype = dtypes[0] if len(dtypes) == 1 else None
    return TensorType.create_unchecked(dtype, _to_public_shape(shape), selection.format)


def _replace_shape(argument: Argument, shape: Any, values: Any) -> object:
    """Return the type of `argument` with the rule shape and values of another call."""
    if isinstance(argument, tuple):
        return tuple([_replace_shape(*pair, UNKNOWN) for pair in zip(argument, shape, strict=True)])
    if argument is None:
        return None
    values = None if values is UNKNOWN or UNKNOWN in values else values
    if type(argument) is TensorType and shape is argument.shape and values is argument.values:
        return argument
    return TensorType.create_unchecked(
        argument.dtype, _to_public_shape(shape), argument.format, values
    )
