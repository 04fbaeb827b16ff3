"""A transformers module on the packed path if that is right for it, and else on the stock path."""

import logging
from typing import Any

from cgen.errors import ModelError
from cgen.model.assemble import assemble
from cgen.model.attention import Layer, PagedCache, token_bytes
from cgen.model.budget import Budget
from cgen.model.general import GeneralRunner
from cgen.model.packed import PackedRunner
from cgen.model.paths import needs_stock
from cgen.model.probe import Footprint, probing
from cgen.model.runner import Route
from cgen.model.stock import Habits, StockRunner
from cgen.model.survey import UnfitError
from cgen.model.weights import Weights
from cgen_kernels.types import BLOCK_SIZE

log = logging.getLogger(__name__)


def general_runner(weights: Weights, budget: Budget, route: Route) -> GeneralRunner:
    """`route` is the fastest that is still open."""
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
    runner = _stock(model, weights, budget, *stock) if stock else _packed(model, weights, budget, layers)
    runner.route = route
    return runner


def _packed(model: Any, weights: Weights, budget: Budget, layers: list[Layer]) -> PackedRunner:
    num_blocks = budget.count_blocks(BLOCK_SIZE * token_bytes(layers, budget.cache_dtype))
    cache = PagedCache(layers, weights.kernels, num_blocks, budget.cache_dtype, weights.device)
    return PackedRunner(model, weights.kernels, weights.device, cache)


def _stock(model: Any, weights: Weights, budget: Budget, habits: Habits, footprint: Footprint) -> StockRunner:
    if habits.feed == "all":
        log.warning("%s has no cache that gives right results, so each token rereads all.", weights.checkpoint.name)
    max_batch = max(1, min(budget.limits.max_batch, budget.cache_bytes // 2 // max(1, footprint.fixed)))
    num_blocks = budget.count_blocks(BLOCK_SIZE * footprint.per_token, max_batch * footprint.fixed)
    return StockRunner(model, weights.kernels, weights.device, habits, num_blocks, max_batch)
