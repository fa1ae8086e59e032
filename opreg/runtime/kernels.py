"""Finds kernels, checks their signatures, and marks their properties."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter

from opreg.device.backend import Backend, Kernel
from opreg.infer.checker import Checker
from opreg.model.signature import Signature
from opreg.support.errors import BackendError
from opreg.support.messages import join_words, truncate_repr

OUTPUT_TYPES = "output_types"
"""The name of the kernel parameter that receives the inferred output types."""

INPUT_FORMATS = "input_formats"
"""The name of the kernel parameter that receives the formats of the caller's inputs."""

INPUT_TYPES = "input_types"
"""The name of the kernel parameter that receives the dtypes and formats of the caller's inputs."""

_POSITIONAL_KINDS = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_KEYWORD_KINDS = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_VARIADIC_KINDS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def checks_values[Function: Kernel](kernel: Function) -> Function:
    """Mark a kernel that itself raises CallError for elements that are not `valid`.

    opreg then skips its own check, which copies the input to the host.

    Args:
        kernel: The kernel or reference.

    Returns:
        `kernel` itself.
    """
    kernel.checks_values = True  # type: ignore[attr-defined]
    return kernel


def non_differentiable[Function: Kernel](*port_names: str) -> Callable[[Function], Function]:
    """Mark the ports through which no gradient flows, on a backward or a torch kernel.

    opreg raises in the backward pass if a backward, or a kernel's autograd graph, omits an input or
    output. For these ports that is correct, as for an input of which only the shape is used.

    Args:
        *port_names: Names of inputs and outputs, as the op declares them.

    Returns:
        A decorator that marks the function and returns it.

    Raises:
        BackendError: A name is not a string.
    """
    for name in port_names:
        if not isinstance(name, str):
            raise BackendError(f"non_differentiable takes port names, got {truncate_repr(name)}")

    def mark_kernel(kernel: Function) -> Function:
        kernel.non_differentiable = frozenset(port_names)  # type: ignore[attr-defined]
        return kernel

    return mark_kernel


def find_kernel(
    checker: Checker, registered_kernels: Mapping[str, Kernel], backend: Backend
) -> Kernel | None:
    """Return the op's kernel on `backend`. One from `op.kernel` has priority."""
    return registered_kernels.get(backend.name) or backend.kernel(checker.spec)


def check_kernel_signature(kernel: Kernel, signature: Signature) -> list[str]:
    """Check that `kernel` fits `signature`, and return the optional keywords that it takes.

    Raises:
        ValueError: It does not fit. The message continues "the kernel ...".
    """
    if not callable(kernel):
        raise ValueError(f"is a {type(kernel).__name__}, not a function")
    try:
        parameters = inspect.signature(kernel).parameters
    except (TypeError, ValueError):
        return []  # A compiled function may have no signature.
    keywords = list(signature.keywords)
    required = keywords[: signature.kernel_keyword_count]
    optional = keywords[signature.kernel_keyword_count :]
    optional += {OUTPUT_TYPES, INPUT_FORMATS, INPUT_TYPES}.difference(signature.inputs, keywords)

    input_names = []
    for name, parameter in list(parameters.items())[: len(signature.inputs)]:
        if parameter.kind not in _POSITIONAL_KINDS or name in required or name in optional:
            break
        input_names.append(name)
    keyword_names = [
        name
        for name, parameter in parameters.items()
        if name in required + optional and parameter.kind in _KEYWORD_KINDS
    ]
    if errors := _find_mismatches(parameters, signature, input_names, keyword_names):
        expected = ", ".join([*signature.inputs, *(["*", *required] if required else [])])
        raise ValueError(f"{join_words(errors, 'and')}; its parameters should be ({expected})")
    return [name for name in optional if name in keyword_names]


def _find_mismatches(
    parameters: Mapping[str, Parameter],
    signature: Signature,
    input_names: Sequence[str],
    keyword_names: Sequence[str],
) -> list[str]:
    """Describe what is wrong, given the parameters that receive inputs and keywords."""
    kinds = {parameter.kind for parameter in parameters.values()}
    missing = []
    if Parameter.VAR_POSITIONAL not in kinds:
        missing += [f"input {name!r}" for name in signature.inputs[len(input_names) :]]
    if Parameter.VAR_KEYWORD not in kinds:
        required = list(signature.keywords)[: signature.kernel_keyword_count]
        missing += [f"attr {name!r}" for name in required if name not in keyword_names]
    errors = [f"does not take {join_words(missing, 'and')}"] if missing else []
    for name, expected in zip(input_names, signature.inputs, strict=False):
        if name != expected and name in signature.inputs:
            errors.append(f"has {name!r} where {expected!r} is passed")
    for name, parameter in parameters.items():
        is_required = parameter.default is Parameter.empty and parameter.kind not in _VARIADIC_KINDS
        if is_required and name not in input_names and name not in keyword_names:
            errors.append(f"needs {name!r}, which the op does not pass")
    return errors
