"""Hybrids and other fused families on the CPU: against the memory limit, llama.cpp and a Llama of the same bytes."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from bench.data.shapes import SHAPES, RandomCheckpoint, bytes_per_pass, llama_like
from bench.gpu import random_llama, step
from bench.harness import command
from bench.harness.memory_limit import ReadLimit
from cgen.bench.machine import caption
from cgen.bench.report import tables
from cgen.checkpoint import Checkpoint
from cgen.core.limits import Limits
from cgen.model import Runner, load_runner

SHORT_PROMPT = 16


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = command.parser("hybrids", __doc__)
    add, positive = parser.add_argument, command.positive
    add("--shapes", nargs="+", default=list(SHAPES)[:2], help=f"real models, or random ones: {', '.join(SHAPES)}")
    add("--rounds", type=positive, default=3, help="figures are their medians (default 3)")
    add("--output-tokens", type=positive, default=24)
    add("--prompt-tokens", type=positive, default=512)
    add("--replies", type=positive, default=6, help="recorded calls to replay (default 6)")
    add("--buffer-mb", type=positive, default=1024, help="read to find the memory limit (default 1024)")
    add("--llama-bench", type=Path, metavar="PATH", help="a native build of llama-bench")
    add("--llama-convert", type=Path, metavar="PATH", help="llama.cpp's convert_hf_to_gguf.py, for a missing GGUF")
    add("--gguf-folder", type=Path, default=command.RUNS, metavar="FOLDER", help="keeps each shape's GGUF")
    options = parser.parse_args(arguments)
    if options.output_tokens < 2:
        parser.error("--output-tokens: decoding starts with the second token")
    return options


def measure(options: argparse.Namespace, name: str, folder: Path) -> dict[str, Any]:
    """Speed drifts, so each ratio is taken within a round."""
    is_shape = name in SHAPES
    checkpoint = RandomCheckpoint(folder / "own", SHAPES[name]) if is_shape else Checkpoint(name)
    runners = [
        _load(options, each) for each in (checkpoint, RandomCheckpoint(folder / "llama", llama_like(checkpoint)))
    ]
    vocabulary = random_llama.vocabulary(checkpoint.config.vocab_size)
    replies, limit = step.recording()["replies"][: options.replies], ReadLimit(options.buffer_mb << 20, options.threads)
    read = bytes_per_pass(checkpoint, SHORT_PROMPT + options.output_tokens / 2)
    rates: dict[str, Callable[[Runner], float]] = {
        "Decoding": lambda runner: 1 / step.decode(runner, vocabulary, SHORT_PROMPT, options.output_tokens)[1],
        "Prompt": lambda runner: options.prompt_tokens / step.decode(runner, vocabulary, options.prompt_tokens, 2)[0],
        "Replayed calls": lambda runner: step.replay(runner, vocabulary, replies).tokens_per_second,
    }

    def one_round() -> dict[str, float]:
        figures = {"Memory limit, GB/s": (best := limit.measure()) / 1e9}
        for part, rate in rates.items():
            own, llamas = map(rate, runners)
            figures |= {f"{part}, tokens/s": own, f"{part}, % of a Llama": 100 * own / llamas}
        figures["Decoding, % of the limit"] = 100 * read * figures["Decoding, tokens/s"] / best
        if options.llama_bench and is_shape:
            theirs = _llama_cpp(options, checkpoint, options.gguf_folder / f"{name}.gguf")
            for part, their_rate in zip(("Prompt", "Decoding"), theirs, strict=True):
                figures[f"{part}, times llama.cpp"] = figures[f"{part}, tokens/s"] / their_rate
        return figures

    rounds = [one_round() for _ in range(options.rounds)]
    return {"Model": name} | {key: round(statistics.median(each[key] for each in rounds), 2) for key in rounds[0]}


def _load(options: argparse.Namespace, checkpoint: Checkpoint) -> Runner:
    runner = load_runner(
        checkpoint, "cpu", True, Limits(threads=options.threads, max_batch=1, max_context=step.CONTEXT)
    )
    runner.use_threads(options.threads)
    return runner


def _llama_cpp(options: argparse.Namespace, checkpoint: Checkpoint, gguf: Path) -> list[float]:
    """Tokens a second in its prompt and its decoding, on the same weights at Q8_0."""
    if not gguf.exists():
        if not options.llama_convert:
            raise command.BenchError(f"{gguf} is missing; give --llama-convert")
        gguf.parent.mkdir(parents=True, exist_ok=True)
        config, folder = checkpoint.config, checkpoint.folder
        config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
        config.save_pretrained(folder)
        save_file({name: checkpoint.read(name) for name in checkpoint.tensors}, folder / "model.safetensors")
        Checkpoint(options.model).load_tokenizer().save_pretrained(folder)  # the converter wants one that it knows
        flags = ["--no-mtp"] * (config.model_type == "qwen3_5_text")  # its converter would look for extra layers
        _run(sys.executable, options.llama_convert, folder, *flags, "--outtype", "q8_0", "--outfile", gguf)
    sizes = "-p", options.prompt_tokens, "-n", options.output_tokens, "-r", 1, "-t", options.threads
    report = _run(options.llama_bench, "-m", gguf, *sizes, "-o", "json", *options.llama_args)
    return [test["avg_ts"] for test in json.loads(report)]


def _run(*arguments: object) -> str:
    result = subprocess.run(list(map(str, arguments)), capture_output=True, text=True)
    if result.returncode:
        raise command.BenchError(f"{arguments[0]} failed:\n{result.stderr[-1000:]}")
    return result.stdout


def main(arguments: Sequence[str] | None = None) -> None:
    options, rows = parse(arguments), []
    os.environ["CGEN_CACHE_BYTES"] = "0"  # random weights must not push real ones out
    setting = command.setting(options) | {"model": "Each model"}
    for shape in options.shapes:
        with command.plain_errors(), tempfile.TemporaryDirectory() as folder:
            rows.append(measure(options, shape, Path(folder)))
        markdown = f"{caption(setting)}.\n\n{tables.table('Hybrids', rows)}"
        tables.save(options.out, "hybrids", {"setting": setting, "rows": rows}, markdown)
    print(markdown, end="")


if __name__ == "__main__":
    main()
