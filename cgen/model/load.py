"""A checkpoint on a device, with its KV cache, compiled and ready."""

import numpy as np
import torch

from cgen.batch import Batch
from cgen.blocks import num_blocks_for
from cgen.errors import ModelError
from cgen.limits import Limits
from cgen.model import memory
from cgen.model.checkpoint import Checkpoint, Progress
from cgen.model.fused import check_shape, head_dim, read_decoder
from cgen.model.runner import Runner
from cgen.model.scheme import stored_scheme
from cgen.model.weights import Weights
from cgen_kernels import ops

CACHE_SHARE = {"cpu": 0.5, "cuda": 0.8}  # of the memory that the weights leave free


def find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    devices = ["cpu", *(["cuda"] * torch.cuda.is_available()), *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    if str(name) not in devices:
        raise ModelError(f"device: {name!r} is not available here; use one of auto, {', '.join(devices)}")
    return torch.device(name)


def load_runner(checkpoint: Checkpoint, device_name: str, quantize: bool, limits: Limits) -> Runner:
    device, config = find_device(device_name), checkpoint.config
    check_shape(checkpoint)
    is_fp8 = stored_scheme(checkpoint) is not None or quantize
    num_blocks = _count_blocks(checkpoint, device, is_fp8, limits)
    kernels = ops.backend(device)
    try:
        decoder = read_decoder(Weights(checkpoint, kernels, device, quantize))
        shape = config.num_hidden_layers, config.num_key_value_heads, head_dim(config)
        runner = Runner(
            decoder, kernels, kernels.new_cache(num_blocks, *shape, memory.cache_dtype(checkpoint, is_fp8), device)
        )
        _warm_up(runner)
    except (MemoryError, OSError, torch.OutOfMemoryError) as error:
        raise ModelError(
            f"{checkpoint.name}: out of memory on {device} ({error}); free some, or lower kv_memory"
        ) from error
    return runner


def _count_blocks(checkpoint: Checkpoint, device: torch.device, is_fp8: bool, limits: Limits) -> int:
    block, weights = memory.block_bytes(checkpoint, is_fp8), memory.weight_bytes(checkpoint, is_fp8)
    if limits.kv_memory and limits.kv_memory < block:
        raise ModelError(
            f"kv_memory: {limits.kv_memory} bytes is too little memory; one block of the cache takes {block}"
        )
    free = memory.free_bytes(device)
    context = min(checkpoint.max_context, limits.max_context or checkpoint.max_context)
    most = limits.max_batch * num_blocks_for(context) + num_blocks_for(limits.prefix_cache_tokens)
    count = min(most, int(limits.kv_memory or (free - weights) * CACHE_SHARE[device.type]) // block)
    if count < 1 or weights + count * block > free:
        raise ModelError(
            f"{checkpoint.name}: too little memory on {device}: the weights take {memory.describe_bytes(weights)} and "
            f"the KV cache {memory.describe_bytes(max(1, count) * block)}, and {memory.describe_bytes(free)} is free; "
            "free some, lower kv_memory or use a smaller model"
        )
    return count


def _warm_up(runner: Runner) -> None:
    """Compile the kernels, or load them from disk, so that the first request is as quick as the second."""
    zero = np.zeros(1, np.int32)
    masks = np.full((1, -(-runner.vocabulary_size // 32)), -1, np.int32)
    batches = [Batch(zero, zero, np.arange(2, dtype=np.int32), zero[None], rows, masks) for rows in (zero[:0], zero)]
    with Progress(total=len(batches), desc="Compiling the kernels (slow only the first time)") as progress:
        progress.refresh()
        for batch in batches:
            runner.forward(batch)
            progress.update()
