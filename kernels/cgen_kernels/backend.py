"""What the modules `cpu`, `cuda` and `reference` implement. `reference` defines each operation."""

import logging
from collections.abc import Sequence
from typing import Protocol, TypeGuard

import numpy as np
import torch
from torch import Tensor

from cgen_kernels import reference
from cgen_kernels.types import Attention, Matrix, Norm, Recurrence, Rows, Stack, Sublayer

log = logging.getLogger(__name__)


class UnavailableError(Exception):
    """Why a device's kernels cannot run here."""


class Backend(Protocol):
    NAME: str
    IS_GPU: bool  # whether it is a `GpuBackend`
    HAS_THREADS: bool  # whether it works on threads of its own, against which torch's would spin

    def pack(
        self,
        weight: Tensor,
        scale: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        input_scale: float | None = None,
    ) -> Matrix: ...

    def linear(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor: ...

    def head(self, x: Tensor, matrix: Matrix, norm: Norm | None, masks: Tensor | None = None) -> Tensor: ...

    def embed(self, tokens: Tensor, matrix: Matrix) -> Tensor: ...

    def cache_size(self, attention: Attention) -> int: ...

    def new_cache(self, num_pages: int, page_size: int, dtype: torch.dtype, device: torch.device) -> Tensor: ...

    def attend(self, qkv: Tensor, attention: Attention, rows: Rows, cache: Tensor) -> Tensor: ...

    def recur(self, x: Tensor, recurrence: Recurrence, rows: Rows) -> Tensor: ...

    def add_normed(self, x: Tensor, norm: Norm, residual: Tensor) -> Tensor: ...

    def fuse(self, sublayers: Sequence[Sublayer]) -> Stack | None: ...

    def use_threads(self, count: int) -> None: ...


class CpuBackend(Backend, Protocol):
    """Its `NAME` tells apart all targets that differ in a layout or a result, so its arrays can be kept on disk."""

    def clear_tail(self, page: np.ndarray, attention: Attention, num_kept: int) -> None: ...


class GpuBackend(Backend, Protocol):
    """No operation waits for the device, so passes can replay as graphs. `cuda` defines these further ones."""

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor: ...

    def bank(self, matrices: Sequence[Matrix]) -> Matrix | None: ...

    def linear_each(self, x: Tensor, matrices: Matrix, choices: Tensor) -> Tensor: ...

    def self_check(
        self, linears: Sequence[Matrix], mixers: Sequence[Attention | Recurrence], head: Matrix, dtype: torch.dtype
    ) -> str | None: ...


def is_cpu(kernels: Backend) -> TypeGuard[CpuBackend]:
    return not kernels.IS_GPU and kernels is not reference


def is_gpu(kernels: Backend) -> TypeGuard[GpuBackend]:
    return kernels.IS_GPU


def for_device(device: torch.device) -> Backend:
    """The fastest kernels for a device, imported on first use."""
    return _cuda(device) if device.type == "cuda" else _cpu()


def stack(kernels: Backend, sublayers: Sequence[Sublayer]) -> Stack:
    """A function that takes rows through `sublayers`, fused into one call where the backend offers that."""

    def run(x: Tensor, rows: Rows, cache: Tensor) -> Tensor:
        for sublayer in sublayers:
            inner = kernels.linear(x, sublayer.expand, norm=sublayer.norm)
            if sublayer.more:
                inner = torch.cat([inner, kernels.linear(x, sublayer.more, norm=sublayer.norm)], dim=1)
            if sublayer.attention:
                inner = kernels.attend(inner, sublayer.attention, rows, cache)
            elif sublayer.recurrence:
                inner = kernels.recur(inner, sublayer.recurrence, rows)
            if sublayer.output_norm:
                x = kernels.add_normed(kernels.linear(inner, sublayer.project), sublayer.output_norm, x)
            else:
                x = kernels.linear(inner, sublayer.project, residual=x)
        return x

    return kernels.fuse(sublayers) or run


def _cuda(device: torch.device) -> GpuBackend:
    try:
        from cgen_kernels import cuda
    except ImportError as error:
        raise UnavailableError(f"a GPU needs triton ({error}); install the version that torch asks for") from error
    if refusal := cuda.refusal(device):
        raise UnavailableError(refusal)
    return cuda


def _cpu() -> Backend:
    try:
        from cgen_kernels import cpu
    except RuntimeError as error:
        if "cannot cache function" not in str(error):  # numba has no type for this
            raise
        raise UnavailableError("no place for the compiled kernels; set NUMBA_CACHE_DIR to a writable folder") from error
    if cpu.IS_SUPPORTED:
        return cpu
    log.warning("No tuned kernels for this processor; plain torch is many times slower.")
    return reference
