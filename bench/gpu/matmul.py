"""The card's bandwidth, and each matmul beside torch's FP8 and bf16 ones."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from cgen.model.fused.decoder import Decoder
from cgen_kernels import cuda, reference
from cgen_kernels.cuda import card
from cgen_kernels.cuda.graphs import Graphs
from cgen_kernels.types import Matrix

NUM_LAYERS = 8  # their weights take turns, so that none stays in the card's cache


def seconds(function: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The median time of a function as a CUDA graph, which leaves Python out."""
    replay, times = Graphs(device).capture(function), []
    wait = torch.get_device_module(device).synchronize
    for _ in range(3):
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            replay()
        wait()
        times.append((time.perf_counter() - start) / repeats)
    return statistics.median(times)


def bandwidth(device: torch.device, num_bytes: int, repeats: int) -> float:
    """Bytes read and written in a second by a large copy. In a graph, `copy_` is a fifth slower than this kernel."""
    source = torch.rand(num_bytes // 4, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / seconds(lambda: torch.neg(source, out=target), device, repeats)


def compare(decoder: Decoder, row_counts: tuple[int, ...], repeats: int) -> list[dict[str, Any]]:
    matrices = [matrix for each in decoder.sublayers[: 2 * NUM_LAYERS] for matrix in (each.expand, each.project)]
    return [
        {"matmul": name, "rows": num_rows, **_measure(matrices[place::4], num_rows, repeats)}
        for place, name in enumerate(["qkv", "output", "gate_up", "down"])
        for num_rows in row_counts
    ]


def _measure(matrices: list[Matrix], num_rows: int, repeats: int) -> dict[str, float]:
    """Our time includes quantizing the input and any gating. torch is handed its input ready, and does not gate."""
    device = matrices[0].data.device
    x = torch.randn(num_rows, matrices[0].num_inputs, device=device)
    (codes, scales), rounded = reference.quantize(x), x.bfloat16()
    plain = [cuda.unpack(matrix) for matrix in matrices]
    wide = [matrix.data.bfloat16() for matrix in plain]
    scaled = [(matrix.data.T, scales[:, None], matrix.scale[None]) for matrix in plain if matrix.scale is not None]
    sides: dict[str, Callable[[], object]] = {
        "cgen_us": lambda: [cuda.linear(x, matrix) for matrix in matrices],
        "bf16_us": lambda: [rounded @ weight.T for weight in wide],
    }
    if card.capability(device) >= card.ADA:
        sides["scaled_mm_us"] = lambda: [torch._scaled_mm(codes, *each, out_dtype=torch.bfloat16) for each in scaled]
    expected = reference.linear(x, plain[0])
    error = float((cuda.linear(x, matrices[0]) - expected).norm() / expected.norm())
    times = {name: round(1e6 * seconds(side, device, repeats) / len(matrices), 1) for name, side in sides.items()}
    return times | {"error": error}
