import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch

import opreg
from opreg_ops import ge, relax
from support import ROOT, T, define_op, expect_call_error, expect_error, make_op_yaml


def test_tensors_select_backend_and_keep_device():
    x = torch.ones(2, 4, dtype=torch.bfloat16, device="meta")
    y, rstd, _ = ge.add_rms_norm(x, x, x[0])
    assert (y.device.type, y.dtype, rstd.shape) == ("meta", torch.bfloat16, (2, 1))
    assert ge.mul(torch.nn.Parameter(torch.ones(2)), 2).tolist() == [2, 2]


def test_views_are_copied():
    x = torch.arange(6).view(2, 3)
    for _ in range(2):
        for result in (relax.permute_dims(x), *relax.split(x[1], indices_or_sections=2)):
            result.zero_()
    assert x.sum() == 15


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_out_of_range_index_is_refused_and_device_stays_usable(device):
    data, index = torch.zeros(3, device=device), torch.tensor([[0], [3]], device=device)
    with expect_call_error("indices[..., 0] has 3, which is out of range for size 3"):
        ge.scatter_nd_update(data, index, torch.ones(2, device=device))
    with expect_call_error("has -4"):
        relax.gather_elements(data, -1 - index[:, 0])
    assert data.sum().item() == 0


def test_casts_round_once_and_packed_scales_are_read():
    just_above_a_tie = torch.tensor([1 + 2.0**-8 + 2.0**-40], dtype=torch.float64)
    assert ge.cast(just_above_a_tie, dst_type=27).item() == 1 + 2.0**-7
    x, packed = torch.tensor([[4]], dtype=torch.int8), torch.tensor([0x3F000000 | 5 << 37])
    assert ge.quant_batch_matmul_v3(x, x, packed, dtype=2).item() == 16 * 0.5 + 5


def test_graph_moves_constants_and_reports_backends():
    only_reference = define_op("inputs: {x: 'float32[N]'}\noutputs: {y: 'float32[N]'}", np.negative)
    graph = opreg.trace(lambda x: only_reference(ge.add(x, np.float32([1]))), T("float32", (1,)))
    with expect_error(opreg.BackendError, "backend 'torch' has no kernel"):
        graph(torch.ones(1))
    with opreg.backend(fallback=True):
        result, node_backends = graph.explain(torch.ones(1))
    assert torch.equal(result, torch.tensor([-2.0]))
    assert [(node.spec.name, backend) for node, backend in node_backends] == [
        ("Add", "torch"),
        ("Op", "numpy"),
    ]


def test_missing_extra_is_named():
    program = """
import sys, numpy as np, opreg
sys.modules["torch"] = sys.modules["tvm_ffi"] = None
for name in ("torch", "ffi"):
    try:
        opreg.backend(name).__enter__()
    except opreg.BackendError as error:
        print(error)
"""
    stdout = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "its extra `torch`" in stdout
    assert "its extra `ffi`" in stdout


@pytest.mark.gpu
def test_triton_example_conforms():
    subprocess.run([sys.executable, ROOT / "examples/triton_kernel.py"], check=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
class TestExport:
    def test_every_built_in_op_can_be_registered(self, write, cli):
        status, _, err = cli("gen", "relax", "ge", "--to", "torch")
        assert (status, "While: it is not registered" in err) == (0, True)
        for dialect in ("relax", "ge"):
            module = runpy.run_path(f"{dialect}_torch.py")
            names = [name for name in module["__all__"] if name.islower()]
            assert len(names) >= 19
            missing = {name for name in names if not hasattr(getattr(torch.ops, dialect), name)}
            assert missing == {name for name in names if module[name].spec.regions}

    def test_one_compilation_serves_three_batch_sizes(self, write, cli):
        status, _, err = cli("gen", ROOT / "examples/ops.yaml", "--to", "torch")
        assert (status, "CPU tensors run the NumPy reference" in err) == (0, True)
        runpy.run_path("acme_torch.py")
        norm, split = opreg.to_torch(ge.add_rms_norm), opreg.to_torch(relax.split)

        def block(x, gamma):
            head, tail = split(norm(x, x, gamma)[0], indices_or_sections=[1])
            return torch.ops.acme.swi_glu(torch.cat([tail, head]), beta=2.0) + 1

        counter = pytest.importorskip("torch._dynamo.testing").CompileCounterWithBackend(
            "aot_eager"
        )
        compiled = torch.compile(block, backend=counter, fullgraph=True, dynamic=True)
        for batch in (4, 5, 6):
            x, gamma = torch.randn(batch, 16), torch.randn(16)
            torch.testing.assert_close(compiled(x, gamma), block(x, gamma))
        assert counter.frame_count == 1

    def test_transposed_result_is_made_contiguous(self):
        op = define_op("inputs: {x: 'float32[M, N]'}\noutputs: {y: 'float32[N, M]'}")
        op.kernel("torch")(lambda x: x.clone().T)
        assert opreg.to_torch(op, "transposing")(torch.ones(2, 3)).is_contiguous()

    @pytest.mark.parametrize("outputs", ["{}", "{x: }"])
    def test_compiler_keeps_an_effect_whose_results_are_unused(self, outputs):
        calls = []
        op = define_op(
            f"inputs: {{x: float32}}\noutputs: {outputs}\neffect: collective",
            lambda x: calls.append(1),
        )
        exported = opreg.to_torch(op, f"effects{len(outputs)}")

        @torch.compile(backend="aot_eager", fullgraph=True)
        def twice(x):
            unused = x + 1
            exported(unused)
            exported(unused)
            return x * 2

        twice(torch.ones(2))
        assert len(calls) == 2

    def test_collective_updates_its_ref_and_waits(self):
        op = define_op(
            "inputs: {x: 'float32[N]'}\noutputs: {x: }\neffect: collective", lambda x: x + 1
        )
        exported, x = opreg.to_torch(op, "updating"), torch.zeros(2)
        torch.library.opcheck(exported.default, (x,))
        torch.compile(lambda x: exported(x), backend="aot_eager", fullgraph=True)(x)
        assert x.tolist() == [1, 1]
        barrier = opreg.to_torch(ge.distribute_barrier)
        with expect_error(opreg.CommError, "rank 1 ended without calling DistributeBarrier"):
            opreg.spawn(lambda rank: rank or barrier(x, group="world", world_size=2), 2)

    def test_unsupported_attr_type_is_reported(self, write, cli):
        err = cli(
            "gen", write("ops.yaml", make_op_yaml("attrs: {a: named_attrs}")), "--to", "torch"
        )[2]
        assert "Op: it is not registered: torch has no attr type for named_attrs" in err

    def test_registered_op_runs_on_the_selected_backend(self):
        op = define_op("inputs: {x: 'float32[N]'}\noutputs: {y: 'float32[N]'}", lambda x: x + 1)
        op.kernel("triton")(lambda x: x + 2)
        op.kernel("torch")(lambda x: x + 3)
        registered, x = opreg.to_torch(op, "selecting"), torch.zeros(1)
        compiled = torch.compile(lambda x: registered(x), backend="aot_eager", fullgraph=True)
        for name, expected in (("numpy", 1), ("triton", 2), (None, 3)):
            with opreg.backend(name):
                assert registered(x).item() == compiled(x).item() == expected
        with (
            opreg.backend("triton"),
            expect_error(opreg.UnsupportedError, "'triton' has no kernel"),
        ):
            opreg.to_torch(ge.mul)(x, x)

    def test_empty_output_does_not_alias_an_input(self):
        split = opreg.to_torch(relax.split)
        assert list(map(len, split(torch.ones(4, 2), indices_or_sections=[2, 2]))) == [2, 0, 2]
        assert list(map(len, split(torch.ones(0, 2), indices_or_sections=[0]))) == [0, 0]

    def test_overload_count_is_limited(self):
        attrs = ", ".join(f"a{index}: 'int | list[int]'" for index in range(40))
        with expect_error(
            opreg.BackendError, "40 attrs of union type", "limit of 256 torch overloads"
        ):
            opreg.to_torch(define_op(f"attrs: {{{attrs}}}"), "unions")

    def test_defaults_without_schema_literal_round_trip(self):
        seen = []
        op = define_op(
            """
            attrs:
              from: {type: str, default: 'a"\\\\ 中'}
              big: {type: float, default: .inf}
              ratios: {type: "list[float]", default: [0.5]}
              to: {type: dtype, default: float16}
              tiny: {type: float, default: 1e-20}
            outputs: {y: 'int64[]'}
            """,
            lambda **attrs: seen.append(attrs) or 0,
        )
        op()
        opreg.to_torch(op, "defaults")()
        assert seen[0] == seen[1]


def test_plain_op_runs_between_compiled_graphs():
    x = torch.linspace(-2, 2, 5)
    gelu = torch.compiler.disable(ge.gelu)
    compiled = torch.compile(lambda a: gelu(a) + 1, backend="aot_eager")
    for size in (5, 3, 4):
        expected = torch.nn.functional.gelu(x[:size], approximate="tanh") + 1
        torch.testing.assert_close(compiled(x[:size]), expected)


def test_result_too_large_to_allocate_is_refused():
    with expect_call_error("too large to allocate"):
        relax.tile(torch.ones(2), repeats=[2**50])


def test_broadcast_ref_is_refused_and_unchanged():
    ref = torch.zeros(1).expand(4)
    with expect_call_error("is updated in place, but has elements that share memory"):
        ge.scatter_nd_update(ref, torch.tensor([[0]]), torch.tensor([1.0]))
    assert not ref.any()


def test_registered_op_must_produce_outputs_of_its_fake():
    op = define_op(
        """
        inputs: {x: 'float32[N]'}
        attrs: {produce_z: bool}
        outputs: {y: 'float32[N]', z: {type: 'float32[N]', optional: true}}
        """,
        lambda x, *, produce_z: (x * 2, x * 3 if produce_z else None),
    )
    exported, x = opreg.to_torch(op, "optional_output"), torch.ones(2)
    torch.library.opcheck(exported, (x,), {"produce_z": True})
    with expect_error(opreg.BackendError, "output 'z' was not produced"):
        exported(x, produce_z=False)
