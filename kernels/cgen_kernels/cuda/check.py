"""A quick comparison of the kernels with the reference, on a model's own weights and card."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cgen_kernels import reference
from cgen_kernels.cuda import attention, matmul
from cgen_kernels.cuda.pack import PANEL, unpack
from cgen_kernels.cuda.sample import encode_settings, sample
from cgen_kernels.types import BLOCK_SIZE, Attention, Matrix, Norm, Rows

TOLERANCE = 0.03  # finds wrong code, not rounding; the application may have let torch multiply in tf32
ROW_COUNTS = (2, 32, 64, 128, 256, 512)  # for the different tiles
FIRST_POSITION = attention.MAX_CHUNK - 1  # so that rows span two chunks
NUM_TOKENS = 256  # of the head, whose whole fp32 copy would take gigabytes


def self_check(
    linears: Sequence[Matrix], attentions: Sequence[Attention], head: Matrix, cache_dtype: torch.dtype
) -> str | None:
    """What the kernels get wrong on these layers, if anything."""
    for num_rows in ROW_COUNTS:
        for name, actual, expected in _comparisons(linears, attentions, head, cache_dtype, num_rows):
            if not (error := float((actual - expected).norm())) <= TOLERANCE * float(expected.norm()):
                return f"{name} on {num_rows} rows is {error / expected.norm():.1%} from the reference"
    return None


def _comparisons(
    linears: Sequence[Matrix], attentions: Sequence[Attention], head: Matrix, cache_dtype: torch.dtype, num_rows: int
) -> Iterator[tuple[str, Tensor, Tensor]]:
    device = head.data.device
    for index, matrix in enumerate(linears):  # in turns, as the first and the last layer of a sublayer
        x = _noise(device, num_rows, matrix.num_inputs)
        norm, residual = (None, x.new_zeros(num_rows, matrix.num_outputs)) if index % 2 else (_norm(x), None)
        expected = reference.linear(x, unpack(matrix), norm=norm)
        yield "a linear layer", matmul.linear(x, matrix, norm=norm, residual=residual), expected
    for layer in attentions:
        qkv = _noise(device, num_rows, (layer.num_heads + 2 * layer.num_kv_heads) * layer.head_dim)
        yield "attention", *_attend_twice(qkv, replace(layer, layer=0), cache_dtype)
    x = _noise(device, 2, head.num_inputs)
    norm = _norm(x)
    logits = matmul.head(x, head, norm)
    scale, bias = (None if part is None else part[:NUM_TOKENS] for part in (head.scale, head.bias))
    count = min(NUM_TOKENS, head.num_outputs)
    first = unpack(
        replace(head, data=head.data[: NUM_TOKENS // PANEL.value], scale=scale, bias=bias, num_outputs=count)
    )
    yield "the head", logits[:, :NUM_TOKENS], reference.head(x, first, norm)
    # Greedy, and a draw whose top_p keeps only the best.
    settings = [encode_settings(temperature, top_p=0, min_p=0, top_k=0, key=0).tolist() for temperature in (0, 1)]
    tokens = sample(logits, x.new_tensor(settings, dtype=torch.int32))
    yield "sampling", ((tokens >= 0) & (logits[:, tokens].diagonal() == logits.amax(dim=1))).float(), x.new_ones(2)


def _attend_twice(qkv: Tensor, settings: Attention, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    end = FIRST_POSITION + len(qkv)
    positions = torch.arange(FIRST_POSITION, end, dtype=torch.int32, device=qkv.device)
    table = torch.arange(-(-end // BLOCK_SIZE), dtype=torch.int32, device=qkv.device)
    angles = _noise(qkv.device, len(qkv), settings.head_dim // 2)
    rows = Rows(positions, positions.new_tensor([0, len(qkv)]), table[None], angles.cos(), angles.sin(), len(qkv))
    cache = reference.new_cache(len(table), 1, settings.num_kv_heads, settings.head_dim, dtype, qkv.device)
    cache.copy_(_noise(qkv.device, *cache.shape))
    return attention.attend(qkv, settings, rows, cache.clone()), reference.attend(qkv, settings, rows, cache)


def _norm(x: Tensor) -> Norm:
    return Norm(1 + _noise(x.device, x.shape[1]) / 4, 1e-6)


def _noise(device: torch.device, *shape: int) -> Tensor:
    """From a generator of its own, which leaves the application's random numbers alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
