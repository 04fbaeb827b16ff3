"""Record the shape of each pass in real replies to BFCL requests, for the GPU benchmark to replay. Only numbers."""

import argparse
import json
from pathlib import Path
from typing import Any
from unittest import mock

import cgen
from bench.data import workload
from bench.harness import command
from cgen.bench.workload import Task
from cgen.core.batch import Feed
from cgen.runtime.loop import Loop
from cgen.runtime.scheduler import Slot

FIELDS = ("context", "rows", "choices", "accepted_tokens")


def record(model: str, tasks: list[Task]) -> list[dict[str, list[list[int]]]]:
    """Each reply's passes after the one that ends its prompt. Replies without a call are left out."""
    passes: list[list[int]] = []

    class RecordingLoop(Loop):
        def _pick(self, slot: Slot, feed: Feed, outcomes: list[Any]) -> None:
            is_later, num_picks = slot.sequence.meter.num_passes, len(slot.sequence.picks)
            super()._pick(slot, feed, outcomes)
            if is_later:
                passes.append([feed.start, len(feed.tokens), len(feed.choices), len(slot.sequence.picks) - num_picks])

    replies = []
    with mock.patch("cgen.engine.Loop", RecordingLoop), cgen.Engine(model, device="cpu") as engine:
        for task in tasks:
            passes.clear()
            reply = engine.generate(task.messages, task.tools, tool_choice="required", temperature=0, max_tokens=200)
            if reply.finish_reason == "tool_calls" and passes:
                replies.append({"passes": list(passes)})
    return replies


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.record_passes", description=__doc__)
    parser.add_argument("--model", default=cgen.DEFAULT, help="a hub name or a folder")
    parser.add_argument("--requests", type=command.positive, default=30)
    parser.add_argument(
        "--out", type=Path, default=Path(__file__).parent / "gpu" / "recorded_passes.json", metavar="FILE"
    )
    options = parser.parse_args()
    with command.plain_errors():
        replies = record(options.model, workload.from_bfcl(workload.CALL_SPLITS)[: options.requests])
        if not replies:
            raise command.BenchError("no reply finished a call; ask for more requests")
        recording = {"model": Path(options.model).name, "fields": FIELDS, "replies": replies}
        options.out.write_text(json.dumps(recording, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
