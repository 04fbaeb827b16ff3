"""A run of sublayers as one call: one parallel region, with no Python and no wait for the GIL between kernels."""

from collections.abc import Sequence

import numba
import numpy as np
from torch import Tensor

from cgen_kernels.cpu.attention import ATTENTION, ATTENTION_PHASES, describe_attention, describe_pass, run_attention
from cgen_kernels.cpu.matmul import LINEAR, LINEAR_PHASES, NO_MASKS, describe_linear, run_linear
from cgen_kernels.cpu.memory import scratch
from cgen_kernels.cpu.norm import NORM, NORM_PHASES, describe_norm, run_norm
from cgen_kernels.cpu.operands import operand_type
from cgen_kernels.cpu.pack import STRIP
from cgen_kernels.cpu.recurrence import (
    RECURRENCE,
    RECURRENCE_PHASES,
    describe_recurrence,
    describe_seats,
    mixed_size,
    run_recurrence,
)
from cgen_kernels.cpu.target import kernel
from cgen_kernels.cpu.team import join, lap, launch
from cgen_kernels.cpu.tile import CHUNK
from cgen_kernels.types import Attention, Matrix, Rows, Stack, Sublayer

SUBLAYER_PHASES = 2 * LINEAR_PHASES + max(ATTENTION_PHASES, RECURRENCE_PHASES) + NORM_PHASES
_NO_ATTENTION = Attention(0, 0, 0, 1)


def _can_fuse(sublayers: Sequence[Sublayer]) -> bool:
    """Whether the weights have one type and no size needs padding, as in every released model."""
    matrices = _matrices(sublayers)
    unpadded = [*(each.project for each in sublayers), *(each.expand for each in sublayers if not each.recurrence)]
    return (
        len({matrix.data.dtype for matrix in matrices}) == 1
        and not any(each.more for each in sublayers)
        and all(matrix.num_inputs % CHUNK == 0 for matrix in matrices)
        and all(matrix.num_outputs * (1 + matrix.gated) % STRIP == 0 for matrix in unpadded)
    )


def fuse(sublayers: Sequence[Sublayer]) -> Stack | None:
    if not _can_fuse(sublayers):
        return None
    following = [*(each.expand for each in sublayers[1:]), None]
    expands = np.array([describe_linear(each.expand, each.norm, each.project) for each in sublayers], LINEAR)
    attentions = np.array([describe_attention(each.attention or _NO_ATTENTION) for each in sublayers], ATTENTION)
    projects = np.array(
        [describe_linear(each.project, None, later) for each, later in zip(sublayers, following, strict=True)], LINEAR
    )
    recurrences = np.array(
        [describe_recurrence(each.recurrence, len(each.expand.data) * STRIP) for each in sublayers], RECURRENCE
    )
    norms = np.array([describe_norm(each.output_norm, each.project.num_outputs) for each in sublayers], NORM)
    widest = max(matrix.num_outputs for matrix in _matrices(sublayers)) + STRIP
    num_spans = max(expands["num_spans"].max(), projects["num_spans"].max())

    like = sublayers[0].expand.data.numpy().ravel()
    buffers: list[np.ndarray] = []  # kept between passes, since fresh pages are slow to touch

    def run(x: Tensor, rows: Rows, cache: Tensor) -> Tensor:
        stream = x.numpy()
        size = max(len(stream) * widest, mixed_size(rows))
        if not buffers or len(buffers[0]) < size:
            buffers[:] = (scratch(size, kind) for kind in (np.float32, np.float32, np.float32, operand_type(like)))
        launch(
            _run,
            len(sublayers) * SUBLAYER_PHASES,  # naming the sublayers here keeps their addresses valid
            expands,
            attentions,
            recurrences,
            projects,
            norms,
            like,
            stream.reshape(-1, copy=False),
            NO_MASKS,
            *buffers,
            np.empty((len(stream), num_spans), np.float32),
            *describe_pass(rows, cache),
            *describe_seats(rows),
        )
        return x

    return run


def _matrices(sublayers: Sequence[Sublayer]) -> list[Matrix]:
    return [matrix for each in sublayers for matrix in (each.expand, each.project)]


@kernel
def _run(
    num_threads: int,
    progress: np.ndarray,
    expands: np.ndarray,
    attentions: np.ndarray,
    recurrences: np.ndarray,
    projects: np.ndarray,
    norms: np.ndarray,
    like: np.ndarray,
    x: np.ndarray,
    masks: np.ndarray,
    expanded: np.ndarray,
    attended: np.ndarray,
    spare: np.ndarray,
    chunks: np.ndarray,
    row_scales: np.ndarray,
    positions: np.ndarray,
    query_starts: np.ndarray,
    tables: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    cache: np.ndarray,
    operand: np.ndarray,
    places: np.ndarray,
    saves: np.ndarray,
    states: np.ndarray,
    logs: np.ndarray,
) -> None:
    lap(progress)
    for thread in numba.prange(num_threads):
        member = join(progress, thread, num_threads)
        for i in range(len(expands)):
            inner = expanded
            run_linear(progress, member, expands[i], like, x, inner, np.bool_(False), masks, chunks, row_scales)
            if attentions[i].num_heads:
                inner = attended
                run_attention(
                    progress, member, attentions[i], expanded, inner, positions, query_starts, tables, cos, sin,
                    cache, operand,
                )  # fmt: skip
            elif recurrences[i].rule:
                inner = attended
                run_recurrence(
                    progress, member, recurrences[i], expanded, inner, spare, positions, query_starts, places, saves,
                    states, logs,
                )  # fmt: skip
            is_added = not norms[i].gains
            out = x if is_added else spare
            run_linear(progress, member, projects[i], like, inner, out, is_added, masks, chunks, row_scales)
            if not is_added:
                run_norm(progress, member, norms[i], spare, x)
    lap(progress)
