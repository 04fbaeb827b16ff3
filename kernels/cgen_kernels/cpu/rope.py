"""The rotation of queries and keys, and the write to the KV cache.

A page holds, for each of its layers and KV heads, its keys as one panel whose channels are the tokens, and then its
values as panels whose inputs are the tokens: the layouts that `tile` multiplies by.
"""

from typing import Any

import numpy as np

from cgen_kernels.cpu.memory import array_at
from cgen_kernels.cpu.norm import inverse_rms
from cgen_kernels.cpu.operands import LINE, group_size
from cgen_kernels.cpu.target import routine
from cgen_kernels.cpu.tile import PANEL
from cgen_kernels.cpu.vector import LANES, load, prefetch, scatter
from cgen_kernels.types import BLOCK_SIZE


@routine
def read_head(job: Any, qkv: np.ndarray, row: int, head: int, vector: np.ndarray) -> None:
    """Copy one head of `qkv` into `vector`, which zeros pad. Gates count as heads."""
    start = row * job.num_inputs + head * job.head_dim
    for i in range(job.head_dim):
        vector[i] = qkv[np.uint64(start + i)]  # an unsigned index needs no wraparound check, so the loop vectorizes


@routine
def rotate(
    job: Any, vector: np.ndarray, gains: np.ndarray, eps: float, cos: np.ndarray, sin: np.ndarray, row: int
) -> None:
    if len(gains):
        factor = inverse_rms(vector, 0, len(vector), job.head_dim, eps)
        for i in range(job.head_dim):
            vector[i] = vector[i] * factor * gains[i]
    half, first = job.num_angles, job.first_angle
    for i in range(half):
        j, angle = np.uint64(half + i), np.uint64(first + i)
        low, high = vector[i], vector[j]
        vector[i] = low * cos[row, angle] - high * sin[row, angle]
        vector[j] = high * cos[row, angle] + low * sin[row, angle]


@routine
def write_head(
    job: Any,
    qkv: np.ndarray,
    kv_head: int,
    vector: np.ndarray,
    positions: np.ndarray,
    query_starts: np.ndarray,
    tables: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    cache: np.ndarray,
    start: int,
    operand: np.ndarray,
) -> None:
    """Store every row's key and value for one KV head, whose data begins at `start` in each page."""
    gains = array_at(job.key_gains, job.head_dim, qkv)
    group, key_head = group_size(operand), job.num_heads * (1 + job.is_gated) + kv_head
    head_size = BLOCK_SIZE * (job.width + job.value_width)
    for sequence in range(len(tables)):
        for row in range(query_starts[sequence], query_starts[sequence + 1]):
            block, slot = divmod(positions[row], BLOCK_SIZE)
            keys = tables[sequence, block] * cache.shape[1] + start
            if row == query_starts[sequence]:  # the next head's block, which is written next and then read
                for at in range(head_size, 2 * head_size, LINE // cache.itemsize):
                    prefetch(cache, keys + at)
            read_head(job, qkv, row, key_head, vector)
            rotate(job, vector, gains, job.key_eps, cos, sin, row)
            for at in range(0, len(vector), LANES):
                scatter(cache, keys + at * BLOCK_SIZE + slot * group, load(vector, at), group, BLOCK_SIZE * group)
            values = keys + len(vector) * BLOCK_SIZE + slot // group * PANEL * group + slot % group
            if not job.latent_dim:
                read_head(job, qkv, row, key_head + job.num_kv_heads, vector)
            for at in range(0, job.value_width, LANES):
                scatter(
                    cache, values + at // PANEL * PANEL * BLOCK_SIZE + at % PANEL * group, load(vector, at), 1, group
                )
