"""What the logits processor adds to transformers' time per token, on BFCL's requests."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoTokenizer, StoppingCriteria

import cgen
from bench.data import workload
from bench.harness import command
from bench.peers import transformers_generate
from cgen.bench.machine import caption
from cgen.bench.report import intervals, tables
from cgen.bench.workload import WARM_UP, Task


@dataclass(frozen=True)
class Measurement:
    """One batch, run with the processor and then for as many steps without. Step times leave out the prompt's pass."""

    num_steps: int
    setup_seconds: float  # prompts and grammars
    seconds_inside: float
    seconds_with: float
    seconds_without: float
    num_calls: int
    num_cut_off: int
    num_errors: int


class Stopwatch(StoppingCriteria):
    """Notes the end of each step, and the time of each call of the processor."""

    def __init__(self, processor: Any = None) -> None:
        self.processor = processor
        self.step_ends: list[float] = []
        self.inside: list[float] = []

    def __call__(self, token_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        self.step_ends.append(_now())
        return token_ids.new_zeros(len(token_ids), dtype=torch.bool)

    def process(self, token_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        start = _now()
        scores = self.processor(token_ids, scores)
        self.inside.append(_now() - start)
        return scores

    @property
    def seconds(self) -> float:
        return self.step_ends[-1] - self.step_ends[0]


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def measure(guide: cgen.Guide, tasks: list[Task], tool_choice: str, max_tokens: int) -> Measurement:
    start = _now()
    processor = guide.batch(
        {"messages": task.messages, "tools": task.tools, "tool_choice": tool_choice} for task in tasks
    )
    setup_seconds = _now() - start
    masked, free = Stopwatch(processor), Stopwatch()
    settings = processor.inputs | {"do_sample": False, "pad_token_id": guide.pad_id}
    output = guide.model.generate(
        **settings, logits_processor=[masked.process], stopping_criteria=[masked], max_new_tokens=max_tokens
    )
    num_tokens = len(masked.step_ends)
    guide.model.generate(**settings, stopping_criteria=[free], max_new_tokens=num_tokens, eos_token_id=None)
    completions = processor.parse(output)
    return Measurement(
        num_steps=num_tokens - 1,
        setup_seconds=setup_seconds,
        seconds_inside=sum(masked.inside[1:]),
        seconds_with=masked.seconds,
        seconds_without=free.seconds,
        num_calls=sum(len(completion.tool_calls) for completion in completions),
        num_cut_off=sum(completion.finish_reason == "length" for completion in completions),
        num_errors=sum(len(completion.errors) for completion in completions),
    )


def row(tool_choice: str, batch_size: int, runs: list[Measurement]) -> dict[str, Any]:
    inside, masked, free = zip(*((r.seconds_inside, r.seconds_with, r.seconds_without) for r in runs), strict=True)
    num_steps = max(1, sum(run.num_steps for run in runs))
    return {
        "tool_choice": tool_choice,
        "Batch": batch_size,
        "Step without, ms": f"{1e3 * sum(free) / num_steps:.1f}",
        "In the processor, ms": f"{1e3 * sum(inside) / num_steps:.2f}",
        "Its share": tables.cell(intervals.ratio(inside, free), ".1%"),
        "With over without": tables.cell(intervals.ratio(masked, free), ".3f"),
        "Set-up, ms a batch": f"{1e3 * sum(run.setup_seconds for run in runs) / len(runs):.0f}",
        "Valid calls": sum(run.num_calls for run in runs),
        "Cut off": sum(run.num_cut_off for run in runs),
        "Errors": sum(run.num_errors for run in runs),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = command.parser("processor", __doc__)
    parser.add_argument("--count", type=command.positive, default=4, help="batches for each row of the table")
    parser.add_argument("--batch-sizes", type=command.positive, nargs="+", default=[1, 4])
    parser.add_argument("--max-tokens", type=command.positive, default=96)
    options = parser.parse_args(arguments)
    with command.plain_errors():
        model = transformers_generate.load(options.model, options.threads)
        guide = cgen.Guide(model, AutoTokenizer.from_pretrained(options.model))
        measure(guide, [WARM_UP], "required", 4)
        tasks = workload.from_bfcl(workload.CALL_SPLITS)
        if options.count * max(options.batch_sizes) > len(tasks):
            raise command.BenchError(f"--count times the largest batch size must not pass {len(tasks)} requests")
        rows, results = [], {}
        for tool_choice in ("auto", "required"):
            for size in options.batch_sizes:
                batches = [tasks[start : start + size] for start in range(0, options.count * size, size)]
                runs = [measure(guide, batch, tool_choice, options.max_tokens) for batch in batches]
                results[f"{tool_choice} {size}"] = runs
                rows.append(row(tool_choice, size, runs))
        setting = command.setting(options) | {"device": str(model.device)}
        markdown = tables.table(f"The logits processor: {caption(setting)}, on {model.device}", rows)
        tables.save(options.out, "processor", {"setting": setting, "runs": results}, markdown)
        print(markdown)


if __name__ == "__main__":
    main()
