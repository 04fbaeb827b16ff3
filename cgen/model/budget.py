"""Which device a model goes to, and how its free memory is shared between the weights and the KV cache."""

import logging
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from cgen.checkpoint import Checkpoint
from cgen.checkpoint.fp8 import stored_scheme
from cgen.core.blocks import num_blocks_for
from cgen.core.limits import Limits
from cgen.core.states import StatePool, state_bytes
from cgen.errors import ModelError
from cgen.model import memory
from cgen.model.fused.families import misfit
from cgen.model.paging import PagedCache, Paging
from cgen.model.runner import Path
from cgen.store import describe_bytes
from cgen_kernels import backend, reference
from cgen_kernels.types import Attention, Recurrence

log = logging.getLogger(__name__)

CACHE_SHARE = {"cpu": 0.5, "cuda": 0.8}  # of the memory that the weights leave free
WORKING_BYTES = {"cpu": 0, "cuda": 2**30}  # kept from the cache, for the self-check, the graphs and a prompt's rows
TOKENS_PER_SNAPSHOT, MIN_SNAPSHOTS = 512, 4  # of recurrent states, in the prefix cache


class DeviceError(ModelError):
    """The model might load on another device."""


class Needs(NamedTuple):
    """What the config says of a model's memory."""

    cache_dtype: torch.dtype
    weight_bytes: int
    fused_layers: list[Attention]  # empty unless the model can take the fused path

    @classmethod
    def of(cls, checkpoint: Checkpoint, quantize: bool) -> Self:
        is_fp8 = quantize or stored_scheme(checkpoint) is not None
        dtype, weight_bytes = memory.cache_dtype(checkpoint, is_fp8), memory.weight_bytes(checkpoint, is_fp8)
        return cls(dtype, weight_bytes, [] if misfit(checkpoint) else memory.cache_layers(checkpoint.config))


class Budget:
    """Made before the weights are fetched, so that a model too large is refused early."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, needs: Needs, limits: Limits) -> None:
        try:
            self.kernels = backend.for_device(device)
        except backend.UnavailableError as error:
            raise DeviceError(f"cannot run on {device}: {error}") from error
        self.device, self.limits, self._checkpoint = device, limits, checkpoint
        self.max_context = limits.context_within(checkpoint.max_context)
        self.cache_dtype, self.weight_bytes, self._fused_layers = needs
        self.free_bytes = max(0, memory.free_bytes(device) - WORKING_BYTES[device.type])
        self.cache_bytes = limits.kv_memory or int((self.free_bytes - self.weight_bytes) * CACHE_SHARE[device.type])

    def require_room(self) -> None:
        """For the weights, and for the cache where the config alone describes it."""
        self._require(0)
        if self._fused_layers:
            self._count_paged(Paging.of(self._fused_layers, self.kernels))

    def new_states(self, layers: Sequence[Recurrence]) -> StatePool | None:
        """They get at most half of the cache's memory, and their snapshots at most half of that."""
        if not layers:
            return None
        (state, log), num_kept, room = state_bytes(layers), self.limits.prefix_cache_tokens, self.cache_bytes // 2
        num_snapshots = min(num_kept and max(MIN_SNAPSHOTS, num_kept // TOKENS_PER_SNAPSHOT), room // 2 // state)
        num_seats = min(self.limits.max_batch, (room - num_snapshots * state) // (state + log))
        return StatePool(layers, max(1, num_seats), num_snapshots)

    def new_cache(self, layers: Sequence[Attention], states: StatePool | None) -> PagedCache:
        paging = Paging.of(layers, self.kernels)
        num_pages = self._count_paged(paging, states.num_bytes if states else 0)
        return paging.new_cache(self.kernels, num_pages, self.cache_dtype, self.device)

    def count_pages(self, page_bytes: int, num_tables: int, reserved: int) -> int:
        """The pages to make, beside `reserved` bytes of other state."""
        limits, least = self.limits, num_tables * page_bytes + reserved
        if limits.kv_memory and limits.kv_memory < least:
            raise ModelError(
                f"kv_memory: {limits.kv_memory} bytes is too little memory; one block of the cache takes {least}"
            )
        num_blocks = limits.max_batch * num_blocks_for(self.max_context) + num_blocks_for(limits.prefix_cache_tokens)
        count = max(num_tables, min(num_tables * num_blocks, (self.cache_bytes - reserved) // page_bytes))
        self._require(count * page_bytes + reserved)
        return count

    def describe(self, path: Path) -> str:
        kernels, dtype = (reference, torch.float32) if path == "stock" else (self.kernels, self.cache_dtype)
        layers = memory.cache_layers(self._checkpoint.config)
        lasting = [layer for layer in layers if (layer.window or self.max_context) >= self.max_context]
        near, far = (describe_bytes(1000 * memory.token_bytes(each, kernels, dtype)) for each in (layers, lasting))
        cache = f"{'about ' * (path != 'fused')}{near} for each 1,000 tokens of context"
        if path != "stock" and len(lasting) < len(layers):
            cache += f" ({far} past the window of {max(layer.window or 0 for layer in layers):,})"
        return f"{describe_bytes(self.weight_bytes)} of weights, and {cache}; {describe_bytes(self.free_bytes)} is free"

    def _count_paged(self, paging: Paging, reserved: int = 0) -> int:
        return self.count_pages(paging.page_size * self.cache_dtype.itemsize, paging.tables.num_all, reserved)

    def _require(self, cache_bytes: int) -> None:
        if self.weight_bytes + cache_bytes > self.free_bytes:
            weights, cache, free = map(describe_bytes, (self.weight_bytes, cache_bytes, self.free_bytes))
            raise DeviceError(
                f"{self._checkpoint.name}: too little memory on {self.device}: the weights take {weights}"
                f"{f' and the KV cache {cache}' * bool(cache_bytes)}, and {free} is free; "
                "free some, lower kv_memory or use a smaller model"
            )


def place(checkpoint: Checkpoint, device_name: str, quantize: bool, limits: Limits) -> Budget:
    """The device "auto" is the GPU if the model can run there, and else the CPU."""
    needs = checkpoint.remember(("needs", bool(quantize)), lambda: Needs.of(checkpoint, quantize))
    if device_name == "auto" and torch.cuda.is_available():
        try:
            budget = Budget(checkpoint, _find_device("cuda"), needs, limits)
            budget.require_room()
            return budget
        except DeviceError as error:
            log.warning("Using the CPU: %s", error)
    return Budget(checkpoint, _find_device("cpu" if device_name == "auto" else str(device_name)), needs, limits)


def _find_device(name: str) -> torch.device:
    devices = ["cpu", *(["cuda"] * torch.cuda.is_available()), *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    if name not in devices:
        raise ModelError(f"device: {name!r} is not available here; use one of auto, {', '.join(devices)}")
    # Other threads have their own current card, so name it.
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else torch.device(name)
