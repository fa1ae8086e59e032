"""`from_torch`, references written in torch, and the conformance of imported ops."""

import itertools
import pickle

import numpy as np
import pytest
import torch

import opreg
from opreg import from_torch
from opreg.process.serialization import serialize_value
from support import T, define_op, expect_error, make_op_yaml

LIBRARY = torch.library.Library("imported", "FRAGMENT")
NUMBERS = itertools.count()


def define_torch_op(schema, kernel, fake=None):
    name = f"op{next(NUMBERS)}"
    LIBRARY.define(name + schema)
    LIBRARY.impl(name, kernel, "CPU")
    if fake:
        torch.library.register_fake(f"imported::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.imported, name)


def conform(op, **options):
    return opreg.testing.conform(op, "torch", level="quick", **options)


def compute_rms_norm(x, weight, *, eps):
    values = x.float()
    return values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps) * weight


def rms_norm_kernel(x, eps, weight):
    if x.dtype not in (torch.float32, torch.bfloat16):
        raise RuntimeError(f"not implemented for {x.dtype}")
    return compute_rms_norm(x, weight, eps=eps).to(x.dtype).contiguous()


def make_like_first(x, *others):
    return x.new_empty(x.shape)


RMS_NORM_SCHEMA = "(Tensor x, float eps, Tensor weight) -> Tensor"
RMS_NORM = define_torch_op(RMS_NORM_SCHEMA, rms_norm_kernel, make_like_first)


def test_call_has_the_schema_s_arguments_and_the_fake_s_types():
    op = from_torch(RMS_NORM, lambda x, weight, *, eps: x / np.sqrt(eps) * weight)
    assert op.spec.qualified_name == f"imported.{RMS_NORM.__name__}"
    x, weight = torch.randn(3, 4), torch.randn(4)
    assert torch.equal(op(x, weight, eps=0.5), RMS_NORM(x, 0.5, weight))
    assert op.infer(T("bfloat16", ("B", 4)), T("bfloat16", (4,)), eps=1) == T("bfloat16", ("B", 4))
    y = op(np.ones(2, np.float16), np.ones(2, np.float16), eps=4)
    assert (y.dtype, y.tolist()) == (np.float16, [0.5, 0.5])


def test_symbolic_sizes_pass_through_the_fake():
    cat = from_torch(torch.ops.aten.cat)
    assert str(cat.infer([T("int8", ("A", 2)), T("int8", ("B", 2))])) == "int8[A + B, 2]"
    assert from_torch(torch.ops.aten.nonzero).infer(T("bool", (5,))) == T("int64", (None, 1))
    with expect_error(opreg.CallError, "the fake of aten::cat raised"):
        cat([torch.ones(2, 2), torch.ones(2, 3)])


def test_overloads_refs_and_attr_types():
    x = torch.ones(2)
    assert from_torch(torch.ops.aten.add_.Tensor)(x, torch.ones(2), alpha=2) is x
    assert x.tolist() == [3, 3]
    total = from_torch(torch.ops.aten.sum.dim_IntList)
    assert total.spec.name == "sum.dim_IntList"
    assert total(torch.ones(2, 3), dim=[1], dtype="float64").dtype == torch.float64
    clone = from_torch(torch.ops.aten.clone)
    assert clone(torch.ones(2, 3).T, memory_format="contiguous_format").is_contiguous()
    values, indices = from_torch(torch.ops.aten.topk)(torch.tensor([1.0, 3.0]), k=1)
    assert (values.item(), indices.item()) == (3, 1)


def test_custom_op_keeps_its_autograd_and_conform_tests_it():
    @torch.library.custom_op("imported::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return 3 * x

    triple.register_autograd(lambda context, gradient: 5 * gradient)
    x = torch.ones(2, requires_grad=True)
    from_torch(triple)(x).sum().backward()
    assert x.grad.tolist() == [5, 5]
    triple.register_fake(make_like_first)
    report = conform(from_torch(triple, lambda x: 3 * x), max_failures=1)
    assert "gradient" in report.failures[0].check


def test_declared_layout_is_given_to_the_torch_op():
    torch_op = define_torch_op("(Tensor x) -> bool", lambda x: x.is_contiguous())
    assert not from_torch(torch_op)(torch.ones(2, 3).T)
    assert from_torch(torch_op, contiguous=True)(torch.ones(2, 3).T)


def test_imported_op_can_be_sent_to_a_worker():
    op = pickle.loads(serialize_value(from_torch(RMS_NORM)))
    assert op(torch.ones(2), torch.ones(2), eps=3).tolist() == [0.5, 0.5]


def test_invalid_arguments_are_named():
    with expect_error(opreg.CallError, "takes an op under torch.ops"):
        from_torch(torch.add)
    with expect_error(opreg.CallError, "select an overload", "Tensor"):
        from_torch(torch.ops.aten.eq_)
    with expect_error(opreg.DefinitionError, "the reference does not take attr 'eps'"):
        from_torch(RMS_NORM, lambda x, weight: x)
    with expect_error(opreg.DefinitionError, "did you mean 'weight'"):
        from_torch(RMS_NORM, definition={"inputs": {"wieght": "float32"}})
    with expect_error(opreg.DefinitionError, "inputs ['x'], but the schema has ['weight', 'x']"):
        from_torch(RMS_NORM, definition=define_op("inputs: {x: float32}"))
    with expect_error(opreg.DefinitionError, "'s' has type Storage"):
        from_torch(define_torch_op("(Storage s) -> Tensor", print))


def test_torch_reference_keeps_float64_and_updates_refs():
    def accumulate(x, y):
        x += y.float() + torch.zeros(1).to(torch.float32)

    op = (
        opreg.reg_op("imported.Accumulate")
        .input("x", "float64[N]")
        .input("y", "float64[N]")
        .output("x")
        .reference_arrays("torch")
    )(accumulate)
    x = np.zeros(2)[::-1]
    op(x, np.array([1 + 2**-40, 2]))
    assert x.tolist() == [1 + 2**-40, 2]


def test_correct_op_conforms_under_the_inferred_contract():
    report = conform(from_torch(RMS_NORM, compute_rms_norm))
    assert report.ok, report
    assert report.contract.startswith("x=T[*B, M, N], weight=T[N]; T in bfloat16|float32; eps in")
    assert report.contract in str(report)


def test_op_that_extends_its_source_conforms_under_its_own_contract(write):
    name = RMS_NORM.__name__
    write("ops.cpp", f'TORCH_LIBRARY(imported, m) {{ m.def("{name}{RMS_NORM_SCHEMA}"); }}')
    body = """
    extends: ops.cpp
    inputs: {x: 'float32[M, N]', weight: 'float32[N]'}
    attrs: {eps: {examples: [0.1]}}
    outputs: {y: 'float32[M, N]'}
    """
    definition = opreg.load(write("ops.yaml", make_op_yaml(body).replace("Op:", f"{name}:")))[name]
    report = conform(from_torch(RMS_NORM, compute_rms_norm, definition=definition))
    assert report.ok, report
    assert not report.contract


def scale_kernel(x, weight):
    x *= weight


def gate_kernel(out, x):
    torch._check(x.shape[-1] == 2 * out.shape[-1] and x.shape[:-1] == out.shape[:-1])
    gate, value = x.float().tensor_split(2, -1)
    out.copy_(gate * value)


@pytest.mark.parametrize(
    ("schema", "kernel", "fake", "reference", "contract"),
    [
        (
            "(Tensor! out, Tensor input) -> ()",
            gate_kernel,
            None,
            gate_kernel,
            "out=T[*B, M, N // 2], input=T[*B, M, N]",
        ),
        (
            "(Tensor! x, Tensor weight) -> ()",
            scale_kernel,
            None,
            lambda x, weight: x * weight,
            "x=T[*B, M, N], weight=T[N]; T in float16|bfloat16|float32",
        ),
        (
            "(Tensor a, Tensor w, Tensor? bias) -> Tensor",
            torch.nn.functional.linear,
            lambda a, w, bias: a.new_empty(*a.shape[:-1], w.size(-2)),
            lambda a, w, bias: np.einsum("...n,kn->...k", a, w) + (0 if bias is None else bias),
            "a=T[*B, M, N], w=T[K, N], bias=T[K]",
        ),
        (
            "(Tensor table, Tensor ids) -> Tensor",
            lambda table, ids: table.index_select(0, ids),
            lambda table, ids: table.new_empty(len(ids), *table.shape[1:]),
            lambda table, ids: table[ids],
            "table=T[M, N], ids=int32|int64[K]",
        ),
    ],
    ids=["destination", "in place", "linear", "gather"],
)
def test_valid_calls_are_found(schema, kernel, fake, reference, contract):
    op = from_torch(define_torch_op(schema, kernel, fake), reference)
    report = conform(op, case=0)
    assert report.ok, report
    assert report.contract.startswith(contract)


def negate(x):
    return -x


@pytest.mark.parametrize("reference", [None, negate], ids=["without reference", "with reference"])
@pytest.mark.parametrize(
    ("kernel", "fake", "check", "message"),
    [
        (negate, lambda x: x.new_empty(x.shape[::-1]), "fake", "output 'output' shape"),
        (negate, lambda x: x.new_empty(x.shape).double(), "fake", "dtype torch.float64"),
        (
            lambda x: -x.transpose(0, -1).contiguous().transpose(0, -1),
            make_like_first,
            "fake",
            "strides",
        ),
        (lambda x: x.neg_().clone(), make_like_first, "schema", "writes argument 'x'"),
    ],
    ids=["shape", "dtype", "strides", "write"],
)
def test_wrong_declaration_fails(kernel, fake, check, message, reference):
    op = from_torch(define_torch_op("(Tensor x) -> Tensor", kernel, fake), reference)
    failure = conform(op, max_failures=1).failures[0]
    assert (failure.check, message in failure.message) == (check, True), failure


@pytest.mark.parametrize(
    ("schema", "kernel", "message"),
    [
        ("(Tensor x) -> Tensor", lambda x: x.view(x.shape), "shares memory with argument 'x'"),
        ("(Tensor(a!) x) -> Tensor(a!)", torch.clone, "but it is a new tensor"),
    ],
)
def test_wrong_aliasing_fails(schema, kernel, message):
    op = from_torch(define_torch_op(schema, kernel, make_like_first), lambda x: x)
    assert message in conform(op, max_failures=1).failures[0].message


def test_kernel_that_agrees_only_on_a_degenerate_shape_fails():
    torch_op = define_torch_op(
        "(Tensor x, Tensor weight) -> Tensor", lambda x, w: x * w.flatten()[0], make_like_first
    )
    report = conform(from_torch(torch_op, lambda x, weight: x * weight), max_failures=1)
    assert report.failures[0].check == "numbers"


def test_what_is_not_checked_is_a_gap():
    report = conform(from_torch(define_torch_op("(Tensor x) -> Tensor", torch.clone)))
    assert report.verdict == "INCOMPLETE"
    assert [gap.message[:22] for gap in report.gaps] == [
        "the op has no fake, so",
        "the op has no referenc",
    ]
    torch_op = define_torch_op("(Tensor x, str mode) -> Tensor", print, make_like_first)
    assert "no valid call was found" in conform(from_torch(torch_op)).gaps[0].message


def test_kernel_that_is_right_only_on_other_shapes_is_incomplete():
    def scale_columns(x, scale):
        if scale.shape not in (x.shape, x.shape[-1:]):
            raise RuntimeError("scale must have the shape of x or of its last dim")
        return (x * scale if scale.ndim > 1 else x + scale).contiguous()

    op = define_torch_op("(Tensor x, Tensor scale) -> Tensor", scale_columns, make_like_first)
    report = conform(from_torch(op, lambda x, scale: x * scale))
    assert not report.ok
    assert any("scale=T[N], but then differs" in gap.message for gap in report.gaps)
