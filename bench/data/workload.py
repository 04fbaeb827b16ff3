"""The requests of the Berkeley Function Calling Leaderboard."""

import itertools
import json
import random
from collections.abc import Sequence

from bench.data import packages
from cgen.bench.workload import Task

CALL_SPLITS = ("simple_python", "multiple", "parallel")


def from_bfcl(splits: Sequence[str], seed: int = 0, skip: int = 0) -> list[Task]:
    """The splits take turns, each shuffled and without its first `skip` requests.

    A split's order does not depend on which others are chosen, and no question comes twice, so what is skipped is
    truly held out and no earlier reply holds a later one's answer.
    """
    seen: set[str] = set()
    chosen = []
    for split in packages.BFCL_SPLITS:
        rows = {json.dumps(row["messages"]): row for row in packages.bfcl(split)}
        tasks = [
            Task.model_validate(row | {"answers": row["answers"] or []})
            for question, row in rows.items()
            if question not in seen
        ]
        seen |= rows.keys()
        random.Random(f"{seed} {split}").shuffle(tasks)
        if split in splits:
            chosen.append(tasks[skip:])
    return [task for turn in itertools.zip_longest(*chosen) for task in turn if task]
