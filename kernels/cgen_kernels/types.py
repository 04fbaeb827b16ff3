"""The values that every backend takes."""

import enum
import math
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
GELU = (8 / math.pi) ** 0.5, 0.044715  # in its tanh form, it is x * sigmoid(a * (x + b * x**3))
NUM_TAPS = 4  # of a recurrent layer's convolution; zeros pad a shorter one
MAX_UNSURE = 32  # rows at the end of a sequence's pass that a recurrent layer can take back
STATE_STEP = 16  # a recurrent layer's channels and the width of its values are multiples of this
KEY_STEP = 4  # and the width of its keys of this
KEY_EPS = 1e-6  # under the root of the delta rule's norms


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
    # These leave the layout as it is, so they are set after packing.
    max_input: float = math.inf  # a larger magnitude counts as this towards a row's scale, and is clamped
    has_binary_scales: bool = False  # whether a row's scale is rounded up to a power of two
    has_gelu: bool = False  # whether the gate is GELU, and not SiLU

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

    start: int  # of its keys and values in a page of the KV cache
    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None = None  # a token sees itself and the `window - 1` before it
    query_norm: Norm | None = None  # per head, before the rotation
    key_norm: Norm | None = None
    angles: range | None = None  # the columns of `Rows.cos` that turn a head's start; by default its whole width
    scale: float | None = None  # of the scores; by default one over the root of `head_dim`
    cap: float | None = None  # a score becomes `cap * tanh(score / cap)`
    sinks: Tensor | None = None  # fp32 [heads]: one more score in each softmax, which has no value
    is_chunked: bool = False  # whether the window starts anew at each multiple of its length, and does not slide
    is_gated: bool = False  # whether each query is followed by a gate, whose sigmoid multiplies the head's result
    latent_dim: int = 0  # if set, a row brings no values: each is this many numbers from the start of its key
    table: int = 0  # which of `Rows.block_tables` names its pages

    @property
    def num_parts(self) -> int:
        """Keys and values, or keys alone."""
        return 1 if self.latent_dim else 2

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def num_inputs(self) -> int:
        return ((1 + self.is_gated) * self.num_heads + self.num_parts * self.num_kv_heads) * self.head_dim

    @property
    def used_angles(self) -> range:
        return range(self.head_dim // 2) if self.angles is None else self.angles

    @property
    def score_scale(self) -> float:
        return self.scale or self.head_dim**-0.5


class Rule(enum.IntEnum):
    """How a recurrent layer mixes its rows. Each comment gives the parts of a row of its input."""

    CONVOLUTION = 1  # a factor before the convolution, one after it, and its input
    DELTA = 2  # the gate; queries, keys and values; each head's strength; each head's time step
    MAMBA = 3  # the gate; values, keys and queries, which Mamba 2 calls x, B and C; each head's time step


@dataclass(frozen=True)
class Recurrence:
    """The settings of one recurrent layer: a causal convolution and, unless that is all, a matrix for each head."""

    layer: int  # among the recurrent ones
    rule: Rule
    taps: Tensor  # fp32 [NUM_TAPS + 1, channels]: from the oldest row's to the newest's, and then the bias
    num_heads: int = 0
    num_key_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    rates: Tensor | None = None  # fp32 [3, heads]: log decay in unit time, the step's bias, the value's direct share
    norm: Norm | None = None  # its weight spans all heads
    norm_size: int = 0  # numbers that are normed together
    step_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def num_channels(self) -> int:
        return self.taps.shape[1]

    @property
    def num_outputs(self) -> int:
        return self.num_heads * self.value_dim or self.num_channels

    @property
    def num_logged(self) -> int:
        """The inputs that the state depends on: the convolution's, and those for each head. They end a row."""
        return self.num_channels + self.num_heads * (1 + (self.rule is Rule.DELTA))

    @property
    def num_inputs(self) -> int:
        return self.num_outputs * (1 + (self.rule is Rule.CONVOLUTION)) + self.num_logged

    @property
    def starts(self) -> tuple[int, int, int]:
        """Of the queries, keys and values among the channels."""
        keys, values = self.num_key_heads * self.key_dim, self.num_outputs
        return (0, keys, 2 * keys) if self.rule is Rule.DELTA else (values + keys, values, 0)

    @property
    def state_size(self) -> int:
        """The convolution's latest inputs, and then the heads' matrices in the backend's own order."""
        return (NUM_TAPS - 1) * self.num_channels + self.num_heads * self.key_dim * self.value_dim

    @property
    def log_width(self) -> int:
        return self.num_logged + -self.num_logged % STATE_STEP


@dataclass(frozen=True)
class Seats:
    """Where the sequences of one pass keep their recurrent states.

    A state cannot be cut back. So it takes in only a pass's first rows, which are sure, and the inputs of the others
    go to a log. The next pass begins by replaying as many of those as turned out right.
    """

    places: Tensor  # int32 [sequences, 4]: its state, its log, the rows to replay and the rows that are sure
    saves: Tensor  # int32 [rows]: another state that is to become what the sequence's is before this row, or -1
    states: Tensor  # fp32 [states, layers, state_size]; one at position 0 may hold anything
    logs: Tensor  # fp32 [logs, layers, MAX_UNSURE, log_width]


@dataclass(frozen=True)
class Rows:
    """Where the rows of one pass belong. Each sequence's rows are consecutive and in order of position."""

    positions: Tensor  # int32 [rows]
    query_starts: Tensor  # int32 [sequences + 1]: each sequence's first row, then the number of rows; zeros may pad
    # int32 [tables, sequences, blocks]: position p lies in page `table[p // BLOCK_SIZE]`, or past a window in any.
    block_tables: Tensor
    cos: Tensor  # fp32 [rows, angles]
    sin: Tensor
    max_query_length: int  # the most rows of one sequence, so that no backend has to read a device tensor
    seats: Seats | None = None

    @property
    def num_sequences(self) -> int:
        return len(self.query_starts) - 1


@dataclass(frozen=True)
class Sublayer:
    """Half a decoder layer: `x += project(mixer(expand(norm(x))))`. An MLP has a gate and no mixer."""

    norm: Norm
    expand: Matrix
    mixer: Attention | Recurrence | None
    project: Matrix
    output_norm: Norm | None = None  # between `project` and the sum
    more: Matrix | None = None  # further channels of `expand`, which round their inputs in another way

    @property
    def attention(self) -> Attention | None:
        return self.mixer if isinstance(self.mixer, Attention) else None

    @property
    def recurrence(self) -> Recurrence | None:
        return self.mixer if isinstance(self.mixer, Recurrence) else None


# Takes fp32 [rows, width], which it may overwrite, the rows' places and the KV cache.
Stack = Callable[[Tensor, Rows, Tensor], Tensor]
