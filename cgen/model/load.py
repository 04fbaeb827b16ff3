"""A checkpoint on a device, with its KV cache, compiled and ready."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from cgen.batch import Batch
from cgen.blocks import num_blocks_for
from cgen.errors import ModelError
from cgen.limits import Limits
from cgen.model import memory
from cgen.model.checkpoint import Checkpoint, Progress
from cgen.model.fused import Decoder, check_shape, head_dim, read_decoder
from cgen.model.runner import COMPILING, Runner
from cgen.model.scheme import stored_scheme
from cgen.model.weights import Weights
from cgen_kernels import ops
from cgen_kernels.types import BLOCK_SIZE

CACHE_SHARE = {"cpu": 0.5, "cuda": 0.8}  # of the memory that the weights leave free
WORKING_BYTES = {"cpu": 0, "cuda": 2**30}  # kept from the cache, for the self-check, the graphs and a prompt's rows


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
    is_triton = hasattr(kernels, "sample")
    if is_triton and (refusal := kernels.refusal(device)):
        raise ModelError(f"device: {refusal}")
    try:
        decoder = read_decoder(Weights(checkpoint, kernels, device, quantize))
        shape = config.num_hidden_layers, config.num_key_value_heads, head_dim(config)
        cache = kernels.new_cache(num_blocks, *shape, memory.cache_dtype(checkpoint, is_fp8), device)
        if is_triton:
            return padded_runner(
                decoder, kernels, cache, limits.max_batch, limits.context_within(checkpoint.max_context)
            )
        runner = Runner(decoder, kernels, cache)
        with ThreadPoolExecutor(1) as thread:  # the number of threads is a setting of the thread that asks for it
            thread.submit(_warm_up, runner, limits.num_threads).result()
    except (MemoryError, OSError, torch.OutOfMemoryError) as error:
        raise ModelError(
            f"{checkpoint.name}: out of memory on {device} ({error}); free some, or lower kv_memory"
        ) from error
    return runner


def padded_runner(decoder: Decoder, kernels: ModuleType, cache: Tensor, max_batch: int, max_context: int) -> Runner:
    """A runner on the Triton kernels, once they have agreed with the reference on the first layer and the head."""
    from cgen.model.padded import PaddedRunner  # it imports triton, which only Linux has

    if fault := kernels.self_check(decoder.sublayers[:2], decoder.norm, decoder.head, cache):
        raise ModelError(
            f"the GPU kernels failed their self-check on {cache.device}: {fault}; unless the weights are damaged, "
            'try another version of torch and triton, or use device="cpu"'
        )
    return PaddedRunner(decoder, kernels, cache, max_batch, max_context)


def _count_blocks(checkpoint: Checkpoint, device: torch.device, is_fp8: bool, limits: Limits) -> int:
    block, weights = memory.block_bytes(checkpoint, is_fp8), memory.weight_bytes(checkpoint, is_fp8)
    if limits.kv_memory and limits.kv_memory < block:
        raise ModelError(
            f"kv_memory: {limits.kv_memory} bytes is too little memory; one block of the cache takes {block}"
        )
    free = max(0, memory.free_bytes(device) - WORKING_BYTES[device.type])
    context = limits.context_within(checkpoint.max_context)
    most = limits.max_batch * num_blocks_for(context) + num_blocks_for(limits.prefix_cache_tokens)
    count = min(most, int(limits.kv_memory or (free - weights) * CACHE_SHARE[device.type]) // block)
    if count < 1 or weights + count * block > free:
        raise ModelError(
            f"{checkpoint.name}: too little memory on {device}: the weights take {memory.describe_bytes(weights)} and "
            f"the KV cache {memory.describe_bytes(max(1, count) * block)}, and {memory.describe_bytes(free)} is free; "
            "free some, lower kv_memory or use a smaller model"
        )
    return count


def _warm_up(runner: Runner, num_threads: int) -> None:
    """Compile the kernels or load them from disk, and measure what a row of a draft costs on this machine."""
    mask = np.full(-(-runner.vocabulary_size // 32), -1, np.int32)

    def seconds(num_rows: int) -> float:
        rows, first = np.arange(num_rows, dtype=np.int32), np.zeros(1, np.int32)
        start = time.perf_counter()
        runner.choose(runner.read(Batch(rows, rows, np.array([0, num_rows], np.int32), first[None], first)), [mask], [])
        return time.perf_counter() - start

    runner.use_threads(num_threads)
    with Progress(total=1, desc=COMPILING, bar_format="{desc}") as progress:
        progress.refresh()
        seconds(1)
        progress.update()
    one, many = (min(seconds(num_rows) for _ in range(2)) for num_rows in (1, BLOCK_SIZE))
    runner.row_cost = many / BLOCK_SIZE / one
