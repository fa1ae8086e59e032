"""Layouts, guard regions, state between calls, streams and huge tensors."""

import ctypes
import functools
import itertools
import threading

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import opreg
from opreg.backends.host_memory import intercept_numpy, limit_host_memory
from opreg.device.backend import find_backend
from opreg.model.workload import Workload, WorkloadTensor
from opreg.testing import conform, huge_tensors
from opreg.testing.cases.layouts import LAYOUT_SCENARIOS, Layout
from opreg.testing.context import CheckContext, make_comparator, make_generator, make_kernel_runner
from opreg.testing.guards import GuardedTensor
from opreg.testing.options import ConformOptions
from support import define_op, expect_call_error

UNARY = "inputs: {x: 'float32[M, N]'}\noutputs: {y: 'float32[M, N]'}\nsplits: [M]\n"
negate = define_op(UNARY, np.negative)
scale = define_op(UNARY + "attrs: {k: {type: int, choices: [2, 3]}}", lambda x, *, k: x * k)
add = define_op(
    "inputs: {a: 'float32[M, N]', b: 'float32[M, N]'}\noutputs: {y: 'float32[M, N]'}", np.add
)
negate_in_place = define_op(
    "inputs: {x: 'float32[M, N]'}\noutputs: {x: }\nsplits: [M]", np.negative
)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FAMILIES = [
    ("numpy", "cpu"),
    ("torch", "cpu"),
    pytest.param("torch", "cuda", marks=pytest.mark.gpu),
]


@functools.cache
def find_case_numbers(op, scenario):
    generator = make_generator(op.operator, ConformOptions())
    numbers = range(generator.case_count)
    return [number for number in numbers if generator.get_scenario(number).name == scenario]


def find_failure(op, kernel, scenario="unaligned", **options):
    """Run the first cases of one scenario, and return the first failure or None."""
    numbers = find_case_numbers(op, scenario)[:2]
    assert numbers
    for number in numbers:
        report = conform(op, kernel, case=number, **options)
        if report.failures:
            return report.failures[0]
        assert report.passed, report
    return None


def view_memory(array, offset, count=1):
    """Return `count` elements at an offset from the first one, as a raw pointer reaches them."""
    address = array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()
    memory = (ctypes.c_byte * (count * array.itemsize)).from_address(
        address + offset * array.itemsize
    )
    return np.frombuffer(memory, str(array.dtype).removeprefix("torch."))


@pytest.mark.parametrize(("family", "device"), FAMILIES)
@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "complex128", "bool"])
@pytest.mark.parametrize(
    ("strides", "offset", "side"),
    [
        ((4, 1), -1, "before its start"),
        ((4, 1), 12, "past its end"),
        ((9, 1), 4, "in a gap between its elements"),
        ((2**21, 1), 2**21 - 2, "in a gap between its elements"),
        ((1, 3), 12, "past its end"),
    ],
)
def test_guard_write_is_located(family, device, dtype, strides, offset, side):
    arrays = find_backend(family).arrays
    like, values = arrays.find_device(device), np.arange(12).reshape(3, 4) % 5
    values = values.astype(opreg.numpy_dtype(dtype))
    guarded = GuardedTensor(arrays, like, values, Layout(strides), 1)
    tensor = guarded.tensor
    np.testing.assert_array_equal(arrays.to_host(tensor), values)
    assert arrays.get_layout(tensor).strides == tuple(s * values.itemsize for s in strides)
    tensor[...] = 0
    assert guarded.describe_guard_write() is None
    if family == "torch":
        tensor.as_strided((1,), (1,), tensor.storage_offset() + offset).zero_()
    else:
        ctypes.memset(tensor.ctypes.data + offset * values.itemsize, 0, values.itemsize)
    assert guarded.describe_guard_write() == f"at element offset {offset} ({side})"


@pytest.mark.parametrize(("family", "device"), FAMILIES)
def test_correct_kernel_passes_in_every_layout_on_the_device(family, device):
    arrays, layouts = find_backend(family).arrays, []

    def kernel(x):
        assert family == "numpy" or x.device.type == device
        layouts.append(arrays.get_layout(x))
        return -x

    for scenario in LAYOUT_SCENARIOS:
        assert not find_failure(negate, kernel, scenario.name, arrays=family, device=device)
    assert {4, 8, 16} <= {layout.address % 64 for layout in layouts}
    assert any(row > 4 * shape[1] and column == 4 for _, shape, (row, column), _ in layouts)
    assert any(row == 4 < column for _, _, (row, column), _ in layouts)
    assert any(0 in layout.strides for layout in layouts)
    last_offsets = [(layout.shape[0] - 1) * layout.strides[0] for layout in layouts]
    assert any(2**31 <= offset < 2**32 for offset in last_offsets)
    assert any(2**31 <= offset // 4 < 2**32 for offset in last_offsets)
    assert max(layout.strides[0] // 4 for layout in layouts) < 2**31


def assume_dense_rows(x):
    x = x if x.strides[1] == 4 else x.copy()
    return -as_strided(x, x.shape, (4 * x.shape[1], 4))


def assume_alignment(x):
    x = np.ascontiguousarray(x)
    return -view_memory(x, -(x.ctypes.data % 16) // 4, x.size).reshape(x.shape)


def wrap_row_offsets(x):
    if x.strides[1] != 4:
        return -x
    offsets = (np.arange(len(x)) * (x.strides[0] // 4)).astype(np.int32).tolist()
    return -np.stack([view_memory(x, offset, x.shape[1]) for offset in offsets])


@pytest.mark.parametrize(
    ("kernel", "scenario", "suggestion", "declaration"),
    [
        (assume_dense_rows, "padded rows", "contiguous=True", {"contiguous": True}),
        (assume_alignment, "misaligned", "alignment=16", {"alignment": 16}),
        (wrap_row_offsets, "offsets past 2^31 elements", "contiguous=True", {"contiguous": True}),
        (
            lambda x: -x.ravel("K").reshape(x.shape),
            "permuted",
            "contiguous=True",
            {"contiguous": True},
        ),
    ],
)
def test_layout_failure_suggests_a_declaration_that_fixes_it(
    kernel, scenario, suggestion, declaration
):
    failure = find_failure(negate, kernel, scenario)
    assert failure.check == "layout"
    assert "with 'x' at " in failure.message
    assert f"pass {suggestion} to op.kernel" in failure.message
    assert not find_failure(negate, kernel, scenario, **declaration)


def test_layouts_reach_the_paths_of_other_sizes_unless_excluded():
    def kernel(x):
        return -x.ravel("K").reshape(x.shape) if x.shape[1] > 16 else -x

    assert {failure.check for failure in conform(negate, kernel, max_failures=1).failures} == {
        "layout"
    }
    assert conform(negate, kernel, exclude=["permuted"]).ok


def test_kernel_that_uses_one_inputs_strides_for_another_fails():
    def kernel(a, b):
        return a + (as_strided(b, b.shape, a.strides) if a.flags.c_contiguous else b)

    assert "with 'b' at strides" in find_failure(add, kernel, "padded rows").message


def test_refs_are_strided_but_never_broadcast():
    def kernel(x):
        np.negative(x, out=np.ascontiguousarray(x))

    assert find_failure(negate_in_place, kernel, "padded rows").check == "layout"
    assert not find_failure(negate_in_place, kernel, "padded rows", contiguous=True)

    def check_strides(x):
        assert 0 not in x.strides
        np.negative(x, out=x)

    assert not find_failure(negate_in_place, check_strides, "broadcast")


def test_layout_that_the_kernel_declines_is_a_skip():
    def kernel(x):
        if not x.flags.c_contiguous:
            raise opreg.UnsupportedError("only contiguous")
        return -x

    report = conform(negate, kernel, case=find_case_numbers(negate, "permuted")[0])
    assert ([skip.message for skip in report.skips], report.failures) == (["only contiguous"], [])


@pytest.mark.parametrize("strides", [(24, 1), (0, 1), (1, 1), (2**28, 2)])
def test_strides_of_a_workload_are_honoured(strides):
    seen = set()

    def kernel(x):
        seen.add((x.shape, x.strides))
        return -x

    workload = Workload("test.Op", (WorkloadTensor("float32", (5, 7), strides=strides),), {})
    report = conform(negate, kernel, level="quick", workloads=[workload])
    assert report.ok, report
    assert ((5, 7), (4 * strides[0], 4 * strides[1])) in seen


@pytest.mark.parametrize(
    ("family", "allocate"),
    [
        ("numpy", lambda x, type_: np.empty(x.shape, x.dtype)),
        ("numpy", lambda x, type_: np.empty_like(x)),
        ("numpy", lambda x, type_: opreg.empty(type_)),
        ("torch", lambda x, type_: torch.empty(x.shape)),
        ("torch", lambda x, type_: torch.empty_like(x)),
        ("torch", lambda x, type_: x.new_empty(x.shape)),
        ("torch", lambda x, type_: opreg.empty(type_, like=x)),
    ],
)
def test_outputs_are_guarded_and_poisoned(family, allocate):
    def make_kernel(bug):
        def kernel(x, *, output_types):
            y = allocate(x, output_types)
            y[bug == "skip" :] = -x[bug == "skip" :]
            if isinstance(bug, int):
                view_memory(y, -1 if bug < 0 else x.shape[0] * x.shape[1])[:] = 0
            return y

        return kernel

    assert not find_failure(negate, make_kernel(None), arrays=family)
    for bug, text in [
        (-1, "wrote outside output 'y' at element offset -1 (before its start)"),
        (1, "(past its end)"),
        ("skip", "output 'y' is not written at [0, 0]"),
    ]:
        assert text in find_failure(negate, make_kernel(bug), arrays=family).message


@pytest.mark.parametrize("library", [np, torch])
def test_accumulation_past_a_zeroed_output_fails(library):
    def kernel(x):
        y = library.zeros_like(x)
        y -= x
        view_memory(y, x.shape[0] * x.shape[1])[:] += 0.01
        return y

    assert find_failure(negate, kernel, arrays=library.__name__).check == "guard"


def test_copy_from_one_guard_to_another_fails():
    def kernel(x):
        y = np.empty_like(x)
        view_memory(y, 0, x.size + 1)[:] = view_memory(x, 0, x.size + 1)
        return y

    assert find_failure(define_op(UNARY, np.copy), kernel).check == "guard"


@pytest.mark.parametrize("device", DEVICES)
def test_allocations_inside_a_custom_op_are_poisoned(device):
    def implement(x):
        y = torch.empty_like(x)
        y[1:] = -x[1:]
        return y

    library = torch.library.Library("opreg_memory_test", "FRAGMENT")
    library.define(f"negate_{device}(Tensor x) -> Tensor")
    library.impl(f"negate_{device}", implement, device.upper())
    op = getattr(torch.ops.opreg_memory_test, f"negate_{device}")
    assert find_failure(negate, lambda x: op(x), arrays="torch", device=device).check == "written"


@pytest.mark.parametrize("device", DEVICES)
def test_guarded_torch_allocations_behave_like_new_tensors(device):
    def kernel(x):
        y = x.new_empty(1).resize_(5000, *x.shape)[0]
        assert not torch.empty_like(x).storage_offset()
        assert torch.empty_like(x.T).stride() == x.T.clone().stride()
        assert bool((torch.full_like(x, 3) == 3).all())
        return y.copy_(torch.neg(x, out=x.new_empty(0)))

    assert not find_failure(negate, kernel, "small", arrays="torch", device=device)


def test_numpy_is_intercepted_only_in_this_thread_and_context():
    original, seen = np.empty, []
    with intercept_numpy(lambda array, is_initialized: is_initialized):
        assert (np.empty(1), np.zeros(1)) == (False, True)
        assert np.ones(2).tolist() == [1, 1]
        thread = threading.Thread(target=lambda: seen.append(np.empty))
        thread.start()
        thread.join()
    assert seen == [original] == [vars(np)["empty"]]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "uint8", "bool"])
def test_read_past_an_input_poisons_the_result(dtype):
    op = define_op(
        f"inputs: {{x: '{dtype}[N]'}}\noutputs: {{y: 'float64[]'}}",
        lambda x: x.astype(np.float64).sum(),
    )
    failure = find_failure(op, lambda x: view_memory(x, 0, x.size + 1).astype(np.float64).sum())
    assert failure.check == "guard"
    assert "the kernel read outside input 'x'" in failure.message


def test_result_that_alternates_is_not_blamed_on_a_guard():
    factors = itertools.cycle(np.float32([-1, -1 - 2**-20]))
    assert find_failure(negate, lambda x: x * next(factors)).check == "repeatable"


def make_cached_kernel(make_key):
    cache = {}

    def kernel(x, *, k):
        # Holding x keeps other cases from getting its address.
        return cache.setdefault(make_key(x, k), (x, x * k))[1].copy()

    return kernel


@pytest.mark.parametrize(
    "make_key",
    [lambda x, k: (x.ctypes.data, x.shape, k), lambda x, k: (id(x), k)],
    ids=["address", "identity"],
)
def test_cache_keyed_by_the_buffer_fails(make_key):
    failure = find_failure(scale, make_cached_kernel(make_key), "reused buffers")
    assert failure.check == "state"
    assert "on the buffers of an earlier call" in failure.message
    correct = make_cached_kernel(lambda x, k: (x.tobytes(), x.shape, k))
    assert not find_failure(scale, correct, "reused buffers")


def test_cache_whose_key_lacks_an_attr_fails():
    factors = {}
    failure = find_failure(
        scale, lambda x, *, k: x * factors.setdefault(x.shape, k), "reused buffers"
    )
    assert (failure.check, "and attrs" in failure.message) == ("state", True)


def test_result_that_aliases_an_earlier_one_fails():
    workspace = np.empty(2**20, np.float32)
    failure = find_failure(
        negate, lambda x: np.negative(x, out=workspace[: x.size].reshape(x.shape)), "small"
    )
    assert failure.message == "output 'y' shares memory with the result of an earlier call"


def test_family_without_views_still_runs_and_is_named():
    class Box:
        def __init__(self, data):
            self.data, self.dtype, self.shape = data, data.dtype, data.shape

    class BoxArrays(opreg.Arrays):
        def accepts(self, array_type):
            return array_type is Box

        def to_host(self, array):
            return array.data.copy()

        def from_host(self, array, like=None):
            return Box(array.copy())

        def write(self, destination, source):
            destination.data[...] = source.data

    def kernel(x, *, output_types):
        y = opreg.empty(output_types, like=x)
        y.data[first_row:] = -x.data[first_row:]
        return y

    opreg.register_backend(opreg.Backend("boxes", BoxArrays()))
    first_row = 0
    report = conform(negate, kernel, arrays="boxes", level="quick")
    assert report.ok, report
    assert "BoxArrays does not implement make_view" in str(report)
    first_row = 1
    assert find_failure(negate, kernel, arrays="boxes").check == "written"


def test_invalid_device_or_declaration_is_refused():
    with expect_call_error("cannot select device 'cuda' for NumPy arrays"):
        conform(negate, np.negative, device="cuda")
    for device in ("tpu7", "meta", "cuda:99"):
        with expect_call_error(f"cannot select device '{device}'"):
            conform(negate, torch.neg, arrays="torch", device=device)
    with expect_call_error("declare them with op.kernel('numpy', ...)"):
        conform(negate, "numpy", contiguous=True)


def check_huge_tensors(op, kernel, **keywords):
    options = ConformOptions(**{"level": "exhaustive"} | keywords)
    context = CheckContext(
        op.operator,
        options,
        make_generator(op.operator, options),
        make_kernel_runner(op.operator, kernel, options),
        make_comparator(op.operator, options),
    )
    return list(huge_tensors.check_huge_tensors(context))


@pytest.mark.parametrize("family", ["numpy", "torch"])
@pytest.mark.parametrize("op", [negate, negate_in_place], ids=["new output", "ref"])
def test_repeated_case_is_checked_to_its_last_block(monkeypatch, op, family):
    limit = 2**20
    monkeypatch.setattr(huge_tensors, "_MIN_ELEMENTS", limit)

    def stop_at_limit(x):
        y = -x
        y.reshape(-1)[limit:] = 0
        return y

    (outcome,) = check_huge_tensors(op, lambda x: -x, arrays=family)
    assert outcome.status == "passed"
    (outcome,) = check_huge_tensors(op, stop_at_limit, arrays=family)
    assert (outcome.status, "in the block that starts at" in outcome.message) == ("failed", True)


def test_huge_tensors_that_cannot_run_are_named(monkeypatch):
    assert check_huge_tensors(negate, np.negative, level="standard") == []
    (outcome,) = check_huge_tensors(add, lambda a, b: a + b)
    assert (outcome.status, outcome.is_gap, "`splits`" in outcome.message) == (
        "skipped",
        False,
        True,
    )
    monkeypatch.setattr(huge_tensors, "get_free_host_bytes", lambda: 2**30)
    (outcome,) = check_huge_tensors(negate, lambda x: -x)
    assert (outcome.is_gap, "do not fit in memory" in outcome.message) == (True, True)


def test_memory_limit_is_temporary():
    with limit_host_memory(2**26), pytest.raises(MemoryError):
        np.empty(2**28, np.uint8)
    assert np.empty(2**28, np.uint8).size


@pytest.mark.gpu
def test_int32_index_fails_on_a_huge_cuda_tensor():
    op = define_op(UNARY.replace("float32", "int8"), np.bitwise_not)

    def stop_at_int32(x):
        y = torch.empty_like(x)
        torch.bitwise_not(x.view(-1)[: 2**31], out=y.view(-1)[: 2**31])
        return y

    options = {"arrays": "torch", "device": "cuda", "level": "standard"}
    assert [item.status for item in check_huge_tensors(op, lambda x: ~x, **options)] == ["passed"]
    assert [item.status for item in check_huge_tensors(op, stop_at_int32, **options)] == ["failed"]


@pytest.mark.gpu
@pytest.mark.parametrize("bug", ["default stream", "own stream", "default stream after a copy"])
def test_kernel_that_ignores_the_current_stream_fails(bug):
    own_stream = torch.cuda.Stream()

    def make_kernel(waits):
        def kernel(x):
            current = torch.cuda.current_stream()
            assert current != torch.cuda.default_stream()
            stream = own_stream if bug == "own stream" else torch.cuda.default_stream()
            y = torch.empty_like(x)
            if bug.endswith("copy"):
                x.cpu()  # This waits for the current stream.
            if waits:
                stream.wait_stream(current)
            with torch.cuda.stream(stream):
                torch.neg(x, out=y)
            if waits:
                current.wait_stream(stream)
            return y

        return kernel

    options = {"arrays": "torch", "device": "cuda"}
    assert not find_failure(negate, make_kernel(waits=True), "reused buffers", **options)
    failure = find_failure(negate, make_kernel(waits=False), "reused buffers", **options)
    assert (failure.check, "current stream" in failure.message) == ("stream", True)
