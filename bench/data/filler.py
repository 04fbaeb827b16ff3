"""Natural text of a chosen length, made of BFCL's questions."""

import bisect
import functools
import random
import re
from collections.abc import Callable

from bench.data import packages, workload
from cgen.bench import BenchError


@functools.cache
def _sentences() -> list[str]:
    questions = (task.messages[-1]["content"] for task in workload.from_bfcl(packages.BFCL_SPLITS))
    return [question for question in questions if re.fullmatch(r"[A-Za-z0-9 ,.?]+", question)]  # nothing to escape


def text(num_tokens: int, count_tokens: Callable[[str], int], seed: str) -> str:
    """The shortest text for which `count_tokens` reaches `num_tokens`. No sentence comes twice."""
    words = " ".join(random.Random(seed).sample(_sentences(), len(_sentences()))).split()[:num_tokens]
    length = bisect.bisect_left(
        range(len(words) + 1), num_tokens, lo=1, key=lambda n: count_tokens(" ".join(words[:n]))
    )
    if length > len(words):
        raise BenchError(f"there is not enough text for {num_tokens} tokens")
    return " ".join(words[:length])
