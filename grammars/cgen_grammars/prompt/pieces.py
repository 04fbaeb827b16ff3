"""Where a prompt's pieces end: the tool list and each message. A cache reuses callers' text only in whole pieces.

The template renders the conversation a second time, with a mark at both ends of each message's text.
"""

import itertools
import os
import re
import secrets
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cgen_grammars.prompt.messages import Message

# Digits pass through `tojson` and `upper`. The last says what the mark stands for.
_SECRET = str(10**24 + secrets.randbelow(10**24))
_QUESTION, _START, _END = "012"
_MARK = re.compile(rf"{_SECRET}(\d)")


class Pieces(NamedTuple):
    """All in tokens."""

    cuts: tuple[int, ...] = ()  # where pieces end, in order
    num_public: int = 0  # before the first message
    num_opening: int = 0  # before the first question; many conversations share these
    num_leading: int = 0  # to the end of a `response_format`'s schema, if that stands before the question


def marked(message: Message) -> Message:
    """A reply's text, reasoning and calls stay one piece, and data has no place for a mark."""
    if message.role == "assistant" or message.is_json or not (text := message.content.strip()):
        return message
    before, _, after = message.content.partition(text)  # a template may trim these
    start = _QUESTION if message.role == "user" else _START
    return replace(message, content=f"{before}{_SECRET}{start}{text}{_SECRET}{_END}{after}")


def find_pieces(
    text: str, marked_text: str, token_ends: np.ndarray, messages: list[Message], first_tool: str, reply_header: str
) -> Pieces:
    """`token_ends` are offsets into `text`. `reply_header` is how the template begins the assistant's turn."""
    places, is_first_known = _places(text, marked_text)
    opening = itertools.takewhile(lambda message: message.role != "user" or not message.content.strip(), messages)
    first = places[0][0] if is_first_known and all(message.role == "system" for message in opening) else 0
    # A template's words before the tools are the same for all, and so is the header, which the next turn may respell.
    starts = [text.find(first_tool, 0, first), text.rfind(reply_header)]
    places += [(start, _START) for start in starts if start > 0]

    def num_tokens(offset: int, kind: str = _START) -> int:
        """A token that holds any of a message belongs to that message."""
        is_end = kind == _END
        return min(len(token_ends), int(token_ends.searchsorted(offset - is_end, "right")) + is_end)

    question = next((offset for offset, kind in places if kind == _QUESTION), 0)
    cuts = {num_tokens(*place) for place in places} | {len(token_ends) - 1}  # the last token may merge with a reply
    return Pieces(tuple(sorted(cuts)), num_tokens(first), num_tokens(question))


def _places(text: str, marked_text: str) -> tuple[list[tuple[int, str]], bool]:
    """Each mark's offset in `text` and its kind, and whether the first mark is among them.

    Marks can change what a template writes, as when it looks for "/no_think". Those inside the change are left out.
    """
    parts = _MARK.split(marked_text)
    plain, offsets = "".join(parts[::2]), np.cumsum([len(part) for part in parts[:-1:2]], dtype=int).tolist()
    places = list(zip(offsets, parts[1::2], strict=True))
    if plain == text:
        return places, bool(places)
    head, tail = (len(os.path.commonprefix([plain[::step], text[::step]])) for step in (1, -1))  # noqa: RUF071
    early = [(offset, kind) for offset, kind in places if offset <= head]
    late = [(offset + len(text) - len(plain), kind) for offset, kind in places if offset > max(head, len(plain) - tail)]
    return early + late, bool(early)
