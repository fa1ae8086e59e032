"""An opreg backend on OpenCL: its arrays, a probe for a device, and three kernels."""

import math
from functools import cache
from importlib.resources import files

import numpy as np
import pyopencl as cl
from pyopencl import array as cl_array

import opreg

_ACCESS = {
    "float32": "#define T float\n#define LOAD(p, i) p[i]\n#define STORE(p, i, v) p[i] = v\n",
    "float16": (
        "#define T half\n#define LOAD(p, i) vload_half(i, p)\n"
        "#define STORE(p, i, v) vstore_half_rte(v, i, p)\n"
    ),
}


@cache
def _get_queue():
    return cl.CommandQueue(cl.create_some_context(interactive=False))


@cache
def _build_program(dtype):
    source = files(__name__).joinpath("kernels.cl").read_text("utf-8")
    return cl.Program(_get_queue().context, _ACCESS[dtype] + source).build()


def _get_buffer(array):
    """Return a buffer that starts at the first element of `array`, or of a row-major copy."""
    alignment = _get_queue().device.mem_base_addr_align // 8
    if array.offset % alignment or not array.flags.c_contiguous:
        array = BACKEND.arrays.copy(array)  # Only an input can be such a view.
    if not array.offset or not array.size:
        return array.base_data
    return array.base_data.get_sub_region(array.offset, array.nbytes)


def _launch_kernel(name, count, *arguments):
    """Run a kernel on `count` work items."""
    if count:
        buffers = [
            _get_buffer(argument) if isinstance(argument, cl_array.Array) else argument
            for argument in arguments
        ]
        cl.Kernel(_build_program(arguments[0].dtype.name), name)(
            _get_queue(), (count,), None, *buffers
        )


def gelu(x, *, output_types):
    y = opreg.empty(output_types, like=x)
    _launch_kernel("gelu", y.size, x, y)
    return y


def swi_glu(x, *, dim, output_types):
    y = opreg.empty(output_types, like=x)
    _launch_kernel("swi_glu", y.size, x, y, np.int64(math.prod(y.shape[dim:])))
    return y


def add_rms_norm(x1, x2, gamma, *, epsilon, output_types):
    y, rstd, x = (opreg.empty(output_type, like=x1) for output_type in output_types)
    _launch_kernel(
        "add_rms_norm",
        rstd.size,
        x1,
        x2,
        gamma,
        y,
        rstd,
        x,
        np.int64(gamma.size),
        np.float32(epsilon),
    )
    return y, rstd, x


class OpenClArrays(opreg.Arrays):
    def accepts(self, array_type):
        return issubclass(array_type, cl_array.Array)

    def to_host(self, array):
        if not array.size:
            return np.empty(array.shape, array.dtype)
        memory = np.empty(array.base_data.size, np.uint8)
        cl.enqueue_copy(_get_queue(), memory, array.base_data)
        return np.ndarray(array.shape, array.dtype, memory, array.offset, array.strides)

    def from_host(self, array, like=None):
        if array.dtype.kind not in "biuf" or array.dtype.name == "bfloat16":
            raise opreg.UnsupportedError(f"OpenCL has no dtype {array.dtype}")
        return cl_array.to_device(_get_queue(), np.array(array, order="C"))

    def empty(self, shape, dtype, like=None):
        return cl_array.empty(_get_queue(), shape, opreg.numpy_dtype(dtype))

    def write(self, destination, source):
        if destination.size:
            view = self.to_host(destination)
            view[...] = self.to_host(source)
            cl.enqueue_copy(_get_queue(), destination.base_data, view.base)

    def make_view(self, buffer, shape, strides, offset):
        size = buffer.dtype.itemsize
        return cl_array.Array(
            _get_queue(),
            shape,
            buffer.dtype,
            data=buffer.base_data,
            offset=buffer.offset + offset * size,
            strides=[stride * size for stride in strides],
        )

    def memory(self, array):
        return array.base_data and array.base_data.int_ptr


class OpenClBackend(opreg.Backend):
    def unavailable(self):
        try:
            _get_queue()
        except (cl.Error, RuntimeError) as error:
            return f"no OpenCL device ({error}); for the CPU, install PoCL"
        return None

    def kernel(self, spec):
        kernels = {"ge.Gelu": gelu, "ge.SwiGlu": swi_glu, "ge.AddRmsNorm": add_rms_norm}
        return kernels.get(spec.qualified_name)


BACKEND = OpenClBackend("opencl", OpenClArrays())
