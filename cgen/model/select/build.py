"""A transformers module on the packed path if that is right for it, and else on the stock path."""

import logging
from typing import Any, NamedTuple

import torch

from cgen.checkpoint.weights import Weights
from cgen.errors import ModelError
from cgen.model.budget import Budget
from cgen.model.hf import internals
from cgen.model.hf.assemble import assemble
from cgen.model.hf.linear import Linear
from cgen.model.hf.runner import GeneralRunner, blaming
from cgen.model.packed.adapt import adapt, recurrences
from cgen.model.packed.runner import PackedRunner
from cgen.model.runner import Route, require_self_check
from cgen.model.select.attention_check import UnfitError
from cgen.model.select.trial import probing
from cgen.model.stock.runner import Footprint, Habits, State, StockRunner
from cgen_kernels.backend import GpuBackend, is_gpu
from cgen_kernels.types import BLOCK_SIZE, Attention

log = logging.getLogger(__name__)


class Verdict(NamedTuple):
    """Of the trial."""

    route: Route
    attention: str  # the implementation to use
    layers: list[Attention]  # on the packed path
    stock: tuple[Habits, Footprint] | None


def general_runner(weights: Weights, budget: Budget, route: Route) -> GeneralRunner:
    """`route` is the fastest that is still open."""
    with blaming(f"{weights.checkpoint.name}: cgen cannot load this model", ModelError):
        model = assemble(weights)
    asked = route, budget.max_context
    route, attention, layers, stock = weights.remember(
        "settings", ("trial", asked), lambda: _try(model, weights, *asked)
    )
    if internals.attention_in_use(model) != attention:
        model.set_attn_implementation(attention)
    if not stock:
        adapt(model, weights.kernels, budget.cache_dtype)
    if is_gpu(weights.kernels):
        _check_kernels(model, weights.kernels, layers, budget.cache_dtype)
    runner = _stock(model, weights, budget, *stock) if stock else _packed(model, weights, budget, layers)
    runner.route = route
    return runner


def _try(model: Any, weights: Weights, route: Route, max_context: int) -> Verdict:
    layers = []
    try:
        with probing(model, weights.device) as probe:
            if route.path == "packed":
                try:
                    layers = probe.pack(max_context)
                except UnfitError as error:
                    route = Route("stock", str(error))
            stock = None if layers else probe.stock()
    except UnfitError as error:
        raise ModelError(f"{weights.checkpoint.name}: cgen cannot run this model: {error}") from error
    return Verdict(route, internals.attention_in_use(model), layers, stock)


def _packed(model: Any, weights: Weights, budget: Budget, layers: list[Attention]) -> PackedRunner:
    states = budget.new_states(recurrences(model))
    cache = budget.new_cache(layers, states)
    if not is_gpu(weights.kernels):
        return PackedRunner(model, weights.kernels, weights.device, cache, states)
    from cgen.model.packed.graphs import ReplayedRunner  # it imports triton, which only Linux has

    return ReplayedRunner(
        model, weights.kernels, weights.device, cache, states, budget.limits.max_batch, budget.max_context
    )


def _stock(model: Any, weights: Weights, budget: Budget, habits: Habits, footprint: Footprint) -> StockRunner:
    if habits.feed == "all":
        log.warning("%s has no cache that gives right results, so each token rereads all.", weights.checkpoint.name)
    max_batch = max(1, min(budget.limits.max_batch, budget.cache_bytes // 2 // max(1, footprint.fixed)))
    num_pages = budget.count_pages(BLOCK_SIZE * footprint.per_token, 1, max_batch * footprint.fixed)
    runner = StockRunner(model, weights.kernels, weights.device, habits, num_pages, max_batch)
    with torch.no_grad():
        runner.advance(State(), [0, 0], 2)
    return runner


def _check_kernels(model: Any, kernels: GpuBackend, layers: list[Attention], cache_dtype: torch.dtype) -> None:
    """On the model's first linear layers and its head, and on each kind of attention or recurrence that it has."""
    if matrices := [module.matrix for module in model.modules() if isinstance(module, Linear)]:
        require_self_check(kernels, matrices[:-1][:2], [*layers, *recurrences(model)], matrices[-1], cache_dtype)
