"""`cgen bench`: one run beside regex-only parsing, ending in a verdict, a table and the plot."""

import argparse
import functools
import time
from pathlib import Path
from typing import Any

import rich.box
from rich.console import Console
from rich.table import Table

from cgen.bench import BenchError, machine, workload
from cgen.bench.journal import Condition
from cgen.bench.report import summary
from cgen.bench.run import Lineup, Run
from cgen.bench.sides import Sampling
from cgen.cli.tool_file import read_tools
from cgen.core.limits import Limits
from cgen.engine import Engine


def bench(options: argparse.Namespace, model: str, engine_options: dict[str, Any]) -> None:
    if options.tools and not options.requests:
        raise BenchError("--tools: the built-in requests bring their own; give --requests too")
    tools = [{"type": "function", "function": tool.declaration} for tool in read_tools(options.tools)]
    tasks = (workload.from_file(options.requests, tools) if options.requests else workload.built_in())[: options.count]
    num_threads = Limits.parse({"threads": options.threads}).num_threads
    setting = engine_options | machine.setting(model, num_threads, options.device or "auto")
    sampling = Sampling(options.max_tokens, seed=options.seed or 0, reasoning_effort=options.reasoning_effort)
    run = Run(options.out or Path(time.strftime("cgen-bench-%Y%m%d-%H%M%S")), setting, sampling)
    condition = Condition("cached" if options.cached else "cold", options.temperature or 0.0)
    with Lineup(functools.partial(Engine, model, **engine_options)) as lineup:
        run.measure(lineup, condition, tasks)
    errors = [run.journal.get(condition, task.key)["cgen"].error for task in tasks]
    if all(errors):
        raise BenchError(f"every request failed: {errors[0]}")
    (figures,) = run.report([condition], tasks).values()

    rows = summary.overview(figures)
    table = Table(*rows[0], box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(text.replace(" (", "\n(") for text in row.values()))
    print(summary.verdict(figures))
    Console().print(table)
    print(f"{machine.caption(setting)}. {condition}. Brackets hold 95% confidence intervals.")
    print(f"Plot: {run.folder / 'calls.png'}\nAll tables: {run.folder / 'calls.md'}")
