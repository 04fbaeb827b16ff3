"""Plain decoding against the memory limit, prompt reading, the cost of drafts on prose, and start-up."""

import argparse
import contextlib
import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from tqdm import trange

import cgen
from bench.data import filler, workload
from bench.data.shapes import bytes_per_pass, kv_bytes
from bench.harness import command, new_process
from bench.harness.memory_limit import ReadLimit
from bench.harness.sides import LlamaCpp, Prompts
from cgen.bench.machine import caption
from cgen.bench.report import tables
from cgen.bench.sides import Cgen, Outcome, Sampling, warm_up
from cgen.bench.workload import Task
from cgen.checkpoint import Checkpoint
from cgen.checkpoint.fp8 import stored_scheme
from cgen.quantize import quantize

PARTS = ("decode", "prompt", "drafts", "start")
PROSE = (
    "Explain how tides work.",
    "Write a short story about a night train.",
    "What should I think about before I adopt a dog?",
    "Describe how bread is made, from the field to the table.",
    "Compare life in a village with life in a city.",
)
Samples = list[dict[str, float]]  # a round's figures, by heading


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = command.parser("speed", __doc__)
    add, positive = parser.add_argument, command.positive
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--rounds", type=positive, default=5, help="of decode and drafts (default 5)")
    add("--slow-rounds", type=positive, default=3, help="of prompt and start (default 3)")
    add("--output-tokens", type=positive, default=64, help="in a round of decode and drafts (default 64)")
    add("--prompt-tokens", nargs="+", type=positive, default=[256, 2048])
    add("--buffer-mb", type=positive, default=2048, help="read to find the memory limit (default 2048)")
    add("--fp8-folder", type=Path, help="the model in FP8, written if it is missing (default: a temporary folder)")
    options = parser.parse_args(arguments)
    if options.output_tokens < 2:
        parser.error("--output-tokens: decoding starts with the second token")
    return options


def chat(question: str) -> Task:
    return Task.model_construct(id="chat", messages=[{"role": "user", "content": question}], tools=[])


def decoding_rate(outcome: Outcome) -> float:
    return (outcome.num_output_tokens - 1) / (outcome.seconds - outcome.first_token_seconds)


class Speed:
    """Each part gives its tables by title. Models load when a part first needs them."""

    def __init__(self, options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self._options, self._stack = options, stack

    def decode(self) -> dict[str, Samples]:
        options, sampling = self._options, Sampling(self._options.output_tokens)
        plain, llama, limit = self._plain, self._llama, ReadLimit(options.buffer_mb << 20, options.threads)

        def one_round(number: int) -> dict[str, float]:
            task, before = chat(PROSE[number % len(PROSE)]), limit.measure()
            ours = plain.answer(task, sampling, logit_bias=self._no_stop)
            best, rate = max(before, limit.measure()), decoding_rate(ours)
            read = rate * bytes_per_pass(self._prompts.checkpoint, ours.num_prompt_tokens + ours.num_output_tokens / 2)
            figures = {
                "Memory limit, GB/s": best / 1e9,
                "cgen, GB/s": read / 1e9,
                "cgen, % of the limit": 100 * read / best,
            }
            theirs = decoding_rate(llama.answer(task, sampling, ignore_eos=True)) if llama else None
            return figures | _rates(rate, theirs)

        return {"Plain decoding": _rounds("Decoding", options.rounds, one_round)}

    def prompt(self) -> dict[str, Samples]:
        plain, llama = self._plain, self._llama

        def one_round(num_tokens: int, number: int) -> dict[str, float]:
            task = chat(filler.text(num_tokens, lambda text: len(self._prompts.token_ids(chat(text))), str(number)))
            outcomes = [side.answer(task, Sampling(max_tokens=1)) for side in (plain, llama) if side]
            rates = [outcome.num_prompt_tokens / outcome.first_token_seconds for outcome in outcomes]
            return {"Tokens": outcomes[0].num_prompt_tokens} | _rates(*rates)

        return {
            f"Reading {size} tokens": _rounds(
                f"Reading {size}", self._options.slow_rounds, functools.partial(one_round, size)
            )
            for size in self._options.prompt_tokens
        }

    def drafts(self) -> dict[str, Samples]:
        sides, sampling = {"off": self._plain, "on": self._load(speculate=True)}, Sampling(self._options.output_tokens)

        def one_round(number: int) -> dict[str, float]:
            task = chat(PROSE[number % len(PROSE)])
            order = sorted(sides, reverse=number % 2 == 1)  # a few percent is at stake, so neither always goes first
            outcomes = {name: sides[name].answer(task, sampling) for name in order}
            on, off = outcomes["on"], outcomes["off"]
            if on.text != off.text:
                raise command.BenchError(f"drafts changed the reply to {task.messages[0]['content']!r}")
            return {
                "Drafts off, s": off.seconds,
                "Drafts on, s": on.seconds,
                "Time with drafts, % of without": 100 * on.seconds / off.seconds,
                "Tokens a pass": on.num_output_tokens / on.num_passes,
            }

        return {"Drafts on prose": _rounds("Drafts", self._options.rounds, one_round)}

    def start(self) -> dict[str, Samples]:
        options, checkpoint = self._options, Checkpoint(self._options.model)
        sources = {"FP8": options.model}
        if not stored_scheme(checkpoint):
            folder = options.fp8_folder or Path(self._stack.enter_context(tempfile.TemporaryDirectory()), "fp8")
            sources = {
                "FP8": str(folder if folder.exists() else quantize(options.model, folder)),
                "bf16": options.model,
            }
        stored = sum(file.stat().st_size for file in Checkpoint(sources["FP8"]).folder.glob("*.safetensors"))
        task = workload.from_bfcl(["simple_python"])[0]
        requests = [{"messages": task.messages, "tools": task.tools, "temperature": 0, "max_tokens": 16}]
        new_process.run(sources["FP8"], options.threads, requests)  # the first start may compile kernels

        def one_round(_: int) -> dict[str, float]:
            figures = {"FP8 checkpoint, MB": stored / 1e6}
            for name, model in sources.items():
                (run,) = new_process.run(model, options.threads, requests)
                cache = kv_bytes(checkpoint, run["num_prompt_tokens"] + run["num_output_tokens"])
                figures[f"From {name}: launch to first token, s"] = run["launch_to_first_token_seconds"]
                figures[f"From {name}: of that, imports, s"] = run["import_seconds"]
                figures[f"From {name}: peak beyond the imports, MB"] = run["peak_bytes"] / 1e6
                figures[f"From {name}: peak less KV, times the checkpoint"] = (run["peak_bytes"] - cache) / stored
            return figures

        return {"Start-up and memory": _rounds("Starting", options.slow_rounds, one_round)}

    def _load(self, speculate: bool) -> Cgen:
        options = self._options
        engine = cgen.Engine(
            options.model,
            device="cpu",
            speculate=speculate,
            prefix_cache=False,
            threads=options.threads,
            disk_prefixes="none",
        )
        side = Cgen(self._stack.enter_context(engine))
        warm_up(side)
        return side

    @functools.cached_property
    def _plain(self) -> Cgen:
        return self._load(speculate=False)

    @functools.cached_property
    def _prompts(self) -> Prompts:
        return Prompts(self._plain.engine)

    @property
    def _no_stop(self) -> dict[int, float]:
        return dict.fromkeys(self._prompts.stop_ids, -100)

    @functools.cached_property
    def _llama(self) -> LlamaCpp | None:
        context = max(self._options.prompt_tokens) + self._options.output_tokens + 256
        if not (url := self._stack.enter_context(command.llama_server(self._options, context))):
            return None
        side = LlamaCpp(url, self._prompts)
        warm_up(side)
        return side


def _rates(ours: float, theirs: float | None = None) -> dict[str, float]:
    peer = {"llama.cpp, tokens/s": theirs, "cgen over llama.cpp": ours / theirs} if theirs else {}
    return {"cgen, tokens/s": ours} | peer


def _rounds(title: str, count: int, one_round: Callable[[int], dict[str, float]]) -> Samples:
    return [one_round(number) for number in trange(count, desc=title, unit="round")]


def _table(title: str, samples: Samples) -> str:
    columns: dict[str, Any] = {"Median": median, "Lowest": min, "Highest": max}
    rows = [
        {"": name} | {heading: f"{pick([sample[name] for sample in samples]):.2f}" for heading, pick in columns.items()}
        for name in samples[0]
    ]
    return tables.table(f"{title} (rounds: {len(samples)})", rows)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    setting = command.setting(options)
    results: dict[str, Samples] = {}
    with command.plain_errors(), contextlib.ExitStack() as stack:
        speed = Speed(options, stack)
        for part in options.parts:
            results |= getattr(speed, part)()
            markdown = f"{caption(setting)}.\n\n" + "".join(_table(*entry) for entry in results.items())
            tables.save(options.out, "speed", {"setting": setting, "rounds": results}, markdown)
    print(markdown, end="")


if __name__ == "__main__":
    main()
