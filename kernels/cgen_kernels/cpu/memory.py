"""Memory that kernels read, and how they reach it."""

import contextlib
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.extending import intrinsic, register_jitable
from torch import Tensor

from cgen_kernels.cpu.target import routine
from cgen_kernels.types import FP8

# numba has no narrow floats, so an integer type stands for each.
STORAGE = {FP8: torch.uint8, torch.bfloat16: torch.uint16, torch.float16: torch.int16, torch.float32: torch.float32}


def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros that take memory only once written, aligned, and on huge pages where the system has them."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without huge pages refuses the hint
            pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=STORAGE[dtype]).view(*shape)


@register_jitable
def scratch(size: int, dtype: Any) -> np.ndarray:
    """Uninitialised memory that starts on a cache line."""
    room = np.empty(size + 64, dtype)
    return room[-np.int64(room.ctypes.data) % 64 // room.itemsize :][:size]


def record(integers: Sequence[str], floats: Sequence[str]) -> np.dtype:
    """The type of a job: all that a kernel must know of one layer."""
    return np.dtype([*((name, np.int64) for name in integers), *((name, np.float64) for name in floats)])


def address(tensor: Tensor | None) -> int:
    """What `array_at` reads. Whoever stores it keeps the tensor alive."""
    assert tensor is None or tensor.is_contiguous()
    return 0 if tensor is None else tensor.data_ptr()


@intrinsic
def _pointer(_: Any, place: types.Type, like: types.Array) -> Any:
    result = types.CPointer(like.dtype)
    return result(place, like), lambda context, builder, _, values: builder.inttoptr(
        values[0], context.get_value_type(result)
    )


@routine
def array_at(place: int, size: int, like: np.ndarray) -> np.ndarray:
    """The array of `like`'s type at an address; an empty one for address 0."""
    return numba.carray(_pointer(place, like), size if place else 0)
