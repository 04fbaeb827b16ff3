"""Every operation in plain torch: the definition that each backend is tested against, and the fallback.

Activations between operations are fp32 on every backend.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cgen_kernels.types import (
    BLOCK_SIZE,
    FP8,
    FP8_MAX,
    GROUP_SIZE,
    MIN_SCALE,
    Attention,
    Format,
    Matrix,
    Norm,
    Rows,
    Stack,
    Sublayer,
    unpack_masks,
)

NAME, IS_GPU, HAS_THREADS = "plain torch (slow)", False, False


def quantize(x: Tensor, fixed_scale: float | None = None) -> tuple[Tensor, Tensor]:
    """fp32 [rows, width] to FP8 codes of that shape and one fp32 scale per row."""
    if fixed_scale is None:
        # On a GPU, torch would multiply by the reciprocal of a plain number.
        scale = (x.abs().amax(dim=1) / x.new_full((), FP8_MAX)).clamp(min=MIN_SCALE)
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
    """`norm(x) @ matrix.T + bias`, then `silu(gate) * up` if gated, plus `residual`, which may be overwritten.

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
            codes, row_scale = quantize(inputs, matrix.input_scale)
            y += (codes.float() @ weights.float().T) * row_scale[:, None] * channel_scale
    if matrix.bias is not None:
        y += matrix.bias
    if matrix.gated:
        gate, up = y.chunk(2, dim=1)
        y = torch.nn.functional.silu(gate) * up
    return y if residual is None else y + residual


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


def new_cache(
    num_blocks: int, num_layers: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """An empty KV cache, [blocks, ...]. The layout within a block is the backend's own."""
    return torch.zeros(num_blocks, num_layers, 2, BLOCK_SIZE, num_kv_heads, head_dim, dtype=dtype, device=device)


def attend(qkv: Tensor, attention: Attention, rows: Rows, cache: Tensor) -> Tensor:
    """Rotate the queries and keys, store the keys and values, and attend causally within each sequence.

    `qkv` is fp32 [rows, (heads + 2 * kv_heads) * head_dim] and may be overwritten; the result is fp32
    [rows, heads * head_dim]. A backend may round queries and probabilities to the cache's type. Slots past a
    sequence's end hold finite leftovers.
    """
    counts = [attention.num_heads, attention.num_kv_heads, attention.num_kv_heads]
    queries, keys, values = qkv.view(len(qkv), -1, attention.head_dim).split(counts, dim=1)
    queries = _rotate(rms_norm(queries, attention.query_norm), rows)
    keys = _rotate(rms_norm(keys, attention.key_norm), rows)
    layer = cache[:, attention.layer]
    starts = rows.query_starts.tolist()
    results = []
    for table, start, end in zip(rows.block_tables, starts, starts[1:], strict=False):
        positions = rows.positions[start:end]
        context = torch.arange(int(positions[-1]) + 1, device=qkv.device)
        blocks, slots = table[context // BLOCK_SIZE], context % BLOCK_SIZE
        layer[blocks[positions], 0, slots[positions]] = keys[start:end].to(cache.dtype)
        layer[blocks[positions], 1, slots[positions]] = values[start:end].to(cache.dtype)
        distance = positions[:, None] - context
        result = torch.nn.functional.scaled_dot_product_attention(
            queries[start:end].transpose(0, 1),
            layer[blocks, 0, slots].float().transpose(0, 1),
            layer[blocks, 1, slots].float().transpose(0, 1),
            attn_mask=(distance >= 0) & (distance < (attention.window or len(context))),
            enable_gqa=True,
        )
        results.append(result.transpose(0, 1).flatten(1))
    return torch.cat(results)


def fuse(sublayers: Sequence[Sublayer]) -> Stack | None:
    """One call for all of `sublayers`, or None if the backend has none."""
    return None


def use_threads(count: int) -> None:
    """Set the number of the backend's own threads, if it has any, for the calling thread's operations."""


def _rotate(x: Tensor, rows: Rows) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    cos, sin = rows.cos[:, None], rows.sin[:, None]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
