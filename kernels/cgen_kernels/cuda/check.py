"""A quick comparison of the kernels with the reference, on a model's own weights and card."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cgen_kernels import reference
from cgen_kernels.cuda import attention, matmul
from cgen_kernels.cuda.pack import PANEL, unpack
from cgen_kernels.cuda.sample import encode_settings, sample
from cgen_kernels.types import BLOCK_SIZE, Attention, Matrix, Norm, Rows, Sublayer

TOLERANCE = 0.03  # finds wrong code, not rounding; the application may have let torch multiply in tf32
ROW_COUNTS = (2, 32, 64, 128, 256, 512)  # for the different tiles
FIRST_POSITION = attention.MAX_CHUNK - 1  # so that rows span two chunks
NUM_TOKENS = 256  # of the head, whose whole fp32 copy would take gigabytes


def self_check(
    sublayers: Sequence[Sublayer], norm: Norm, head: Matrix, cache: Tensor, row_counts: Sequence[int] = ROW_COUNTS
) -> str | None:
    """What the kernels get wrong, if anything. Only the layout of `cache` is used."""
    for num_rows in row_counts:
        for name, actual, expected in _comparisons(sublayers, norm, head, cache, num_rows):
            if not (error := float((actual - expected).norm())) <= TOLERANCE * float(expected.norm()):
                return f"{name} on {num_rows} rows is {error / expected.norm():.1%} from the reference"
    return None


def _comparisons(
    sublayers: Sequence[Sublayer], norm: Norm, head: Matrix, cache: Tensor, num_rows: int
) -> Iterator[tuple[str, Tensor, Tensor]]:
    for sublayer in sublayers:
        for matrix, own_norm in [(sublayer.expand, sublayer.norm), (sublayer.project, None)]:
            x = _noise(cache.device, num_rows, matrix.num_inputs)
            residual = None if own_norm else x.new_zeros(num_rows, matrix.num_outputs)
            expected = reference.linear(x, unpack(matrix), norm=own_norm)
            yield "a linear layer", matmul.linear(x, matrix, norm=own_norm, residual=residual), expected
        if sublayer.attention:
            qkv = _noise(cache.device, num_rows, sublayer.expand.num_outputs)
            yield "attention", *_attend_twice(qkv, sublayer.attention, cache)
    x = _noise(cache.device, 2, head.num_inputs)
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


def _attend_twice(qkv: Tensor, settings: Attention, like: Tensor) -> tuple[Tensor, Tensor]:
    end = FIRST_POSITION + len(qkv)
    positions = torch.arange(FIRST_POSITION, end, dtype=torch.int32, device=qkv.device)
    table = torch.arange(-(-end // BLOCK_SIZE), dtype=torch.int32, device=qkv.device)
    angles = _noise(qkv.device, len(qkv), settings.head_dim // 2)
    rows = Rows(positions, positions.new_tensor([0, len(qkv)]), table[None], angles.cos(), angles.sin(), len(qkv))
    cache = like.new_zeros(len(table), *like.shape[1:])
    layer = cache[:, settings.layer]
    layer.copy_(_noise(qkv.device, *layer.shape))
    return attention.attend(qkv, settings, rows, cache.clone()), reference.attend(qkv, settings, rows, cache)


def _noise(device: torch.device, *shape: int) -> Tensor:
    """From a generator of its own, which leaves the application's random numbers alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
