"""From the launch of a process to a whole call, with a model and tools that were used before."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import cgen
from bench.harness import command, new_process
from bench.peers import llama_cpp
from cgen.bench.machine import caption

TOOLS = Path(__file__).parents[1] / "docs" / "weather.json"
CITIES = ("Shanghai", "Lisbon", "Nairobi", "Quito", "Oslo")
MAX_TOKENS = 64


def request_for(index: int) -> dict[str, Any]:
    """Neighbours differ, so that only their tools can come from a cache."""
    messages = [{"role": "user", "content": f"Is it raining in {CITIES[index % len(CITIES)]}?"}]
    return {"messages": messages, "tools": json.loads(TOOLS.read_bytes()), "temperature": 0, "max_tokens": MAX_TOKENS}


def time_torch() -> float:
    start = time.time()
    script = "import time, torch; print(time.time())"  # its exit is not counted, as cgen's is not
    return float(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout) - start


def time_llama(options: argparse.Namespace, token_ids: list[int]) -> float:
    start = time.perf_counter()
    with command.llama_server(options, len(token_ids) + MAX_TOKENS) as url:
        assert url
        llama_cpp.complete(url, token_ids, n_predict=MAX_TOKENS)
        return time.perf_counter() - start


def measure(options: argparse.Namespace) -> dict[str, list[float]]:
    """Seconds in each round."""

    def launch(index: int, is_cached: bool = True) -> float:
        (run,) = new_process.run(options.model, options.threads, [request_for(index)], is_cached)
        return run["launch_to_reply_seconds"]

    seconds: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CGEN_CACHE_DIR"] = scratch
        launch(0, is_cached=False)  # this one may download and compile
        seconds["cgen, with the cache off"] = [launch(0, is_cached=False)]
        seconds["cgen, filling the cache"] = [launch(0)]
        with cgen.Engine(options.model, threads=options.threads) as engine:
            engine.generate(**request_for(0))
            for index in range(1, options.rounds + 1):
                request = request_for(index)
                figures = {"cgen": launch(index), "Importing torch": time_torch()}
                figures["Answering warm"] = engine.generate(**request, cache_scope=str(index)).stats.total_seconds
                figures["cgen, less those two"] = (
                    figures["cgen"] - figures["Importing torch"] - figures["Answering warm"]
                )
                if options.llama_server:
                    figures["llama.cpp"] = time_llama(options, engine.render(**request).token_ids)
                for name, figure in figures.items():
                    seconds.setdefault(name, []).append(figure)
    return seconds


def main() -> None:
    parser = command.parser("launch", __doc__)
    parser.add_argument("--rounds", type=command.positive, default=5)
    options = parser.parse_args()
    with command.plain_errors():
        setting, seconds = command.setting(options), measure(options)
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "launch.json").write_text(json.dumps({"setting": setting, "seconds": seconds}, indent=2))
    print(f"{caption(setting)}\n\n| From launch to a call | Median, s | Range |\n|---|---|---|")
    for name, figures in seconds.items():
        print(f"| {name} | {statistics.median(figures):.2f} | {min(figures):.2f} to {max(figures):.2f} |")


if __name__ == "__main__":
    main()
