"""A quick comparison of the kernels with the reference, on a model's own weights and card."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cgen_kernels import reference
from cgen_kernels.cuda import attention, matmul, recurrence
from cgen_kernels.cuda.pack import PANEL, unpack
from cgen_kernels.cuda.sample import encode_settings, sample
from cgen_kernels.types import BLOCK_SIZE, MAX_UNSURE, Attention, Matrix, Norm, Recurrence, Rows, Seats

TOLERANCE = 0.03  # finds wrong code, not rounding; the application may have let torch multiply in tf32
ROW_COUNTS = (2, 32, 64, 128, 256, 512)  # for the different tiles
FIRST_POSITION = attention.MAX_CHUNK - 1  # so that rows span two chunks
NUM_TOKENS = 256  # of the head, whose whole fp32 copy would take gigabytes


def self_check(
    linears: Sequence[Matrix], mixers: Sequence[Attention | Recurrence], head: Matrix, dtype: torch.dtype
) -> str | None:
    """What the kernels get wrong on these layers, with a KV cache of `dtype`, if anything."""
    for num_rows in ROW_COUNTS:
        for name, actual, expected in _comparisons(linears, mixers, head, dtype, num_rows):
            if not (error := float((actual - expected).norm())) <= TOLERANCE * float(expected.norm()):
                return f"{name} on {num_rows} rows is {error / expected.norm():.1%} from the reference"
    return None


def _comparisons(
    linears: Sequence[Matrix], mixers: Sequence[Attention | Recurrence], head: Matrix, dtype: torch.dtype, num_rows: int
) -> Iterator[tuple[str, Tensor, Tensor]]:
    device = head.data.device
    for index, matrix in enumerate(linears):  # in turns, as the first and the last layer of a sublayer
        x = _noise(device, num_rows, matrix.num_inputs)
        norm, residual = (None, x.new_zeros(num_rows, matrix.num_outputs)) if index % 2 else (_norm(x), None)
        expected = reference.linear(x, unpack(matrix), norm=norm)
        yield "a linear layer", matmul.linear(x, matrix, norm=norm, residual=residual), expected
    for mixer in mixers:
        x = _noise(device, num_rows, mixer.num_inputs)
        if isinstance(mixer, Attention):
            yield "attention", *_attend_twice(x, replace(mixer, start=0, table=0), dtype)
        elif num_rows == ROW_COUNTS[0]:  # any number takes the same code
            yield "a recurrent layer", *_recur_twice(x, replace(mixer, layer=0))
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
    angles = _noise(qkv.device, len(qkv), max(1, settings.used_angles.stop))
    rows = Rows(positions, positions.new_tensor([0, len(qkv)]), table[None, None], angles.cos(), angles.sin(), len(qkv))
    cache = reference.new_cache(len(table), reference.cache_size(settings), dtype, qkv.device)
    cache.copy_(_noise(qkv.device, *cache.shape))
    return attention.attend(qkv, settings, rows, cache.clone()), reference.attend(qkv, settings, rows, cache)


def _recur_twice(x: Tensor, settings: Recurrence) -> tuple[Tensor, Tensor]:
    """In two passes. The second replays a row, and reads what the first has saved."""
    results = []
    for recur in (recurrence.recur, reference.recur):
        positions = torch.arange(len(x), dtype=torch.int32, device=x.device)
        stores = x.new_empty(1, 1, settings.state_size), x.new_empty(1, 1, MAX_UNSURE, settings.log_width)
        for turn in range(2):
            seats = Seats(positions.new_tensor([[0, 0, turn, len(x) - 1]]), positions * 0 - 1, *stores)
            starts = positions.new_tensor([0, len(x)])
            result = recur(
                x, settings, Rows(positions + turn * len(x), starts, starts[None, None], x, x, len(x), seats)
            )
        results.append(result)
    return results[0], results[1]


def _norm(x: Tensor) -> Norm:
    return Norm(1 + _noise(x.device, x.shape[1]) / 4, 1e-6)


def _noise(device: torch.device, *shape: int) -> Tensor:
    """From a generator of its own, which leaves the application's random numbers alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
