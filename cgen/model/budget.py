"""How the free memory is shared between the weights and the KV cache."""

import torch

from cgen.checkpoint.files import Checkpoint
from cgen.core.blocks import num_blocks_for
from cgen.core.limits import Limits
from cgen.errors import ModelError
from cgen.model import memory

CACHE_SHARE = {"cpu": 0.5, "cuda": 0.8}  # of the memory that the weights leave free
WORKING_BYTES = {"cpu": 0, "cuda": 2**30}  # kept from the cache, for the self-check, the graphs and a prompt's rows


class Budget:
    """Made before the weights are fetched, so that a model too large is refused early."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, is_fp8: bool, limits: Limits) -> None:
        self.is_fp8, self.limits = is_fp8, limits
        self.max_context = limits.context_within(checkpoint.max_context)
        self.cache_dtype = memory.cache_dtype(checkpoint, is_fp8)
        self._name, self._device = checkpoint.name, device
        self._weights = memory.weight_bytes(checkpoint, is_fp8)
        self._free = max(0, memory.free_bytes(device) - WORKING_BYTES[device.type])
        self.cache_bytes = limits.kv_memory or int((self._free - self._weights) * CACHE_SHARE[device.type])
        self._require(0)

    def count_blocks(self, block_bytes: int, reserved: int = 0) -> int:
        """The blocks to make, beside `reserved` bytes of other state."""
        limits, least = self.limits, block_bytes + reserved
        if limits.kv_memory and limits.kv_memory < least:
            raise ModelError(
                f"kv_memory: {limits.kv_memory} bytes is too little memory; one block of the cache takes {least}"
            )
        most = limits.max_batch * num_blocks_for(self.max_context) + num_blocks_for(limits.prefix_cache_tokens)
        count = max(1, min(most, (self.cache_bytes - reserved) // block_bytes))
        self._require(count * block_bytes + reserved)
        return count

    def _require(self, cache_bytes: int) -> None:
        if self._weights + cache_bytes > self._free:
            weights, cache, free = map(memory.describe_bytes, (self._weights, cache_bytes, self._free))
            raise ModelError(
                f"{self._name}: too little memory on {self._device}: the weights take {weights}"
                f"{f' and the KV cache {cache}' * bool(cache_bytes)}, and {free} is free; "
                "free some, lower kv_memory or use a smaller model"
            )
