"""One Llama-shaped model on the fused, packed and stock paths, and a mixture's time against the experts it uses."""

import argparse
import contextlib
import functools
import tempfile
from collections.abc import Sequence
from statistics import median
from typing import Any, get_args
from unittest import mock

import torch
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM

import cgen
from bench import command, tables, workload
from bench.sides import Cgen, Prompts, Sampling, warm_up
from bench.speed import PROSE, chat, decoding_rate
from cgen.model import Checkpoint, load_runner
from cgen.model.runner import Path

PATHS: tuple[Path, ...] = get_args(Path)
NUM_LAYERS, NUM_EXPERTS, EXPERTS_USED = 4, 32, (1, 2, 4, 8, 16, 32)
Table = list[dict[str, Any]]


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = command.parser("general", __doc__)
    add, positive = parser.add_argument, command.positive
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--device", default="cpu")
    add("--rounds", type=positive, default=5, help="of decoding (default 5)")
    add("--output-tokens", type=positive, default=48, help="in a round of decoding (default 48)")
    add("--requests", type=positive, default=12, help="tool calls, from BFCL (default 12)")
    add("--expert-width", type=positive, default=1024, help="an expert is three squares of this side (default 1024)")
    options = parser.parse_args(arguments)
    if options.output_tokens < 2:
        parser.error("--output-tokens: decoding starts with the second token")
    return options


def load(options: argparse.Namespace, model: str, path: Path, **settings: Any) -> Cgen:
    with mock.patch("cgen.engine.load_runner", functools.partial(load_runner, fastest=path)):
        engine = cgen.Engine(model, device=options.device, threads=options.threads, max_batch=1, **settings)
    if engine.path != path:
        raise command.BenchError(f"{model} does not run on the {path} path")
    warm_up(side := Cgen(engine))
    return side


def decoding_ms(options: argparse.Namespace, sides: Sequence[Cgen]) -> list[list[float]]:
    """For each round and side. The sides take turns, so that a busy moment costs them alike."""
    no_stop = dict.fromkeys(Prompts(sides[0].engine).stop_ids, -100)
    tasks = [chat(PROSE[number % len(PROSE)]) for number in range(options.rounds)]
    rounds = [
        [decoding_rate(side.answer(task, Sampling(options.output_tokens), logit_bias=no_stop)) for side in sides]
        for task in tqdm(tasks, desc="Decoding")
    ]
    return [[1000 / rate for rate in rates] for rates in rounds]


def each_path(options: argparse.Namespace, stack: contextlib.ExitStack, speculate: bool) -> list[Cgen]:
    sides = [load(options, options.model, path, speculate=speculate, max_context=2048) for path in PATHS]
    for side in sides:
        stack.enter_context(side.engine)
    return sides


def decode(options: argparse.Namespace, stack: contextlib.ExitStack) -> tuple[str, Table]:
    rounds, rows = decoding_ms(options, each_path(options, stack, speculate=False)), []
    for index, path in enumerate(PATHS):
        times, shares = [each[index] for each in rounds], [100 * each[0] / each[index] for each in rounds]
        rows.append({"Path": path, "ms a token": _spread(times), "Speed, % of fused": _spread(shares)})
    return "Plain decoding: the median of the rounds, and their range", rows


def _spread(values: list[float]) -> str:
    return f"{median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def calls(options: argparse.Namespace, stack: contextlib.ExitStack) -> tuple[str, Table]:
    sides, rounds = each_path(options, stack, speculate=True), []
    for task in tqdm(workload.from_bfcl(workload.CALL_SPLITS)[: options.requests], desc="Calling"):
        for side in sides:
            side.cache_tools(task)
        rounds.append([side.answer(task, Sampling(200)) for side in sides])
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


def mixture(options: argparse.Namespace, stack: contextlib.ExitStack) -> tuple[str, Table]:
    folder, width = stack.enter_context(tempfile.TemporaryDirectory()), options.expert_width
    tokenizer = Checkpoint(options.model).load_tokenizer()
    sizes = {"hidden_size": width, "moe_intermediate_size": width, "num_hidden_layers": NUM_LAYERS, "head_dim": 64}
    sizes |= {"num_experts": NUM_EXPERTS, "num_attention_heads": 8, "vocab_size": len(tokenizer)}
    config = AutoConfig.for_model("qwen3_moe", **sizes, eos_token_id=tokenizer.eos_token_id)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    rows = []
    for count in EXPERTS_USED:
        config.num_experts_per_tok, config.dtype = count, torch.bfloat16
        config.save_pretrained(folder)
        with (side := load(options, folder, "packed", speculate=False)).engine:
            time = median(time for (time,) in decoding_ms(options, [side]))
        megabytes = count * NUM_LAYERS * 3 * width**2 / 1e6
        rows.append({"Experts used": count, "Their weights, MB": round(megabytes, 1), "ms a token": round(time, 2)})
    return f"A random Qwen3-MoE with {NUM_EXPERTS} experts in each of {NUM_LAYERS} layers", rows


PARTS = {"decode": decode, "calls": calls, "mixture": mixture}


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    setting = command.setting(options) | {"device": options.device}
    results: dict[str, Table] = {}
    for part in options.parts:
        with command.plain_errors(), contextlib.ExitStack() as stack:
            title, results[title] = PARTS[part](options, stack)
        markdown = f"{command.caption(setting)}, device: {options.device}.\n\n"
        markdown += "".join(tables.table(*entry) for entry in results.items())
        tables.save(options.out, "general", {"setting": setting, "tables": results}, markdown)
    print(markdown, end="")


if __name__ == "__main__":
    main()
