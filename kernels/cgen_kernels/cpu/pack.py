"""The layout of a weight matrix: [strips, 2 panels, inputs / group, 32 channels, group]."""

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cgen_kernels.cpu.memory import STORAGE, allocate, array_at
from cgen_kernels.cpu.operands import FP8_UNIT, INTEGER_CODES, operand_type
from cgen_kernels.cpu.target import kernel, routine
from cgen_kernels.cpu.team import claim, join, lap, launch
from cgen_kernels.cpu.tile import CHUNK, PANEL
from cgen_kernels.types import FP8, Format, Matrix

STRIP = 2 * PANEL


def pack(
    weight: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    input_scale: float | None = None,
) -> Matrix:
    """See `reference.pack`. In a gated strip, the first panel gates the second."""
    num_channels, num_inputs = weight.shape
    form = Format.of(weight, scale)
    source = weight.contiguous().view(STORAGE[weight.dtype])
    if num_inputs % CHUNK:
        source = pad(source, (0, -num_inputs % CHUNK))
    group = 4 // np.dtype(operand_type(source.numpy())).itemsize
    if scale is not None:
        scale = scale * FP8_UNIT

    # Which channel stands in each place. Spare places repeat the last one, and their results are dropped.
    parts = np.arange(num_channels).reshape(1 + gated, -1)
    parts = np.pad(parts, ((0, 0), (0, -parts.shape[1] % (PANEL if gated else STRIP))), mode="edge")
    channels = parts.reshape(len(parts), -1, PANEL).swapaxes(0, 1).ravel()
    scale, bias = (None if each is None else torch.from_numpy(each.numpy()[channels]) for each in (scale, bias))
    if scale is not None and form is Format.FP8_GROUPS:  # in the order of reading: [panels, spans, 32 channels]
        scale = torch.from_numpy(scale.numpy().reshape(len(scale) // PANEL, PANEL, -1).swapaxes(1, 2).copy())
    codes = INTEGER_CODES if operand_type(source.numpy()) is np.int16 else INTEGER_CODES[:0]
    if len(codes):
        channels = channels.reshape(-1, 2, PANEL // 2).swapaxes(1, 2).ravel()  # a panel's halves take turns
    elif weight.dtype == FP8 and group == 2:
        channels = channels.reshape(-1, 2, 4, 4).swapaxes(1, 2).ravel()  # the order that the widening shuffle undoes

    data = allocate((len(channels) // STRIP, 2, source.shape[1] // group, PANEL, group), weight.dtype)
    unit = f"u{group * source.itemsize}"  # a group moves as one integer
    panels = data.numpy().view(unit).reshape(len(channels) // PANEL, -1, PANEL)
    launch(_transpose, 1, source.numpy().view(unit), channels, codes, panels)
    return Matrix(form, data, scale, bias, num_inputs, num_channels // (1 + gated), gated, input_scale)


def embed(tokens: Tensor, matrix: Matrix) -> Tensor:
    """See `reference.embed`."""
    ids = tokens.numpy()
    rows = matrix.data.numpy()[ids // STRIP, ids // PANEL % 2, :, ids % PANEL].reshape(len(ids), -1)
    # torch would widen on its own threads, which then spin against the kernels'.
    if rows.dtype == np.uint16:
        rows = (rows.astype(np.uint32) << 16).view(np.float32)
    elif rows.dtype == np.int16:
        rows = rows.view(np.float16)
    return torch.from_numpy(np.ascontiguousarray(rows[:, : matrix.num_inputs], np.float32))


@kernel
def _transpose(
    num_threads: int,
    progress: np.ndarray,
    source: np.ndarray,
    channels: np.ndarray,
    codes: np.ndarray,
    panels: np.ndarray,
) -> None:
    lap(progress)
    for thread in numba.prange(num_threads):
        _run_transpose(progress, join(progress, thread, num_threads), source, channels, codes, panels)
    lap(progress)


@routine
def _run_transpose(
    progress: np.ndarray,
    member: np.ndarray,
    source: np.ndarray,
    channels: np.ndarray,
    codes: np.ndarray,
    panels: np.ndarray,
) -> None:
    panel = claim(progress, member, len(panels))
    while panel >= 0:
        for start in range(0, source.shape[1], CHUNK // 2):
            for place in range(PANEL):
                channel = np.uint64(channels[panel * PANEL + place])
                for step in range(CHUNK // 2):
                    panels[np.uint64(panel), np.uint64(start + step), place] = source[channel, np.uint64(start + step)]
        if len(codes):
            _recode(array_at(panels[panel].ctypes.data, panels[panel].nbytes, codes), codes)
        panel = claim(progress, member, len(panels))


@routine
def _recode(panel: np.ndarray, codes: np.ndarray) -> None:
    """Give each weight its code, and interleave the pairs of each two channels."""
    for at in range(0, len(panel), 4):
        a, b, c, d = np.uint64(at), np.uint64(at + 1), np.uint64(at + 2), np.uint64(at + 3)
        panel[a], panel[b], panel[c], panel[d] = codes[panel[a]], codes[panel[c]], codes[panel[b]], codes[panel[d]]
