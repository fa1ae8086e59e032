import itertools

import numpy as np
import pytest

import opreg
from opreg_ops import ge
from support import T, define_op, expect_call_error, expect_error, make_zeros

IMAGE, VOLUME = (18, 20, 2, 3), (2, 20, 4, 3, 2)
# For each format: a logical shape, and the position of an element, as GE defines it for C0 = 16.
LAYOUTS = {
    "NCHW": (IMAGE, lambda n, c, h, w: (n, c, h, w)),
    "NHWC": (IMAGE, lambda n, c, h, w: (n, h, w, c)),
    "HWCN": (IMAGE, lambda n, c, h, w: (h, w, c, n)),
    "NC1HWC0": (IMAGE, lambda n, c, h, w: (n, c // 16, h, w, c % 16)),
    "FRACTAL_Z": (IMAGE, lambda n, c, h, w: ((c // 16 * 2 + h) * 3 + w, n // 16, n % 16, c % 16)),
    "NCDHW": (VOLUME, lambda n, c, d, h, w: (n, c, d, h, w)),
    "NDHWC": (VOLUME, lambda n, c, d, h, w: (n, d, h, w, c)),
    "NDC1HWC0": (VOLUME, lambda n, c, d, h, w: (n, d, c // 16, h, w, c % 16)),
    "FRACTAL_NZ": ((3, 20, 40), lambda b, i, j: (b, j // 16, i // 16, i % 16, j % 16)),
}


def make_ramp(shape):
    return np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize("format", LAYOUTS)
def test_storage_indices_match_ge(format):
    shape, storage_index = LAYOUTS[format]
    x = make_ramp(shape)
    tensor = opreg.to_format(x, format)
    assert (tensor.shape, tensor.format) == (shape, format)
    assert np.array_equal(tensor.data[storage_index(*np.indices(shape))], x)
    assert np.count_nonzero(tensor.data) == x.size
    assert np.array_equal(opreg.to_format(opreg.Formatted(tensor.data, format, shape), "ND"), x)


@pytest.mark.parametrize(
    ("format", "dtype", "shape", "stored"),
    [
        ("NC1HWC0", "float16", (2, 20, 3, 3), (2, 2, 3, 3, 16)),
        ("NC1HWC0", "int8", (2, 20, 3, 3), (2, 1, 3, 3, 32)),
        ("NC1HWC0", "int4", (2, 20, 3, 3), (2, 1, 3, 3, 64)),
        ("NDC1HWC0", "float16", (2, 20, 4, 3, 3), (2, 4, 2, 3, 3, 16)),
        ("FRACTAL_NZ", "float32", (3, 20, 40), (3, 3, 2, 16, 16)),
        ("FRACTAL_NZ", "hifloat8", (3, 20, 40), (3, 2, 2, 16, 32)),
        ("FRACTAL_NZ", "float16", (0, 40), (3, 0, 16, 16)),
        ("FRACTAL_NZ_C0_4", "float32", (20, 6), (2, 2, 16, 4)),
        ("FRACTAL_Z", "float16", (20, 3, 5, 5), (25, 2, 16, 16)),
        ("FRACTAL_Z", "float16", (20, 3, 0, 5), (0, 2, 16, 16)),
        ("FRACTAL_Z", "int8", (40, 20), (2, 2, 16, 32)),
    ],
)
def test_storage_shapes(format, dtype, shape, stored):
    assert opreg.to_format(make_zeros(*shape, dtype=dtype), format).data.shape == stored
    assert T(dtype, shape, format).storage_shape == stored


def test_a_symbolic_storage_shape():
    assert T("float16", (1, "C", "H", 2), "FRACTAL_Z").storage_shape[0] == "2*((C + 15) // 16)*H"


def test_c0_is_a_parameter():
    tensor = opreg.to_format(make_ramp(IMAGE), "NC1HWC0", c0=8)
    assert tensor.data.shape == (18, 3, 2, 3, 8)
    assert np.array_equal(opreg.to_format(tensor, "NCHW").data, make_ramp(IMAGE))


@pytest.mark.parametrize("family", [list(LAYOUTS)[:5], list(LAYOUTS)[5:8]])
def test_trans_data_between_any_two_formats_of_a_family(family):
    x = make_ramp(LAYOUTS[family[0]][0])
    for source, target in itertools.product(family, repeat=2):
        formatted = opreg.to_format(x, source)
        for src in [formatted] + [formatted.data] * ("0" not in source and "Z" not in source):
            result = ge.trans_data(src, src_format=source, dst_format=target)
            assert (result.format, result.shape) == (target, x.shape)
            assert np.array_equal(result.data[LAYOUTS[target][1](*np.indices(x.shape))], x)
            assert not np.shares_memory(result.data, formatted.data)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: opreg.Formatted(make_zeros(1, 1, 16, 16), "FRACTAL_NZ"), "give the logical shape"),
        (
            lambda: opreg.Formatted(make_zeros(1, 1, 16, 16), "FRACTAL_NZ", (17, 1)),
            "[1, 2, 16, 16]",
        ),
        (lambda: opreg.Formatted(make_zeros(2), "NHWC"), "NHWC holds tensors of rank 4, not 1"),
        (lambda: opreg.to_format(make_zeros(2), "FRACTAL_NZ"), "rank 2 or more"),
        (
            lambda: opreg.to_format(make_zeros(2), "FRACTAL_ZZ"),
            "does not know the layout of FRACTAL_ZZ",
        ),
        (lambda: ge.gelu(opreg.to_format(make_zeros(2, 2), "FRACTAL_NZ")), "must be in format ND"),
        (
            lambda: ge.trans_data(make_zeros(2, 2), src_format="FRACTAL_NZ", dst_format="ND"),
            "Formatted",
        ),
    ],
)
def test_invalid_format_or_shape_is_rejected(call, message):
    with expect_call_error(message):
        call()


class TestCalls:
    PORT = "{type: 'float32[N, C, H, W]', formats: [ND, NHWC, NC1HWC0]}"

    def test_a_reference_sees_logical_values_eagerly_and_in_graphs(self):
        op = define_op(
            f"inputs: {{x: {self.PORT}}}\noutputs: {{y: {self.PORT}}}", lambda x: x.cumsum(1)
        )
        x = make_ramp(IMAGE)
        for format in ("ND", "NHWC", "NC1HWC0", "ND"):
            tensor = opreg.to_format(x, format)
            for result in (op(tensor), opreg.trace(op, tensor)(tensor)):
                assert getattr(result, "format", "ND") == format
                assert np.array_equal(opreg.to_format(result, "ND"), x.cumsum(1))

    def test_a_graph_checks_the_format_on_every_run(self):
        graph = opreg.trace(lambda x: x, T("float32", IMAGE, "NHWC"))
        graph(opreg.to_format(make_ramp(IMAGE), "NHWC"))
        with expect_call_error("NHWC; got float32[18, 20, 2, 3] HWCN"):
            graph(opreg.to_format(make_ramp(IMAGE), "HWCN"))

    def test_ref_keeps_its_block_width(self):
        op = define_op(f"inputs: {{x: {self.PORT}}}\noutputs: {{x: }}", lambda x: x + 1)
        tensor = opreg.to_format(make_zeros(*IMAGE), "NC1HWC0", c0=8)
        assert op(tensor) is tensor
        assert tensor.data.sum() == np.prod(IMAGE)

    def test_a_device_kernel_sees_and_returns_storage(self):
        op = define_op(f"inputs: {{x: {self.PORT}}}\noutputs: {{y: {self.PORT}}}")
        tensor = opreg.to_format(make_ramp(IMAGE), "NC1HWC0")
        op.kernel("npu")(lambda x: x.data * 2)
        with opreg.backend("npu"):
            assert np.array_equal(opreg.to_format(op(tensor), "ND"), 2 * make_ramp(IMAGE))
            op.kernel("npu")(lambda x: make_zeros(*x.shape))
            with expect_error(opreg.BackendError, "is stored as"):
                op(tensor)

    def test_a_formatted_weight_is_a_constant(self):
        x, weight = make_ramp((2, 3)), make_ramp((3, 20))
        graph = opreg.trace(lambda x: ge.mat_mul_v3(x, opreg.to_format(weight, "FRACTAL_NZ")), x)
        assert np.array_equal(graph(x), x @ weight)
