"""The patch in triton_interpreter.py, which relies on private names. test_cuda.py runs this file."""

import sys

import pytest
import torch

if "triton_interpreter" not in sys.modules:
    pytest.skip("test_cuda.py runs these in the interpreter", allow_module_level=True)

import triton
import triton.language as tl

NARROW_TYPES = [torch.float8_e4m3fn, torch.bfloat16, torch.float16]


@triton.jit
def copy_kernel(source, target, length):
    for start in range(0, length, 1024):
        offsets = start + tl.arange(0, 1024)
        tl.store(target + offsets, tl.load(source + offsets).to(target.dtype.element_ty))


@triton.jit
def dot_kernel(left, right, result, NUM_ROWS: tl.constexpr):
    rows, columns = tl.arange(0, NUM_ROWS)[:, None], tl.arange(0, 64)
    product = tl.dot(tl.load(left + rows * 64 + columns), tl.load(right + columns[:, None] * 64 + columns))
    tl.store(result + rows * 64 + columns, product)


def cast(source, dtype):
    target = torch.zeros(len(source), dtype=dtype)
    copy_kernel[(1,)](source, target, len(source))
    return target


@pytest.mark.parametrize("dtype", NARROW_TYPES, ids=str)
def test_casts_in_a_loop_of_run_time_length_round_as_torch_does(dtype):
    x = torch.cat([torch.arange(-2048, 2048) / 8, torch.linspace(-0.05, 0.05, 4096)])
    narrow = cast(x, dtype)
    assert torch.equal(narrow.view(torch.uint8), x.to(dtype).view(torch.uint8))
    assert torch.equal(cast(narrow, torch.float32), narrow.float())


@pytest.mark.parametrize("dtype", [*NARROW_TYPES, torch.float32], ids=str)
@pytest.mark.parametrize("num_rows", [1, 64])
def test_dot_rounds_once_whatever_the_tile(dtype, num_rows):
    left, right = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    result = torch.empty(num_rows, 64)
    dot_kernel[(1,)](left, right, result, num_rows)
    assert torch.equal(result, (left.double() @ right.double()).float()[:num_rows])
