"""The public operations. A backend is a module with the functions of `reference`, imported on first use."""

import importlib
import logging
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from cgen_kernels import reference
from cgen_kernels.types import Rows, Stack, Sublayer

log = logging.getLogger(__name__)


def backend(device: torch.device) -> ModuleType:
    """The fastest kernels for a device."""
    if device.type == "cuda":
        return importlib.import_module("cgen_kernels.cuda")
    if device.type == "cpu" and (cpu := importlib.import_module("cgen_kernels.cpu")).IS_SUPPORTED:
        return cpu
    log.warning("No tuned kernels for this %s device; plain torch is many times slower.", device.type)
    return reference


def stack(kernels: ModuleType, sublayers: Sequence[Sublayer]) -> Stack:
    """A function that takes rows through `sublayers`, fused into one call where the backend offers that."""
    if hasattr(kernels, "fuse") and kernels.can_fuse(sublayers):
        return kernels.fuse(sublayers)

    def run(x: Tensor, rows: Rows, cache: Tensor) -> Tensor:
        for sublayer in sublayers:
            inner = kernels.linear(x, sublayer.expand, norm=sublayer.norm)
            if sublayer.attention:
                inner = kernels.attend(inner, sublayer.attention, rows, cache)
            x = kernels.linear(inner, sublayer.project, residual=x)
        return x

    return run
