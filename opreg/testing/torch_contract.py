"""Infers the contract under which an imported op is tested, by varying one call that it accepts."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from opreg.model.attrs import Attr
from opreg.model.dtypes import make_dtype_set
from opreg.model.spec import OpSpec, Port, Requirement, TypeVariable, Valid
from opreg.testing.torch_probing import (
    FLOAT,
    FLOAT_DTYPES,
    Guess,
    PortGuess,
    Prober,
    Verdict,
    list_attr_samples,
)

_MULTIPLES = (1, 2, 4, 8, 16)
_ODD_SIZES = {"L": 3, "M": 5, "K": 7, "N": 9}
_INTEGER_DTYPES = ("int64", "int32")


class InferredContract(NamedTuple):
    """The calls that the op was found to accept."""

    spec: OpSpec
    description: str
    output_dtypes: dict[str, tuple[str | None, ...]]
    """What the kernel returned, by the dtype of FLOAT."""
    untested_inputs: list[str]
    """The optional inputs for which no type was found."""


def infer_contract(prober: Prober, guess: Guess) -> InferredContract:
    """Generalize `guess`, a call that the kernel accepts."""
    spec, required_names = prober.spec, set(guess.ports)
    ports, untested = dict(guess.ports), []
    for port in spec.inputs:
        if port.name not in required_names:
            if (probe := prober.find_optional_input(guess, port)).has_run:
                ports[port.name] = probe.guess.ports[port.name]
            else:
                untested.append(port.name)
    batched = {name: _add_batch_dims(port_guess) for name, port_guess in ports.items()}
    batched_guess = guess._replace(ports={name: batched[name] for name in guess.ports}, batch=(2,))
    if prober.try_guess(batched_guess).verdict >= Verdict.OTHER_VALUES:
        ports = batched
    # Many kernels accept float64 but compute in float32, so it is tested only if nothing else runs.
    dtypes = [d for d in FLOAT_DTYPES if d != "float64" or d == guess.float_dtype]
    probes = [prober.try_guess(guess._replace(float_dtype=dtype)) for dtype in dtypes]
    output_dtypes = {p.guess.float_dtype: p.output_dtypes for p in probes if p.has_run}
    dims = sorted({dim for item in guess.ports.values() for dim in re.findall("[K-N]", item.shape)})
    rules = [*_iter_divisibility_rules(prober, guess, dims), *(f"{x} is None" for x in untested)]
    has_floats = any(item.dtype == FLOAT for item in ports.values())
    spec = replace(
        spec,
        types=(TypeVariable(FLOAT, make_dtype_set(output_dtypes)),) * has_floats,
        inputs=tuple(_narrow_port(prober, guess, p, ports.get(p.name), dims) for p in spec.inputs),
        attrs=tuple(_narrow_attr(prober, guess, *item) for item in prober.attrs.items()),
        require=tuple(map(Requirement, rules)),
    )
    return InferredContract(spec, _describe_contract(spec), output_dtypes, untested)


def _add_batch_dims(guess: PortGuess) -> PortGuess:
    return guess._replace(shape=f"*B, {guess.shape}") if guess.shape.startswith("M") else guess


def _iter_divisibility_rules(prober: Prober, guess: Guess, dims: list[str]) -> Iterator[str]:
    for dim in dims:
        for multiple in _MULTIPLES:
            sizes = {**guess.sizes, dim: multiple * _ODD_SIZES[dim]}
            if prober.try_guess(guess._replace(sizes=sizes)).verdict >= Verdict.OTHER_VALUES:
                yield from [f"{dim} % {multiple} == 0"] * (multiple > 1)
                break


def _narrow_port(
    prober: Prober, guess: Guess, port: Port, port_guess: PortGuess | None, dims: list[str]
) -> Port:
    if port_guess is None:
        return port._replace(dtype=("float32",))
    port = port._replace(shape=f"[{port_guess.shape}]")
    if port_guess.dtype not in _INTEGER_DTYPES:
        return port._replace(dtype=FLOAT if port_guess.dtype == FLOAT else (port_guess.dtype,))
    own = guess.ports.get(port.name) or port_guess._replace(
        shape=port_guess.shape.removeprefix("*B, ")
    )
    dtypes = [
        dtype
        for dtype in _INTEGER_DTYPES
        if prober.try_guess(
            guess._replace(ports={**guess.ports, port.name: own._replace(dtype=dtype)})
        ).has_run
    ]
    smallest_dim = f"min({', '.join(dims)})" if len(dims) > 1 else "".join(dims) or "1"
    valid = Valid(min="0", max=f"max({smallest_dim} - 1, 0)")
    return port._replace(dtype=make_dtype_set(dtypes), valid=port.valid or valid)


def _narrow_attr(prober: Prober, guess: Guess, keyword: str, attr: Attr) -> Attr:
    """List the values that the op accepts. The kernel must support each bool that the others do."""
    least_verdict = Verdict.KERNEL_RAISED if attr.type == "bool" else Verdict.OTHER_SHAPES
    examples = [
        value
        for value in list_attr_samples(attr)
        if prober.try_guess(guess._replace(attrs={**guess.attrs, keyword: value})).verdict
        >= least_verdict
    ]
    return attr._replace(examples=attr.examples or tuple(examples))


def _describe_contract(spec: OpSpec) -> str:
    def format_dtypes(dtypes: str | tuple[str, ...]) -> str:
        return dtypes if isinstance(dtypes, str) else "|".join(dtypes)

    ports = [f"{p.name}={format_dtypes(p.dtype)}{p.shape}" for p in spec.inputs if p.shape]
    parts = [
        ", ".join(ports),
        *(f"{variable.name} in {format_dtypes(variable.dtypes)}" for variable in spec.types),
        *(f"{attr.name} in {list(attr.examples)}" for attr in spec.attrs),
        *(requirement.rule for requirement in spec.require),
    ]
    return "; ".join(parts)
