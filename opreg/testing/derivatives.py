"""Derivatives of the float64 reference along one direction, by finite differences."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opreg.device.tensors import get_named_tensors
from opreg.model.dtypes import get_dtype_name
from opreg.model.formats import ND
from opreg.model.spec import Port
from opreg.numerics.formatted import Formatted, get_storage, to_format
from opreg.numerics.storage import NDArray
from opreg.testing.error_model import (
    ALLOWED_UNITS,
    clip_to_unit_range,
    compute_scale,
    make_perturbation,
)
from opreg.testing.float64_reference import (
    Float64Reference,
    InputTransform,
    is_inexact,
    make_inexact_sum_class,
    widen_floats,
)

_FINE_STEP, _MEDIUM_STEP, _COARSE_STEP = 2.0**-24, 2.0**-10, 2.0**-3
_ROUNDOFFS = {_FINE_STEP: 2.0**-53, _MEDIUM_STEP: 2.0**-24, _COARSE_STEP: 2.0**-8}
"""A reference may round to float32 or to 16 bits itself, and then needs a larger step."""

type Outputs = Mapping[str, NDArray]


class Direction(NamedTuple):
    """A change of one input tensor, in logical order."""

    name: str
    values: NDArray

    def select_range(self, start: int, stop: int) -> "Direction":
        """Return the part that changes a range of flat indices."""
        values = np.zeros(self.values.shape, self.values.dtype)
        values.flat[start:stop] = self.values.flat[start:stop]
        return self._replace(values=values)


class Estimate(NamedTuple):
    """A value of <w, df/dv>, for the upstream gradient w and a direction v."""

    value: float
    changed: Outputs
    """For each output, a mask of the elements that the direction changes."""
    uncertainty: float = 0
    """What rounding, curvature and points without a derivative leave open."""

    @property
    def has_changes(self) -> bool:
        return any(mask.any() for mask in self.changed.values())


def compute_norm(arrays: Iterable[NDArray]) -> float:
    """Return the 2-norm of all elements of `arrays`."""
    return math.sqrt(sum(np.vdot(array, array).real for array in arrays))


class Differentiator:
    """Differentiates <w, f(x)> for one call of a reference f, and one upstream gradient w.

    Attributes:
        upstream: w by output name, as float64 or complex128.
        golden: f(x) for those outputs.
        tensors: The float inputs that no rule reads, by name.
        inputs: Their elements in logical order, as float64 or complex128.
    """

    def __init__(self, reference: Float64Reference, golden: Outputs, upstream: Outputs) -> None:
        self._reference, ports = reference, reference.operator.spec.inputs
        self.upstream = {name: widen_floats(array) for name, array in upstream.items()}
        self.golden = {name: golden[name] for name in upstream}
        arguments = [None if p.values else x for p, x in zip(ports, reference.inputs, strict=True)]
        self.tensors = {
            name: tensor
            for name, tensor in get_named_tensors(ports, arguments).items()
            if is_inexact(get_dtype_name(tensor.dtype))
        }
        self.inputs = {
            name: widen_floats(to_format(x, ND) if isinstance(x, Formatted) else x)
            for name, x in self.tensors.items()
        }

    @cached_property
    def mean_magnitudes(self) -> dict[str, float]:
        """For each input, the mean magnitude of its elements, with 0 for an infinite one."""
        return {
            name: float(np.abs(array).sum(where=np.isfinite(array))) / max(array.size, 1)
            for name, array in self.inputs.items()
        }

    @cached_property
    def output_scales(self) -> dict[str, NDArray]:
        """The magnitude of each output element. A vector, such as of losses, has no rows."""
        pairs = self.golden.items()
        return {name: compute_scale(f) / 2 if f.ndim > 1 else np.abs(f) for name, f in pairs}

    def draw_direction(self, name: str, random: np.random.Generator) -> Direction:
        """Draw random signs and sizes, in proportion to the magnitude of each row."""
        inputs = self.inputs[name]
        magnitudes = np.where(is_free := np.isfinite(inputs), np.abs(inputs), 0)
        row_means = magnitudes.mean(-1, keepdims=True) if inputs.ndim else magnitudes
        values = np.array(random.uniform(-0.5, 0.5, inputs.shape))
        values += np.copysign(0.5, values)
        if inputs.dtype.kind == "c":
            values = values * np.exp(2j * np.pi * random.random(inputs.shape))
        ports = self._reference.operator.spec.inputs
        if any(port.valid and port.name == name.partition("[")[0] for port in ports):
            is_free = (inputs > inputs.min()) & (inputs < inputs.max())
        return Direction(name, np.asarray(values * np.where(row_means, row_means, 1) * is_free))

    def _run_reference(self, transform: InputTransform) -> Outputs:
        """Return the outputs, which are NaN if the reference refuses the changed inputs."""
        outputs = self._reference.try_compute_outputs(transform) or {}
        return {
            name: outputs[name]
            if name in outputs and outputs[name].shape == f.shape
            else f * np.nan
            for name, f in self.golden.items()
        }

    def _run_at_step(
        self, direction: Direction, step: float, transform: InputTransform | None = None
    ) -> Outputs:
        names, tensor = iter(self.tensors), self.tensors[direction.name]
        offset = step * direction.values
        if isinstance(tensor, Formatted):
            offset = get_storage(to_format(offset, tensor.format, c0=tensor.c0))

        def move_array(port: Port, array: NDArray) -> NDArray:
            array = transform(port, array) if transform else array
            if next(names) == direction.name:
                np.asarray(array)[...] += offset
            return array

        return self._run_reference(move_array)

    def _project_change(self, end: Outputs, start: Outputs) -> float:
        pairs = self.upstream.items()
        return sum(float(np.vdot(w, end[name] - start[name]).real) for name, w in pairs)

    @cached_property
    def unsaturated_outputs(self) -> Outputs:
        return self._run_reference(clip_to_unit_range)

    def find_centered_axes(self, name: str) -> tuple[int, ...] | None:
        """Return the axes of an input whose mean an output of the same shape does not depend on.

        The candidates are those of a layer, group or batch norm.
        """
        inputs = self.inputs[name]
        axes = tuple(range(inputs.ndim))
        names = [key for key, output in self.golden.items() if output.shape == inputs.shape]
        for group in (*(axes[start:] for start in reversed(axes)), axes[:1] + axes[2:]):
            shape = [1 if axis in group else size for axis, size in enumerate(inputs.shape)]
            if not names or math.prod(shape) == inputs.size:
                continue
            shifts = np.random.default_rng(0).uniform(0.5, 1, shape) * self.mean_magnitudes[name]
            shifted = self._run_at_step(
                Direction(name, np.broadcast_to(shifts, inputs.shape)), _MEDIUM_STEP
            )
            pairs = [(shifted[key] - self.golden[key], self.golden[key]) for key in names]
            if any(compute_norm([change]) <= 1e-6 * compute_norm([f]) for change, f in pairs):
                return group
        return None

    def find_step(self, direction: Direction) -> float:
        """Return the least step size at which the reference's own rounding does not matter."""
        for step in (_FINE_STEP, _MEDIUM_STEP):
            near, far = (self._run_at_step(direction, step / divisor) for divisor in (16, 8))
            change = compute_norm(far[name] - f for name, f in self.golden.items())
            # One side of a kink is linear too, but a rounding is not.
            residual = compute_norm(
                far[name] - 2 * near[name] + f for name, f in self.golden.items()
            )
            if not residual >= change / 16:
                return step
        farthest = self._run_at_step(direction, _COARSE_STEP)
        is_constant = all((farthest[name] == f).all() for name, f in self.golden.items())
        return _FINE_STEP if is_constant else _COARSE_STEP

    def estimate_one_sided(self, direction: Direction) -> Estimate:
        """Estimate from one run, without an uncertainty."""
        ahead = self._run_at_step(direction, _FINE_STEP)
        changed = {name: ahead[name] != f for name, f in self.golden.items()}
        return Estimate(self._project_change(ahead, self.golden) / _FINE_STEP, changed)

    def estimate_central(self, direction: Direction, step: float) -> Estimate:
        """Estimate from four runs. At a kink, the uncertainty spans both one-sided derivatives."""
        ahead, behind, far_ahead, far_behind = (
            self._run_at_step(direction, factor * step) for factor in (1, -1, 3, -3)
        )
        value = self._project_change(ahead, behind) / (2 * step)
        far_value = self._project_change(far_ahead, far_behind) / (6 * step)
        gap = compute_norm(
            w * (ahead[name] + behind[name] - 2 * self.golden[name])
            for name, w in self.upstream.items()
        )
        changed = {
            name: (ahead[name] != f) | (behind[name] != f) for name, f in self.golden.items()
        }
        pairs = self.upstream.items()
        rounding = _ROUNDOFFS[step] * compute_norm(w * self.golden[name] for name, w in pairs)
        uncertainty = ALLOWED_UNITS * ((gap / 2 + rounding) / step + abs(value - far_value))
        return Estimate(value, changed, uncertainty)

    def compute_slope(self, direction: Direction, step: float) -> float:
        """Return a central difference from two runs."""
        ends = [self._run_at_step(direction, sign * step) for sign in (1, -1)]
        return self._project_change(*ends) / (2 * step)

    def compute_perturbed_slope(
        self, direction: Direction, step: float, unit: float, index: int
    ) -> float:
        """Return a central difference where inputs and sums have relative errors of up to `unit`.

        The errors of an odd `index` are the opposite of the previous ones, so that one of the two
        crosses each kink that is nearby.
        """

        def make_transform() -> InputTransform:
            random = np.random.default_rng(index // 2)
            perturb_array = make_perturbation(unit, True, random)
            array_class = make_inexact_sum_class(unit, random)

            def transform(port: Port, array: NDArray) -> NDArray:
                change = np.where(np.isfinite(array), perturb_array(port, array) - array, 0)
                return np.asarray(array + (-1) ** index * change).view(array_class)

            return transform

        ends = [self._run_at_step(direction, sign * step, make_transform()) for sign in (1, -1)]
        return self._project_change(*ends) / (2 * step)
