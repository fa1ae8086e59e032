"""Compares gradients with derivatives of the float64 reference.

Note [gradient probes]
    A reference is a black box, and its full Jacobian would take one run for each input element. But
    for an upstream gradient w and any direction v of one input, the gradient g of that input meets
    <g, v> = <w, df/dv>, and one run gives df/dv. With random signs in v, the two sides differ by
    about the 2-norm of the gradient's error. A direction that fails is then bisected down to one
    element. As in Note [lazy error bounds], only a mismatch pays for the rest of the bound.
"""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from opreg.model.dtypes import get_dtype_name
from opreg.numerics.storage import NDArray
from opreg.testing.comparison import LARGEST_FLOATS, Comparison
from opreg.testing.derivatives import (
    Differentiator,
    Direction,
    Estimate,
    Outputs,
    compute_norm,
)
from opreg.testing.error_model import (
    ALLOWED_UNITS,
    FLOAT32_UNIT,
    MAX_AXIS_LENGTH,
    compute_scale,
    get_error_unit,
    get_sum_growth,
    get_underflow_bound,
)
from opreg.testing.float64_reference import widen_floats

_MIN_UNIT = 2.0**-24  # Finite differences cannot resolve the error of a float64 gradient.
_CANCELLATION_UNITS = 2
_MAX_TAIL_WEIGHT = 64
_MAX_ELEMENT_PROBES = 8
_MAX_SAMPLED_SIZE = 4096
_PERTURBED_RUN_COUNT = 12
_MAX_FINITE_GAIN = 2.0**20
"""Above this, a rounding error in an exponent can overflow, so a gradient need not be finite."""


class GradientComparator:
    """Compares the gradient of one input tensor. See Note [gradient probes].

    Args:
        differentiator: The call, whose outputs are finite, and its upstream gradient.
        name: The name of the input tensor.
        gradient: Its gradient, in logical order.
        outputs: The kernel's outputs that have an upstream gradient, in logical order.
    """

    def __init__(
        self, differentiator: Differentiator, name: str, gradient: NDArray, outputs: Outputs
    ) -> None:
        self._differentiator, self._name, self._outputs = differentiator, name, outputs
        self._gradient, inputs = widen_floats(gradient), differentiator.inputs
        tensors = [*differentiator.tensors.values(), *outputs.values()]
        dtypes = [get_dtype_name(tensor.dtype) for tensor in tensors]
        self._input_unit = self._unit = max(_MIN_UNIT, *map(get_error_unit, dtypes))
        if self._unit <= FLOAT32_UNIT:
            length = max((size for array in inputs.values() for size in array.shape), default=1)
            self._unit *= get_sum_growth(min(length, MAX_AXIS_LENGTH))
        self._underflow = get_underflow_bound(dtypes)
        magnitudes = differentiator.mean_magnitudes
        self._other_magnitude = max([1, *(magnitudes[key] for key in inputs if key != name)])

    def compare_gradient(self, random: np.random.Generator) -> Comparison:
        direction = self._differentiator.draw_direction(self._name, random)
        if not (is_finite := np.isfinite(self._gradient)).all():
            if (index := self._find_wrong_non_finite(direction, ~is_finite)) is not None:
                return Comparison(math.inf, self._describe_element(direction, index))
            direction = direction._replace(values=np.asarray(direction.values * is_finite))
            self._gradient = np.where(is_finite, self._gradient, 0)
        max_ratio = 0.0
        for probe in self._iter_probes(direction, random):
            if (ratio := self._compute_ratio(probe)) > 1:
                return Comparison(ratio, self._describe_element(probe, self._bisect_probe(probe)))
            max_ratio = max(max_ratio, ratio)
        return Comparison(max_ratio)

    def _iter_probes(self, full: Direction, random: np.random.Generator) -> Iterator[Direction]:
        """Yield the directions to compare along: all elements, the tail, and small parts."""
        size, shape = full.values.size, full.values.shape
        if size <= _MAX_ELEMENT_PROBES:
            yield from (full.select_range(index, index + 1) for index in range(size))
            return
        # One run screens for both: an error in the tail weighs as much as one in all the rest.
        axis = int(np.argmax(shape))
        tail = np.zeros_like(full.values)
        np.moveaxis(tail, axis, 0)[-1] = np.moveaxis(full.values, axis, 0)[-1]
        weight = min(math.sqrt(shape[axis]), _MAX_TAIL_WEIGHT)
        screen = full._replace(values=full.values + weight * tail)
        if self._get_ratio(screen, self._differentiator.estimate_one_sided(screen)) > 0.5:
            yield from (full, full._replace(values=tail))
        if size > _MAX_SAMPLED_SIZE:
            return
        yield full.select_range(index := int(random.integers(size)), index + 1)
        # The other rows hide the error of one whose terms almost cancel.
        norms = np.abs(self._gradient).reshape(-1, shape[-1]).sum(-1)
        if (is_small := (norms > 0) & (norms < norms.max() / 16)).any():
            start = random.choice(np.flatnonzero(is_small)) * shape[-1]
            yield full.select_range(start, start + shape[-1])

    @cached_property
    def _scale(self) -> NDArray:
        """First used after the exempt elements that are not finite have been set to 0."""
        return compute_scale(self._gradient)

    def _project_gradient(self, direction: Direction) -> float:
        return float(np.vdot(self._gradient, direction.values).real)

    def _compute_gain(self, direction: Direction) -> float:
        """Return the size of a product of two inputs, such as an attention score."""
        count = max(int(np.count_nonzero(direction.values)), 1)
        return max(1, compute_norm([direction.values]) / math.sqrt(count)) * self._other_magnitude

    def _compute_output_norm(self, estimate: Estimate, scales: dict[str, NDArray]) -> float:
        """Return the 2-norm of w * scale over the outputs that change, or over all if none does."""
        masks = estimate.changed if estimate.has_changes else dict.fromkeys(scales, np.array(True))
        pairs = self._differentiator.upstream.items()
        return compute_norm(w * scales[name] * masks[name] for name, w in pairs)

    def _compute_bound(self, direction: Direction, estimate: Estimate) -> float:
        """Allow roundings of the gradient, and of terms as large as w * f that cancel in it."""
        floor, gain = self._underflow / self._unit, self._compute_gain(direction)
        scales = {name: scale + floor for name, scale in self._differentiator.output_scales.items()}
        cancellation = _CANCELLATION_UNITS * gain * self._compute_output_norm(estimate, scales)
        rounding = ALLOWED_UNITS * compute_norm([(self._scale + floor / 4) * direction.values])
        return self._unit * (rounding + cancellation) + estimate.uncertainty

    def _get_ratio(self, direction: Direction, estimate: Estimate) -> float:
        """Return error / bound, or 0 if the reference has no finite derivative."""
        error = abs(self._project_gradient(direction) - estimate.value)
        return float(np.nan_to_num(np.divide(error, self._compute_bound(direction, estimate))))

    @cached_property
    def _step(self) -> float:
        direction = self._differentiator.draw_direction(self._name, np.random.default_rng(0))
        return self._differentiator.find_step(direction)

    def _estimate_derivative(self, direction: Direction) -> Estimate:
        return self._differentiator.estimate_central(direction, self._step)

    def _compute_ratio(self, direction: Direction) -> float:
        differentiator = self._differentiator
        if (ratio := self._get_ratio(direction, differentiator.estimate_one_sided(direction))) <= 1:
            return ratio
        estimate = self._estimate_derivative(direction)
        if not estimate.has_changes and self._gradient.shape[-1:] == (1,):
            return 0  # As in the norm of one element, terms of any size may cancel to 0.
        unsaturated = differentiator.unsaturated_outputs
        scales = {name: np.nan_to_num(compute_scale(array)) for name, array in unsaturated.items()}
        saturation = self._compute_gain(direction) * self._compute_output_norm(estimate, scales)
        uncertainty = estimate.uncertainty + min(self._unit, FLOAT32_UNIT) * saturation
        uncertainty += self._compute_centering_error(direction, estimate)
        uncertainty += self._compute_forward_error(direction, estimate)
        sensitivity = 0.0
        for index in range(_PERTURBED_RUN_COUNT + 1):
            widened = estimate._replace(uncertainty=uncertainty + ALLOWED_UNITS * sensitivity)
            if (ratio := self._get_ratio(direction, widened)) <= 1 or index == _PERTURBED_RUN_COUNT:
                break
            slope = differentiator.compute_perturbed_slope(
                direction, self._step, self._input_unit, index
            )
            sensitivity = float(np.fmax(sensitivity, abs(slope - estimate.value)))
        return ratio

    @cached_property
    def _mean_ratios(self) -> NDArray | None:
        """For an op that centers this input, each element's |mean| / standard deviation."""
        inputs = self._differentiator.inputs[self._name]
        if (axes := self._differentiator.find_centered_axes(self._name)) is None:
            return None
        ratios = np.abs(inputs.mean(axes, keepdims=True)) / inputs.std(axes, keepdims=True)
        return np.broadcast_to(np.nan_to_num(ratios, posinf=2.0**32), inputs.shape)

    def _compute_centering_error(self, direction: Direction, estimate: Estimate) -> float:
        """Allow a backward to expand (x - mean) * rstd with rounded statistics, as torch's does."""
        if self._mean_ratios is None:
            return 0
        ratios = self._mean_ratios[direction.values != 0]
        factor = compute_norm([ratios * (1 + ratios)]) / math.sqrt(max(ratios.size, 1))
        outputs = self._differentiator.output_scales
        scales = {name: scale + self._other_magnitude for name, scale in outputs.items()}
        return self._unit * factor * self._compute_output_norm(estimate, scales)

    def _compute_forward_error(self, direction: Direction, estimate: Estimate) -> float:
        """Allow for the accepted errors of the outputs, from which a backward may start."""
        golden = self._differentiator.golden
        errors = {name: np.abs(widen_floats(y) - golden[name]) for name, y in self._outputs.items()}
        norm = self._compute_output_norm(estimate, errors)
        return _CANCELLATION_UNITS * self._compute_gain(direction) * norm

    def _bisect_probe(self, direction: Direction) -> int:
        """Return the flat index of a wrong element, by following the half with the larger error."""
        indices, step = np.flatnonzero(direction.values), self._step

        def compute_error(part: NDArray) -> float:
            half = direction.select_range(part[0], part[-1] + 1)
            return abs(
                self._project_gradient(half) - self._differentiator.compute_slope(half, step)
            )

        while indices.size > 1:
            indices = max(np.array_split(indices, 2), key=compute_error)
        return int(indices[0])

    def _find_wrong_non_finite(self, full: Direction, is_non_finite: NDArray) -> int | None:
        """Return the flat index of such an element, if the derivative exists and is in range."""
        differentiator, name = self._differentiator, self._name
        if (inputs := differentiator.inputs[name]).ndim:  # A fully masked row has no derivative.
            is_non_finite = is_non_finite & ~np.isinf(inputs).all(-1, keepdims=True)
        indices = np.flatnonzero(is_non_finite)
        gain = differentiator.mean_magnitudes[name] * self._other_magnitude
        if not indices.size or max(gain, self._other_magnitude) > _MAX_FINITE_GAIN:
            return None
        limit = LARGEST_FLOATS.get(get_dtype_name(differentiator.tensors[name].dtype), math.inf)
        for index in {*indices[[0, indices.size // 2, -1]]}:
            estimate = self._estimate_derivative(full.select_range(index, index + 1))
            noise = FLOAT32_UNIT * self._compute_output_norm(estimate, differentiator.output_scales)
            is_smooth = estimate.uncertainty <= abs(estimate.value) / 64 + noise
            if not (
                is_smooth and abs(estimate.value) <= abs(full.values.flat[index]) * limit / 256
            ):
                return None
        return int(indices[0])

    def _describe_element(self, direction: Direction, index: int) -> str:
        size, derivative = abs(direction.values.flat[index]), 0j
        is_complex = self._gradient.dtype.kind == "c"
        for axis in (1, 1j) if is_complex else (1,):
            values = np.zeros_like(direction.values)
            values.flat[index] = axis * size
            estimate = self._estimate_derivative(direction._replace(values=values))
            derivative += axis * estimate.value / (size or 1)
        location = ", ".join(map(str, np.unravel_index(index, self._gradient.shape)))
        return (
            f"the gradient of {self._name!r} is wrong: at {self._name}[{location}] it is "
            f"{self._gradient.flat[index]:.6g}, where the derivative of the reference is "
            f"{derivative if is_complex else derivative.real:.6g}"
        )
