"""Time the CPU matmul of each FP8 scheme side by side, on weights larger than the cache."""

import argparse
import time
from collections import defaultdict

import joblib
import torch

from bench.harness import command
from cgen.bench.report import tables
from cgen_kernels import cpu, reference
from cgen_kernels.types import GROUP_SIZE, Matrix

ROWS = (1, 4, 12, 128)


def pack_each(num_channels: int, num_inputs: int, count: int) -> dict[str, list[Matrix]]:
    """`count` copies of one random matrix in each scheme."""
    codes, scale = reference.quantize(torch.randn(num_channels, num_inputs))
    grouped = scale[:, None].repeat(1, -(-num_inputs // GROUP_SIZE))
    schemes = {"Per channel": (scale, None), "Static": (scale, 0.01), "Blocks": (grouped, None)}
    return {
        name: [cpu.pack(codes, scales, input_scale=fixed) for _ in range(count)]
        for name, (scales, fixed) in schemes.items()
    }


def measure(schemes: dict[str, list[Matrix]], x: torch.Tensor, repeats: int) -> dict[str, float]:
    """The best seconds for one product. The schemes take turns, so that a busy spell hits them alike."""
    seconds = defaultdict(list)
    for _ in range(1 + repeats):  # the first round may compile
        for name, matrices in schemes.items():
            start = time.perf_counter()
            for matrix in matrices:
                cpu.linear(x, matrix)
            seconds[name].append((time.perf_counter() - start) / len(matrices))
    return {name: min(each) for name, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.schemes", description=__doc__)
    parser.add_argument("--threads", type=command.positive, default=joblib.cpu_count(only_physical_cores=True))
    parser.add_argument("--channels", type=command.positive, default=8192)
    parser.add_argument("--inputs", type=command.positive, default=2048)
    parser.add_argument("--megabytes", type=command.positive, default=512, help="of weights for each scheme")
    parser.add_argument("--repeats", type=command.positive, default=7)
    options = parser.parse_args()
    cpu.use_threads(options.threads)
    size = options.channels * options.inputs
    schemes = pack_each(options.channels, options.inputs, -(-options.megabytes * 10**6 // size))
    rows = []
    for num_rows in ROWS:
        best = measure(schemes, torch.randn(num_rows, options.inputs), options.repeats)
        cells = {name: f"{each * 1e3:.3f} ms, {size / each / 1e9:.1f} GB/s" for name, each in best.items()}
        rows.append({"Rows": str(num_rows)} | cells)
    title = f"{options.channels} x {options.inputs} weights on {cpu.INSTRUCTIONS}, threads: {options.threads}"
    print(tables.table(title, rows), end="")


if __name__ == "__main__":
    with command.plain_errors():
        main()
