"""A checkpoint on a device, with its KV cache, compiled and ready."""

import contextlib
import errno
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from cgen.checkpoint import Checkpoint
from cgen.checkpoint.progress import announcing_compiles
from cgen.checkpoint.weights import Weights
from cgen.core.batch import Batch
from cgen.core.limits import Limits
from cgen.core.states import StatePool
from cgen.errors import ModelError
from cgen.model.budget import Budget, place
from cgen.model.disk_prefixes import DiskPrefixes
from cgen.model.fused.decoder import Decoder, read_decoder
from cgen.model.fused.runner import FusedRunner
from cgen.model.paging import PagedCache
from cgen.model.runner import FUSED, Path, Route, Runner, require_self_check, use_torch_threads
from cgen.model.select.predict import foresee, require_readable
from cgen_kernels.backend import GpuBackend, is_cpu, is_gpu
from cgen_kernels.types import BLOCK_SIZE, num_mask_words


def load_runner(
    checkpoint: Checkpoint, device_name: str, quantize: bool, limits: Limits, fastest: Path = "fused"
) -> Runner:
    """A runner on the first path, from `fastest` on, that is right for the model."""
    budget = place(checkpoint, device_name, quantize, limits)
    budget.require_room()
    require_readable(checkpoint)
    # One thread builds, and the others quantize for it: torch's own would wait for each other after every operation.
    # They all end, since a thread keeps its OpenMP team until then, and a second team makes the loop's sleep.
    with ThreadPoolExecutor(1 + limits.num_threads, initializer=use_torch_threads, initargs=(1,)) as threads:
        spread = threads.map if budget.device.type == "cpu" else map
        weights = Weights(checkpoint, budget.kernels, budget.device, quantize, spread)
        asked = budget.max_context, fastest
        route = weights.remember("settings", ("route", asked), lambda: foresee(checkpoint, *asked, weights))
        try:
            with announcing_compiles() if is_cpu(budget.kernels) else contextlib.nullcontext():
                return threads.submit(_build, weights, budget, route).result()
        except (MemoryError, OSError, torch.OutOfMemoryError) as error:
            if isinstance(error, OSError) and error.errno != errno.ENOMEM:
                raise ModelError(f"{checkpoint.name}: cannot load: {error}") from error
            raise ModelError(
                f"{checkpoint.name}: out of memory on {budget.device} ({error}); free some, or lower kv_memory"
            ) from error
        finally:
            weights.close()  # so that Ctrl-C need not wait for the rest


def _build(weights: Weights, budget: Budget, route: Route) -> Runner:
    runner: Runner
    kernels, limits = weights.kernels, budget.limits
    kernels.use_threads(limits.num_threads)
    use_torch_threads(1)  # again, since numba's first start resets the count that OpenMP keeps for this thread
    if route == FUSED:
        decoder = weights.remember("weights", "fused", lambda: read_decoder(weights))
        states = budget.new_states(decoder.recurrences)
        cache = budget.new_cache(decoder.attentions, states)
        if is_gpu(kernels):
            return padded_runner(decoder, kernels, cache, limits.max_batch, budget.max_context, states)
        runner = FusedRunner(decoder, kernels, cache, states)
    else:
        from cgen.model.select.build import general_runner  # transformers' models take a while to import

        runner = general_runner(weights, budget, route)
    if runner.can_rewind:
        _warm_up(runner, weights, limits.num_threads)
    if is_cpu(kernels) and runner.cache and limits.prefix_cache_tokens and limits.disk_prefixes != "none":
        entry = functools.partial(weights.entry, "prefixes", runner.route.path, runner.tables)
        runner.disk_prefixes = DiskPrefixes(entry, kernels, runner.cache, limits.disk_prefixes == "system")
    return runner


def padded_runner(
    decoder: Decoder,
    kernels: GpuBackend,
    cache: PagedCache,
    max_batch: int,
    max_context: int,
    states: StatePool | None = None,
) -> FusedRunner:
    """A runner on the Triton kernels, once they have agreed with the reference on some layers and the head."""
    from cgen.model.fused.graphs import PaddedRunner  # it imports triton, which only Linux has

    linears = [matrix for each in decoder.sublayers[:2] for matrix in (each.expand, each.project)]
    mixers = [each.mixer for each in decoder.sublayers if each.mixer]
    require_self_check(kernels, linears, mixers, decoder.head, cache.pages.dtype)
    return PaddedRunner(decoder, kernels, cache, max_batch, max_context, states)


def _warm_up(runner: Runner, weights: Weights, num_threads: int) -> None:
    """Compile the kernels or load them from disk, and measure what a row of a draft costs on this machine."""
    mask = np.full(num_mask_words(runner.vocabulary_size), -1, np.int32)
    tables = np.arange(runner.tables.num_all, dtype=np.int32).reshape(-1, 1, 1)

    def seconds(num_rows: int) -> float:
        rows, first = np.arange(num_rows, dtype=np.int32), np.zeros(1, np.int32)
        start = time.perf_counter()
        runner.choose(runner.read(Batch(rows, rows, np.array([0, num_rows], np.int32), tables, first)), [mask], [])
        return time.perf_counter() - start

    def row_cost() -> float:
        one, many = (min(seconds(num_rows) for _ in range(2)) for num_rows in (1, BLOCK_SIZE))
        return many / BLOCK_SIZE / one

    runner.use_threads(num_threads)
    seconds(1)
    runner.row_cost = weights.remember("settings", ("row cost", runner.route.path, num_threads), row_cost)
