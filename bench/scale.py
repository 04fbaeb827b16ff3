"""Large requests beside llama.cpp, cold and cached, and how cgen's time and memory grow with the job."""

import argparse
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

import cgen
from bench.data.large_cases import CASES
from bench.harness import command, new_process
from bench.harness.sides import LlamaCpp, Prompts
from cgen.bench.machine import caption
from cgen.bench.report import summary, tables
from cgen.bench.sides import Cgen, Sampling, Side, warm_up
from cgen.bench.workload import WARM_UP, Task
from cgen.checkpoint import Checkpoint

GROWTH = 10
Row = dict[str, Any]


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = command.parser("scale", __doc__)
    add, positive = parser.add_argument, command.positive
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--tools", type=positive, default=50, help="how many (default 50)")
    add("--history", type=positive, default=4000, help="tokens (default 4000)")
    add("--argument", type=positive, default=1000, help="tokens to copy (default 1000)")
    add("--rounds", type=positive, default=1, help="each with other tools and text (default 1)")
    add("--seed", type=command.natural, default=0)
    add("--max-tokens", type=positive, default=128, help="in a reply, besides the copied argument (default 128)")
    return parser.parse_args(arguments)


def build(
    options: argparse.Namespace, tokenizer: Any, case: str, size: int, number: int
) -> tuple[list[Task], Sampling]:
    tasks = CASES[case](size, lambda text: len(tokenizer.tokenize(text)), options.seed + number)
    # A first word of its own keeps a cold prompt from sharing its start with an earlier one.
    label = {"role": "system", "content": f"{case.title()}{number}."}
    tasks = [task.model_copy(update={"messages": [label, *task.messages]}) for task in tasks]
    return tasks, Sampling(options.max_tokens + size * (case == "argument"))


def large(options: argparse.Namespace) -> Iterator[Row]:
    """The cold request is also what fills both caches, which spares a second reading of the long prompt."""
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(cgen.Engine(options.model, threads=options.threads, disk_prefixes="none"))
        prompts = Prompts(engine)
        sides: dict[str, Side] = {"cgen": Cgen(engine)}
        if url := stack.enter_context(command.llama_server(options, min(engine.max_context, 16384))):
            sides["llama.cpp"] = LlamaCpp(url, prompts, is_cached=True)
        for side in sides.values():
            warm_up(side)
        for number, case in tqdm(list(itertools.product(range(options.rounds), options.cases)), "Large cases"):
            size = getattr(options, case)
            tasks, sampling = build(options, prompts.tokenizer, case, size, number)
            for mode, task in zip(("cold", "cached"), tasks, strict=True):
                results = summary.judge(task, {name: side.answer(task, sampling) for name, side in sides.items()})
                ours = results["cgen"].outcome
                for name, result in results.items():
                    outcome, score = result.outcome, result.score
                    yield {
                        "Case": f"{case} {size}, {mode}",
                        "Side": name,
                        "Time, s": outcome.seconds,
                        "Over cgen's": outcome.seconds / ours.seconds,
                        "First token, s": outcome.first_token_seconds,
                        "Prompt tokens": outcome.num_prompt_tokens,
                        "Cached": outcome.num_cached_tokens,
                        "Output tokens": outcome.num_output_tokens,
                        "Passes": outcome.num_passes,
                        "Same text as cgen": "yes" if outcome.text == ours.text else "no",
                        "Reply": "cut off" if score.is_cut_off else _verdict(score.validates, bool(score.is_right)),
                        "text": outcome.text,
                    }


def growth(options: argparse.Namespace) -> Iterator[Row]:
    tokenizer = Checkpoint(options.model).load_tokenizer()
    for number, case in tqdm(list(itertools.product(range(options.rounds), options.cases)), "Growth"):
        runs = []
        for size in (max(1, getattr(options, case) // GROWTH), getattr(options, case)):
            (task, _), sampling = build(options, tokenizer, case, size, number)
            pairs = [(WARM_UP, Sampling(max_tokens=4)), (task, sampling)]
            requests = [{"messages": each.messages, "tools": each.tools} | vars(drawing) for each, drawing in pairs]
            before, run = new_process.run(options.model, options.threads, requests)
            runs.append(run | {"num_tokens": run["num_prompt_tokens"] + run["num_output_tokens"]})
            yield {
                "Case": f"{case} {size}",
                "Prompt tokens": run["num_prompt_tokens"],
                "Output tokens": run["num_output_tokens"],
                "Time, s": run["seconds"],
                "Peak beyond the imports, MB": run["peak_bytes"] / 1e6,
                "Added by the request, MB": (run["peak_bytes"] - before["peak_bytes"]) / 1e6,
                "Growth of tokens": runs[-1]["num_tokens"] / runs[0]["num_tokens"],
                "Growth of time": run["seconds"] / runs[0]["seconds"],
                "Growth of peak": run["peak_bytes"] / runs[0]["peak_bytes"],
            }


PARTS = {"large": large, "growth": growth}
TITLES = {"large": "Large requests", "growth": f"cgen at one and {GROWTH} times the usual size"}


def _verdict(is_valid: bool, is_right: bool) -> str:
    return "right" if is_right else "valid" if is_valid else "no valid call"


def _shown(row: Row) -> Row:
    return {key: f"{value:.2f}" if isinstance(value, float) else value for key, value in row.items() if key != "text"}


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    setting = command.setting(options)
    results: dict[str, list[Row]] = {part: [] for part in options.parts}
    with command.plain_errors():
        for part, rows in results.items():
            for row in PARTS[part](options):  # saved as they come: one row can take minutes
                rows.append(row)
                markdown = f"{caption(setting)}.\n\n"
                markdown += "".join(
                    tables.table(TITLES[name], list(map(_shown, each))) for name, each in results.items()
                )
                tables.save(options.out, "scale", {"setting": setting} | results, markdown)
    print(markdown, end="")


if __name__ == "__main__":
    main()
