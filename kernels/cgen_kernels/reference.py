"""Every operation in plain torch: the definition that each backend is tested against, and the fallback.

Activations between operations are fp32 on every backend.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from cgen_kernels.types import (
    BLOCK_SIZE,
    FP8,
    FP8_MAX,
    GROUP_SIZE,
    KEY_EPS,
    MAX_UNSURE,
    MIN_SCALE,
    NUM_TAPS,
    Attention,
    Format,
    Matrix,
    Norm,
    Recurrence,
    Rows,
    Rule,
    Stack,
    Sublayer,
    unpack_masks,
)

NAME, IS_GPU, HAS_THREADS = "plain torch (slow)", False, False


def quantize(
    x: Tensor, fixed_scale: float | None = None, max_input: float = math.inf, is_binary: bool = False
) -> tuple[Tensor, Tensor]:
    """fp32 [rows, width] to FP8 codes of that shape and one fp32 scale per row."""
    if fixed_scale is None:
        # On a GPU, torch would multiply by the reciprocal of a plain number.
        scale = (x.abs().amax(dim=1).clamp(max=max_input) / x.new_full((), FP8_MAX)).clamp(min=MIN_SCALE)
        scale = scale.double().log2().ceil().exp2().float() if is_binary else scale
    else:
        scale = x.new_full((len(x),), fixed_scale)
    return (x / scale[:, None]).clamp(-FP8_MAX, FP8_MAX).to(FP8), scale


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.eps) * norm.weight


def pack(
    weight: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    input_scale: float | None = None,
) -> Matrix:
    """Lay out `weight` [channels, inputs]: FP8 with an fp32 `scale`, or else bf16, fp16 or fp32.

    With `scale` [channels], each row of inputs gets one scale: `input_scale`, or else its own. With `scale`
    [channels, ceil(inputs / GROUP_SIZE)], each group of a row gets its own.
    A gated matrix holds the gate's channels and then as many that the gate multiplies.
    """
    num_channels, num_inputs = weight.shape
    sizes = num_inputs, num_channels // (1 + gated)
    return Matrix(Format.of(weight, scale), weight.contiguous(), scale, bias, *sizes, gated, input_scale)


def linear(x: Tensor, matrix: Matrix, *, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
    """`norm(x) @ matrix.T + bias`, then `activation(gate) * up` if gated, plus `residual`, which may be overwritten.

    The input, fp32 [rows, inputs], is first rounded to the matrix's own type; for FP8, with scales as `pack` says.
    """
    x = rms_norm(x, norm)
    if matrix.format is Format.FLOAT:
        y = x.to(matrix.data.dtype).float() @ matrix.data.float().T
    else:
        assert matrix.scale is not None
        width = GROUP_SIZE if matrix.has_groups else matrix.num_inputs
        groups = x.split(width, dim=1), matrix.data.split(width, dim=1), matrix.scale.view(len(matrix.data), -1).T
        y = x.new_zeros(len(x), len(matrix.data))
        for inputs, weights, channel_scale in zip(*groups, strict=True):
            codes, row_scale = quantize(inputs, matrix.input_scale, matrix.max_input, matrix.has_binary_scales)
            y += (codes.float() @ weights.float().T) * row_scale[:, None] * channel_scale
    if matrix.bias is not None:
        y += matrix.bias
    if matrix.gated:
        gate, up = y.chunk(2, dim=1)
        y = (functional.gelu(gate, approximate="tanh") if matrix.has_gelu else functional.silu(gate)) * up
    return y if residual is None else y + residual


def add_normed(x: Tensor, norm: Norm, residual: Tensor) -> Tensor:
    """`residual` may be overwritten."""
    return rms_norm(x, norm) + residual


def head(x: Tensor, matrix: Matrix, norm: Norm | None, masks: Tensor | None = None) -> Tensor:
    """Logits, fp32 [rows, vocabulary], with -inf for each token whose bit is clear in `masks`.

    `masks` is int32 [rows, ceil(vocabulary / 32)]; token t is bit `t % 32` of word `t // 32`.
    """
    logits = linear(x, matrix, norm=norm)
    if masks is None:
        return logits
    is_allowed = torch.from_numpy(unpack_masks(masks.cpu().numpy(), matrix.num_outputs))
    return logits.where(is_allowed.to(x.device), -torch.inf)


def embed(tokens: Tensor, matrix: Matrix) -> Tensor:
    """The rows `tokens` (int32) of a matrix that is not FP8, as fp32. A tied head and embedding share one matrix."""
    return matrix.data[tokens].float()


def cache_size(attention: Attention) -> int:
    """The numbers that a layer takes in a page, for one block of tokens. Their layout is the backend's own."""
    return attention.num_parts * BLOCK_SIZE * attention.num_kv_heads * attention.head_dim


def new_cache(num_pages: int, page_size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An empty KV cache, [pages, at least `page_size`]."""
    return torch.zeros(num_pages, page_size, dtype=dtype, device=device)


def layer_cache(attention: Attention, cache: Tensor) -> Tensor:
    """A view of one layer's part: [pages, keys and then any values, BLOCK_SIZE, KV heads, head_dim]."""
    own = cache[:, attention.start : attention.start + cache_size(attention)]
    return own.unflatten(1, (attention.num_parts, BLOCK_SIZE, attention.num_kv_heads, attention.head_dim))


def attend(qkv: Tensor, attention: Attention, rows: Rows, cache: Tensor) -> Tensor:
    """Rotate the queries and keys, store the keys and values, and attend causally within each sequence.

    `qkv` is fp32 [rows, attention.num_inputs] and may be overwritten; the result is fp32
    [rows, heads * value_dim]. A backend may round queries and probabilities to the cache's type. Slots past a
    sequence's end hold finite leftovers.
    """
    counts = [attention.num_heads * (1 + attention.is_gated), *[attention.num_kv_heads] * attention.num_parts]
    queries, keys, *values = qkv.view(len(qkv), -1, attention.head_dim).split(counts, dim=1)
    queries, *gates = queries.unflatten(1, (attention.num_heads, -1)).unbind(2)
    queries = _rotate(rms_norm(queries, attention.query_norm), rows, attention.used_angles)
    keys = _rotate(rms_norm(keys, attention.key_norm), rows, attention.used_angles)
    layer, written = layer_cache(attention, cache), torch.stack([keys, *values], dim=1).to(cache.dtype)
    starts = rows.query_starts.tolist()
    results = []
    for table, start, end in zip(rows.block_tables[attention.table], starts, starts[1:], strict=False):
        positions = rows.positions[start:end]
        context = torch.arange(int(positions[-1]) + 1, device=qkv.device)
        pages, slots = table[context // BLOCK_SIZE], context % BLOCK_SIZE
        layer[pages[positions], :, slots[positions]] = written[start:end]
        stored = layer[pages, :, slots].float()
        seen = stored[:, 0], stored[:, -1, :, : attention.value_dim]
        results.append(_attend_one(queries[start:end], positions[:, None], *seen, attention=attention))
    return (torch.cat(results) * (gates[0].sigmoid() if gates else 1)).flatten(1)


def recur(x: Tensor, recurrence: Recurrence, rows: Rows) -> Tensor:
    """fp32 [rows, recurrence.num_inputs] to [rows, recurrence.num_outputs], from and to the states of `rows.seats`."""
    assert rows.seats
    states, logs = rows.seats.states[:, recurrence.layer], rows.seats.logs[:, recurrence.layer]
    gates, inputs = x.split([recurrence.num_inputs - recurrence.num_logged, recurrence.num_logged], dim=1)
    if recurrence.rule is Rule.CONVOLUTION:
        factors, gates = gates.chunk(2, dim=1)
        inputs = inputs * factors
    result, saves = x.new_zeros(len(x), recurrence.num_outputs), rows.seats.saves.tolist()
    for place, (start, end) in zip(rows.seats.places.tolist(), pairwise(rows.query_starts.tolist()), strict=True):
        own, log, num_replayed, num_sure = place
        state = states[own] if rows.positions[start] > num_replayed else torch.zeros_like(states[own])
        for replayed in logs[log, :num_replayed, : recurrence.num_logged]:
            state, _ = _step(state, replayed, recurrence)
        for row in range(start, end):
            states[[own] * (row == start + num_sure) + [saves[row]] * (saves[row] >= 0)] = state.clone()
            state, result[row] = _step(state, inputs[row], recurrence)
        unsure = inputs[start + num_sure : end][:MAX_UNSURE]
        logs[log, : len(unsure), : recurrence.num_logged] = unsure
    if not (norm := recurrence.norm):
        return result * gates
    before, after = (functional.silu(gates), 1) if recurrence.rule is Rule.MAMBA else (1, functional.silu(gates))
    groups = (result * before).unflatten(1, (-1, recurrence.norm_size))
    return rms_norm(groups, Norm(norm.weight.view(groups.shape[1:]), norm.eps)).flatten(1) * after


def fuse(sublayers: Sequence[Sublayer]) -> Stack | None:
    """One call for all of `sublayers`, or None if the backend has none."""
    return None


def use_threads(count: int) -> None:
    """Set the number of the backend's own threads, if it has any, for the calling thread's operations."""


def _rotate(x: Tensor, rows: Rows, angles: range) -> Tensor:
    low, high, rest = x.tensor_split([len(angles), 2 * len(angles)], dim=-1)
    cos, sin = (wave[:, None, angles.start : angles.stop] for wave in (rows.cos, rows.sin))
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def _attend_one(queries: Tensor, positions: Tensor, *seen: Tensor, attention: Attention) -> Tensor:
    """One sequence's queries [rows, heads, head_dim], at `positions` [rows, 1], over all its keys and values."""
    keys, values = (each.repeat_interleave(attention.num_heads // attention.num_kv_heads, dim=1) for each in seen)
    context, window = torch.arange(len(keys), device=keys.device), attention.window or len(keys)
    first = positions - (positions % window if attention.is_chunked else window - 1)
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * attention.score_scale
    if attention.cap:
        scores = attention.cap * (scores / attention.cap).tanh()
    scores = scores.where((first <= context) & (context <= positions), -torch.inf)
    if attention.sinks is not None:
        scores = torch.cat([scores, attention.sinks[:, None, None].expand(-1, len(queries), 1)], dim=2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(dim=2)[:, :, : len(keys)], values)


def _step(state: Tensor, inputs: Tensor, recurrence: Recurrence) -> tuple[Tensor, Tensor]:
    """The state after one row's logged inputs, and the row's result before its gate."""
    num_channels, num_heads, key_dim = recurrence.num_channels, recurrence.num_heads, recurrence.key_dim
    history, matrices = state.tensor_split([(NUM_TAPS - 1) * num_channels])
    window = torch.cat([history, inputs[:num_channels]]).view(NUM_TAPS, -1)
    mixed = (window * recurrence.taps[:-1]).sum(0) + recurrence.taps[-1]
    if recurrence.rates is None:
        return window[1:].flatten(), mixed
    mixed, (rates, biases, shares) = functional.silu(mixed), recurrence.rates[:, :, None]
    queries, keys = (
        mixed[start:][: recurrence.num_key_heads * key_dim]
        .view(-1, key_dim, 1)
        .repeat_interleave(num_heads // recurrence.num_key_heads, dim=0)
        for start in recurrence.starts[:2]
    )
    values = mixed[recurrence.starts[2] :][: recurrence.num_outputs].view(num_heads, -1)
    steps = functional.softplus(inputs[-num_heads:, None] + biases).clamp(*recurrence.step_limits)
    matrices = matrices.view(num_heads, key_dim, -1) * (rates * steps).exp()[:, :, None]
    if recurrence.rule is Rule.DELTA:
        queries, keys = (each * (each.square().sum(1, keepdim=True) + KEY_EPS).rsqrt() for each in (queries, keys))
        queries = queries * key_dim**-0.5
        written = (values - (matrices * keys).sum(1)) * inputs[num_channels:-num_heads, None].sigmoid()
    else:
        written = values * steps
    matrices = matrices + keys * written[:, None]
    result = (matrices * queries).sum(1) + shares * values
    return torch.cat([window[1:].flatten(), matrices.flatten()]), result.flatten()
