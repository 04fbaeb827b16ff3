"""Tell a model that is stuck in a loop from data that really repeats."""

import itertools
import json
import re

from cgen_grammars import Prompt, Turn, Vocabulary

MIN_REPEATS = 8
MIN_BYTES = 256
MAX_COUNT = 1000  # a larger number in a request is more likely a year or an id
_REACH = 4096  # tokens
_SAME_SHARE = 0.85
_PROBE_BYTES = 48
_SEARCHED_BYTES = 1 << 14
_SEPARATORS = re.compile(rb"""\\[nrt]|[\s"',\\]""")
_COUNT = re.compile(r"(?<![\d.])\d{1,4}(?!\d)")
_LEAST_COUNT = re.compile(r'"min(?:Items|Length|Properties)": (\d+)')


class CycleWatch:
    """Looks at one call or JSON answer as it grows, over all attempts at it."""

    def __init__(self, prompt: Prompt, turn: Turn, vocabulary: Vocabulary) -> None:
        self._prompt, self._turn, self._vocabulary = prompt, turn, vocabulary
        self._loop: list[int] = []

    def loop_length(self, tokens: list[int], attempt: int, is_cut: bool = False) -> int:
        """The tokens of the loop that the output ends in, or 0. Each attempt may repeat for longer, in case it must.

        An output that `is_cut` here would be lost anyway, so three repeats are enough.
        """
        if attempt and self._loop and not is_cut:  # a freer draw roughens a loop, but keeps to its words
            words, length = set(self._loop), len(self._loop) * (attempt + 1)
            is_same = sum(token in words for token in tokens[-length:]) >= _SAME_SHARE * length
            return length if is_same and len(tokens) >= length else 0
        spellings = list(map(self._vocabulary.token_bytes, tokens[-_REACH:]))
        num_bytes = _loop_bytes(b"".join(spellings), self._prompt, self._turn, is_cut)
        sizes = itertools.accumulate(map(len, reversed(spellings)))
        length = next((count for count, size in enumerate(sizes) if size > num_bytes), 0)
        self._loop = tokens[len(tokens) - length :]
        return length


def _loop_bytes(output: bytes, prompt: Prompt, turn: Turn, is_cut: bool) -> int:
    """Repeats are data if the prompt holds as many, or if the question or a schema names so large a count."""
    end = output.rfind(output[-_PROBE_BYTES:], -_SEARCHED_BYTES, -1)
    if end < 0:
        return 0
    unit = output[end + _PROBE_BYTES :]
    num_repeats = 3 if is_cut else max(MIN_REPEATS, MIN_BYTES // len(unit))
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
