"""The paged KV cache behind transformers' AttentionInterface."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface

from cgen_kernels.backend import Backend
from cgen_kernels.types import Attention, Rows

PAGED = "cgen"  # transformers builds no masks for an implementation that has no mask function


class Layer(NamedTuple):
    """One call of attention in a forward pass."""

    num_heads: int
    num_kv_heads: int
    head_dim: int  # the wider of keys and values, and even; zeros pad the rest
    window: int | None


class PagedCache:
    """A cache of the kernels for each shape of layer. A block has the same index in all of them."""

    def __init__(
        self, layers: Sequence[Layer], kernels: Backend, num_blocks: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.num_blocks, self._kernels, self._device = num_blocks, kernels, device
        shapes = [(layer.num_kv_heads, layer.head_dim) for layer in layers]
        self.tensors = {
            shape: kernels.new_cache(num_blocks, count, *shape, dtype, device)
            for shape, count in Counter(shapes).items()
        }
        self.layers = [
            (Attention(shapes[:index].count(shape), *layer), self.tensors[shape])
            for index, (layer, shape) in enumerate(zip(layers, shapes, strict=True))
        ]

    def begin(self, positions: Tensor, starts: Tensor, tables: Tensor, max_query_length: int) -> "Pass":
        rows = {}
        for _, head_dim in self.tensors:  # the model has rotated its queries and keys itself
            zeros = torch.zeros(len(positions), head_dim // 2, dtype=torch.float32, device=self._device)
            rows[head_dim] = Rows(positions, starts, tables, zeros + 1, zeros, max_query_length)
        return Pass(self._kernels, iter(self.layers), rows)


@dataclass(frozen=True)
class Pass:
    """What attention needs in one forward pass. It travels as the keyword `paged`."""

    kernels: Backend
    layers: Iterator[tuple[Attention, Tensor]]  # those still to come
    rows: dict[int, Rows]  # by head_dim


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    paged: Pass,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, rows, width] to [1, rows, heads, width]. `check_attention` has vetted what this ignores."""
    attention, cache = next(paged.layers)
    size, (num_rows, key_size), value_size = attention.head_dim, query.shape[2:], value.shape[-1]
    factor = (key_size**-0.5 if scaling is None else scaling) * size**0.5  # the kernels divide by the root
    parts = [query if abs(factor - 1) < 1e-9 else query * factor, key, value]
    if key_size != size or value_size != size:
        parts = [pad(part, (0, size - part.shape[-1])) for part in parts]
    qkv = torch.cat(parts, dim=1).transpose(1, 2).reshape(num_rows, -1)
    result = paged.kernels.attend(qkv, attention, paged.rows[size], cache).view(1, num_rows, -1, size)
    return result if value_size == size else result[..., :value_size].contiguous(), None


AttentionInterface.register(PAGED, _attend)
