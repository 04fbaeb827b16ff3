"""What must change in a module of transformers, beside its attention, so that rows of many sequences share a pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cgen.model.hf.recurrence import INTERLEAVED, PROJECTIONS, read_recurrence, rule_of
from cgen.model.packed.attention import Pass
from cgen.model.packed.latent import Latent
from cgen_kernels.backend import Backend
from cgen_kernels.types import Recurrence, Rule


class Recurrent(nn.Module):
    """A recurrent layer on cgen's kernels and states, with the linear layers of its `stock` module."""

    def __init__(self, stock: Any, config: Any, rule: Rule, layer: int) -> None:
        super().__init__()
        self.recurrence = read_recurrence(config, rule, layer, lambda name, _: stock.get_parameter(name).detach())
        self._split = getattr(stock, "fix_query_key_value_ordering", None)
        names = INTERLEAVED if self._split else PROJECTIONS[rule]
        self.projections, self.out_proj = nn.ModuleList(map(stock.get_submodule, names)), stock.out_proj

    def forward(self, hidden_states: Tensor, *_: Any, **options: Any) -> Tensor:
        parts = [project(hidden_states) for project in self.projections]
        if self._split:
            query, key, value, gate, *for_heads = self._split(*parts)
            parts = [gate, query, key, value, *for_heads]
        inputs = torch.cat([part[0].flatten(1) for part in parts], dim=1)
        if "calls" in options:  # while attention is recorded, each row sees only itself
            return self.out_proj(inputs[None, :, : self.recurrence.num_outputs])
        paged: Pass = options["paged"]
        return self.out_proj(paged.kernels.recur(inputs, self.recurrence, paged.rows)[None])


def adapt(model: Any, kernels: Backend, cache_dtype: torch.dtype) -> Callable[[], None]:
    """Gives a function that undoes the changes."""
    changes: list[tuple[Any, str, Any]] = []
    recurrent = [(name, module, rule) for name, module in model.named_modules() if (rule := rule_of(module))]
    for layer, (name, module, rule) in enumerate(recurrent):
        parent, _, field = name.rpartition(".")
        changes.append((model.get_submodule(parent), field, Recurrent(module, model.config, rule, layer)))
    for module in model.modules():
        if Latent.fits(module):
            changes.append((module, "expand_kv", Latent(module, kernels, cache_dtype)))
        # Llama 4 scales some queries by their places in the pass. The paged attention knows their positions.
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            changes += [(module, "attn_temperature_tuning", False), (module, "scales_by_position", True)]
    originals = [(owner, field, getattr(owner, field, None)) for owner, field, _ in changes]
    _apply(changes)
    return lambda: _apply(originals)


def recurrences(model: Any) -> list[Recurrence]:
    """Of an adapted model."""
    return [module.recurrence for module in model.modules() if isinstance(module, Recurrent)]


def _apply(changes: list[tuple[Any, str, Any]]) -> None:
    for change in changes:
        setattr(*change)
