"""Each ge op against torch's function for it or, where there is none, against its formula."""

import itertools
import runpy

import numpy as np
import pytest
import torch

import opreg
from opreg.model.dtypes import DTYPES
from opreg_ops import ge
from support import ROOT, T, expect_call_error, make_zeros

FLOATS = {"float32": 2e-6, "float16": 2**-10, "bfloat16": 2**-7}
QUANTIZED = {"int8": 127, "int4": 7, "hifloat8": 32768, "float8_e5m2": 57344, "float8_e4m3fn": 448}
parametrize_floats = pytest.mark.parametrize("dtype", FLOATS)


def dtypes_of(op, position=0):
    return op.spec.dtypes_of(op.spec.inputs[position])


def make_normal_arrays(dtype, *shapes):
    random = np.random.default_rng(0)
    return [opreg.cast(random.normal(size=shape), dtype) for shape in shapes]


def to_double_tensor(array):
    is_complex = "complex" in str(array.dtype)
    return torch.from_numpy(opreg.cast(array, "complex128" if is_complex else "float64"))


def assert_close(result, expected, dtype, atol=1e-6):
    assert result.dtype == opreg.numpy_dtype(dtype)
    rtol = FLOATS.get(dtype, 1e-12)
    torch.testing.assert_close(
        to_double_tensor(result), expected.to(to_double_tensor(result).dtype), rtol=rtol, atol=atol
    )


def assert_quantized(result, exact, dtype):
    """It is the rounding of the exact value, or of one that float32 arithmetic could give."""
    assert result.dtype == opreg.numpy_dtype(dtype)
    if DTYPES[dtype].kind == "int":
        top = QUANTIZED[dtype]
        bounds = [
            (exact + perturbation).round().clamp(-top - 1, top) for perturbation in (-1e-3, 1e-3)
        ]
    else:
        bounds = [
            to_double_tensor(opreg.cast((exact + n * exact.abs()).numpy(), dtype))
            for n in (-1e-4, 1e-4)
        ]
    assert ((bounds[0] <= to_double_tensor(result)) & (to_double_tensor(result) <= bounds[1])).all()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(("op", "function"), [(ge.add, torch.add), (ge.mul, torch.mul)])
def test_arithmetic_on_every_pair_of_dtypes(op, function):
    values = np.array([[0, 1, 100]]), np.array([[2], [0], [120]])
    checked_count = 0
    for pair in itertools.product(set(dtypes_of(op)) - {"string", "uint16"}, repeat=2):
        inputs = list(map(opreg.cast, values, pair))
        if op is ge.add and len(set(pair)) > 1 and not set(pair) <= FLOATS.keys():
            with expect_call_error("can be mixed"):
                op(*inputs)
        elif op is ge.mul or set(pair) != {"float16", "bfloat16"}:
            expected = function(
                *(torch.tensor(v).to(getattr(torch, d)) for v, d in zip(values, pair, strict=True))
            )
            result = op(*inputs)
            assert f"torch.{result.dtype}" == str(expected.dtype)
            assert opreg.cast(result, "complex128").tolist() == expected.to(torch.cdouble).tolist()
            checked_count += 1
    assert checked_count >= 17


def test_arithmetic_on_strings_and_uint16():
    assert ge.add(np.array(["a", "bc"]), np.array("d")).tolist() == ["ad", "bcd"]
    assert ge.mul(np.uint16([300]), np.uint16(300)).tolist() == [90_000 % 2**16]


def test_cast_on_every_pair_of_dtypes():
    for source, target in itertools.product(dtypes_of(ge.cast), ge.cast.spec.types[0].dtypes):
        result = ge.cast(opreg.cast([0, 1], source), dst_type=DTYPES[target].code)
        assert (result.dtype, to_double_tensor(result).tolist()) == (
            opreg.numpy_dtype(target),
            [0, 1],
        )
    x = np.float32([-2.7, 1 / 3, 99.5])
    for code, dtype in (
        (1, torch.float16),
        (2, torch.int8),
        (27, torch.bfloat16),
        (12, torch.bool),
    ):
        assert torch.equal(
            to_double_tensor(ge.cast(x, dst_type=code)), torch.tensor(x).to(dtype).double()
        )


@pytest.mark.parametrize("op", [ge.concat_v2, ge.gather_v2, ge.scatter_nd_update, ge.reduce_sum])
def test_indexing_on_every_dtype(op):
    for dtype in set(dtypes_of(op)) - {"string"}:
        x = opreg.cast(2 ** (np.arange(24).reshape(2, 3, 4) % 4), dtype)
        t, index = to_double_tensor(x), np.int32([[1, 0], [1, 2]])
        if op is ge.concat_v2:
            result, expected = op([x, x[:, :1]], -2, N=2), torch.cat([t, t[:, :1]], -2)
        elif op is ge.gather_v2:
            result, expected = op(x, index, 2), t[:, :, index]
        elif op is ge.reduce_sum:
            result, expected = op(x, [0, -1], keep_dims=True), t.sum((0, -1), keepdim=True)
        else:
            expected = t.index_put(tuple(torch.tensor(index).T), t[0, :2].flip(1))
            result = op(x, index, x[0, :2, ::-1])
            assert result is x
        assert result.dtype == x.dtype
        assert torch.equal(to_double_tensor(result), expected), dtype


def test_gather_v2_modes():
    x, index = np.arange(48).reshape(2, 2, 3, 4), np.array([[0, -1], [1, 1]])
    expected = torch.stack([torch.tensor(x[b])[:, index[b]] for b in range(2)])
    for batch_dims in (1, -1):
        result = ge.gather_v2(x, index, 2, batch_dims=batch_dims, negative_index_support=True)
        assert result.tolist() == expected.tolist()
    with expect_call_error("indices has -1 at [0, 1], which is out of range for size 3"):
        ge.gather_v2(x, index, 2)


def test_reduce_sum_with_no_axes():
    x = np.int8([[100, 100]])
    assert ge.reduce_sum(x, []).tolist() == [[100, 100]]
    assert ge.reduce_sum(x, [], noop_with_empty_axes=False) == -56


def test_invalid_index_leaves_the_ref_unchanged():
    var = make_zeros(3)
    with expect_call_error("indices has 3 at [1, 0]"):
        ge.scatter_nd_update(var, np.array([[0], [3]]), np.ones(2, np.float32))
    assert not var.any()


@parametrize_floats
def test_activations(dtype):
    (x,) = make_normal_arrays(dtype, (4, 6, 5))
    x[0, 0, :2] = [-100, 100]
    t = to_double_tensor(x)
    assert_close(ge.gelu(x), torch.nn.functional.gelu(t, approximate="tanh"), dtype)
    assert_close(ge.swi_glu(x, dim=1), torch.nn.functional.silu(t[:, :3]) * t[:, 3:], dtype)
    assert_close(ge.softmax_v2(x), t.softmax(-1), dtype)
    assert_close(ge.softmax_v2(x, axes=[1, 2]), t.flatten(1).softmax(1).view(t.shape), dtype)
    widened = "float32" if dtype == "float16" else dtype
    assert_close(ge.softmax_v2(x, half_to_float=True), t.softmax(-1), widened)
    assert_close(ge.softmax_v2(t.numpy()), t.softmax(-1), "float64")


@parametrize_floats
@pytest.mark.parametrize("wide_gamma", [False, True])
def test_norms(dtype, wide_gamma):
    parameters = "float32" if wide_gamma else dtype
    (x,), (gamma, beta) = (
        make_normal_arrays(dtype, (3, 4, 17)),
        make_normal_arrays(parameters, (4, 17), (4, 17)),
    )
    t = to_double_tensor(x)
    y, rstd = ge.rms_norm(x, gamma, epsilon=0.1)
    assert_close(y, torch.nn.functional.rms_norm(t, (4, 17), to_double_tensor(gamma), 0.1), dtype)
    assert_close(rstd, (t.square().mean((1, 2), keepdim=True) + 0.1).rsqrt(), "float32")
    y, mean, variance = ge.layer_norm(
        x, gamma, beta, begin_norm_axis=-1, begin_params_axis=1, epsilon=0.1
    )
    assert_close(
        y,
        torch.nn.functional.layer_norm(t, [17], eps=0.1) * to_double_tensor(gamma)
        + to_double_tensor(beta),
        dtype,
    )
    assert_close(mean, t.mean(-1, keepdim=True), parameters)
    assert_close(variance, t.var(-1, correction=0, keepdim=True), parameters)


@parametrize_floats
@pytest.mark.parametrize("mode", range(4))
def test_rotary_position_embedding(dtype, mode):
    x, cos, sin = make_normal_arrays(dtype, (2, 3, 2, 8), (1, 3, 1, 8), (1, 3, 1, 8))
    own = [0, 2, 4, 6, 1, 3, 5, 7] if mode == 3 else list(range(8))
    # Counted from 1, so that the sign can be part of the position.
    partner = torch.tensor(
        [
            [-5, -6, -7, -8, 1, 2, 3, 4],
            [-2, 1, -4, 3, -6, 5, -8, 7],
            [-3, -4, 1, 2, -7, -8, 5, 6],
            [-2, -4, -6, -8, 1, 3, 5, 7],
        ][mode]
    )
    t = to_double_tensor(x)
    expected = t[..., own] * to_double_tensor(cos) + t[
        ..., partner.abs() - 1
    ] * partner.sign() * to_double_tensor(sin)
    assert_close(ge.rotary_position_embedding(x, cos, sin, mode=mode), expected, dtype)


@parametrize_floats
@pytest.mark.parametrize(
    ("transpose_x1", "transpose_x2"), list(itertools.product([False, True], repeat=2))
)
def test_matrix_products(dtype, transpose_x1, transpose_x2):
    a, b = make_normal_arrays(dtype, (2, 1, 3, 20), (4, 20, 5))
    (bias,) = make_normal_arrays("float32" if transpose_x1 else dtype, (5,))
    x1, x2 = a.mT if transpose_x1 else a, b.mT if transpose_x2 else b
    expected = to_double_tensor(a) @ to_double_tensor(b) + to_double_tensor(bias)
    assert_close(
        ge.batch_mat_mul_v3(x1, x2, bias, adj_x1=transpose_x1, adj_x2=transpose_x2),
        expected,
        dtype,
        1e-5,
    )
    weight = opreg.to_format(x2[0], "FRACTAL_NZ")
    result = ge.mat_mul_v3(
        x1[0, 0], weight, bias, transpose_x1=transpose_x1, transpose_x2=transpose_x2
    )
    assert_close(result, expected[0, 0], dtype, 1e-5)


@pytest.mark.parametrize("target", QUANTIZED)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_dynamic_quant(dtype, target):
    x, smooth = make_normal_arrays(dtype, (2, 3, 8), (3, 8))
    x[1, 2] = 0
    by_row = to_double_tensor(smooth)[[0, 0, 2, 2, 2, 2]].view(2, 3, 8)
    for extra, factor in (
        ((), 1),
        ((smooth[0],), to_double_tensor(smooth[0])),
        ((smooth, np.int32([2, 2, 6])), by_row),
    ):
        y, scale = ge.dynamic_quant(x, *extra, dst_type=DTYPES[target].code)
        t = to_double_tensor(x) * factor
        expected = t.abs().amax(-1) / QUANTIZED[target]
        assert_close(scale, expected, "float32", 0)
        assert_quantized(y, (t / expected[..., None]).nan_to_num(), target)


@pytest.mark.parametrize("target", QUANTIZED)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_ascend_quant(dtype, target):
    (x,) = make_normal_arrays(dtype, (5, 8))
    y = ge.ascend_quant(x, scale=9, offset=0.3, sqrt_mode=True, dst_type=DTYPES[target].code)
    assert_quantized(y, to_double_tensor(x) * 81 + 0.3, target)


@pytest.mark.parametrize("mode", ["Round", "Floor", "Ceil", "Trunc"])
def test_ascend_quant_rounding(mode):
    x = np.float32([-2.5, -0.7, 0.5, 1.5, 1.7])
    result = ge.ascend_quant(x, scale=1, offset=0, round_mode=mode)
    assert result.tolist() == getattr(torch, mode.lower())(torch.tensor(x)).tolist()


@parametrize_floats
@pytest.mark.parametrize("target", sorted(QUANTIZED.keys() - {"int4"}))
@pytest.mark.parametrize("div_mode", [True, False])
def test_add_rms_norm_quant(dtype, target, div_mode):
    x1, x2, gamma, scales1, scales2, beta = make_normal_arrays(dtype, (3, 8), (3, 8), *[(8,)] * 4)
    zero_points = np.arange(8, dtype=np.int32)
    attrs = {"div_mode": div_mode, "dst_type": DTYPES[target].code, "epsilon": 0.1}
    y1, y2, x = ge.add_rms_norm_quant(
        x1, x2, gamma, scales1, scales2, None, zero_points, beta, **attrs
    )
    norm = torch.nn.functional.rms_norm(
        to_double_tensor(x1) + to_double_tensor(x2), [8], to_double_tensor(gamma), 0.1
    ) + to_double_tensor(beta)
    power = -1 if div_mode else 1
    assert_quantized(y1, norm * to_double_tensor(scales1) ** power, target)
    assert_quantized(
        y2, norm * to_double_tensor(scales2) ** power + to_double_tensor(zero_points), target
    )
    assert_close(x, to_double_tensor(x1) + to_double_tensor(x2), dtype)
    assert ge.add_rms_norm_quant(x1, x2, gamma, scales1).y2.tolist() == [0]


class TestQuantBatchMatmul:
    random = np.random.default_rng(0)
    a, b = random.integers(-8, 8, (2, 3, 16)), random.integers(-8, 8, (16, 4))
    scale, pertoken = np.float32([0.5, 0.25, 2, 0.125]), np.float32([0.1, 0.2, 0.3])
    product = torch.tensor(a) @ torch.tensor(b)

    @parametrize_floats
    @pytest.mark.parametrize("source", QUANTIZED)
    def test_float_results(self, dtype, source):
        x1, x2 = opreg.cast(self.a, source), opreg.cast(self.b.T, source)
        (bias,) = make_normal_arrays(dtype, (4,))
        attrs = {"dtype": DTYPES[dtype].code, "transpose_x2": True}
        y = ge.quant_batch_matmul_v3(x1, x2, self.scale, None, bias, self.pertoken, **attrs)
        scaled = (
            to_double_tensor(x1)
            @ to_double_tensor(x2).T
            * to_double_tensor(self.scale)
            * to_double_tensor(self.pertoken)[:, None]
        )
        assert_close(y, scaled + to_double_tensor(bias), dtype, 1e-5)

    def test_integer_results_and_packed_scales(self):
        x1, x2, bias = self.a.astype("i1"), self.b.astype("i1"), np.int32([1, -2, 3, 40])
        total = self.product + torch.tensor(bias)
        assert (
            ge.quant_batch_matmul_v3(x1, x2, self.scale, None, bias, dtype=3).tolist()
            == total.tolist()
        )
        packed = self.scale.view(np.uint32).astype(np.uint64) | np.uint64(
            1 << 46 | (-3 & 0x1FF) << 37
        )
        expected = (total * to_double_tensor(self.scale) - 3).round().clamp(-128, 127).tolist()
        for scale, offset in (
            (self.scale, np.float32([-3])),
            (packed, None),
            (packed.view("i8"), None),
        ):
            assert (
                ge.quant_batch_matmul_v3(x1, x2, scale, offset, bias, dtype=2).tolist() == expected
            )

    def test_a_long_sum_is_exact(self):
        x = np.full((1, 5001), 127, np.int8)
        assert ge.quant_batch_matmul_v3(x, x.T, self.scale[:1], dtype=3) == 5001 * 127**2


@parametrize_floats
@pytest.mark.parametrize("norm_type", [0, 1])
@pytest.mark.parametrize(("group_count", "k_group", "mode"), [(1, 1, 0), (4, 2, 0), (4, 2, 1)])
def test_moe_gating_top_k(dtype, norm_type, group_count, k_group, mode):
    x, bias = make_normal_arrays(dtype, (9, 16), (16,))
    attrs = {"k_group": k_group, "group_count": group_count, "group_select_mode": mode}
    y, experts, out = ge.moe_gating_top_k(
        x, bias, k=3, norm_type=norm_type, routed_scaling_factor=2.5, **attrs
    )
    scores = to_double_tensor(x).sigmoid() if norm_type else to_double_tensor(x).softmax(-1)
    groups = (scores + to_double_tensor(bias)).view(9, group_count, -1)
    kept = groups.topk(mode + 1).values.sum(-1).topk(k_group).indices
    mask = torch.full((9, group_count), -torch.inf).scatter(1, kept, 0)
    selected = (groups + mask[..., None]).flatten(1).topk(3).indices
    weights = scores.gather(1, selected)
    assert experts.tolist() == selected.tolist()
    assert_close(y, 2.5 * (weights / weights.sum(1, keepdim=True) if norm_type else weights), dtype)
    assert_close(out, scores, "float32")


@parametrize_floats
def test_moe_routing(dtype):
    tokens, k = 5, 2
    x, x1, x2, bias, scales = make_normal_arrays(dtype, *[(tokens, 4)] * 3, (3, 4), (tokens, k))
    experts = np.random.default_rng(0).integers(0, 3, (tokens, k), np.int32)
    row_idx = np.arange(tokens * k, dtype=np.int32).reshape(k, tokens).T
    pairs = sorted(zip(experts.flat, row_idx.flat, strict=True), key=lambda pair: pair[0])
    rows = [row for _, row in pairs]
    expanded, sorted_indices, sorted_experts = ge.moe_init_routing(
        x, row_idx, experts, active_num=0
    )
    assert expanded.tolist() == [x[row % tokens].tolist() for row in rows]
    assert sorted_indices.tolist() == [rows.index(row) for row in range(tokens * k)]
    assert sorted_experts.tolist() == [expert for expert, _ in pairs]
    assert (
        ge.moe_init_routing(x, row_idx, experts, active_num=2)[0].tolist() == expanded[:4].tolist()
    )

    expected = to_double_tensor(x1) + to_double_tensor(x2)
    for i, j in itertools.product(range(tokens), range(k)):
        expected[i] += to_double_tensor(scales)[i, j] * (
            to_double_tensor(x)[i] + to_double_tensor(bias)[experts[i, j]]
        )
    assert_close(
        ge.moe_finalize_routing(expanded, x1, x2, bias, scales, sorted_indices, experts),
        expected,
        dtype,
    )
    with expect_call_error("input 'row_idx' must not hold a value twice"):
        ge.moe_init_routing(x, row_idx // 2, experts, active_num=0)


MATRIX, BYTES = T("float32", (2, 2)), T("int8", (2, 2))


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "name"),
    [
        (ge.gather_v2, (MATRIX, T("int32"), 0), {"is_preprocessed": True}, "is_preprocessed"),
        (ge.trans_data, (MATRIX,), {"src_format": "ND", "dst_format": "ND", "groups": 2}, "groups"),
        (
            ge.ascend_quant,
            (MATRIX,),
            {"scale": 1, "offset": 0, "round_mode": "Hybrid"},
            "round_mode",
        ),
        (ge.add_rms_norm_quant, [MATRIX] * 4, {"axis": 0}, "axis"),
        (ge.mat_mul_v3, (MATRIX, MATRIX, None, BYTES), {}, "offset_w"),
        (ge.batch_mat_mul_v3, (MATRIX, MATRIX), {"offset_x": 1}, "offset_x"),
        (ge.quant_batch_matmul_v3, (BYTES, BYTES, MATRIX), {"dtype": 0}, "scales for each block"),
        (
            ge.quant_batch_matmul_v3,
            (BYTES, BYTES, T("float8_e8m0")),
            {"dtype": 0},
            "float8_e8m0fnu",
        ),
        (ge.moe_gating_top_k, (MATRIX,), {"k": 1, "renorm": 1}, "renorm"),
    ],
)
def test_unsupported_mode_is_rejected_and_documented(op, inputs, attrs, name):
    with expect_call_error(name, "not covered"):
        op.infer(*inputs, **attrs)
    assert name in " ".join(op.spec.doc.split()).partition("Not covered:")[2]


def test_the_moe_example_matches_torch(capsys):
    example = runpy.run_path(str(ROOT / "examples/moe_block.py"), run_name="__main__")
    assert example["graph"].outputs[0].shape == ("tokens", 32)
    assert capsys.readouterr().out.count("equal to torch") == 4


def test_long_strided_sums_keep_their_precision():
    x = np.full((1_000_000, 2), 0.1, np.float32)
    np.testing.assert_allclose(ge.reduce_sum(x, [0]), [1e5, 1e5], rtol=1e-6)
    x[0] = 1
    exact = np.exp(x[:, 0].astype(np.float64))
    np.testing.assert_allclose(ge.softmax_v2(x, axes=[0])[:, 0], exact / exact.sum(), rtol=1e-6)


def test_the_value_of_a_number_never_changes_a_result_dtype():
    assert ge.mul(np.int8([1]), 100).dtype == np.int8
    with expect_call_error("input 'x2' must be int8, got 200"):
        ge.mul(np.int8([1]), 200)


def test_backward_skips_inputs_that_no_float_output_depends_on():
    x, parameter = torch.ones(2, 4, requires_grad=True), torch.ones(4, requires_grad=True)
    ge.moe_gating_top_k(x, parameter, k=2).y.sum().backward()
    x.grad = None
    ge.add_rms_norm_quant(x, x, parameter, parameter).x.sum().backward()
    assert (x.grad.tolist(), parameter.grad) == ([[2] * 4] * 2, None)
