"""The two common ways to test a kernel without opreg, each on one random call for each dtype."""

import functools
import inspect
import itertools

import numpy as np
import torch

import opreg

from .records import FLOATS

# rtol and atol. torch's defaults reject correct kernels that round an intermediate result.
TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2, "float32": 1e-4}

_op_counter = itertools.count()


def convert_to_torch(array):
    dtype = getattr(torch, array.dtype.name)
    return (
        torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))
        .view(dtype)
        .reshape(array.shape)
    )


def convert_to_numpy(tensor):
    """Return a NumPy view of `tensor`, for any dtype."""
    bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy()
    return bits.view(opreg.numpy_dtype(str(tensor.dtype).removeprefix("torch.")))


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


class SampleCall:
    """The typical call of a subject, on standard normal values of one dtype."""

    def __init__(self, subject, dtype):
        generator = np.random.default_rng(0)
        self.subject, self.dtype = subject, dtype
        self.inputs, self.attrs = subject.make_sample(
            lambda *shape: generator.standard_normal(shape).astype(opreg.numpy_dtype(dtype))
        )
        self.output_types = subject.op.infer(*self.inputs, **self.attrs)

    def run_kernel(self, kernel, tensors):
        spec, is_numpy = self.subject.op.spec, self.subject.arrays == "numpy"
        inputs = [convert_to_numpy(tensor) if is_numpy else tensor for tensor in tensors]
        keywords = {attr.name: attr.default for attr in spec.attrs} | self.attrs
        if "output_types" in inspect.signature(kernel).parameters:
            keywords["output_types"] = self.output_types
        results = as_tuple(kernel(*inputs, *[None] * (len(spec.inputs) - len(inputs)), **keywords))
        return [convert_to_torch(result) if is_numpy else result for result in results]

    def run_assert_close(self, kernel):
        expected = as_tuple(self.subject.op(*map(np.copy, self.inputs), **self.attrs))
        actual = self.run_kernel(kernel, map(convert_to_torch, self.inputs))
        tolerance = TOLERANCES[self.dtype]
        for result, golden in zip(actual, map(convert_to_torch, expected), strict=True):
            rtol = tolerance
            if golden.dtype == torch.float8_e4m3fn:  # One rounding step is up to 1/8 of the value.
                result, golden, rtol = result.float(), golden.float(), 0.125
            torch.testing.assert_close(result, golden, rtol=rtol, atol=tolerance)

    def run_opcheck(self, kernel):
        """Run opcheck on the kernel as a custom op with a correct schema and fake function."""
        spec = self.subject.op.spec
        has_ref = spec.outputs[0].name == spec.inputs[0].name
        output_types = () if has_ref else as_tuple(self.output_types)

        def run_custom_op(first: torch.Tensor, rest: list[torch.Tensor]) -> list[torch.Tensor]:
            results = self.run_kernel(kernel, [first, *rest])
            return [first.new_zeros(1)] if has_ref else [x.contiguous() for x in results]

        def run_fake(first, rest):
            fakes = [torch.empty(t.shape, dtype=getattr(torch, t.dtype)) for t in output_types]
            return fakes or [first.new_empty(1)]

        custom_op = torch.library.custom_op(
            f"planted::op{next(_op_counter)}", run_custom_op, mutates_args=["first"] * has_ref
        )
        custom_op.register_fake(run_fake)
        first, *rest = map(convert_to_torch, self.inputs)
        torch.library.opcheck(custom_op, (first, rest))


def iter_sample_calls(subject):
    for dtype in FLOATS:
        try:
            yield SampleCall(subject, dtype)
        except opreg.CallError:  # The contract excludes this dtype.
            continue


def is_rejected(check, kernel):
    try:
        with np.errstate(all="ignore"):
            check(kernel)
    except Exception:
        return True
    return False


def is_found_by(method, subject, bug_name):
    """Return whether `method` of SampleCall rejects the bug on a call where the twin passes."""
    checks = (functools.partial(method, call) for call in iter_sample_calls(subject))
    return any(
        is_rejected(check, subject.make_kernel(bug_name))
        and not is_rejected(check, subject.make_kernel())
        for check in checks
    )
