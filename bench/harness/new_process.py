"""Requests in a new process, where start-up time and peak memory can be measured."""

import json
import os
import re
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any


def run(model: str, threads: int, requests: list[dict[str, Any]], is_cached: bool = False) -> list[dict[str, Any]]:
    """Figures for each request, given as the keywords of `generate`. `is_cached` allows the cache on disk."""
    from cgen.bench import BenchError  # the new process imports this file, and must not pay for the benchmark

    job = json.dumps({"model": model, "threads": threads, "requests": requests, "launch": time.time()})
    command = [sys.executable, "-m", "bench.harness.new_process"]
    environment = os.environ | ({} if is_cached else {"CGEN_CACHE_BYTES": "0"})
    process = subprocess.run(command, input=job, capture_output=True, text=True, env=environment)
    if process.returncode:
        raise BenchError(f"the new process ended with status {process.returncode}: {process.stderr[-500:]}")
    return json.loads(process.stdout.splitlines()[-1])


def _peak_bytes() -> int:
    status = Path("/proc/self/status")  # Linux's ru_maxrss starts at the parent's peak
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _measure(model: str, threads: int, requests: list[dict[str, Any]], launch: float) -> list[dict[str, Any]]:
    import cgen_kernels.cpu  # noqa: F401  (numba is an import, though the engine loads it late)
    from cgen import Engine

    import_seconds, import_bytes = time.time() - launch, _peak_bytes()
    figures = []
    with Engine(model, threads=threads) as engine:
        for request in requests:
            called = time.time()
            reply = engine.generate(**request)
            figures.append(
                {
                    "import_seconds": import_seconds,
                    "launch_to_first_token_seconds": called - launch + reply.stats.first_token_seconds,
                    "launch_to_reply_seconds": time.time() - launch,
                    "seconds": reply.stats.total_seconds,
                    "peak_bytes": _peak_bytes() - import_bytes,
                    "num_prompt_tokens": reply.usage.prompt_tokens,
                    "num_output_tokens": reply.usage.completion_tokens,
                }
            )
    return figures


if __name__ == "__main__":
    print(json.dumps(_measure(**json.load(sys.stdin))))
