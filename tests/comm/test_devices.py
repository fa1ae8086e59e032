"""Collectives on device groups. Without a GPU, gloo replaces NCCL."""

import itertools
import sys

import numpy as np
import pytest
import torch

import opreg
from opreg_ops import ccl
from support import expect_error

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.int16, torch.float8_e5m2, torch.bool]


def make_inputs(dtype, size):
    values = torch.arange(size * size * 6).reshape(size, 3, 2 * size) % 5 - 1
    return [tensor.to(dtype).T for tensor in values]


def check_collectives(rank, size, device):
    def assert_identical(actual, expected):
        assert (actual.dtype, actual.device.type) == (expected.dtype, device.type)
        np.testing.assert_array_equal(actual.cpu().double(), expected.double(), strict=True)

    for dtype in DTYPES:
        xs = make_inputs(dtype, size)
        x, stacked = xs[rank].to(device), torch.stack([tensor.double() for tensor in xs])
        assert_identical(ccl.allgather(x, num_workers=size), stacked.flatten(0, 1).to(dtype))
        assert_identical(ccl.broadcast_from_worker0(x), xs[0])
        assert_identical(
            ccl.scatter_from_worker0(x, num_workers=size), xs[0][2 * rank : 2 * rank + 2]
        )
        totals = {"sum": torch.sum, "prod": torch.prod, "min": torch.amin, "max": torch.amax}
        for name, total in (
            totals | ({"avg": torch.mean} if dtype.is_floating_point else {})
        ).items():
            assert_identical(ccl.allreduce(x, op_type=name), total(stacked, 0).to(dtype))
        assert_identical(x, xs[rank])
    for nan_rank, name in itertools.product(range(size), ("min", "max")):
        x = torch.tensor(torch.nan if rank == nan_rank else 1.0, device=device)
        assert ccl.allreduce(x, op_type=name).isnan()
    assert_identical(ccl.allreduce(torch.tensor(2.0, device=device)), torch.tensor(2.0 * size))
    assert_identical(
        ccl.allgather(torch.ones(2, 0, device=device), num_workers=size), torch.ones(2 * size, 0)
    )
    if size > 1:
        with expect_error(opreg.CommError, f"float32[1] on {device.type}"):
            ccl.allreduce(torch.ones(rank + 1, device=device))


def test_device_group_path_with_gloo(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    store = torch.distributed.HashStore()

    def run_rank(rank):
        group = torch.distributed.ProcessGroupGloo(store, rank, 2)
        opreg.communicator().channel.get_device_group = lambda members, device: group
        check_collectives(rank, 2, torch.device("cpu"))
        return group._get_sequence_number_for_group()

    assert min(opreg.spawn(run_rank, 2, timeout=60)) > 3 * len(DTYPES)


@pytest.mark.gpu
def test_with_nccl():
    size = min(torch.cuda.device_count(), 2)  # NCCL needs a device for each rank.

    def run_rank(rank):
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
        check_collectives(rank, size, device)
        return opreg.communicator().channel.get_device_group(tuple(range(size)), device).name()

    assert opreg.spawn(run_rank, size, engine="torch", timeout=120) == ["nccl"] * size


@pytest.mark.gpu
def test_other_engines_copy_cuda_tensors_to_host():
    def run_rank(rank):
        return ccl.allreduce(torch.full((3,), rank + 1.0, device="cuda"))

    for result in opreg.spawn(run_rank, 2):
        assert (result.device.type, result.tolist()) == ("cuda", [3, 3, 3])
