"""Logits to tokens, without a sort. One program takes a row, so a token does not depend on the other rows.

A token is drawn among all that `top_k` keeps. If `top_p` or `min_p` would have dropped it, they drop all lighter ones
too, so the draw is made again among the heavier. Each kept token then comes out in proportion to its weight.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

NUM_SETTINGS = 5
MAX_LANES = 4096
MAX_DRAWS = tl.constexpr(256)  # each leaves half of the weight on average, so this only guards against a hang
ONE_BITS = tl.constexpr(0x3F800000)


def encode_settings(temperature: float, top_p: float, min_p: float, top_k: int, key: int) -> np.ndarray:
    """One row of the settings of `sample`. `key`, below 2**31, seeds the draw; temperature 0 takes the best token."""
    coldness = temperature and 1 / min(max(temperature, 1e-30), 1e30)
    floats = np.array([coldness, top_p, min_p], np.float32).view(np.int32)
    return np.array([*floats, min(top_k, 2**31 - 1), key], np.int32)


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    """A token, int32, for each row of fp32 `logits`, or -1 if its best logit is not finite.

    `settings` is int32 [rows, NUM_SETTINGS]. Tokens of equal weight pass or fail a filter together.
    """
    num_rows, vocabulary = logits.shape
    tokens = settings.new_empty(num_rows)
    num_lanes = min(triton.next_power_of_2(vocabulary) // 2, MAX_LANES)
    with torch.cuda.device_of(logits):
        _sample_kernel[(num_rows,)](
            logits.contiguous(),
            settings,
            tokens,
            SETTINGS_STRIDE=settings.stride(0),
            VOCABULARY=vocabulary,
            LANES=num_lanes,
            DEPTH=triton.next_power_of_2(triton.cdiv(vocabulary, num_lanes)),
            num_warps=16,
            maxnreg=128,  # all that 16 warps can have
            enable_fp_fusion=False,  # a token must get the same weight wherever it is computed
        )
    return tokens


@triton.jit
def _best(row: tl.tensor, VOCABULARY: tl.constexpr, LANES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The highest logit, with NaN counted as infinite, and the first token that has it."""
    peaks, owners = tl.full((LANES,), float("-inf"), tl.float32), tl.zeros((LANES,), tl.int32)
    for start in tl.range(0, VOCABULARY, LANES, loop_unroll_factor=4):
        tokens = start + tl.arange(0, LANES)
        x = tl.load(row + tokens, tokens < VOCABULARY, float("-inf"))
        x = tl.where(x == x, x, float("inf"))
        owners = tl.where(x > peaks, tokens, owners)
        peaks = tl.maximum(x, peaks)
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, owners, VOCABULARY))


@triton.jit
def _weights(
    row: tl.tensor, tokens: tl.tensor, peak: tl.tensor, coldness: tl.tensor, floor: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """1 for the best token, and 0 for those no heavier than `floor`."""
    weights = tl.exp((tl.load(row + tokens, tokens < VOCABULARY, float("-inf")) - peak) * coldness)
    return tl.where(weights > floor, weights, 0.0)


@triton.jit
def _survey(
    row: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    floor: tl.tensor,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Of the tokens heavier than `floor`: the weight in each lane (token % LANES), and their number."""
    masses, counts = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.int32)
    for start in tl.range(0, VOCABULARY, LANES, loop_unroll_factor=4):
        weights = _weights(row, start + tl.arange(0, LANES), peak, coldness, floor, VOCABULARY)
        masses += weights
        counts += (weights > 0).to(tl.int32)
    return masses, tl.sum(counts)


@triton.jit
def _draw(weights: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """An index, in proportion to its weight. No rounding can give one of weight 0."""
    indices = tl.arange(0, weights.shape[0])
    first = tl.min(tl.where(weights > 0, indices, weights.shape[0] - 1))
    is_reached = (weights > 0) & (tl.cumsum(weights, 0) - weights <= uniform * tl.sum(weights))
    return tl.max(tl.where(is_reached, indices, first))


@triton.jit(do_not_specialize_on_alignment=["settings"])
def _sample_kernel(
    logits: tl.tensor,
    settings: tl.tensor,
    tokens: tl.tensor,
    SETTINGS_STRIDE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * VOCABULARY
    settings += tl.program_id(0) * SETTINGS_STRIDE
    coldness = tl.load(settings).to(tl.float32, bitcast=True)
    top_p = tl.load(settings + 1).to(tl.float32, bitcast=True)
    min_p = tl.load(settings + 2).to(tl.float32, bitcast=True)
    top_k, key = tl.load(settings + 3), tl.load(settings + 4)

    peak, token = _best(row, VOCABULARY, LANES)
    is_finite = tl.abs(peak) < float("inf")
    if is_finite & (coldness > 0):
        # Weights are in the order of their bits, so halving a range of bits finds the floor that keeps top_k.
        low, high = tl.full((), 0, tl.int32), tl.full((), ONE_BITS, tl.int32)
        masses, count = _survey(row, peak, coldness, 0.0, VOCABULARY, LANES)
        while (top_k > 0) & (count > top_k) & (high - low > 1):
            middle = (low + high) // 2
            new_masses, new_count = _survey(row, peak, coldness, middle.to(tl.float32, bitcast=True), VOCABULARY, LANES)
            if new_count >= top_k:
                low, masses, count = middle, new_masses, new_count
            else:
                high = middle
        floor, nucleus = low.to(tl.float32, bitcast=True), top_p * tl.sum(masses)
        draws_left = tl.full((), MAX_DRAWS, tl.int32)
        while draws_left > 0:
            members = _draw(masses, tl.rand(key, 2 * draws_left)) + tl.arange(0, DEPTH) * LANES
            weights = _weights(row, members, peak, coldness, floor, VOCABULARY)
            is_drawn = tl.arange(0, DEPTH) == _draw(weights, tl.rand(key, 2 * draws_left + 1))
            token, floor = tl.max(tl.where(is_drawn, members, 0)), tl.max(tl.where(is_drawn, weights, 0.0))
            count *= 0
            if floor < 1:  # the best token weighs 1, and needs no search for heavier ones
                masses, count = _survey(row, peak, coldness, floor, VOCABULARY, LANES)
            is_kept = (count == 0) | (((top_p >= 1) | (tl.sum(masses) < nucleus)) & (floor >= min_p))
            draws_left = tl.where(is_kept, 0, draws_left - 1)
    tl.store(tokens + tl.program_id(0), tl.where(is_finite, token, -1))
