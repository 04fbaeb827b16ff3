"""Tell a model that is stuck in a loop from data that really repeats."""

import json
import re

from cgen_grammars import Prompt, Turn

MIN_REPEATS = 8
MIN_BYTES = 256
MAX_COUNT = 1000  # a larger number in a request is more likely a year or an id
_PROBE_BYTES = 48
_SEARCHED_BYTES = 1 << 14
_SEPARATORS = re.compile(rb"""\\[nrt]|[\s"',\\]""")
_COUNT = re.compile(r"(?<![\d.])\d{1,4}(?!\d)")
_LEAST_COUNT = re.compile(r'"min(?:Items|Length|Properties)": (\d+)')


def cycle_length(output: bytes, prompt: Prompt, turn: Turn, leeway: int) -> int:
    """The bytes of the loop that `output` ends in, or 0. `leeway` multiplies the repeats that pass.

    Repeats are data if the prompt holds as many, or if the question or a schema names so large a count.
    """
    end = output.rfind(output[-_PROBE_BYTES:], -_SEARCHED_BYTES, -1)
    if end < 0:
        return 0
    unit = output[end + _PROBE_BYTES :]
    num_repeats = leeway * max(MIN_REPEATS, MIN_BYTES // len(unit))
    if not output.endswith(unit * num_repeats):
        return 0
    schemas = json.dumps([turn.answer_schema, *(tool.parameters for tool in turn.tools)], default=str)
    counts = [int(count) for count in _COUNT.findall(prompt.question) if int(count) <= MAX_COUNT]
    loop = unit * max(num_repeats, 2 + max([0, *counts, *map(int, _LEAST_COUNT.findall(schemas))]))
    return len(loop) if output.endswith(loop) and not _is_copied(loop, prompt.text) else 0


def _is_copied(loop: bytes, text: str) -> bool:
    """A copy may gain quotes, commas and escapes."""
    if words := _SEPARATORS.sub(b"", loop):
        return words in _SEPARATORS.sub(b"", text.encode())
    return loop in text.encode() or loop in json.dumps(text).encode()
