"""Mixtures of experts on cgen's kernels. A pass reads only the experts that its rows chose."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS

from cgen.model.hf import internals
from cgen_kernels.backend import Backend, is_gpu
from cgen_kernels.types import Matrix

MAX_SINGLE_CHOICES = 512  # on a GPU, more are worth waiting for, to sort them by expert


class Expert(NamedTuple):
    expand: tuple[Matrix, ...]  # gate and up are apart only if they round their inputs differently
    project: Matrix


def has_silu_gate(stock: Any) -> bool:
    """Whether the kernels' gate computes what these experts of transformers do."""
    is_silu = type(getattr(stock, "act_fn", None)) in (ACT2CLS["silu"], nn.SiLU)
    return internals.has_plain_gate(stock) and is_silu and getattr(stock, "has_gate", True)


class Experts(nn.Module):
    """Follows transformers' interface for experts. `stock` is their module, which keeps the activation."""

    def __init__(self, kernels: Backend, experts: list[Expert], stock: Any) -> None:
        super().__init__()
        self.kernels, self.experts, self.stock = kernels, experts, stock
        self.num_experts = len(experts)
        self._banks = _as_banks(kernels, experts)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[rows, width], and each row's experts and their weights, [rows, k], to [rows, width]."""
        inputs = hidden_states[:, None].expand(-1, top_k_index.shape[1], -1)
        return _add_up(self.each(inputs, top_k_index) * top_k_weights[:, :, None])

    def each(self, inputs: Tensor, choices: Tensor) -> Tensor:
        """Take `inputs` [rows, k, width] through the experts `choices` [rows, k]."""
        if self._banks and is_gpu(self.kernels) and choices.numel() <= MAX_SINGLE_CHOICES:
            linear = functools.partial(self.kernels.linear_each, choices=choices.flatten())
            results = self._run(self._banks, inputs.flatten(0, 1), linear)
        else:
            results = self._by_expert(inputs.flatten(0, 1), choices)
        return internals.apply_last_norm(self.stock, results, choices).view(*choices.shape, -1)

    def _by_expert(self, inputs: Tensor, choices: Tensor) -> Tensor:
        ids = choices.cpu().numpy().ravel()
        order = torch.from_numpy(ids.argsort(kind="stable")).to(inputs.device)
        used, counts = np.unique(ids, return_counts=True)
        groups = inputs[order].split(counts.tolist())
        results = torch.cat(
            [
                self._run(self.experts[index], rows, self.kernels.linear)
                for index, rows in zip(used, groups, strict=True)
            ]
        )
        return torch.empty_like(results).index_copy_(0, order, results)

    def _run(self, expert: Expert, x: Tensor, linear: Callable[[Tensor, Matrix], Tensor]) -> Tensor:
        first, *others = expert.expand
        inner = linear(x, first)
        if others:
            inner = torch.cat([inner, *(linear(x, matrix) for matrix in others)], dim=1)
        if not getattr(self.stock, "has_gate", True):
            inner = self.stock.act_fn(inner)
        elif not first.gated:
            inner = internals.apply_gate(self.stock, inner)
        return linear(inner, expert.project)


class InputWeightedMixture(nn.Module):
    """Llama 4's layer, which weights an expert's input. Its stock code runs every expert on every row."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.experts, self.router, self.shared_expert = stock.experts, stock.router, stock.shared_expert
        self.top_k = stock.top_k

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.flatten(0, -2)
        _, logits = self.router(x)
        best, choices = logits.topk(self.top_k)
        # torch's own sigmoid rounds the last few numbers of a batch in another way.
        inputs = x[:, None] * (1 + (-best).exp()).reciprocal()[:, :, None]
        return self.shared_expert(x) + _add_up(self.experts.each(inputs, choices)), logits


def _as_banks(kernels: Backend, experts: list[Expert]) -> Expert | None:
    """All experts as one, where the backend can choose among them without the host."""
    if not is_gpu(kernels) or len({len(expert.expand) for expert in experts}) > 1:
        return None
    kinds = list(zip(*((*expert.expand, expert.project) for expert in experts), strict=True))
    banks = [bank for matrices in kinds if (bank := kernels.bank(matrices))]
    return Expert(tuple(banks[:-1]), banks[-1]) if len(banks) == len(kinds) else None


def _add_up(terms: Tensor) -> Tensor:
    """Over dimension 1. The order of `sum` can change with the number of rows."""
    return functools.reduce(torch.add, terms.unbind(1))
