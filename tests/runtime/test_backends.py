import numpy as np
import pytest

import opreg
from support import T, define_op, expect_call_error, expect_error, make_zeros

NEGATE = "types: {T: any}\ninputs: {x: 'T[*S]'}\noutputs: {y: 'T[*S]'}"


class Buffer:
    """An array on a mock device."""

    def __init__(self, host):
        self.host, self.dtype, self.shape = host, host.dtype, host.shape


class Buffers(opreg.Arrays):
    def accepts(self, array_type):
        return array_type is Buffer

    def to_host(self, array):
        return array.host.copy()

    def from_host(self, array, like=None):
        return Buffer(array.copy())

    def write(self, destination, source):
        destination.host[...] = source.host


opreg.register_backend(opreg.Backend("mock", Buffers()))


@pytest.fixture
def op():
    op = define_op(NEGATE, np.negative)
    op.kernel("mock")(lambda x: Buffer(x.host + 100))
    op.kernel("npu")(lambda x: x + 10)
    return op


def test_array_type_or_scope_selects_backend(op):
    x = np.float32([1])
    assert op(x) == -1
    assert op(Buffer(x)).host == 101
    with opreg.backend("npu"):
        assert op(x) == 11
        with opreg.backend("numpy"):
            assert op(x) == op(Buffer(x)).host == -1
        with opreg.backend("mock"):
            assert op(x) == 101
    assert op(x) == -1


def test_missing_kernel_raises_without_fallback(op):
    other = define_op(NEGATE, np.negative)
    with expect_error(opreg.BackendError, "backend 'mock' has no kernel", "fallback=True"):
        other(Buffer(make_zeros(1)))
    with opreg.backend("npu"), expect_error(opreg.BackendError, "backend 'npu' has no kernel"):
        other(make_zeros(1))
    with opreg.backend("npu", fallback=True):
        assert other(op(make_zeros(1))) == -10


def test_ref_is_updated_across_backends():
    op = define_op("inputs: {x: float16}\noutputs: {x: }", lambda x: x + 1)
    x = Buffer(np.float16([1]))
    with opreg.backend("numpy"):
        assert op(x) is x
    assert x.host == 2


def test_array_types_do_not_mix():
    with expect_call_error("mix array types: a is ndarray and b is Buffer"):
        define_op("inputs: {a: any, b: any}")(make_zeros(1), Buffer(make_zeros(1)))


def test_kernel_registration_invalidates_plans(op):
    graph = opreg.trace(op, T("float32"))
    assert op(make_zeros(1)) == graph(make_zeros(1)) == 0
    op.kernel("numpy")(lambda x: x + 5)
    assert op(make_zeros(1)) == graph(make_zeros(1)) == 5


def test_unknown_or_unavailable_backend_raises(op):
    class Absent(opreg.Backend):
        def unavailable(self):
            return "no driver"

    opreg.register_backend(Absent("absent"))
    for name, message in (("npuu", "did you mean 'npu'?"), ("absent", "not available: no driver")):
        with expect_error(opreg.BackendError, message), opreg.backend(name):
            pass


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda a: 0, "does not take input 'b', input 'c' and attr 'k'"),
        (lambda a, b, c: 0, "does not take attr 'k'"),
        (lambda a, b, k: 0, "does not take input 'c'"),
        (lambda b, a, c, k: 0, "has 'b' where 'a' is passed"),
        (lambda a, b, c, k, stream: 0, "needs 'stream', which the op does not pass"),
        (3, "is a int, not a function"),
    ],
)
def test_kernel_signature_is_checked_at_registration(kernel, message):
    op = define_op("inputs: {a: any, b: any, c: any}\nattrs: {k: int}")
    with expect_error(opreg.BackendError, "Op: the 'npu' kernel", message):
        op.kernel("npu")(kernel)


def test_kernel_receives_output_types():
    op = define_op(
        NEGATE, lambda x, *, output_types: np.ones(output_types.shape, output_types.dtype)
    )
    assert [op(make_zeros(size)).shape for size in (2, 3)] == [(2,), (3,)]


def test_kernel_exception_names_op_and_keeps_cause():
    with expect_error(
        opreg.BackendError, "Op: on backend 'numpy', the kernel raised IndexError"
    ) as error:
        define_op(NEGATE, lambda x: x[9])(make_zeros(1))
    assert isinstance(error.value.__cause__, IndexError)
