"""Recurrent layers, in three launches: the convolution, the heads' matrices, and the gated norm.

A program keeps its part of a state in registers and takes one sequence's rows in turn, so a row's result is the same
however the sequence is split into passes. Between launches, a sequence's replayed rows stand just before its new ones.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cgen_kernels import types
from cgen_kernels.cuda import card, overlap
from cgen_kernels.cuda.quantize import inverse_rms, norm_arguments
from cgen_kernels.types import Recurrence, Rows, Rule

MAX_UNSURE, KEY_EPS, STRIP = map(tl.constexpr, (types.MAX_UNSURE, types.KEY_EPS, types.STATE_STEP))
TILE_CHANNELS = tl.constexpr(128)
_INDEX_ARGUMENTS = ["positions", "query_starts", "places", "saves"]
assert types.NUM_TAPS == 4  # the convolution names each tap


def recur(x: Tensor, recurrence: Recurrence, rows: Rows) -> Tensor:
    """As `reference.recur`."""
    assert rows.seats
    x, seats, num_sequences, width = x.contiguous(), rows.seats, rows.num_sequences, recurrence.log_width
    result, options = x.new_empty(len(x), recurrence.num_outputs), overlap.launch_options(x.device)
    mixed = x.new_empty(len(x) + num_sequences * types.MAX_UNSURE, width) if recurrence.norm else None
    indexes = (each.contiguous() for each in (rows.positions, rows.query_starts, seats.places, seats.saves))
    shared = mixed, result, seats.states[:, recurrence.layer], *indexes
    sizes = {"NUM_CHANNELS": recurrence.num_channels, "NUM_LOGGED": recurrence.num_logged, "WIDTH": width}
    sizes |= {"NUM_OUTPUTS": recurrence.num_outputs, "STATE_STRIDE": seats.states.stride(0)}
    with torch.cuda.device_of(x):
        _convolve_kernel[(triton.cdiv(width, TILE_CHANNELS.value), num_sequences)](
            x,
            recurrence.taps,
            seats.logs[:, recurrence.layer],
            *shared,
            **sizes,
            NUM_INPUTS=recurrence.num_inputs,
            LOG_STRIDE=seats.logs.stride(0),
            **options,
        )
        if not recurrence.norm:
            return result
        queries, keys, values = recurrence.starts
        _scan_kernel[(recurrence.num_outputs // STRIP.value, num_sequences)](
            recurrence.rates,
            *(min(float(limit), torch.finfo().max) for limit in recurrence.step_limits),
            *shared,
            **sizes,
            QUERIES=queries,
            KEYS=keys,
            VALUES=values,
            NUM_HEADS=recurrence.num_heads,
            GROUP=recurrence.num_heads // recurrence.num_key_heads,
            KEY_DIM=recurrence.key_dim,
            PADDED_DIM=triton.next_power_of_2(recurrence.key_dim),
            IS_DELTA=recurrence.rule is Rule.DELTA,
            maxnreg=card.MAX_REGISTERS,
            **options,
        )
        _gate_kernel[(len(x), recurrence.num_outputs // recurrence.norm_size)](
            x,
            *norm_arguments(recurrence.norm),
            result,
            NUM_INPUTS=recurrence.num_inputs,
            NUM_OUTPUTS=recurrence.num_outputs,
            SIZE=recurrence.norm_size,
            LANES=triton.next_power_of_2(recurrence.norm_size),
            IS_DELTA=recurrence.rule is Rule.DELTA,
            **options,
        )
    return result


@triton.jit
def _seat(positions: tl.tensor, query_starts: tl.tensor, places: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's sequence: its first replayed, new and unsure row, its end, its state, and whether that is used.

    A sequence that pads the pass has no rows to replay, and ends before it starts.
    """
    sequence = tl.program_id(1)
    start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    place = places + 4 * sequence
    num_replayed = tl.load(place + 2)
    is_used = tl.load(positions + start, start < end, 0) > num_replayed
    return start - num_replayed, start, start + tl.load(place + 3), end, tl.load(place).to(tl.int64), is_used


@triton.jit
def _save(
    states: tl.tensor, held: tl.tensor, mask: tl.tensor, own: tl.tensor, other: tl.tensor, STATE_STRIDE: tl.constexpr
) -> None:
    """Write a part of a state to the states `own` and `other`, except where that is -1."""
    if own >= 0:
        tl.store(states + own * STATE_STRIDE, held, mask)
    if other >= 0:
        tl.store(states + other.to(tl.int64) * STATE_STRIDE, held, mask)


@triton.jit(do_not_specialize_on_alignment=_INDEX_ARGUMENTS)
def _convolve_kernel(
    x: tl.tensor,
    taps: tl.tensor,
    logs: tl.tensor,
    mixed: tl.tensor,
    result: tl.tensor,
    states: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    places: tl.tensor,
    saves: tl.tensor,
    NUM_CHANNELS: tl.constexpr,
    NUM_LOGGED: tl.constexpr,
    WIDTH: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    LOG_STRIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program takes a tile of one sequence's channels. Those past the convolution's are logged and passed on."""
    overlap.start_next(OVERLAP)
    overlap.wait(OVERLAP)
    replayed, start, unsure, end, own, is_used = _seat(positions, query_starts, places)
    channels = tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    is_logged, is_channel = channels < NUM_LOGGED, channels < NUM_CHANNELS
    log = logs + tl.load(places + 4 * tl.program_id(1) + 1).to(tl.int64) * LOG_STRIDE + channels
    states += channels
    weights = ()  # type: tuple
    for tap in tl.static_range(5):
        weights += (tl.load(taps + tap * NUM_CHANNELS + channels, is_channel, 0.0),)
    held, is_held = states + own * STATE_STRIDE, channels < tl.where(is_used, NUM_CHANNELS, 0)
    oldest, older = tl.load(held, is_held, 0.0), tl.load(held + NUM_CHANNELS, is_held, 0.0)
    old = tl.load(held + 2 * NUM_CHANNELS, is_held, 0.0)
    for row in range(replayed, end):
        inputs = x + tl.cast(row, tl.int64) * NUM_INPUTS + channels
        if row < start:
            new = tl.load(log + (row - replayed) * WIDTH, is_logged, 0.0)
        else:
            new = tl.load(inputs + (NUM_INPUTS - NUM_LOGGED), is_logged, 0.0)
            if mixed is None:
                new *= tl.load(inputs, is_logged, 0.0)
            target, other = tl.where(row == unsure, own, -1), tl.load(saves + row)
            _save(states, oldest, is_channel, target, other, STATE_STRIDE)
            _save(states + NUM_CHANNELS, older, is_channel, target, other, STATE_STRIDE)
            _save(states + 2 * NUM_CHANNELS, old, is_channel, target, other, STATE_STRIDE)
            if row >= unsure and row < unsure + MAX_UNSURE:
                tl.store(log + (row - unsure) * WIDTH, new, is_logged)
        total = oldest * weights[0] + older * weights[1] + old * weights[2] + new * weights[3] + weights[4]
        oldest, older, old = older, old, new
        if mixed is None:
            is_result = channels < tl.where(row >= start, NUM_CHANNELS, 0)
            total *= tl.load(inputs + NUM_CHANNELS, is_result, 0.0)
            tl.store(result + tl.cast(row, tl.int64) * NUM_OUTPUTS + channels, total, is_result)
        else:
            place = ((tl.program_id(1) + 1) * MAX_UNSURE + row).to(tl.int64) * WIDTH
            tl.store(mixed + place + channels, tl.where(is_channel, total * tl.sigmoid(total), new), is_logged)


@triton.jit(do_not_specialize_on_alignment=_INDEX_ARGUMENTS)
def _scan_kernel(
    rates: tl.tensor,
    min_step: tl.tensor,
    max_step: tl.tensor,
    mixed: tl.tensor,
    result: tl.tensor,
    states: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    places: tl.tensor,
    saves: tl.tensor,
    NUM_CHANNELS: tl.constexpr,
    NUM_LOGGED: tl.constexpr,
    WIDTH: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    IS_DELTA: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program takes a strip of the values of one sequence's head. A matrix lies as [values, keys]."""
    overlap.start_next(OVERLAP)
    overlap.wait(OVERLAP)
    replayed, start, unsure, end, own, is_used = _seat(positions, query_starts, places)
    head = tl.program_id(0) * STRIP // (NUM_OUTPUTS // NUM_HEADS)
    columns, dims = tl.program_id(0) * STRIP + tl.arange(0, STRIP), tl.arange(0, PADDED_DIM)[None, :]
    key_dims, is_dim = head // GROUP * KEY_DIM + dims, dims < KEY_DIM
    rate, bias, share = tl.load(rates + head), tl.load(rates + NUM_HEADS + head), tl.load(rates + 2 * NUM_HEADS + head)
    states += 3 * NUM_CHANNELS + columns[:, None] * KEY_DIM + dims
    matrix = tl.load(states + own * STATE_STRIDE, dims < tl.where(is_used, KEY_DIM, 0), 0.0)
    tl.debug_barrier()  # several threads may hold one number, and none may overwrite it before all have read it
    for row in range(replayed, end):
        if row >= start:
            _save(states, matrix, is_dim, tl.where(row == unsure, own, -1), tl.load(saves + row), STATE_STRIDE)
        inputs = mixed + ((tl.program_id(1) + 1) * MAX_UNSURE + row).to(tl.int64) * WIDTH
        query, key = tl.load(inputs + QUERIES + key_dims, is_dim, 0.0), tl.load(inputs + KEYS + key_dims, is_dim, 0.0)
        value, time = tl.load(inputs + VALUES + columns), tl.load(inputs + NUM_LOGGED - NUM_HEADS + head) + bias
        step = tl.minimum(tl.maximum(_softplus(time), min_step), max_step)
        matrix *= tl.exp(rate * step)
        if IS_DELTA:
            query *= tl.rsqrt((tl.sum(query * query) + KEY_EPS) * KEY_DIM)
            key *= tl.rsqrt(tl.sum(key * key) + KEY_EPS)
            written = (value - tl.sum(matrix * key, axis=1)) / (1 + tl.exp(-tl.load(inputs + NUM_CHANNELS + head)))
        else:
            written = value * step
        matrix += written[:, None] * key
        if row >= start:
            total = tl.sum(matrix * query, axis=1) + share * value
            tl.store(result + tl.cast(row, tl.int64) * NUM_OUTPUTS + columns, total)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # Time steps are often tiny, and adding 1 would lose their digits.
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def _gate_kernel(
    x: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    result: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    IS_DELTA: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program takes one group of a row. Mamba's gate comes before the norm, and the delta rule's after it."""
    overlap.start_next(OVERLAP)
    overlap.wait(OVERLAP)
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    columns, is_column = tl.program_id(1) * SIZE + lanes, lanes < SIZE
    y, gate = (
        tl.load(result + row * NUM_OUTPUTS + columns, is_column, 0.0),
        tl.load(x + row * NUM_INPUTS + columns, is_column, 0.0),
    )
    gated = y * gate * tl.sigmoid(gate)
    factor = inverse_rms(y if IS_DELTA else gated, eps, SIZE)
    tl.store(
        result + row * NUM_OUTPUTS + columns, gated * factor * tl.load(norm_weight + columns, is_column), is_column
    )
