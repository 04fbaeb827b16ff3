"""The layout of a weight matrix: [panels, steps, PANEL channels, STEP_BYTES of inputs], padded with zeros.

A program reads its panel as one stream. Panels come in pairs, and in a gated matrix the first gates the second.
"""

import dataclasses
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from cgen_kernels import reference
from cgen_kernels.types import GROUP_SIZE, Matrix

PANEL = tl.constexpr(64)  # the least that Hopper's FP8 instruction takes on its left side
STEP_BYTES = GROUP_SIZE  # also how many FP8 products a tensor core may add in its short format
MAX_UNROLL = 2  # steps in one turn of a loop


def pack(
    weight: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    input_scale: float | None = None,
) -> Matrix:
    """See `reference.pack`, whose layout the scales and the bias keep."""
    scale, bias = (None if each is None else each.contiguous() for each in (scale, bias))
    plain = reference.pack(weight, scale, bias, gated=gated, input_scale=input_scale)
    parts = plain.data.view(torch.uint8).unflatten(0, (1 + gated, -1))
    num_spare_channels = -plain.num_outputs % (PANEL.value if gated else 2 * PANEL.value)
    parts = pad(parts, (0, -parts.shape[2] % (MAX_UNROLL * STEP_BYTES), 0, num_spare_channels))
    panels = parts.unflatten(2, (-1, STEP_BYTES)).unflatten(1, (-1, PANEL.value)).permute(1, 0, 3, 2, 4)
    return dataclasses.replace(plain, data=panels.contiguous().flatten(0, 1).view(weight.dtype))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bank(Matrix):
    """Matrices of one kind, among which each row chooses on the device. The other fields are those of the first."""

    members: tuple[Matrix, ...]
    addresses: Tensor  # int64 [members, 3]: of the data, the scale and the bias


def bank(matrices: Sequence[Matrix]) -> Bank | None:
    """None unless one launch can serve them all."""
    parts = [(each.data, each.scale, each.bias) for each in matrices]
    kinds = {tuple(None if part is None else (part.shape, part.dtype) for part in own) for own in parts}
    if len(kinds) > 1 or len({(each.gated, each.input_scale) for each in matrices}) > 1:
        return None
    addresses = [[0 if part is None else part.data_ptr() for part in own] for own in parts]
    first = matrices[0]
    return Bank(**vars(first), members=tuple(matrices), addresses=torch.tensor(addresses, device=first.data.device))


def unpack(matrix: Matrix) -> Matrix:
    """The same matrix as `reference.pack` lays it out."""
    parts = matrix.data.unflatten(0, (-1, 1 + matrix.gated)).permute(1, 0, 3, 2, 4).flatten(3).flatten(1, 2)
    return dataclasses.replace(matrix, data=parts[:, : matrix.num_outputs, : matrix.num_inputs].flatten(0, 1))


def embed(tokens: Tensor, matrix: Matrix) -> Tensor:
    """See `reference.embed`."""
    _, num_steps, _, step = matrix.data.shape
    result = tokens.new_empty(len(tokens), matrix.num_inputs, dtype=torch.float32)
    with torch.cuda.device_of(tokens):
        _embed_kernel[(len(tokens),)](
            tokens.contiguous(),
            matrix.data,
            result,
            WIDTH=matrix.num_inputs,
            PADDED_WIDTH=triton.next_power_of_2(matrix.num_inputs),
            NUM_PANELS=len(matrix.data),
            NUM_STEPS=num_steps,
            STEP=step,
        )
    return result


@triton.jit(do_not_specialize_on_alignment=["tokens"])
def _embed_kernel(
    tokens: tl.tensor,
    table: tl.tensor,
    result: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    NUM_PANELS: tl.constexpr,
    NUM_STEPS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_WIDTH)
    token = tl.load(tokens + row).to(tl.int64)
    offsets = ((token // PANEL * NUM_STEPS + columns // STEP) * PANEL + token % PANEL) * STEP + columns % STEP
    x = tl.load(table + offsets, columns < tl.where(token < NUM_PANELS * PANEL, WIDTH, 0), float("nan"))
    tl.store(result + row * WIDTH + columns, x.to(tl.float32), columns < WIDTH)
