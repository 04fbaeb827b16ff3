"""The paged KV cache behind transformers' AttentionInterface."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface

from cgen_kernels.backend import Backend
from cgen_kernels.types import Attention, Rows

PAGED = "cgen"  # transformers builds no masks for an implementation that has no mask function


class PagedCache:
    """A cache of the kernels for each shape of layer. A block has the same index in all of them."""

    def __init__(
        self, layers: Sequence[Attention], kernels: Backend, num_blocks: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.num_blocks = num_blocks
        shapes = [(layer.num_kv_heads, layer.head_dim) for layer in layers]
        self.tensors = {
            shape: kernels.new_cache(num_blocks, count, *shape, dtype, device)
            for shape, count in Counter(shapes).items()
        }
        self.layers = [
            (replace(layer, layer=shapes[:index].count(shape)), self.tensors[shape])
            for index, (layer, shape) in enumerate(zip(layers, shapes, strict=True))
        ]


@dataclass(frozen=True)
class Pass:
    """What attention and recurrent layers need in one forward pass. It travels as the keyword `paged`."""

    kernels: Backend
    layers: Iterator[tuple[Attention, Tensor]]  # those still to come
    rows: Rows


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
    attention, cache = next(paged.layers)
    size, (num_rows, key_size), value_size = attention.head_dim, query.shape[2:], value.shape[-1]
    if vars(module).get("scales_by_position"):
        steps = ((paged.rows.positions[:, None].float() + 1) / module.floor_scale).floor()
        query = query * (1 + module.attn_scale * steps.log1p())
    parts = [query, key, value]
    if key_size != size or value_size != size:
        parts = [pad(part, (0, size - part.shape[-1])) for part in parts]
    qkv = torch.cat(parts, dim=1).transpose(1, 2).reshape(num_rows, -1)
    result = paged.kernels.attend(qkv, attention, paged.rows, cache).view(1, num_rows, -1, size)
    return result if value_size == size else result[..., :value_size].contiguous(), None


AttentionInterface.register(PAGED, _attend)
