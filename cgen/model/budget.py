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
from cgen.model.runner import Path
from cgen.store import describe_bytes
from cgen_kernels import backend
from cgen_kernels.types import BLOCK_SIZE, Recurrence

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
    fused_token_bytes: int | None  # None unless the model can take the fused path

    @classmethod
    def of(cls, checkpoint: Checkpoint, quantize: bool) -> Self:
        is_fp8 = quantize or stored_scheme(checkpoint) is not None
        dtype, weight_bytes = memory.cache_dtype(checkpoint, is_fp8), memory.weight_bytes(checkpoint, is_fp8)
        token_bytes = None if misfit(checkpoint) else memory.token_bytes(memory.cache_shapes(checkpoint.config), dtype)
        return cls(dtype, weight_bytes, token_bytes)


class Budget:
    """Made before the weights are fetched, so that a model too large is refused early."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, needs: Needs, limits: Limits) -> None:
        try:
            self.kernels = backend.for_device(device)
        except backend.UnavailableError as error:
            raise DeviceError(f"cannot run on {device}: {error}") from error
        self.device, self.limits, self._checkpoint = device, limits, checkpoint
        self.max_context = limits.context_within(checkpoint.max_context)
        self.cache_dtype, self.weight_bytes, self._fused_token_bytes = needs
        self.free_bytes = max(0, memory.free_bytes(device) - WORKING_BYTES[device.type])
        self.cache_bytes = limits.kv_memory or int((self.free_bytes - self.weight_bytes) * CACHE_SHARE[device.type])

    def require_room(self) -> None:
        """For the weights, and for the cache where the config alone describes it."""
        self._require(0)
        if self._fused_token_bytes:
            self.count_fused_blocks()

    def new_states(self, layers: Sequence[Recurrence]) -> StatePool | None:
        """They get at most half of the cache's memory, and their snapshots at most half of that."""
        if not layers:
            return None
        (state, log), num_kept, room = state_bytes(layers), self.limits.prefix_cache_tokens, self.cache_bytes // 2
        num_snapshots = min(num_kept and max(MIN_SNAPSHOTS, num_kept // TOKENS_PER_SNAPSHOT), room // 2 // state)
        num_seats = min(self.limits.max_batch, (room - num_snapshots * state) // (state + log))
        return StatePool(layers, max(1, num_seats), num_snapshots)

    def count_fused_blocks(self, states: StatePool | None = None) -> int:
        assert self._fused_token_bytes
        return self.count_blocks(self._fused_token_bytes, states.num_bytes if states else 0)

    def count_blocks(self, token_bytes: int, reserved: int = 0) -> int:
        """The blocks to make, beside `reserved` bytes of other state."""
        block_bytes = BLOCK_SIZE * token_bytes
        limits, least = self.limits, block_bytes + reserved
        if limits.kv_memory and limits.kv_memory < least:
            raise ModelError(
                f"kv_memory: {limits.kv_memory} bytes is too little memory; one block of the cache takes {least}"
            )
        most = limits.max_batch * num_blocks_for(self.max_context) + num_blocks_for(limits.prefix_cache_tokens)
        count = max(1, min(most, (self.cache_bytes - reserved) // block_bytes))
        self._require(count * block_bytes + reserved)
        return count

    def describe(self, path: Path) -> str:
        dtype = torch.float32 if path == "stock" else self.cache_dtype
        token_bytes = memory.token_bytes(memory.cache_shapes(self._checkpoint.config), dtype)
        weights, cache, free = map(describe_bytes, (self.weight_bytes, 1000 * token_bytes, self.free_bytes))
        cache = cache if path == "fused" else f"about {cache}"
        return f"{weights} of weights, and {cache} for each 1,000 tokens of context; {free} is free"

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
