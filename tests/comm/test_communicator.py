"""Every collective on every engine. Each rank computes its expected result with NumPy."""

import functools
import math
import traceback

import numpy as np
import pytest

import opreg
from engines import add_to_shared_job, every_engine
from opreg.model.dtypes import DTYPES, NAMED_SETS
from support import T, expect_call_error, expect_error

WORLD_SIZE = 4
ORDERS = [(0, 1, 2, 3), (2, 0, 3, 1), (3, 1, 2), (1,)]
SHAPES = [(12, 2, 12), (12, 50, 36)]  # Inline in the rendezvous, and as a transfer.
STEPS = {
    "sum": np.add,
    "product": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
}
CHECKS = {}


def register_check(function):
    CHECKS[function.__name__] = function


@functools.lru_cache(maxsize=64)
def make_input(rank, shape, dtype="float32"):
    """Read-only, so that a collective that writes to its input fails."""
    random = np.random.default_rng([rank, *shape])
    _, kind, bits, _ = DTYPES[dtype]
    if kind == "string":
        x = np.strings.multiply("名", random.integers(0, 9, shape)).astype(opreg.numpy_dtype(dtype))
    elif kind in ("float", "complex"):
        values = random.uniform(0.1, 3, shape) * 10 ** random.integers(-2, 1, shape).astype(float)
        x = opreg.cast(values * (1 + 2j) if kind == "complex" else values, dtype)
    else:
        x = opreg.cast(
            random.integers(0, 2 ** (1 if kind == "bool" else min(bits, 62)), shape), dtype
        )
    x.flags.writeable = False
    return x


def assert_identical(actual, expected):
    expected = np.asarray(expected)
    assert (type(actual), actual.dtype, actual.shape) == (
        np.ndarray,
        expected.dtype,
        expected.shape,
    )
    assert actual.flags.writeable
    if actual.dtype.kind == "T":
        assert actual.tolist() == expected.tolist()
    else:
        assert actual.tobytes() == expected.tobytes()


def iter_cases(rank, shapes=SHAPES):
    for members in ORDERS:
        for shape in shapes if rank in members else ():
            xs = [make_input(member, shape) for member in members]
            yield members, members.index(rank), xs


@register_check
def check_gather(communicator):
    for members, position, xs in iter_cases(communicator.rank):
        for axis in (0, -1):
            assert_identical(
                communicator.all_gather(xs[position], members, axis=axis), np.concatenate(xs, axis)
            )
        # The pieces range from empty to large.
        ragged = [x[:, : q * q * 6] for q, x in enumerate(xs)]
        gathered = np.concatenate(ragged, 1)
        assert_identical(
            communicator.all_gather(ragged[position], members, axis=1, uneven=True), gathered
        )
        actual = communicator.gather(
            ragged[position], members, root=members[-1], axis=1, uneven=True
        )
        if communicator.rank == members[-1]:
            assert_identical(actual, gathered)
        else:
            assert actual is None


@register_check
def check_scatter_and_broadcast(communicator):
    for members, position, xs in iter_cases(communicator.rank):
        n, root = len(members), members[-1]
        assert_identical(communicator.broadcast(xs[position].T, members, root=root), xs[-1].T)
        assert_identical(
            communicator.scatter(xs[position], members, root=root, axis=2),
            np.split(xs[-1], n, 2)[position],
        )
        sizes = [*range(n - 1), 12 - sum(range(n - 1))]
        expected = np.split(xs[-1], np.cumsum(sizes))[position]
        assert_identical(
            communicator.scatter(xs[position], members, root=root, sizes=sizes), expected
        )


@register_check
def check_all_to_all(communicator):
    for members, position, xs in iter_cases(communicator.rank):
        for split, concat in [(0, 0), (2, 1), (0, 2)]:
            expected = np.concatenate([np.split(x, len(xs), split)[position] for x in xs], concat)
            assert_identical(
                communicator.all_to_all(
                    xs[position], members, split_axis=split, concat_axis=concat
                ),
                expected,
            )


@register_check
def check_exchange(communicator):
    def make_piece(source, destination):
        shape = [None, (), (0, 3), (source, 20_000), (5,)][(source + 2 * destination) % 5]
        return (
            shape if shape is None else make_input(source, shape, ["int8", "float64"][source % 2])
        )

    members = ORDERS[1]
    pieces = {rank: x for rank in members if (x := make_piece(communicator.rank, rank)) is not None}
    actual = communicator.exchange(pieces, members)
    assert list(actual) == [
        rank for rank in members if make_piece(rank, communicator.rank) is not None
    ]
    for rank, x in actual.items():
        assert_identical(x, make_piece(rank, communicator.rank))
    assert communicator.exchange({}) == {}


@register_check
def check_reduction_order(communicator):
    for members, position, xs in iter_cases(communicator.rank, [*SHAPES, (12, 3, 7919)]):
        n, total = len(xs), functools.reduce(np.add, xs)
        if n > 2:
            assert (total != functools.reduce(np.add, xs[::-1])).any()
        assert_identical(communicator.all_reduce(xs[position], members), total)
        assert_identical(communicator.all_reduce(xs[position].T, members), total.T)
        assert_identical(
            communicator.all_reduce(xs[position].ravel()[1:], members), total.ravel()[1:]
        )
        assert_identical(
            communicator.all_reduce(xs[position], members, reduction="average"), total / n
        )
        assert_identical(
            communicator.reduce_scatter(xs[position], members), np.split(total, n)[position]
        )
        sizes = [0] * (n - 1) + [total.shape[1]]
        expected = total if position == n - 1 else total[:, :0]
        assert_identical(
            communicator.reduce_scatter(xs[position], members, axis=1, sizes=sizes), expected
        )
        actual = communicator.reduce(xs[position], members, root=members[-1])
        if position == n - 1:
            assert_identical(actual, total)
        else:
            assert actual is None


@register_check
def check_custom_reduction(communicator):
    def step(a, b):
        a -= b[::-1]
        return a

    for members, position, xs in iter_cases(communicator.rank):
        total = functools.reduce(step, [x.copy() for x in xs])
        assert_identical(communicator.all_reduce(xs[position], members, reduction=step), total)
        assert_identical(
            communicator.reduce_scatter(xs[position], members, reduction=step),
            np.split(total, len(xs))[position],
        )


@register_check
def check_scalars_and_empty_arrays(communicator):
    assert_identical(communicator.all_reduce(np.int8(communicator.rank)), np.int8(6))
    assert_identical(communicator.broadcast(np.array(communicator.rank / 2), root=3), 1.5)
    assert_identical(communicator.all_reduce(np.zeros((0, 3))), np.zeros((0, 3)))
    assert_identical(communicator.all_gather(np.zeros((2, 0))), np.zeros((8, 0)))


@register_check
def check_transfer_of_every_dtype(communicator):
    for dtype in NAMED_SETS["storable"]:
        for size in (4, 12_000):
            xs = [make_input(rank, (size,), dtype) for rank in range(WORLD_SIZE)]
            assert_identical(
                communicator.all_gather(xs[communicator.rank][::-1]),
                np.concatenate([x[::-1] for x in xs]),
            )
        communicator.send(xs[communicator.rank], (communicator.rank + 1) % 4)
        assert_identical(
            communicator.recv(xs[0], (communicator.rank - 1) % 4), xs[communicator.rank - 1]
        )


@register_check
def check_reduction_of_every_dtype(communicator):
    for dtype in NAMED_SETS["storable"]:
        _, kind, bits, _ = DTYPES[dtype]
        names = {"string": 0, "complex": 2, "float": 4}.get(kind, len(STEPS))
        wide = {"float": "float32", "complex": "complex64", "bool": "bool"}.get(kind, "int64")
        wide = dtype if dtype in ("float64", "complex128", "uint64") else wide
        for size, steps in [(9, list(STEPS)[:names]), (33_001, ["sum"][:names])]:
            xs = [make_input(rank, (size,), dtype) for rank in range(WORLD_SIZE)]
            for name in steps:
                total = functools.reduce(STEPS[name], [opreg.cast(x, wide) for x in xs])
                actual, expected = (
                    communicator.all_reduce(xs[communicator.rank], reduction=name),
                    opreg.cast(total, dtype),
                )
                if (kind, name) == ("complex", "product") and bits > 32:  # NumPy may fuse or not.
                    np.testing.assert_allclose(actual, expected, rtol=1e-6)
                else:
                    assert_identical(actual, expected)
    words = np.array([str(communicator.rank)])
    assert communicator.all_reduce(words, (2, 0, 3, 1), reduction=np.strings.add).tolist() == [
        "2031"
    ]


@register_check
def check_narrow_floats_round_once(communicator):
    for size in (1, 70_000):
        # In float16, 2048 + 1 is 2048 again, and 60000 + 60000 is infinite.
        assert_identical(
            communicator.all_reduce(np.full(size, [2048, 1, 1, 2][communicator.rank], "f2")),
            np.full(size, 2052, "f2"),
        )
        large = np.full(size, 60_000, "f2")
        assert_identical(communicator.all_reduce(large, reduction="average"), large)
        assert_identical(communicator.all_reduce(large), np.full(size, np.inf, "f2"))
    mean = communicator.all_reduce(
        np.complex64([complex(math.inf, communicator.rank)]), reduction="average"
    )
    assert_identical(mean, np.complex64([complex(math.inf, 1.5)]))


@register_check
def check_nan_propagates_from_any_rank(communicator):
    for size in (5, 70_000):
        x = np.full(size, float(communicator.rank))
        x[communicator.rank] = np.nan
        for reduction, rest in [("max", 3), ("min", 0)]:
            actual = communicator.all_reduce(x, reduction=reduction)
            assert np.isnan(actual[:4]).all()
            assert (actual[4:] == rest).all()


@register_check
def check_disjoint_groups_run_concurrently(communicator):
    members = (3, 0) if communicator.rank in (0, 3) else (1, 2)
    for step in range(3 if communicator.rank in (0, 3) else 20):
        assert_identical(
            communicator.all_gather(np.array([communicator.rank + step]), members),
            np.add(members, step),
        )


@register_check
def check_sends_are_nonblocking_and_ordered(communicator):
    buffer = np.zeros(100_000, np.int32)
    for step in range(3):
        buffer[:] = 10 * communicator.rank + step
        communicator.send(buffer, communicator.rank ^ 1)
    communicator.barrier()
    for step in range(3):
        assert_identical(
            communicator.recv(buffer, communicator.rank ^ 1),
            np.full_like(buffer, 10 * (communicator.rank ^ 1) + step),
        )


@register_check
def check_recv_any(communicator):
    x = np.array([communicator.rank])
    communicator.send(x, 0)
    if communicator.rank == 0:
        first = dict(communicator.recv_any(x, (3, 1)) for _ in range(2))
        rest = dict(communicator.recv_any(x) for _ in range(2))
        assert {rank: actual.item() for rank, actual in first.items()} == {1: 1, 3: 3}
        assert {rank: actual.item() for rank, actual in rest.items()} == {0: 0, 2: 2}
    communicator.barrier()


@register_check
def check_recv_validates_type(communicator):
    for template in (np.zeros(3, "i4"), np.zeros(2, "f4")):
        communicator.send(np.zeros(2, "i4"), communicator.rank ^ 1)
        with expect_error(
            opreg.CommError,
            f"rank {communicator.rank ^ 1} sent int32[2], but rank {communicator.rank} called",
        ):
            communicator.recv(template, communicator.rank ^ 1)


def run_check(function, rank):
    try:
        return function(opreg.communicator())
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()


get_results = add_to_shared_job(
    {name: functools.partial(run_check, function) for name, function in CHECKS.items()}
)


@every_engine
@pytest.mark.parametrize("name", CHECKS)
def test_collective(engine, name):
    tracebacks = get_results(engine)[name]
    assert not any(tracebacks), "\n".join(map(str, filter(None, tracebacks)))


def test_64_ranks_pass_1000_collectives():
    def run_rank(rank):
        communicator, results = opreg.communicator(), []
        row = range(rank - rank % 8, rank - rank % 8 + 8)
        for step in range(250):
            x = np.array([rank * step])
            communicator.barrier()
            results.append(communicator.all_reduce(x).item())
            results.append(communicator.broadcast(x, root=step % 64).item())
            results.append(communicator.all_gather(x, row)[0] - row[0] * step)
        return results

    expected = [value for step in range(250) for value in (2016 * step, step % 64 * step, 0)]
    assert opreg.spawn(run_rank, 64) == [expected] * 64


X = np.zeros((3, 2), np.int32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda communicator: communicator.all_reduce([1]), "takes NumPy arrays, got list"),
        (lambda communicator: communicator.all_reduce(X.astype(object)), "unknown dtype 'object'"),
        (lambda communicator: communicator.all_reduce(X, reduction="summ"), "did you mean 'sum'?"),
        (
            lambda communicator: communicator.all_reduce(X, reduction="average"),
            "there is no average of int32",
        ),
        (
            lambda communicator: communicator.all_reduce(X / 1, reduction="bitwise_or"),
            "no bitwise_or of float64",
        ),
        (
            lambda communicator: communicator.all_reduce(X * 1j, reduction="max"),
            "no max of complex128",
        ),
        (
            lambda communicator: communicator.all_reduce(X, (0, 0)),
            "expected distinct ranks from 0 to 1, got (0, 0)",
        ),
        (
            lambda communicator: communicator.all_reduce(X, (0, 2)),
            "expected distinct ranks from 0 to 1",
        ),
        (
            lambda communicator: communicator.all_reduce(X, ()),
            "expected distinct ranks from 0 to 1",
        ),
        (
            lambda communicator: communicator.all_reduce(X, [1 - communicator.rank]),
            "is not among the members",
        ),
        (
            lambda communicator: communicator.broadcast(X, root=2),
            "rank 2 is not among the members [0, 1]",
        ),
        (
            lambda communicator: communicator.exchange({2: X}),
            "rank 2 is not among the members [0, 1]",
        ),
        (lambda communicator: communicator.exchange([X, X]), "pieces must map ranks to arrays"),
        (
            lambda communicator: communicator.barrier(timeout=-1),
            "timeout must be a number of seconds, got -1",
        ),
        (
            lambda communicator: communicator.barrier(timeout=math.nan),
            "timeout must be a number of seconds",
        ),
        (
            lambda communicator: communicator.barrier(timeout="1"),
            "timeout must be a number of seconds",
        ),
        (
            lambda communicator: communicator.send(
                opreg.Undefined(T("int32", ()), "off the root"), 0
            ),
            "off the root",
        ),
        (lambda communicator: communicator.send(X, -1), "expected distinct ranks from 0 to 1"),
        (lambda communicator: communicator.all_gather(X, axis=2), "int32[3, 2] has no axis 2"),
        (
            lambda communicator: communicator.all_to_all(X),
            "axis 0 of int32[3, 2] cannot be split into 2 equal chunks",
        ),
        (
            lambda communicator: communicator.scatter(X, root=0, sizes=[4, -1]),
            "into 2 chunks of sizes [4, -1]",
        ),
        (
            lambda communicator: communicator.scatter(X, root=0, sizes=[1.5, 1.5]),
            "sizes must be integers",
        ),
    ],
)
def test_invalid_argument_raises_and_job_continues(call, message):
    def run_rank(rank):
        with expect_call_error(message):
            call(opreg.communicator())
        return opreg.communicator().all_reduce(np.array(1)).item()

    assert opreg.spawn(run_rank, 2) == [2, 2]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda a, b: a[0], "must keep the shape [3, 2], got [2]"),
        (lambda a, b: a + b + 0.5, "must keep the dtype int32, got float64"),
        (lambda a, b: opreg.communicator().barrier(), "a collective while it was in another"),
    ],
)
def test_invalid_reduction_function_fails_job(step, message):
    with expect_error(opreg.CommError, message):
        opreg.spawn(lambda rank: opreg.communicator().all_reduce(X, reduction=step), 2)
