"""Causal attention over the paged KV cache.

The softmax runs over segments that start at fixed positions, and a masked key adds exactly nothing, so a row's
result is the same however the sequence is cut into passes.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from cgen_kernels.cpu.memory import address, allocate, array_at, record
from cgen_kernels.cpu.operands import operand_type
from cgen_kernels.cpu.rope import read_head, rotate, write_head
from cgen_kernels.cpu.target import kernel, routine
from cgen_kernels.cpu.team import claim, join, lap, launch
from cgen_kernels.cpu.tile import CHUNK, FULL_PACE, MAX_ROWS, PANEL, multiply_panel
from cgen_kernels.cpu.vector import LANES, exp, full, keep_lanes, lane_max, lane_sum, load, maximum, store
from cgen_kernels.types import BLOCK_SIZE, Attention, Rows

SEGMENT = 8  # blocks between updates of the softmax
TASK_ROWS = 8 * MAX_ROWS  # queries that share one reading of the keys and values
NO_WINDOW = 1 << 40
# Pages whose distance is a multiple of 64 KiB would compete for the same cache sets.
PAGE_PADDING = 2048
ATTENTION_PHASES = 2
_SIZES = ("start", "table", "num_heads", "num_kv_heads", "head_dim", "value_dim", "num_inputs")
_SETTINGS = ("latent_dim", "is_chunked", "is_gated")
ATTENTION = record(
    (
        *_SIZES,
        *_SETTINGS,
        "width",
        "value_width",
        "window",
        "first_angle",
        "num_angles",
        "sinks",
        "query_gains",
        "key_gains",
    ),
    ("query_eps", "key_eps", "scale", "cap"),
)


def _widths(attention: Attention) -> list[int]:
    """Of a key and a value, in whole panels."""
    return [size + -size % PANEL for size in (attention.head_dim, attention.value_dim)]


def cache_size(attention: Attention) -> int:
    """See `reference.cache_size`. A latent is stored twice, since keys and values are multiplied in two layouts."""
    return attention.num_kv_heads * BLOCK_SIZE * sum(_widths(attention))


def new_cache(num_pages: int, page_size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """See `reference.new_cache`. A page takes memory once it is written."""
    return allocate((num_pages, page_size + PAGE_PADDING), dtype)


def clear_tail(page: np.ndarray, attention: Attention, num_kept: int) -> None:
    """Zero all but the first `num_kept` tokens of one layer in a page."""
    (width, value_width), group = _widths(attention), 4 // np.dtype(operand_type(page)).itemsize
    tokens = np.arange(BLOCK_SIZE)
    in_keys = np.broadcast_to(tokens[:, None], (width // group, BLOCK_SIZE, group))
    in_values = np.broadcast_to(tokens.reshape(-1, 1, group), (value_width // PANEL, BLOCK_SIZE // group, PANEL, group))
    heads = page[attention.start :][: cache_size(attention)].reshape(attention.num_kv_heads, -1)
    np.copyto(heads, 0, where=np.append(in_keys, in_values) >= num_kept)


def attend(qkv: Tensor, attention: Attention, rows: Rows, cache: Tensor) -> Tensor:
    """See `reference.attend`."""
    out = np.empty((len(qkv), attention.num_heads * attention.value_dim), np.float32)
    jobs = np.array([describe_attention(attention)], ATTENTION)
    launch(_attend, ATTENTION_PHASES, jobs, qkv.numpy().ravel(), out.ravel(), *describe_pass(rows, cache))
    return torch.from_numpy(out)


def describe_attention(attention: Attention) -> tuple[Any, ...]:
    """The fields of an ATTENTION record."""
    norms = attention.query_norm, attention.key_norm
    return (
        *(getattr(attention, name) for name in (*_SIZES, *_SETTINGS)),
        *_widths(attention),
        attention.window or NO_WINDOW,
        attention.used_angles.start,
        len(attention.used_angles),
        address(attention.sinks),
        *(address(norm.weight if norm else None) for norm in norms),
        *(norm.eps if norm else 0.0 for norm in norms),
        attention.score_scale,
        attention.cap or 0.0,
    )


def describe_pass(rows: Rows, cache: Tensor) -> tuple[np.ndarray, ...]:
    """The last arguments of `run_attention`."""
    arrays = [tensor.numpy() for tensor in (rows.positions, rows.query_starts, rows.block_tables, rows.cos, rows.sin)]
    return *arrays, cache.numpy(), np.empty(0, operand_type(cache.numpy()))


@kernel
def _attend(
    num_threads: int,
    progress: np.ndarray,
    jobs: np.ndarray,
    qkv: np.ndarray,
    out: np.ndarray,
    positions: np.ndarray,
    query_starts: np.ndarray,
    tables: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    cache: np.ndarray,
    operand: np.ndarray,
) -> None:
    lap(progress)
    for thread in numba.prange(num_threads):
        member = join(progress, thread, num_threads)
        run_attention(progress, member, jobs[0], qkv, out, positions, query_starts, tables, cos, sin, cache, operand)
    lap(progress)


@routine
def run_attention(
    progress: np.ndarray,
    member: np.ndarray,
    job: Any,
    qkv: np.ndarray,
    out: np.ndarray,
    positions: np.ndarray,
    query_starts: np.ndarray,
    all_tables: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    cache: np.ndarray,
    operand: np.ndarray,
) -> None:
    """One thread's share of an ATTENTION `job`. `operand` is empty: its type is the one that queries are held in."""
    tables, num_shared = all_tables[job.table], job.num_heads // job.num_kv_heads
    width, value_width, head_size = job.width, job.value_width, BLOCK_SIZE * (job.width + job.value_width)
    vector, result = np.zeros(width, np.float32), np.empty(value_width, np.float32)
    kv_head = claim(progress, member, job.num_kv_heads)
    while kv_head >= 0:
        start = job.start + kv_head * head_size
        write_head(job, qkv, kv_head, vector, positions, query_starts, tables, cos, sin, cache, start, operand)
        kv_head = claim(progress, member, job.num_kv_heads)

    # A task is up to TASK_ROWS queries (tokens times the heads that share keys) of one sequence and KV head.
    num_parts = 1
    for sequence in range(len(tables)):
        num_parts = max(num_parts, -((query_starts[sequence] - query_starts[sequence + 1]) * num_shared // TASK_ROWS))
    num_tasks = job.num_kv_heads * len(tables) * num_parts
    gains, sinks = array_at(job.query_gains, job.head_dim, qkv), array_at(job.sinks, job.num_heads, qkv)
    queries = np.empty(TASK_ROWS * width, operand.dtype)
    places = np.empty(TASK_ROWS, np.int64)
    totals = np.empty(TASK_ROWS * (value_width + LANES), np.float32)  # a row's weighted values, then its weights' sum
    peaks = np.empty(TASK_ROWS, np.float32)
    scores = np.empty(SEGMENT * MAX_ROWS * BLOCK_SIZE, np.float32)
    probabilities = np.empty(SEGMENT * MAX_ROWS * BLOCK_SIZE, operand.dtype)
    task = claim(progress, member, num_tasks)
    while task >= 0:
        kv_head, sequence = divmod(task // num_parts, len(tables))
        first_row, offset = query_starts[sequence], task % num_parts * TASK_ROWS
        count = min(TASK_ROWS, (query_starts[sequence + 1] - first_row) * num_shared - offset)
        if count <= 0:  # this sequence has fewer parts than the longest
            task = claim(progress, member, num_tasks)
            continue
        for query in range(count):
            row, head = (
                first_row + (offset + query) // num_shared,
                kv_head * num_shared + (offset + query) % num_shared,
            )
            read_head(job, qkv, row, head * (1 + job.is_gated), vector)
            rotate(job, vector, gains, job.query_eps, cos, sin, row)
            for at in range(0, width, LANES):
                store(queries, (at // CHUNK * TASK_ROWS + query) * CHUNK + at % CHUNK, load(vector, at))
            for at in range(0, value_width + LANES, LANES):
                store(totals, query * (value_width + LANES) + at, 0)
            places[query], peaks[query] = positions[row], -1e30
        start = job.start + kv_head * head_size
        _sweep(job, queries, places, count, tables[sequence], cache, start, scores, probabilities, peaks, totals)
        for query in range(count):
            row, head = (
                first_row + (offset + query) // num_shared,
                kv_head * num_shared + (offset + query) % num_shared,
            )
            weight = lane_sum(load(totals, query * (value_width + LANES) + value_width))
            if len(sinks):
                weight += np.float32(np.exp(sinks[head] - peaks[query] * job.scale))
            if job.is_gated:
                read_head(job, qkv, row, 2 * head + 1, vector)
            for at in range(0, value_width, LANES):
                value = load(totals, query * (value_width + LANES) + at) / weight
                store(result, at, value / (1 + exp(0 - load(vector, at))) if job.is_gated else value)
            for i in range(job.value_dim):
                out[np.uint64((row * job.num_heads + head) * job.value_dim + i)] = result[i]
        task = claim(progress, member, num_tasks)


@routine
def _first_seen(job: Any, place: int) -> int:
    return place - place % job.window if job.is_chunked else max(0, place - job.window + 1)


@routine
def _sweep(
    job: Any,
    queries: np.ndarray,
    places: np.ndarray,
    count: int,
    table: np.ndarray,
    cache: np.ndarray,
    head_start: int,
    scores: np.ndarray,
    probabilities: np.ndarray,
    peaks: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Take a task's queries through every segment that they see."""
    width, value_width = job.width, job.value_width
    values, stride, tile_size = BLOCK_SIZE * width, cache.shape[1], MAX_ROWS * BLOCK_SIZE
    last_block, head_size = places[count - 1] // BLOCK_SIZE, BLOCK_SIZE * (width + value_width)
    first_segment = _first_seen(job, places[0]) // (BLOCK_SIZE * SEGMENT)
    for first in range(first_segment * SEGMENT, last_block + 1, SEGMENT):
        for top in range(0, count, MAX_ROWS):
            height = min(MAX_ROWS, count - top)
            num_blocks = min(SEGMENT, places[top + height - 1] // BLOCK_SIZE + 1 - first)
            if num_blocks <= 0:
                continue
            # Reading a block's keys fetches its values, and reading those fetches the next segment's or head's keys.
            for block in range(num_blocks):
                multiply_panel(
                    scores, block * tile_size, BLOCK_SIZE, queries, top * CHUNK, TASK_ROWS * CHUNK, cache,
                    table[first + block] * stride + head_start, values, FULL_PACE, height, width // CHUNK, False,
                )  # fmt: skip
            for row in range(height):
                place, passed = places[top + row], first * BLOCK_SIZE
                low = _first_seen(job, place) - passed
                _weigh(job, scores, row, num_blocks, low, place - passed, probabilities, peaks, totals, top)
            for block in range(num_blocks):
                here, later = table[first + block] * stride, first + block + SEGMENT
                ahead = table[later] * stride if later <= last_block else table[block] * stride + head_size
                for at in range(0, value_width, PANEL):
                    multiply_panel(
                        totals, top * (value_width + LANES) + at, value_width + LANES, probabilities, block * tile_size,
                        tile_size, cache, here + head_start + values + at * BLOCK_SIZE, ahead - here - values,
                        FULL_PACE, height, 1, True,
                    )  # fmt: skip


@routine
def _weigh(
    job: Any,
    scores: np.ndarray,
    row: int,
    num_blocks: int,
    first_seen: int,
    last_seen: int,
    probabilities: np.ndarray,
    peaks: np.ndarray,
    totals: np.ndarray,
    top: int,
) -> None:
    """Turn one row's scores for a segment into weights, and bring its totals to the new peak."""
    value_width, start, tile_size = job.value_width, row * BLOCK_SIZE, MAX_ROWS * BLOCK_SIZE
    highest = full(peaks[top + row])
    for block in range(num_blocks):
        at, low, high = start + block * tile_size, first_seen - block * BLOCK_SIZE, last_seen - block * BLOCK_SIZE + 1
        if job.cap:
            limit = job.cap / job.scale  # the scores are not scaled yet
            for lane in range(at, at + BLOCK_SIZE, LANES):
                store(scores, lane, limit - 2 * limit / (1 + exp(load(scores, lane) * (2 / limit))))
        if low > 0 or high < BLOCK_SIZE:
            seen = ((1 << min(max(high, 0), BLOCK_SIZE)) - 1) & -(1 << min(max(low, 0), BLOCK_SIZE))
            store(scores, at, keep_lanes(load(scores, at), seen))
            store(scores, at + LANES, keep_lanes(load(scores, at + LANES), seen >> LANES))
        highest = maximum(highest, maximum(load(scores, at), load(scores, at + LANES)))
    peak, scale = lane_max(highest), np.float32(job.scale)
    own = (top + row) * (value_width + LANES)
    if peak > peaks[top + row]:
        decay = exp(full(peaks[top + row] - peak) * scale)
        for at in range(own, own + value_width + LANES, LANES):
            store(totals, at, load(totals, at) * decay)
        peaks[top + row] = peak
    weight = load(totals, own + value_width)
    for block in range(num_blocks):
        at = start + block * tile_size
        left, right = exp((load(scores, at) - peak) * scale), exp((load(scores, at + LANES) - peak) * scale)
        store(probabilities, at, left)
        store(probabilities, at + LANES, right)
        weight = weight + (left + right)
    store(totals, own + value_width, weight)
