"""The paged KV cache behind transformers' AttentionInterface."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface

from cgen.model.packed.latent import latent_of
from cgen_kernels.backend import Backend
from cgen_kernels.types import Attention, Rows

PAGED = "cgen"  # transformers builds no masks for an implementation that has no mask function


@dataclass(frozen=True)
class Pass:
    """What attention and recurrent layers need in one forward pass. It travels as the keyword `paged`."""

    kernels: Backend
    layers: Iterator[Attention]  # those still to come
    rows: Rows
    cache: Tensor


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    paged: Pass,
    **_: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, rows, width] to [1, rows, heads, width]. `check_attention` has read what this ignores."""
    attention, latent = next(paged.layers), latent_of(module)
    if vars(module).get("scales_by_position"):
        steps = ((paged.rows.positions[:, None].float() + 1) / module.floor_scale).floor()
        query = query * (1 + module.attn_scale * steps.log1p())
    size, num_rows, value_size = attention.head_dim, query.shape[2], value.shape[-1]
    parts = [latent.absorb(query), key] if latent else [query, key, value]
    parts = [part if part.shape[-1] == size else pad(part, (0, size - part.shape[-1])) for part in parts]
    qkv = torch.cat(parts, dim=1).transpose(1, 2).reshape(num_rows, -1)
    result = paged.kernels.attend(qkv, attention, paged.rows, paged.cache).view(1, num_rows, -1, attention.value_dim)
    if value_size != attention.value_dim:
        result = result[..., :value_size].contiguous()
    return latent.expand(result) if latent else result, None


AttentionInterface.register(PAGED, _attend)
