import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import opreg
from c_kernel.run import build_library
from opreg.backends import ffi
from opreg.runtime.allocation import allocate_host_array
from support import ROOT, expect_error, make_op_yaml

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

SOURCE = """
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>
#define TENSOR(i) ((DLTensor*)((char*)args[i].v_obj + sizeof(TVMFFIObject)))
#define KERNEL(name) int __tvm_ffi_##name(void* s, const TVMFFIAny* args, int32_t n, TVMFFIAny* r)
KERNEL(describe) {
  DLTensor* x = TENSOR(0);
  int64_t* fields = TENSOR(1)->data;
  fields[0] = (int64_t)x->data + x->byte_offset;
  fields[1] = x->dtype.code;
  fields[2] = x->dtype.bits;
  fields[3] = *(uint8_t*)fields[0];
  return 0;
}
KERNEL(copy) {
  DLTensor *x = TENSOR(0), *y = TENSOR(1);
  if (((size_t)x->data + x->byte_offset) % 64 || ((size_t)y->data + y->byte_offset) % 64) abort();
  memcpy(y->data, x->data, x->shape[0] * x->dtype.bits / 8);
  return 0;
}
KERNEL(fill) { *(uint8_t*)TENSOR(0)->data = args[1].v_int64; return 0; }
"""


@pytest.fixture
def ops(write):
    build_library(write("lib/kernels.c", SOURCE), "lib/kernels.so")
    describe = (
        "inputs: {x: any}\noutputs: {y: 'int64[4]'}\nkernels: {ffi: 'lib/kernels.so:describe'}"
    )
    fill = (
        "inputs: {x: any}\nattrs: {k: int}\noutputs: {x: }\nkernels: {ffi: 'lib/kernels.so:fill'}"
    )
    write("defs/a.yaml", make_op_yaml(describe.replace("lib/", "../lib/"), "Describe"))
    write("defs/b.yaml", make_op_yaml(fill.replace("lib/", "../lib/"), "Fill"))
    copy = "types: {T: any}\ninputs: {x: 'T[N]'}\noutputs: {y: 'T[N]'}\n"
    write("defs/c.yaml", make_op_yaml(copy + "kernels: {ffi: '../lib/kernels.so:copy'}", "Copy"))
    with opreg.backend("ffi"):
        yield opreg.load("defs")


def test_declared_backward_applies(ops):
    ops.copy.backward(lambda grad_y: {"x": ops.copy(grad_y)})
    x = torch.ones(2, requires_grad=True)
    ops.copy(x).backward(torch.tensor([2.0, 3.0]))
    assert x.grad.tolist() == [2, 3]


def test_example_kernel_conforms():
    stdout = subprocess.check_output([sys.executable, ROOT / "examples/c_kernel/run.py"], text=True)
    assert "0 failed, 0 skipped" in stdout


def test_aligned_arrays_are_not_copied_and_have_their_dlpack_type(ops):
    for dtype, code, bits in [
        ("float32", 2, 32),
        ("bfloat16", 4, 16),
        ("float8_e4m3fn", 10, 8),
        ("hifloat8", 1, 8),
    ]:
        x = allocate_host_array((3,), opreg.numpy_dtype(dtype), alignment=64)
        x.flags.writeable = False
        assert ops.describe(x).tolist()[:3] == [x.ctypes.data, code, bits]
    tensor = torch.zeros(3, dtype=torch.bfloat16)
    assert torch.equal(ops.describe(tensor), torch.tensor([tensor.data_ptr(), 4, 16, 0]))


def test_sub_byte_elements_are_packed_both_ways(ops):
    x = opreg.cast([1, -2, 3], "int4")
    assert ops.describe(x).tolist()[1:] == [0, 4, 0xE1]
    assert opreg.cast(ops.fill(x, k=0x7F), "int8").tolist() == [-1, 7, 3]


def test_strided_ref_is_written_back(ops):
    x = np.zeros(4, np.uint8)
    ops.fill(x[::-2], k=9)
    assert x.tolist() == [0, 0, 0, 9]


@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
def test_inputs_outputs_and_refs_are_aligned_to_64_bytes(ops, library):
    for offset in range(20):
        x = library.arange(40, dtype=library.uint8)
        assert ops.describe(x[offset:])[0] % 64 == 0
        assert ops.copy(x[offset:]).tolist() == list(range(offset, 40))
        ops.fill(x[offset:], k=99)
        assert x.tolist() == [*range(offset), 99, *range(offset + 1, 40)]


def test_conjugate_and_negative_views_are_resolved(ops):
    conjugate = torch.tensor([1 + 2j]).conj()
    assert ops.copy(conjugate).item() == 1 - 2j
    assert ops.copy(conjugate.imag).item() == -2


def test_write_to_saved_tensor_is_detected_by_autograd(ops):
    x = torch.ones(2)
    loss = (torch.ones(2, requires_grad=True) * x).sum()
    ops.fill(x, k=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("step", [1, 2])
def test_backward_through_kernel_raises(ops, step):
    x = torch.ones(4, requires_grad=True)
    for result in (ops.copy(x[::step]), ops.fill((x * 2)[::step], k=0)):
        with expect_error(opreg.BackendError, "on backend 'ffi'", "gradient of 'x'"):
            result.sum().backward()


def test_load_error_names_symbol_and_library(ops):
    for library, symbol in (
        ("lib/kernels.so", "absent"),
        ("lib/absent.so", "fill"),
        ("lib/kernels.c", "fill"),
    ):
        with expect_error(opreg.BackendError, f"Fill: cannot load {symbol} from {library}"):
            ffi.load(ops.fill, library, symbol)
