"""Causal attention over the paged cache.

The context is cut into chunks at fixed positions. Each chunk's softmax starts from nothing and the chunks are merged
in order: by one program for a prompt, and by many programs and a second launch for a few rows per sequence. Keys
that a row cannot see change none of its bits, so the result is the same however its sequence is split into passes.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from cgen_kernels.cuda import card, overlap
from cgen_kernels.cuda.rope import INDEX_ARGUMENTS, cache_offset, paging_arguments, rotate_and_store
from cgen_kernels.types import BLOCK_SIZE, Attention, Rows

LOG2_E = tl.constexpr(math.log2(math.e))
MAX_CHUNK = 64  # tokens
NO_SCORE = tl.constexpr(-1e30)  # the peak of no keys; finite, so that the difference of two is not NaN
MAX_SPLIT_ROWS = 32  # of one sequence; more rows keep the card busy without splitting
MAX_SPLIT_BYTES = 2**29  # for the chunks' results
MAX_SPLITS = 48  # programs that share the chunks of one tile of queries
MERGED_AT_ONCE = 16  # chunks whose loads overlap


def attend(qkv: Tensor, attention: Attention, rows: Rows, cache: Tensor) -> Tensor:
    """As `reference.attend`."""
    num_rows, num_heads, value_dim = len(qkv), attention.num_heads, attention.value_dim
    _, num_sequences, table_length = rows.block_tables.shape
    result = qkv.new_empty(num_rows, num_heads * value_dim)

    tile_queries, chunk, num_warps, num_stages = _choose_tile(value_dim, cache)
    num_chunks = triton.cdiv(table_length * BLOCK_SIZE, chunk)
    split = num_chunks > 1 and rows.max_query_length <= MAX_SPLIT_ROWS and result.nbytes * num_chunks <= MAX_SPLIT_BYTES
    num_splits = min(num_chunks, MAX_SPLITS) if split else 1
    chunk_sums = qkv.new_empty(num_rows, num_heads, num_chunks, value_dim) if split else None
    chunk_stats = qkv.new_empty(num_rows, num_heads, num_chunks, 2) if split else None

    num_tiles = triton.cdiv(rows.max_query_length * num_heads // attention.num_kv_heads, tile_queries)
    paging = paging_arguments(attention, rows, cache)
    shared = {
        "sinks": attention.sinks,
        "gated": qkv.contiguous() if attention.is_gated else None,
        "VALUE_DIM": value_dim,
        "PADDED_DIM": _pad(value_dim),
        "CHUNK": chunk,
        "WINDOW": attention.window or 0,
        "IS_CHUNKED": attention.is_chunked,
        "NUM_HEADS": num_heads,
        "NUM_INPUTS": attention.num_inputs,
        **overlap.launch_options(qkv.device),
    }
    with torch.cuda.device_of(qkv):
        _attention_kernel[(num_tiles * num_splits, attention.num_kv_heads, num_sequences)](
            rotate_and_store(qkv, attention, rows, cache),
            result,
            chunk_sums,
            chunk_stats,
            num_chunks,
            num_splits,
            **paging,
            **shared,
            SCALE=LOG2_E.value * attention.score_scale,
            CAP=LOG2_E.value * (attention.cap or 0.0),
            PADDED_REST=_pad(attention.head_dim - value_dim),
            TILE_QUERIES=tile_queries,
            num_warps=num_warps,
            num_stages=num_stages,
            maxnreg=card.MAX_REGISTERS,
        )
        if split:
            _merge_kernel[(num_rows, num_heads)](
                result,
                chunk_sums,
                chunk_stats,
                num_chunks,
                paging["positions"],
                **shared,
                MERGED_AT_ONCE=MERGED_AT_ONCE,
                maxnreg=card.MAX_REGISTERS,
            )
    return result


def _pad(size: int) -> int:
    """To a width that a product takes."""
    return max(16, triton.next_power_of_2(size))


def _choose_tile(value_dim: int, cache: Tensor) -> tuple[int, int, int, int]:
    """The queries, keys, warps and stages of one program: as many as leave two sums of values in registers.

    It must not depend on the rows, because a tile's shape sets the order in which a row's weights are added.
    """
    if cache.dtype == torch.float32 or value_dim > 128:
        return (16, BLOCK_SIZE // 2, 4, 3) if value_dim <= 256 else (16, BLOCK_SIZE // 2, 8, 2)
    capability = card.capability(cache.device)
    if value_dim <= 64 or capability == card.HOPPER:
        return 64, MAX_CHUNK, 4, 2
    return (64, MAX_CHUNK, 8, 3) if capability == card.BLACKWELL else (32, MAX_CHUNK, 4, 3)


@triton.jit
def _first_visible(position: tl.tensor, WINDOW: tl.constexpr, IS_CHUNKED: tl.constexpr) -> tl.tensor:
    if WINDOW == 0:
        first = position * 0
    elif IS_CHUNKED:
        first = position - position % WINDOW
    else:
        first = tl.maximum(position - WINDOW + 1, 0)
    return first


@triton.jit
def _empty_softmax(NUM_QUERIES: tl.constexpr, PADDED_DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each query's highest score, its sum of weights `2 ** (score - peak)`, and its sum of weighted values."""
    return (
        tl.full((NUM_QUERIES,), NO_SCORE, tl.float32),
        tl.zeros((NUM_QUERIES,), tl.float32),
        tl.zeros((NUM_QUERIES, PADDED_DIM), tl.float32),
    )


@triton.jit
def _merge(
    peak: tl.tensor, mass: tl.tensor, total: tl.tensor, new_peak: tl.tensor, new_mass: tl.tensor, new_total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    highest = tl.maximum(peak, new_peak)
    share, new_share = tl.exp2(peak - highest), tl.exp2(new_peak - highest)
    return highest, mass * share + new_mass * new_share, total * share[:, None] + new_total * new_share[:, None]


@triton.jit
def _normalize(
    peak: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    heads: tl.tensor,
    sinks: tl.tensor,
    gated: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """The results of `heads`, which count those of all rows. `gated` is the layer's input, if that has gates."""
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + heads % NUM_HEADS) * LOG2_E - peak)
    result = total * (1.0 / mass)[:, None]
    if gated is not None:
        dims = tl.arange(0, total.shape[1])[None, :]
        starts = heads // NUM_HEADS * NUM_INPUTS + (2 * (heads % NUM_HEADS) + 1) * HEAD_DIM
        result *= tl.sigmoid(tl.load(gated + starts[:, None] + dims, dims < HEAD_DIM, 0.0))
    return result


@triton.jit(
    do_not_specialize=["num_chunks", "num_splits", "table_length"], do_not_specialize_on_alignment=INDEX_ARGUMENTS
)
def _attention_kernel(
    queries: tl.tensor,
    result: tl.tensor,
    chunk_sums: tl.tensor,
    chunk_stats: tl.tensor,
    num_chunks: tl.tensor,
    num_splits: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    block_tables: tl.tensor,
    table_length: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    sinks: tl.tensor,
    gated: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PADDED_REST: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program takes a tile of the queries that share a KV head in one sequence, listed row by row.

    Without a `value_cache`, a key is its value and then a rest, which has a product of its own.
    """
    overlap.start_next(OVERLAP)
    tile, split = tl.program_id(0) // num_splits, tl.program_id(0) % num_splits
    kv_head, sequence = tl.program_id(1), tl.program_id(2)
    start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    first_row = start + tile * TILE_QUERIES // GROUP
    if first_row >= end:
        if tl.program_id(0) + kv_head + sequence == 0:  # a pass may have no rows at all
            overlap.wait(OVERLAP)
        return
    last_row = tl.minimum(start + ((tile + 1) * TILE_QUERIES - 1) // GROUP, end - 1)
    first_key = _first_visible(tl.load(positions + first_row), WINDOW, IS_CHUNKED)
    last_key = tl.load(positions + last_row)
    first_chunk = first_key // CHUNK + split
    if first_chunk > last_key // CHUNK:
        return

    lanes = tile * TILE_QUERIES + tl.arange(0, TILE_QUERIES)
    is_query = start + lanes // GROUP < end
    rows = tl.minimum(start + lanes // GROUP, last_row)  # spare lanes repeat the last row and are never stored
    position = tl.load(positions + rows)[:, None]
    heads = (rows.to(tl.int64) * NUM_KV_HEADS + kv_head) * GROUP + lanes % GROUP
    dims = tl.arange(0, PADDED_DIM)[None, :]
    is_dim, rest = dims < VALUE_DIM, VALUE_DIM + tl.arange(0, PADDED_REST)[None, :]
    table = block_tables + sequence * table_length
    slots = tl.arange(0, CHUNK)
    if chunk_sums is not None:
        ahead = tl.minimum(first_chunk * CHUNK + slots, last_key)
        starts = cache_offset(table, ahead, kv_head, BLOCK_STRIDE, NUM_KV_HEADS, HEAD_DIM)
        for dim in tl.static_range(0, HEAD_DIM, overlap.LINE // 2):
            overlap.prefetch(key_cache + starts + dim, OVERLAP)
            if value_cache is not None:
                overlap.prefetch(value_cache + starts + dim, OVERLAP)

    overlap.wait(OVERLAP)
    query = tl.load(queries + heads[:, None] * HEAD_DIM + dims, is_dim, 0.0)
    if value_cache is None:
        query_rest = tl.load(queries + heads[:, None] * HEAD_DIM + rest, rest < HEAD_DIM, 0.0)
    peak, mass, total = _empty_softmax(TILE_QUERIES, PADDED_DIM)
    for chunk in range(first_chunk, last_key // CHUNK + 1, num_splits):
        key_position = chunk * CHUNK + slots
        stored = tl.minimum(key_position, last_key)  # the table ends with the sequence
        offsets = cache_offset(table, stored, kv_head, BLOCK_STRIDE, NUM_KV_HEADS, HEAD_DIM)[:, None]
        keys = tl.load(key_cache + (offsets + dims), is_dim, 0.0)
        values = keys if value_cache is None else tl.load(value_cache + (offsets + dims), is_dim, 0.0)
        first_visible = _first_visible(position, WINDOW, IS_CHUNKED)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if value_cache is None:
            key_rest = tl.load(key_cache + (offsets + rest), rest < HEAD_DIM, 0.0)
            scores = tl.dot(query_rest, tl.trans(key_rest), scores, input_precision="ieee")
        scores *= SCALE
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        is_visible = (key_position[None, :] <= position) & (key_position[None, :] >= first_visible)
        scores = tl.where(is_visible, scores, float("-inf"))
        chunk_peak = tl.maximum(tl.max(scores, axis=1), NO_SCORE)
        weights = tl.exp2(scores - chunk_peak[:, None])
        chunk_mass = tl.sum(weights, axis=1)
        chunk_total = tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        if chunk_sums is None:
            peak, mass, total = _merge(peak, mass, total, chunk_peak, chunk_mass, chunk_total)
        else:
            entries = heads * num_chunks + chunk
            tl.store(chunk_stats + 2 * entries, chunk_peak, is_query)
            tl.store(chunk_stats + 2 * entries + 1, chunk_mass, is_query)
            tl.store(chunk_sums + entries[:, None] * VALUE_DIM + dims, chunk_total, is_query[:, None] & is_dim)
    if chunk_sums is None:
        total = _normalize(peak, mass, total, heads, sinks, gated, NUM_HEADS, NUM_INPUTS, VALUE_DIM)
        tl.store(result + heads[:, None] * VALUE_DIM + dims, total, is_query[:, None] & is_dim)


@triton.jit(do_not_specialize=["num_chunks"], do_not_specialize_on_alignment=["positions"])
def _merge_kernel(
    result: tl.tensor,
    chunk_sums: tl.tensor,
    chunk_stats: tl.tensor,
    num_chunks: tl.tensor,
    positions: tl.tensor,
    sinks: tl.tensor,
    gated: tl.tensor,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    CHUNK: tl.constexpr,
    MERGED_AT_ONCE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program merges the chunks of one row's head."""
    overlap.start_next(OVERLAP)
    position = tl.load(positions + tl.program_id(0))
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    peak, mass, total = _empty_softmax(1, PADDED_DIM)
    overlap.wait(OVERLAP)
    for first in range(_first_visible(position, WINDOW, IS_CHUNKED) // CHUNK, position // CHUNK + 1, MERGED_AT_ONCE):
        chunks = ()  # type: tuple
        for index in tl.static_range(MERGED_AT_ONCE):
            entry, is_chunk = head * num_chunks + first + index, first + index <= position // CHUNK
            chunk_peak = tl.load(chunk_stats + 2 * entry, is_chunk, NO_SCORE)
            chunk_mass = tl.load(chunk_stats + 2 * entry + 1, is_chunk, 0.0)
            chunk_total = tl.load(chunk_sums + entry * VALUE_DIM + dims, dims < tl.where(is_chunk, VALUE_DIM, 0), 0.0)
            chunks += ((chunk_peak, chunk_mass, chunk_total),)
        for index in tl.static_range(MERGED_AT_ONCE):
            peak, mass, total = _merge(peak, mass, total, *chunks[index])
    total = _normalize(peak, mass, total, head + tl.arange(0, 1), sinks, gated, NUM_HEADS, NUM_INPUTS, VALUE_DIM)
    tl.store(result + head * VALUE_DIM + dims, total, dims < VALUE_DIM)
