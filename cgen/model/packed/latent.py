"""Latent attention, as in DeepSeek: all heads read one stored latent, and no key or value is ever expanded.

A head's keys and values are products of the latent with its part of `kv_b_proj`. So the keys' matrix can multiply
the query instead, and the values' matrix the result.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cgen.model.hf.experts import MAX_SINGLE_CHOICES
from cgen.model.hf.linear import Linear
from cgen_kernels.backend import Backend, is_gpu


class _PerHead:
    """A matrix for each head, on the kernels: torch's products would depend on the number of rows."""

    def __init__(self, kernels: Backend, weights: Tensor) -> None:
        self._kernels, self._matrices = kernels, [kernels.pack(each) for each in weights.contiguous()]
        self._bank = kernels.bank(self._matrices) if is_gpu(kernels) else None

    def __call__(self, x: Tensor) -> Tensor:
        """[heads, rows, inputs] to [heads, rows, outputs]."""
        kernels, (num_heads, num_rows, _) = self._kernels, x.shape
        if self._bank and is_gpu(kernels) and num_heads * num_rows <= MAX_SINGLE_CHOICES:
            heads = torch.arange(num_heads * num_rows, device=x.device) // num_rows
            return kernels.linear_each(x.flatten(0, 1), self._bank, heads).view(num_heads, num_rows, -1)
        return torch.stack(list(map(kernels.linear, x.contiguous(), self._matrices)))


class Latent:
    """Takes the place of a module's `expand_kv`. The matrices are kept in `dtype`: FP8's scales do not transpose."""

    def __init__(self, module: Any, kernels: Backend, dtype: torch.dtype) -> None:
        layer, self._plain_dim = module.kv_b_proj, module.qk_nope_head_dim
        identity = torch.eye(layer.in_features, device=layer.matrix.data.device)
        weights = layer.kernels.linear(identity, replace(layer.matrix, input_scale=None)).to(dtype)
        heads = weights.unflatten(1, (-1, self._plain_dim + module.v_head_dim)).transpose(0, 1)
        keys, values = heads.tensor_split([self._plain_dim], dim=2)
        self._keys, self._values = _PerHead(kernels, keys), _PerHead(kernels, values.mT)

    @staticmethod
    def fits(module: Any) -> bool:
        layer = getattr(module, "kv_b_proj", None)
        has_names = all(hasattr(module, name) for name in ("expand_kv", "qk_nope_head_dim", "v_head_dim"))
        return has_names and isinstance(layer, Linear) and layer.bias is None

    def __call__(self, latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        """The key and the value that all heads share."""
        return torch.cat([latent, rotated], dim=-1), latent

    def absorb(self, query: Tensor) -> Tensor:
        """[1, heads, rows, width] to queries for the shared key."""
        plain, rotated = query.tensor_split([self._plain_dim], dim=-1)
        return torch.cat([self._keys(plain[0])[None], rotated], dim=-1)

    def expand(self, result: Tensor) -> Tensor:
        """[1, rows, heads, latent] to what each head's own values would have given."""
        return self._values(result[0].transpose(0, 1)).transpose(0, 1).contiguous()[None]


def latent_of(module: Any) -> Latent | None:
    return found if isinstance(found := vars(module).get("expand_kv"), Latent) else None
