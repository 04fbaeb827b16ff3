"""A transformers module on the packed path if that is right for it, and else on the stock path."""

import logging
from typing import Any

import torch

from cgen.checkpoint.weights import Weights
from cgen.errors import ModelError
from cgen.model.budget import Budget
from cgen.model.hf.assemble import assemble
from cgen.model.hf.linear import Linear
from cgen.model.hf.runner import CHUNKS, GeneralRunner, blaming
from cgen.model.packed.attention import Layer, PagedCache, token_bytes
from cgen.model.packed.runner import PackedRunner
from cgen.model.runner import Route, compiling, require_self_check
from cgen.model.select.attention_check import UnfitError
from cgen.model.select.predict import needs_stock
from cgen.model.select.trial import probing
from cgen.model.stock.runner import Habits, State, StockRunner
from cgen.model.stock.snapshots import Footprint, Snapshots
from cgen_kernels.types import BLOCK_SIZE, Norm, Sublayer

log = logging.getLogger(__name__)
NUM_SNAPSHOTS = 2  # of the longest that the prefix cache keeps: its tools, and its latest turn


def general_runner(weights: Weights, budget: Budget, route: Route) -> GeneralRunner:
    """`route` is the fastest that is still open."""
    with blaming(f"{weights.checkpoint.name}: cgen cannot load this model", ModelError):
        model, layers = assemble(weights), []
    if reason := needs_stock(model, budget.max_context):
        route = Route("stock", reason)
    try:
        with probing(model, weights.device) as probe:
            if route.path == "packed":
                try:
                    layers = probe.pack(budget.max_context)
                except UnfitError as error:
                    route = Route("stock", str(error))
            stock = None if layers else probe.stock()
    except UnfitError as error:
        raise ModelError(f"{weights.checkpoint.name}: cgen cannot run this model: {error}") from error
    if hasattr(weights.kernels, "self_check"):
        _check_kernels(model, weights, layers, budget.cache_dtype)
    runner = _stock(model, weights, budget, *stock) if stock else _packed(model, weights, budget, layers)
    runner.route = route
    return runner


def _packed(model: Any, weights: Weights, budget: Budget, layers: list[Layer]) -> PackedRunner:
    num_blocks = budget.count_blocks(BLOCK_SIZE * token_bytes(layers, budget.cache_dtype))
    cache = PagedCache(layers, weights.kernels, num_blocks, budget.cache_dtype, weights.device)
    if not hasattr(weights.kernels, "sample"):
        return PackedRunner(model, weights.kernels, weights.device, cache)
    from cgen.model.fused.graphs import padded_sizes  # these import triton, which only Linux has
    from cgen.model.packed.graphs import ReplayedRunner

    sizes = padded_sizes(budget.limits.max_batch, budget.max_context, num_blocks)
    return ReplayedRunner(model, weights.kernels, weights.device, cache, sizes)


def _stock(model: Any, weights: Weights, budget: Budget, habits: Habits, footprint: Footprint) -> StockRunner:
    if habits.feed == "all":
        log.warning("%s has no cache that gives right results, so each token rereads all.", weights.checkpoint.name)
    max_batch = max(1, min(budget.limits.max_batch, budget.cache_bytes // 2 // max(1, footprint.fixed)))
    num_kept = budget.limits.prefix_cache_tokens if habits.feed == "several" else 0
    kept_bytes = min(budget.cache_bytes // 4, NUM_SNAPSHOTS * footprint.of(num_kept))
    if not num_kept or kept_bytes < footprint.of(CHUNKS[weights.device.type]):
        kept_bytes = 0
    num_blocks = budget.count_blocks(BLOCK_SIZE * footprint.per_token, max_batch * footprint.fixed + kept_bytes)
    snapshots = Snapshots(footprint, kept_bytes)
    runner = StockRunner(model, weights.kernels, weights.device, habits, num_blocks, max_batch, snapshots)
    with compiling(), torch.no_grad():
        runner.advance(State(), [0, 0], 2)
    return runner


def _check_kernels(model: Any, weights: Weights, layers: list[Layer], dtype: torch.dtype) -> None:
    """On the model's first linear layer and its head, and on each kind of attention that it has."""
    kernels, device = weights.kernels, weights.device
    if not (matrices := [module.matrix for module in model.modules() if isinstance(module, Linear)]):
        return
    first, head = matrices[0], matrices[-1]
    first_norm, head_norm = (Norm(torch.ones(each.num_inputs, device=device), 1e-6) for each in (first, head))
    require_self_check(kernels, [Sublayer(first_norm, first, None, first)], head_norm, head, head_norm.weight)
    for layer in set(layers):
        ((attention, cache),) = PagedCache([layer], kernels, 1, dtype, device).layers
        # The check takes the width of attention's input from this matrix.
        width = (layer.num_heads + 2 * layer.num_kv_heads) * layer.head_dim
        expand = kernels.pack(torch.ones(width, first.num_inputs, dtype=dtype, device=device))
        require_self_check(kernels, [Sublayer(first_norm, expand, attention, first)], head_norm, head, cache)
