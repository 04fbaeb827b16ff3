"""The rotation of queries and keys, fused with their norms and the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from cgen_kernels import reference, types
from cgen_kernels.cuda import card, overlap
from cgen_kernels.cuda.quantize import inverse_rms, norm_arguments
from cgen_kernels.types import Attention, Rows

BLOCK_SIZE = tl.constexpr(types.BLOCK_SIZE)
# These change from step to step, and triton would compile again for each new alignment.
INDEX_ARGUMENTS = ["positions", "query_starts", "block_tables"]
MAX_ROTATED = 4096  # numbers that one program holds at a time


def rotate_and_store(qkv: Tensor, attention: Attention, rows: Rows, cache: Tensor) -> Tensor:
    """Write the keys and values of `qkv` to the cache; return the queries, [rows, heads, head_dim] of its type."""
    queries = cache.new_empty(len(qkv), attention.num_heads, attention.head_dim)
    group, padded_dim = attention.num_heads // attention.num_kv_heads, triton.next_power_of_2(attention.head_dim)
    _rope_kernel[(rows.max_query_length, attention.num_kv_heads, rows.num_sequences)](
        qkv.contiguous(),
        rows.cos.contiguous(),
        rows.sin.contiguous(),
        *norm_arguments(attention.query_norm),
        *norm_arguments(attention.key_norm),
        queries,
        **paging_arguments(attention, rows, cache),
        ALL_ANGLES=rows.cos.shape[1],
        FIRST_ANGLE=attention.used_angles.start,
        NUM_ANGLES=len(attention.used_angles),
        IS_GATED=attention.is_gated,
        PADDED_DIM=padded_dim,
        HEADS_AT_ONCE=min(triton.next_power_of_2(group), MAX_ROTATED // padded_dim),
        num_warps=1 if group <= 4 else 4,
        maxnreg=card.MAX_REGISTERS,
        **overlap.launch_options(qkv.device),
    )
    return queries


def paging_arguments(attention: Attention, rows: Rows, cache: Tensor) -> dict[str, Tensor | int | None]:
    """What a kernel needs to find its rows and their place in a cache from `reference.new_cache`."""
    layer = reference.layer_cache(attention, cache)
    return {
        "positions": rows.positions.contiguous(),
        "query_starts": rows.query_starts.contiguous(),
        "block_tables": rows.block_tables[attention.table].contiguous(),
        "table_length": rows.block_tables.shape[2],
        "key_cache": layer[:, 0],
        "value_cache": None if attention.latent_dim else layer[:, 1],
        "BLOCK_STRIDE": cache.stride(0),
        "NUM_KV_HEADS": attention.num_kv_heads,
        "GROUP": attention.num_heads // attention.num_kv_heads,
        "HEAD_DIM": attention.head_dim,
    }


@triton.jit
def cache_offset(
    table: tl.tensor,
    position: tl.tensor,
    kv_head: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Where a head's key or value starts. It is int64: a cache can hold more than 2**31 numbers."""
    block = tl.load(table + position // BLOCK_SIZE).to(tl.int64)
    return block * BLOCK_STRIDE + (position % BLOCK_SIZE * NUM_KV_HEADS + kv_head) * HEAD_DIM


@triton.jit
def _rotate(
    head_starts: tl.tensor,
    mask: tl.tensor,
    dims: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    HEAD_DIM: tl.constexpr,
    NUM_ANGLES: tl.constexpr,
) -> tl.tensor:
    """Load, normalize and rotate heads, given pointers to the start of each."""
    half = NUM_ANGLES
    is_dim = dims < HEAD_DIM
    partners = tl.where(dims < half, dims + half, dims - half)
    x = tl.load(head_starts + dims, mask, 0.0)
    partner = tl.load(head_starts + partners, mask, 0.0)
    if norm_weight is not None:
        inverse = inverse_rms(x, eps, HEAD_DIM)
        x = x * inverse * tl.load(norm_weight + dims, is_dim, 0.0)
        partner = partner * inverse * tl.load(norm_weight + partners, is_dim, 0.0)
    return x * cos + tl.where(dims < half, -partner, partner) * sin


@triton.jit(do_not_specialize=["table_length"], do_not_specialize_on_alignment=INDEX_ARGUMENTS)
def _rope_kernel(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_weight: tl.tensor,
    query_eps: tl.tensor,
    key_weight: tl.tensor,
    key_eps: tl.tensor,
    queries: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    block_tables: tl.tensor,
    table_length: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ALL_ANGLES: tl.constexpr,
    FIRST_ANGLE: tl.constexpr,
    NUM_ANGLES: tl.constexpr,
    IS_GATED: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program takes one row's key, its value and the group of queries that share them."""
    overlap.start_next(OVERLAP)
    kv_head, sequence = tl.program_id(1), tl.program_id(2)
    row = tl.load(query_starts + sequence).to(tl.int64) + tl.program_id(0)
    if row >= tl.load(query_starts + sequence + 1):
        overlap.wait(OVERLAP)
        return
    num_heads = NUM_KV_HEADS * GROUP
    QUERY_STRIDE: tl.constexpr = (2 if IS_GATED else 1) * HEAD_DIM
    qkv += row * (num_heads * QUERY_STRIDE + (1 if value_cache is None else 2) * NUM_KV_HEADS * HEAD_DIM)
    key_start = qkv + num_heads * QUERY_STRIDE + kv_head * HEAD_DIM
    dims = tl.arange(0, PADDED_DIM)
    is_dim = dims < HEAD_DIM
    table = block_tables + sequence * table_length
    offset = cache_offset(table, tl.load(positions + row), kv_head, BLOCK_STRIDE, NUM_KV_HEADS, HEAD_DIM)
    angles, is_turned = row * ALL_ANGLES + FIRST_ANGLE + dims % max(NUM_ANGLES, 1), dims < 2 * NUM_ANGLES
    cos, sin = tl.load(cos + angles, is_turned, 1.0), tl.load(sin + angles, is_turned, 0.0)

    overlap.wait(OVERLAP)
    key = _rotate(key_start, is_dim, dims, cos, sin, key_weight, key_eps, HEAD_DIM, NUM_ANGLES)
    if value_cache is not None:
        value = tl.load(key_start + NUM_KV_HEADS * HEAD_DIM + dims, is_dim)
    for first in range(0, GROUP, HEADS_AT_ONCE):
        members = first + tl.arange(0, HEADS_AT_ONCE)[:, None]
        heads, is_query = kv_head * GROUP + members, (members < GROUP) & is_dim
        starts = qkv + heads * QUERY_STRIDE
        query = _rotate(starts, is_query, dims, cos, sin, query_weight, query_eps, HEAD_DIM, NUM_ANGLES)
        tl.store(queries + (row * num_heads + heads) * HEAD_DIM + dims, query, is_query)
    tl.store(key_cache + offset + dims, key, is_dim)
    if value_cache is not None:
        tl.store(value_cache + offset + dims, value, is_dim)
