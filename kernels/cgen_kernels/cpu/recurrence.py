"""Recurrent layers, in three phases: the convolution, the heads' matrices, and the gated norm.

Every row takes the same steps whether it is new or replayed, so its result is the same however the sequence is cut
into passes. Between the phases, a sequence's replayed rows stand just before its new ones.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from cgen_kernels.cpu.memory import address, array_at, record
from cgen_kernels.cpu.norm import inverse_rms
from cgen_kernels.cpu.target import kernel, routine
from cgen_kernels.cpu.team import claim, join, lap, launch
from cgen_kernels.cpu.vector import LANES, exp, fma, full, lane_sum, load, store
from cgen_kernels.types import KEY_EPS, KEY_STEP, MAX_UNSURE, NUM_TAPS, Recurrence, Rows, Rule

RECURRENCE_PHASES = 3
TASK_CHANNELS = 512  # of the convolution
_SIZES = ("layer", "num_channels", "num_outputs", "num_logged", "num_heads", "num_key_heads", "key_dim", "value_dim")
RECURRENCE = record(
    (*_SIZES, "norm_size", "rule", "stride", "queries", "keys", "values", "taps", "rates", "gains"),
    ("eps", "min_step", "max_step"),
)
_CONVOLUTION, _DELTA = int(Rule.CONVOLUTION), int(Rule.DELTA)
_MIN_LOG_DECAY = -46.0  # a smaller factor changes nothing, and would give denormal numbers, which are slow
_NO_SEATS = [np.empty((0,) * rank, kind) for rank, kind in ((2, np.int32), (1, np.int32), (3, "f"), (4, "f"))]


def recur(x: Tensor, recurrence: Recurrence, rows: Rows) -> Tensor:
    """See `reference.recur`."""
    out = np.empty((len(x), recurrence.num_outputs), np.float32)
    jobs = np.array([describe_recurrence(recurrence, x.shape[1])], RECURRENCE)
    inputs = np.append(x.numpy(), np.zeros(LANES, np.float32))  # a row's last vector may reach past its end
    mixed, places = np.empty(mixed_size(rows), np.float32), (rows.positions.numpy(), rows.query_starts.numpy())
    launch(_recur, RECURRENCE_PHASES, jobs, inputs, out.ravel(), mixed, *places, *describe_seats(rows))
    return torch.from_numpy(out)


def describe_recurrence(recurrence: Recurrence | None, stride: int) -> tuple[Any, ...]:
    """The fields of a RECURRENCE record, for rows of inputs that are `stride` apart."""
    if not recurrence:
        return np.zeros((), RECURRENCE).item()
    sizes = (getattr(recurrence, name) for name in (*_SIZES, "norm_size", "rule"))
    norm = recurrence.norm
    tensors = map(address, (recurrence.taps, recurrence.rates, norm.weight if norm else None))
    return *sizes, stride, *recurrence.starts, *tensors, norm.eps if norm else 0.0, *recurrence.step_limits


def describe_seats(rows: Rows) -> list[np.ndarray]:
    """The last arguments of `run_recurrence`."""
    return [tensor.numpy() for tensor in vars(rows.seats).values()] if rows.seats else _NO_SEATS


def mixed_size(rows: Rows) -> int:
    """Of the scratch that holds the convolution's results."""
    return (len(rows.positions) + rows.num_sequences * MAX_UNSURE) * rows.seats.logs.shape[3] if rows.seats else 0


@kernel
def _recur(
    num_threads: int,
    progress: np.ndarray,
    jobs: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
    mixed: np.ndarray,
    positions: np.ndarray,
    query_starts: np.ndarray,
    places: np.ndarray,
    saves: np.ndarray,
    states: np.ndarray,
    logs: np.ndarray,
) -> None:
    lap(progress)
    for thread in numba.prange(num_threads):
        member = join(progress, thread, num_threads)
        run_recurrence(progress, member, jobs[0], x, out, mixed, positions, query_starts, places, saves, states, logs)
    lap(progress)


@routine
def run_recurrence(
    progress: np.ndarray,
    member: np.ndarray,
    job: Any,
    x: np.ndarray,
    out: np.ndarray,
    mixed: np.ndarray,
    positions: np.ndarray,
    query_starts: np.ndarray,
    places: np.ndarray,
    saves: np.ndarray,
    states: np.ndarray,
    logs: np.ndarray,
) -> None:
    """One thread's share of a RECURRENCE `job`."""
    width = logs.shape[3]
    work = np.empty(max((NUM_TAPS - 1) * TASK_CHANNELS, job.key_dim * LANES), np.float32)  # a task's part of a state
    factors = np.empty((len(positions) + MAX_UNSURE, 4), np.float32)
    for phase in range(1 if job.rule == _CONVOLUTION else 2):
        num_parts = job.num_heads if phase else -(-width // TASK_CHANNELS)
        task = claim(progress, member, num_parts * len(places))
        while task >= 0:
            part, sequence = divmod(task, len(places))
            start, end, place = np.int64(query_starts[sequence]), np.int64(query_starts[sequence + 1]), places[sequence]
            span = start - place[2], start, start + place[3], end  # the first row: replayed, new, unsure, and of others
            own = np.int64(place[0]), positions[start] > place[2]
            base = (sequence + 1) * MAX_UNSURE * width  # of row 0 in `mixed`
            if phase:
                _scan(job, part, span, own, mixed, base, width, out, saves, states, work, factors)
            else:
                log = (place[1] * logs.shape[1] + job.layer) * MAX_UNSURE * width
                _convolve(job, part * TASK_CHANNELS, span, own, x, mixed, base, out, saves, states, logs, log, work)
            task = claim(progress, member, num_parts * len(places))
    row = claim(progress, member, len(positions)) if job.norm_size else -1
    while row >= 0:
        _gate(job, row, x, out)
        row = claim(progress, member, len(positions))


@routine
def _silu(value: Any) -> Any:
    return value / (1 + exp(0 - value))


@routine
def _restore(job: Any, own: tuple[int, bool], states: np.ndarray, at: int, size: int, work: np.ndarray) -> None:
    """Fill `work` with a stretch of the sequence's state. `own` is its index, and whether it has seen any row."""
    start = (own[0] * states.shape[1] + job.layer) * states.shape[2] + at
    for lane in range(0, size, LANES):
        store(work, lane, load(states, start + lane) if own[1] else full(0))


@routine
def _save(job: Any, targets: tuple[int, int], states: np.ndarray, at: int, size: int, work: np.ndarray) -> None:
    """Write `work` to a stretch of each of the states `targets`, unless that is -1."""
    for target in targets:
        start = (target * states.shape[1] + job.layer) * states.shape[2] + at
        for lane in range(0, size if target >= 0 else 0, LANES):
            store(states, start + lane, load(work, lane))


@routine
def _convolve(
    job: Any,
    first: int,
    span: tuple[int, int, int, int],
    own: tuple[int, bool],
    x: np.ndarray,
    mixed: np.ndarray,
    base: int,
    out: np.ndarray,
    saves: np.ndarray,
    states: np.ndarray,
    logs: np.ndarray,
    log: int,
    work: np.ndarray,
) -> None:
    """One sequence's channels from `first` on. Those past the convolution's are only logged and passed on."""
    replayed, start, unsure, end = span
    width, num_channels, is_all = logs.shape[3], job.num_channels, job.rule == _CONVOLUTION
    taps = array_at(job.taps, (NUM_TAPS + 1) * num_channels, x)
    stretch = (NUM_TAPS - 1) * first, (NUM_TAPS - 1) * min(TASK_CHANNELS, num_channels - first)
    _restore(job, own, states, stretch[0], stretch[1], work)
    for row in range(replayed, end):
        if row >= start:
            _save(job, (own[0] if row == unsure else -1, np.int64(saves[row])), states, stretch[0], stretch[1], work)
        for at in range(first, min(first + TASK_CHANNELS, width), LANES):
            if row < start:
                value = load(logs, log + (row - replayed) * width + at)
            elif is_all:
                value = load(x, row * job.stride + 2 * num_channels + at) * load(x, row * job.stride + at)
            else:
                value = load(x, row * job.stride + job.num_outputs + at)
            if unsure <= row < unsure + MAX_UNSURE:
                store(logs, log + (row - unsure) * width + at, value)
            if at < num_channels:
                total, newer = load(taps, NUM_TAPS * num_channels + at), value
                for tap in range(NUM_TAPS - 1, 0, -1):
                    total = fma(newer, load(taps, tap * num_channels + at), total)
                    held = (NUM_TAPS - 1) * (at - first) + (tap - 1) * LANES
                    older = load(work, held)
                    store(work, held, newer)
                    newer = older
                value = fma(newer, load(taps, at), total)
            if not is_all:
                store(mixed, base + row * width + at, _silu(value) if at < num_channels else value)
            elif row >= start:
                store(out, row * num_channels + at, value * load(x, row * job.stride + num_channels + at))


@routine
def _scan(
    job: Any,
    head: int,
    span: tuple[int, int, int, int],
    own: tuple[int, bool],
    mixed: np.ndarray,
    base: int,
    width: int,
    out: np.ndarray,
    saves: np.ndarray,
    states: np.ndarray,
    work: np.ndarray,
    factors: np.ndarray,
) -> None:
    """One sequence's head. Its matrix lies in strips of one vector of values, which each stay in the first cache."""
    replayed, start, unsure, end = span
    key_dim, is_delta, rates = job.key_dim, job.rule == _DELTA, array_at(job.rates, 3 * job.num_heads, out)
    key_head = head // (job.num_heads // job.num_key_heads) * key_dim
    for row in range(replayed, end):
        at, own_factors = base + row * width, factors[row - replayed]
        time = np.float64(mixed[at + job.num_logged - job.num_heads + head] + rates[job.num_heads + head])
        step = min(max(max(time, 0) + np.log1p(np.exp(-abs(time))), job.min_step), job.max_step)
        own_factors[0] = 0 if rates[head] * step < _MIN_LOG_DECAY else np.exp(rates[head] * step)
        own_factors[1], own_factors[2], own_factors[3] = step, 0, 1  # of what is written, recalled and read
        if is_delta:
            key_factor = _inverse_length(mixed, at + job.keys + key_head, key_dim)
            own_factors[1] = key_factor / (1 + np.exp(-np.float64(mixed[at + job.num_channels + head])))
            own_factors[2] = key_factor * own_factors[0]
            own_factors[3] = _inverse_length(mixed, at + job.queries + key_head, key_dim) / np.sqrt(key_dim)
    for column in range(head * job.value_dim, (head + 1) * job.value_dim, LANES):
        strip = (NUM_TAPS - 1) * job.num_channels + column * key_dim
        _restore(job, own, states, strip, key_dim * LANES, work)
        for row in range(replayed, end):
            if row >= start:
                _save(
                    job, (own[0] if row == unsure else -1, np.int64(saves[row])), states, strip, key_dim * LANES, work
                )
            at, index = base + row * width, row - replayed
            keys, value = at + job.keys + key_head, load(mixed, at + job.values + column)
            news = value - _recall(work, mixed, keys, key_dim) * factors[index, 2] if is_delta else value
            decay, written = full(factors[index, 0]), news * factors[index, 1]
            for key in range(key_dim):
                store(work, key * LANES, fma(written, mixed[np.uint64(keys + key)], load(work, key * LANES) * decay))
            if row >= start:
                result = _recall(work, mixed, at + job.queries + key_head, key_dim) * factors[index, 3]
                store(out, row * job.num_outputs + column, result + value * rates[2 * job.num_heads + head])


@routine
def _inverse_length(mixed: np.ndarray, start: int, size: int) -> float:
    squares, whole = full(0), start + size - size % LANES
    for at in range(start, whole, LANES):
        squares = fma(load(mixed, at), load(mixed, at), squares)
    total = np.float64(lane_sum(squares))
    for at in range(whole, start + size):
        total += mixed[at] * mixed[at]
    return 1 / np.sqrt(total + KEY_EPS)


@routine
def _recall(strip: np.ndarray, mixed: np.ndarray, start: int, size: int) -> Any:
    """A key or query of `mixed` times a strip, in four sums that need not wait for each other."""
    first = second = third = fourth = full(0)
    for key in range(0, size, KEY_STEP):
        first = fma(load(strip, key * LANES), mixed[np.uint64(start + key)], first)
        second = fma(load(strip, (key + 1) * LANES), mixed[np.uint64(start + key + 1)], second)
        third = fma(load(strip, (key + 2) * LANES), mixed[np.uint64(start + key + 2)], third)
        fourth = fma(load(strip, (key + 3) * LANES), mixed[np.uint64(start + key + 3)], fourth)
    return (first + second) + (third + fourth)


@routine
def _gate(job: Any, row: int, x: np.ndarray, out: np.ndarray) -> None:
    """Mamba's gate comes before the norm, and the delta rule's after it."""
    gains, start, gates = array_at(job.gains, job.num_outputs, x), row * job.num_outputs, row * job.stride
    for at in range(0, 0 if job.rule == _DELTA else job.num_outputs, LANES):
        store(out, start + at, load(out, start + at) * _silu(load(x, gates + at)))
    for first in range(0, job.num_outputs, job.norm_size):
        factor = inverse_rms(out, start + first, job.norm_size, job.norm_size, job.eps)
        for at in range(first, first + job.norm_size, LANES):
            value = load(out, start + at) * factor * load(gains, at)
            store(out, start + at, value * _silu(load(x, gates + at)) if job.rule == _DELTA else value)
