"""The parameters of an op function: their defaults, and the binding of arguments to them."""

import inspect
from collections.abc import Mapping, Sequence

from opreg.model.signature import Signature, is_omittable
from opreg.model.spec import OpSpec
from opreg.runtime.inputs import MISSING, make_unexpected_argument_error
from opreg.support.errors import SignatureError


class ParameterList:
    """The inputs of one op, and then its keywords."""

    def __init__(self, spec: OpSpec, signature: Signature) -> None:
        self._op_name = spec.name
        self._signature = signature
        self.defaults: dict[str, object] = {}
        """The default of every parameter, or MISSING."""
        for name, port in zip(signature.inputs, spec.inputs, strict=True):
            omitted_value = () if port.kind == "dynamic" else None
            self.defaults[name] = omitted_value if is_omittable(port) else MISSING
        for name, attr in signature.keywords.items():
            self.defaults[name] = MISSING if attr.required else attr.default

    def make_python_signature(self) -> inspect.Signature:
        parameter, signature = inspect.Parameter, self._signature
        parameters = []
        for index, (name, default) in enumerate(self.defaults.items()):
            is_input = index < len(signature.inputs)
            if default is MISSING or (is_input and index < signature.first_omittable_index):
                default = parameter.empty
            kind = parameter.POSITIONAL_OR_KEYWORD if is_input else parameter.KEYWORD_ONLY
            parameters.append(parameter(name, kind, default=default))
        return inspect.Signature(parameters)

    def bind_arguments(
        self, inputs: Sequence[object], attrs: Mapping[str, object]
    ) -> tuple[list[object], list[object]]:
        """Return the value of each input and of each keyword, with defaults filled in."""
        names = self._signature.inputs
        unknown_names = [name for name in attrs if name not in self.defaults]
        if unknown_names or len(inputs) > len(names):
            raise make_unexpected_argument_error(
                self._op_name, self._signature, inputs[len(names) :], unknown_names
            )
        positional = dict(zip(names, inputs, strict=False))
        for name in positional.keys() & attrs:
            raise SignatureError(f"{self._op_name}: input {name!r} is given twice")
        arguments = list({**self.defaults, **positional, **attrs}.values())
        return arguments[: len(names)], arguments[len(names) :]

    def fill_defaults(self, arguments: Sequence[object]) -> list[object]:
        """Replace each MISSING among the inputs and keywords by its default."""
        pairs = zip(arguments, self.defaults.values(), strict=True)
        return [default if argument is MISSING else argument for argument, default in pairs]
