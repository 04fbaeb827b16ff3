"""Values that a model made up: it was unsure of them, and nothing in the conversation gives them."""

import itertools
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from cgen_grammars import Function, Tool

MIN_PROBABILITY = 0.5  # a value that was worked out is likelier than all others together
_MAX_WORDS = 6  # a longer value is composed, as code and messages are
_STEM = 4  # letters by which words match
_WORDS = re.compile(r"\d+|[^\W\d_]+").findall


def invented_keys(
    call: Function, tool: Tool, pieces: Sequence[tuple[bytes, float]], conversation: Callable[[], str]
) -> list[str]:
    """The required arguments that seem made up. `pieces` are the call's tokens, with their probabilities."""
    text = b"".join(piece for piece, _ in pieces)
    spans = list(itertools.pairwise(itertools.accumulate((len(piece) for piece, _ in pieces), initial=0)))

    def probability(start: int, end: int) -> float:
        return math.prod(
            each for (_, each), (first, last) in zip(pieces, spans, strict=True) if first < end and last > start
        )

    name_end = max(text.find(call.name.encode()), 0) + len(call.name.encode())
    required, properties = tool.parameters.get("required"), tool.parameters.get("properties") or {}
    doubtful = {}
    for key, value in json.loads(call.arguments).items():
        declared = properties.get(key)
        is_default = isinstance(declared, dict) and declared.get("default") == value
        if isinstance(required, list) and key in required and type(value) in (str, int, float) and not is_default:
            spelled = str(value).encode()
            start = text.find(spelled, max(text.find(key.encode(), name_end), 0) + len(key.encode()))
            end = start + len(spelled) + 1 if spelled else len(text)  # with the choice to end it
            if start >= 0 and probability(start, end) < MIN_PROBABILITY:
                doubtful[key] = value
    said = conversation() if doubtful else ""
    return [key for key, value in doubtful.items() if not follows(value, said)]


def follows(value: Any, said: str) -> bool:
    """Whether most of it was said, as holds for a query or for tomorrow's date."""
    text, said = str(value).casefold().removesuffix(".0"), said.casefold()
    words, known = _stems(text), set(_stems(said))
    is_quoted = not text.isascii() and text in said  # some scripts have no spaces
    new = [word for word in words if word not in known]
    # A surname may gain its first name, but a word that gains a number is an id.
    is_completed = bool(new) and 2 * len(new) == len(words) and all(word.isalpha() for word in new)
    return is_quoted or is_completed or len(words) > _MAX_WORDS or 2 * len(new) < len(words)


def _stems(text: str) -> list[str]:
    return [word.lstrip("0") if word.isdigit() else word[:_STEM] for word in _WORDS(text)]
