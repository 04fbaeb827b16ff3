"""One Llama-shaped model on the fused, packed and stock paths, and a mixture's time against the experts it uses."""

import argparse
import contextlib
import functools
import tempfile
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any, get_args
from unittest import mock

import torch
from tqdm import tqdm, trange
from transformers import AutoConfig, AutoModelForCausalLM

import cgen
from bench.data import workload
from bench.harness import command
from bench.harness.sides import Prompts
from bench.speed import PROSE, chat, decoding_rate
from cgen.bench.machine import caption
from cgen.bench.report import tables
from cgen.bench.sides import Cgen, Outcome, Sampling, warm_up
from cgen.checkpoint import Checkpoint
from cgen.model import load_runner
from cgen.model.runner import Path

PATHS: tuple[Path, ...] = get_args(Path)
NUM_LAYERS, NUM_EXPERTS, EXPERTS_USED = 4, 32, (1, 2, 4, 8, 16, 32)
Table = list[dict[str, Any]]


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = command.parser("general", __doc__)
    add, positive = parser.add_argument, command.positive
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--device", default="cpu")
    add("--rounds", type=positive, default=3, help="of decoding (default 3)")
    add("--output-tokens", type=positive, default=24, help="in a decoded reply (default 24)")
    add("--requests", type=positive, default=12, help="tool calls, from BFCL (default 12)")
    add("--expert-width", type=positive, default=1024, help="an expert is three squares of this side (default 1024)")
    options = parser.parse_args(arguments)
    if options.output_tokens < 2:
        parser.error("--output-tokens: decoding starts with the second token")
    return options


@contextlib.contextmanager
def loaded(options: argparse.Namespace, model: str, path: Path, speculate: bool) -> Iterator[Cgen]:
    """Keep to one at a time: with more OpenMP threads than cores, they sleep between kernels."""
    settings = {"device": options.device, "threads": options.threads, "max_batch": 1, "max_context": 2048}
    with mock.patch("cgen.engine.load_runner", functools.partial(load_runner, fastest=path)):
        engine = cgen.Engine(model, speculate=speculate, disk_prefixes="none", **settings)
    with engine:
        if engine.path != path:
            raise command.BenchError(f"{model} does not run on the {path} path")
        warm_up(side := Cgen(engine))
        yield side


def decoding_ms(options: argparse.Namespace, model: str, path: Path) -> float:
    """The fastest of some replies, which other work on the machine disturbed least."""
    with loaded(options, model, path, speculate=False) as side:
        no_stop, sampling = dict.fromkeys(Prompts(side.engine).stop_ids, -100), Sampling(options.output_tokens)
        return 1000 / max(decoding_rate(side.answer(chat(text), sampling, logit_bias=no_stop)) for text in PROSE)


def decode(options: argparse.Namespace) -> tuple[str, Table]:
    rounds = [[decoding_ms(options, options.model, path) for path in PATHS] for _ in trange(options.rounds)]
    rows = []
    for index, path in enumerate(PATHS):
        times, shares = [each[index] for each in rounds], [100 * each[0] / each[index] for each in rounds]
        rows.append({"Path": path, "ms a token": _spread(times), "Speed, % of fused": _spread(shares)})
    return "Plain decoding: the median of the rounds, and their range", rows


def _spread(values: list[float]) -> str:
    return f"{median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def answers(options: argparse.Namespace, path: Path) -> Iterator[Outcome]:
    with loaded(options, options.model, path, speculate=True) as side:
        for task in tqdm(workload.from_bfcl(workload.CALL_SPLITS)[: options.requests], desc=path):
            side.cache_tools(task, Sampling(1))
            yield side.answer(task, Sampling(200))


def calls(options: argparse.Namespace) -> tuple[str, Table]:
    rounds = list(zip(*[list(answers(options, path)) for path in PATHS], strict=True))
    # The paths round differently, and so may write replies of different lengths.
    return "Tool calls, after a request with the same tools", [
        {
            "Path": path,
            "Median s": round(median(each[index].seconds for each in rounds), 3),
            "Same text as fused": f"{sum(each[index].text == each[0].text for each in rounds)} of {len(rounds)}",
            "Speed, median % of fused": round(median(100 * each[0].seconds / each[index].seconds for each in rounds)),
        }
        for index, path in enumerate(PATHS)
    ]


def mixture(options: argparse.Namespace) -> tuple[str, Table]:
    with tempfile.TemporaryDirectory() as folder:
        return _mixture(options, folder)


def _mixture(options: argparse.Namespace, folder: str) -> tuple[str, Table]:
    tokenizer, width = Checkpoint(options.model).load_tokenizer(), options.expert_width
    sizes = {"hidden_size": width, "moe_intermediate_size": width, "num_hidden_layers": NUM_LAYERS, "head_dim": 64}
    sizes |= {"num_experts": NUM_EXPERTS, "num_attention_heads": 8, "vocab_size": len(tokenizer)}
    config = AutoConfig.for_model("qwen3_moe", **sizes, eos_token_id=tokenizer.eos_token_id)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    rows = []
    for count in EXPERTS_USED:
        config.num_experts_per_tok, config.dtype = count, torch.bfloat16
        config.save_pretrained(folder)
        time = decoding_ms(options, folder, "packed")
        megabytes = count * NUM_LAYERS * 3 * width**2 / 1e6
        rows.append({"Experts used": count, "Their weights, MB": round(megabytes, 1), "ms a token": round(time, 2)})
    return f"A random Qwen3-MoE with {NUM_EXPERTS} experts in each of {NUM_LAYERS} layers", rows


PARTS = {"decode": decode, "calls": calls, "mixture": mixture}


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    setting = command.setting(options) | {"device": options.device}
    results: dict[str, Table] = {}
    for part in options.parts:
        with command.plain_errors():
            title, results[title] = PARTS[part](options)
        markdown = f"{caption(setting)}, device: {options.device}.\n\n"
        markdown += "".join(tables.table(*entry) for entry in results.items())
        tables.save(options.out, "general", {"setting": setting, "tables": results}, markdown)
    print(markdown, end="")


if __name__ == "__main__":
    main()
