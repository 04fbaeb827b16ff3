"""The GPU benchmark: the shapes of Llama-3.1-8B, a hybrid and a mixture. It needs no network and no model."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from bench.data.shapes import SHAPES, RandomCheckpoint, bytes_per_pass
from bench.gpu import matmul, random_llama, step
from cgen.core.blocks import num_blocks_for
from cgen.core.limits import Limits
from cgen.model import Runner
from cgen.model.fused.decoder import Decoder
from cgen.model.load import load_runner, padded_runner
from cgen_grammars import Vocabulary
from cgen_kernels import cuda
from cgen_kernels.types import BLOCK_SIZE

FOLDER = Path(__file__).parents[1]
RESULTS = FOLDER / "results" / "gpu.json"
TIME_LIMIT = 570  # seconds; the peers get what our own measurements leave
METHOD = (
    "Weights are random. Tool calls are a replay: the pass widths of real replies, recorded on the CPU, with a real "
    "mask over a made-up vocabulary at each choice. It leaves out prompts, guessing drafts and parsing. "
    "transformers runs bf16 weights, greedily."
)


class Effort(NamedTuple):
    long_prompt: int
    short_prompt: int
    num_tokens: int
    row_counts: tuple[int, ...]
    copy_bytes: int
    repeats: int
    runs: int
    max_passes: int | None
    client_counts: tuple[int, ...]  # beside one
    other_shapes: tuple[str, ...]


EFFORTS = {
    "8b": Effort(1000, 128, 128, (1, 16, 1000), 2**31, 20, 5, None, (8, 64), ("Qwen3.5-9B", "Qwen3-30B-A3B")),
    "tiny": Effort(5, 3, 3, (1,), 2**16, 1, 1, 2, (), ()),
}


def measure(shape: str, device: torch.device) -> Iterator[dict[str, Any]]:
    """The results in parts, so that a late failure does not lose the early ones."""
    config, effort = random_llama.config(shape), EFFORTS[shape]
    bandwidth = matmul.bandwidth(device, effort.copy_bytes, effort.repeats)
    decoder = random_llama.decoder(config, device)
    cache = random_llama.cache(decoder, num_blocks_for(step.CONTEXT))
    runner = padded_runner(decoder, cuda, cache, 1, step.CONTEXT)
    vocabulary = random_llama.vocabulary(config.vocab_size)

    mean_context = effort.short_prompt + effort.num_tokens // 2
    bytes_read = _weight_bytes(decoder) + cache.pages[0].nbytes // BLOCK_SIZE * mean_context
    recording = step.recording()
    replies = [{"passes": reply["passes"][: effort.max_passes]} for reply in recording["replies"][: effort.max_passes]]
    yield {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "Triton's interpreter",
        "shape": shape,
        "versions": {"torch": torch.__version__, "triton": triton.__version__},
        "method": METHOD,
        "recorded_with": recording["model"],
        "bandwidth_bytes_per_second": bandwidth,
        **_decoding(runner, vocabulary, effort, bytes_read / bandwidth),
    }
    rates = {1: step.replay(runner, vocabulary, replies)}
    yield {"tool_call_tokens_per_second": rates[1].tokens_per_second}
    yield {"matmuls": matmul.compare(decoder, effort.row_counts, effort.repeats)}
    for count in effort.client_counts:
        cache = random_llama.cache(decoder, count * num_blocks_for(step.CONTEXT))
        rates[count] = step.replay(padded_runner(decoder, cuda, cache, count, step.CONTEXT), vocabulary, replies, count)
    yield {"clients": {count: each._asdict() for count, each in rates.items()}}
    del decoder, runner, cache
    for name in effort.other_shapes:
        yield {name: measure_shape(name, device, effort, bandwidth)}


def measure_shape(name: str, device: torch.device, effort: Effort, bandwidth: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = RandomCheckpoint(Path(folder), SHAPES[name], str(device))
        runner = load_runner(checkpoint, str(device), True, Limits(max_batch=1, max_context=step.CONTEXT))
        bytes_read = bytes_per_pass(checkpoint, effort.short_prompt + effort.num_tokens // 2)
    vocabulary = random_llama.vocabulary(runner.vocabulary_size)
    return {"path": runner.route.path} | _decoding(runner, vocabulary, effort, bytes_read / bandwidth)


def _decoding(runner: Runner, vocabulary: Vocabulary, effort: Effort, least_seconds: float) -> dict[str, float]:
    prompt_seconds, _ = step.median_decode(runner, vocabulary, effort.long_prompt, 2, effort.runs)
    _, token_seconds = step.median_decode(runner, vocabulary, effort.short_prompt, effort.num_tokens, effort.runs)
    return {
        "bandwidth_share": least_seconds / token_seconds,
        "plain_tokens_per_second": 1 / token_seconds,
        "prompt_tokens": effort.long_prompt,
        "prompt_seconds": prompt_seconds,
    }


def _weight_bytes(decoder: Decoder) -> int:
    return decoder.head.data.nbytes + sum(
        each.expand.data.nbytes + each.project.data.nbytes for each in decoder.sublayers
    )


def _peers(shape: str, device: torch.device, deadline: float) -> Iterator[dict[str, Any]]:
    torch.cuda.empty_cache()
    for mode in ["eager", "compiled"]:
        yield {f"transformers_{mode}_tokens_per_second": _peer(shape, device, mode, deadline - time.monotonic())}


def _peer(shape: str, device: torch.device, mode: str, timeout: float) -> float | str:
    """Tokens a second, or why there is no figure."""
    effort = EFFORTS[shape]
    arguments = map(str, [shape, device, effort.short_prompt, effort.num_tokens, mode])
    try:
        run = subprocess.run(
            [sys.executable, "-m", "bench.gpu.peer", *arguments],
            cwd=FOLDER.parent,
            capture_output=True,
            text=True,
            timeout=max(timeout, 1),
        )
    except subprocess.TimeoutExpired:
        return f"not finished within {timeout:.0f} s"
    return f"failed: {run.stderr[-300:]}" if run.returncode else float(run.stdout.split()[-1])


def main(arguments: list[str] | None = None) -> None:
    deadline = time.monotonic() + TIME_LIMIT
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--shape", choices=EFFORTS, default="8b")
    parser.add_argument("--out", type=Path, default=RESULTS, metavar="FILE")
    options = parser.parse_args(arguments)
    device = torch.device("cpu" if triton.knobs.runtime.interpret else "cuda")
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    if options.out.resolve() == RESULTS.resolve() and (device.type, options.shape) != ("cuda", "8b"):
        parser.error(f"only the 8b shape on a GPU may write {RESULTS.name}; give --out")

    results: dict[str, Any] = {}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for part in itertools.chain(measure(options.shape, device), _peers(options.shape, device, deadline)):
        results |= part
        options.out.write_text(json.dumps(results, indent=1) + "\n")
    print(options.out.read_text())


if __name__ == "__main__":
    main()
