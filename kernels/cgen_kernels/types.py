"""The values that every backend takes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_SCALE = 1 / (FP8_MAX * 512)  # an all-zero row must not get a zero scale
BLOCK_SIZE = 32  # tokens in one block of the KV cache
GROUP_SIZE = 128  # inputs that share a scale where weights are quantized in blocks


def num_mask_words(num_tokens: int) -> int:
    """Token t is bit `t % 32` of the int32 word `t // 32`."""
    return -(-num_tokens // 32)


@dataclass(frozen=True)
class Matrix:
    """The weights of a linear layer, laid out by one backend's `pack` for that backend alone."""

    data: Tensor
    scale: Tensor | None  # fp32, for each channel or each of its groups of inputs; None unless the weights are FP8
    bias: Tensor | None  # fp32
    num_inputs: int
    num_outputs: int  # the width of the result, which is half the channels when gated
    gated: bool
    input_scale: float | None = None  # of every row, where the checkpoint fixes it

    @property
    def has_groups(self) -> bool:
        return self.scale is not None and self.scale.ndim > 1


@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    weight: Tensor  # fp32 [width]
    eps: float


@dataclass(frozen=True)
class Attention:
    """The settings of one attention layer."""

    layer: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None = None  # a token sees itself and the `window - 1` before it
    query_norm: Norm | None = None  # per head, before the rotation
    key_norm: Norm | None = None


@dataclass(frozen=True)
class Rows:
    """Where the rows of one pass belong. Each sequence's rows are consecutive and in order of position."""

    positions: Tensor  # int32 [rows]
    query_starts: (
        Tensor  # int32 [sequences + 1]: the first row of each sequence, then the number of rows; zeros may pad
    )
    block_tables: Tensor  # int32 [sequences, blocks]: position p lies in block `table[p // BLOCK_SIZE]`
    cos: Tensor  # fp32 [rows, head_dim / 2]
    sin: Tensor
    max_query_length: int  # the most rows of one sequence, so that no backend has to read a device tensor


@dataclass(frozen=True)
class Sublayer:
    """Half a decoder layer: `x += project(attention(expand(norm(x))))`. An MLP has a gate and no attention."""

    norm: Norm
    expand: Matrix
    attention: Attention | None
    project: Matrix


# Takes fp32 [rows, width], which it may overwrite, the rows' places and the KV cache.
Stack = Callable[[Tensor, Rows, Tensor], Tensor]
