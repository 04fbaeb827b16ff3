"""A checkpoint on a device, with its KV cache, compiled and ready."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from cgen.checkpoint.files import Checkpoint
from cgen.checkpoint.fp8 import stored_scheme
from cgen.checkpoint.weights import Weights
from cgen.core.batch import Batch
from cgen.core.limits import Limits
from cgen.errors import ModelError
from cgen.model import memory
from cgen.model.budget import Budget
from cgen.model.fused.decoder import Decoder, head_dim, misfit, read_decoder, stored_misfit
from cgen.model.fused.runner import FusedRunner
from cgen.model.runner import FUSED, Path, Route, Runner, compiling, require_self_check
from cgen_kernels import ops
from cgen_kernels.types import BLOCK_SIZE, num_mask_words


def find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    devices = ["cpu", *(["cuda"] * torch.cuda.is_available()), *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    if str(name) not in devices:
        raise ModelError(f"device: {name!r} is not available here; use one of auto, {', '.join(devices)}")
    # Other threads have their own current card, so name it.
    return torch.device("cuda", torch.cuda.current_device()) if str(name) == "cuda" else torch.device(name)


def find_kernels(device: torch.device) -> ModuleType:
    try:
        kernels = ops.backend(device)
    except RuntimeError as error:
        if "cannot cache function" not in str(error):  # numba has no type for this
            raise
        raise ModelError("no place for the compiled kernels; set NUMBA_CACHE_DIR to a writable folder") from error
    if hasattr(kernels, "refusal") and (refusal := kernels.refusal(device)):
        raise ModelError(f"device: {refusal}")
    return kernels


def load_runner(
    checkpoint: Checkpoint, device_name: str, quantize: bool, limits: Limits, fastest: Path = "fused"
) -> Runner:
    """A runner on the first path, from `fastest` on, that is right for the model."""
    device = find_device(device_name)
    budget = Budget(checkpoint, device, quantize or stored_scheme(checkpoint) is not None, limits)
    kernels = find_kernels(device)
    try:
        reason = misfit(checkpoint) if fastest == "fused" else "the fused path was not asked for"
        num_blocks = 0 if reason else budget.count_blocks(memory.block_bytes(checkpoint, budget.is_fp8))
        weights = Weights(checkpoint, kernels, device, quantize)
        reason = reason or stored_misfit(weights)
        route = Route("stock" if fastest == "stock" else "packed", reason) if reason else FUSED
        # A thread keeps its OpenMP team until it ends, and a second team makes the loop's sleep between kernels.
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(_build, weights, budget, route, num_blocks).result()
            finally:
                weights.close()  # so that Ctrl-C need not wait for the rest
    except (MemoryError, OSError, torch.OutOfMemoryError) as error:
        raise ModelError(
            f"{checkpoint.name}: out of memory on {device} ({error}); free some, or lower kv_memory"
        ) from error


def _build(weights: Weights, budget: Budget, route: Route, num_blocks: int) -> Runner:
    """`num_blocks` is for the fused path, whose cache the config alone describes."""
    runner: Runner
    if route == FUSED:
        decoder, config, kernels = read_decoder(weights), weights.checkpoint.config, weights.kernels
        shape = config.num_hidden_layers, config.num_key_value_heads, head_dim(config)
        cache = kernels.new_cache(num_blocks, *shape, budget.cache_dtype, weights.device)
        if hasattr(kernels, "sample"):
            return padded_runner(decoder, kernels, cache, budget.limits.max_batch, budget.max_context)
        runner = FusedRunner(decoder, kernels, cache)
    else:
        from cgen.model.select.build import general_runner  # transformers' models take a while to import

        runner = general_runner(weights, budget, route)
    if runner.can_rewind:
        _warm_up(runner, budget.limits.num_threads)
    return runner


def padded_runner(
    decoder: Decoder, kernels: ModuleType, cache: Tensor, max_batch: int, max_context: int
) -> FusedRunner:
    """A runner on the Triton kernels, once they have agreed with the reference on the first layer and the head."""
    from cgen.model.fused.graphs import PaddedRunner  # it imports triton, which only Linux has

    require_self_check(kernels, decoder.sublayers[:2], decoder.norm, decoder.head, cache)
    return PaddedRunner(decoder, kernels, cache, max_batch, max_context)


def _warm_up(runner: Runner, num_threads: int) -> None:
    """Compile the kernels or load them from disk, and measure what a row of a draft costs on this machine."""
    mask = np.full(num_mask_words(runner.vocabulary_size), -1, np.int32)

    def seconds(num_rows: int) -> float:
        rows, first = np.arange(num_rows, dtype=np.int32), np.zeros(1, np.int32)
        start = time.perf_counter()
        runner.choose(runner.read(Batch(rows, rows, np.array([0, num_rows], np.int32), first[None], first)), [mask], [])
        return time.perf_counter() - start

    runner.use_threads(num_threads)
    with compiling():
        seconds(1)
    one, many = (min(seconds(num_rows) for _ in range(2)) for num_rows in (1, BLOCK_SIZE))
    runner.row_cost = many / BLOCK_SIZE / one
