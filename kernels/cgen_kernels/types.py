"""The values that every backend takes."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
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


def unpack_masks(masks: np.ndarray, num_tokens: int) -> np.ndarray:
    """int32 [rows, words] to bool [rows, tokens], which is true for the allowed ones."""
    return np.unpackbits(masks.view(np.uint8), axis=1, count=num_tokens, bitorder="little").view(bool)


class Format(enum.IntEnum):
    """What a matrix's numbers are, and so how the rows that meet them are rounded."""

    FLOAT = 0  # bf16, fp16 or fp32, without scales
    FP8 = 1  # a scale for each channel, and one for each row
    FP8_GROUPS = 2  # a scale for every GROUP_SIZE inputs of a channel, and of a row

    @classmethod
    def of(cls, weight: Tensor, scale: Tensor | None) -> "Format":
        """From the arguments of `pack`."""
        assert (weight.dtype == FP8) == (scale is not None)
        return cls.FLOAT if scale is None else cls.FP8 if scale.ndim == 1 else cls.FP8_GROUPS


@dataclass(frozen=True)
class Matrix:
    """The weights of a linear layer, laid out by one backend's `pack` for that backend alone."""

    format: Format
    data: Tensor
    scale: Tensor | None  # fp32, for each channel or each of its groups of inputs; None unless the weights are FP8
    bias: Tensor | None  # fp32
    num_inputs: int
    num_outputs: int  # the width of the result, which is half the channels when gated
    gated: bool
    input_scale: float | None = None  # of every row, where the checkpoint fixes it

    @property
    def is_fp8(self) -> bool:
        return self.format in (Format.FP8, Format.FP8_GROUPS)

    @property
    def has_groups(self) -> bool:
        return self.format is Format.FP8_GROUPS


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
