"""A schema's regular expressions: read as JavaScript writes them, and rewritten for the mask."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterable
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import numpy as np
import regex

from cgen_grammars.cache import cached
from cgen_grammars.schema.budget import paid_by_time, seconds_left, spend

Ranges = tuple[tuple[int, int], ...]  # code points, both ends included
Spelling = Callable[[Ranges], str]  # a regex for any one of these characters, as a string syntax writes it

EVERY_CHARACTER: Ranges = ((0, 0xD7FF), (0xE000, sys.maxunicode))
_SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000"
_CATEGORIES: dict[str, Ranges] = {
    "DIGIT": ((48, 57),),
    "WORD": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "SPACE": (*((ord(space), ord(space)) for space in _SPACES), (0x2000, 0x200A)),
}
_PROPERTY = re.compile(r"(\\[pP]\{[^}]{0,80}\})|\\.", re.DOTALL)
_STAND_IN = 0x10F000  # `re` knows no properties, so it is shown a private character for each
_PIECE = re.compile(r"\\[pP]\{[^}]{0,80}\}|\\u\{\w+\}|\\k<\w+>|\\c[A-Za-z]|\\.|\(\?<(?![=!])|\[\^\]|.", re.DOTALL)


def ranges_of(characters: str) -> Ranges:
    return tuple((ord(character), ord(character)) for character in characters)


def subtract(ranges: Iterable[tuple[int, int]], removed: Iterable[tuple[int, int]]) -> Ranges:
    kept = []
    holes = sorted(removed)
    for low, high in ranges:
        spend(1 + len(holes) // 16)
        for start, end in holes:
            if start <= high and end >= low:
                if start > low:
                    kept.append((low, start - 1))
                low = end + 1
        if low <= high:
            kept.append((low, high))
    return tuple(kept)


def escape(text: str) -> str:
    """The text as a regex of the mask engine."""
    return "".join(c if c.isascii() and c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def character_class(ranges: Ranges) -> str:
    """The spelling of text that has no escapes."""
    spend(3 * len(ranges))
    spans = (escape(chr(low)) + (f"-{escape(chr(high))}" if high > low else "") for low, high in ranges)
    return f"[{''.join(spans)}]" if ranges else r"[^\s\S]"


@cached
def to_python(pattern: str) -> str:
    """The same pattern in the syntax of `regex`. Raises `re.error` if it is broken."""
    spend(2 * len(pattern))
    pieces: list[str] = []
    in_class = after_set = False
    for piece in _PIECE.findall(pattern):
        is_set = piece[:3] in (r"\p{", r"\P{") or piece in (r"\d", r"\D", r"\w", r"\W", r"\s", r"\S")
        if in_class and is_set and pieces[-1:] == ["-"]:
            pieces[-1] = r"\-"
        if in_class and (piece in ("[", "&", "|", "~") or (piece == "-" and after_set)):
            pieces.append("\\" + piece)
        else:
            pieces.append(_translate(piece, in_class))
        in_class = piece != "]" if in_class else piece == "["
        after_set = is_set
    translated = "".join(pieces)
    try:
        spend(4 * _unrolled_size(_parse(translated)[0]))
    except (OverflowError, RecursionError) as error:
        raise re.error("the pattern is too large") from error
    return translated


def _parse(pattern: str) -> tuple[Any, dict[int, Ranges]]:
    """The tree from `re`'s private parser, and the characters of the property that each stand-in stands for."""
    properties: dict[int, Ranges] = {}

    def stand_in(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        code = _STAND_IN + len(properties)
        properties[code] = _unicode_property(match[1])
        return f"\\U{code:08x}"

    spend(2 * len(pattern))
    return _parser.parse(_PROPERTY.sub(stand_in, pattern)), properties


@cached
def least_length(pattern: str) -> int:
    return _parse(pattern)[0].getwidth()[0]


def _unrolled_size(node: Any) -> int:
    """The size of a parsed pattern in `regex`, which writes out every repeat that must be there."""
    if not isinstance(node, tuple | list | _parser.SubPattern):
        return 0
    if isinstance(node, tuple) and len(node) == 3 and isinstance(node[0], int):  # least, most, and what is repeated
        return (node[0] + 1) * _unrolled_size(node[2])
    return isinstance(node, tuple) + sum(map(_unrolled_size, node))


@cached
def compile_pattern(pattern: str) -> Any:
    spend(100 + 8 * len(pattern))
    try:
        return regex.compile(pattern)
    except regex.error as error:
        raise re.error(str(error)) from error
    finally:
        regex.purge()  # its own records have no bound in bytes


def matches(pattern: str, text: str) -> bool:
    """A search may backtrack, and reports no count, so it is paid for by this thread's own time."""
    compiled, found = compile_pattern(pattern), False
    while found is False:
        with paid_by_time(), contextlib.suppress(TimeoutError):  # by a clock that other threads move too
            found = compiled.search(text, timeout=seconds_left() + 0.01, concurrent=True)
    return found is not None


def _translate(piece: str, in_class: bool) -> str:
    if piece.startswith(r"\u{"):
        return "\\U" + piece[3:-1].zfill(8)
    if piece.startswith(r"\k<"):
        return f"(?P={piece[3:-1]})"
    if piece.startswith(r"\c") and len(piece) == 3:
        return f"\\x{ord(piece[2]) % 32:02x}"
    return piece if in_class else {"(?<": "(?P<", "[^]": r"[\s\S]", r"\z": r"\Z"}.get(piece, piece)


@cached
def _unicode_property(name: str) -> Ranges:
    spend(20_000)
    everything = np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    return tuple(
        (run.start(), run.end() - 1) for run in compile_pattern(name + "+").finditer(everything, concurrent=True)
    )


@cached
def to_mask(pattern: str, spell: Spelling) -> tuple[str, bool]:
    """A regex for the whole strings in which the pattern is found, and whether it is exact.

    What no automaton can express (lookaround, backreferences) is left out, so an inexact regex allows more.
    """
    parsed, properties = _parse(pattern)
    rewriter = _Rewriter(spell, properties)
    if parsed.state.flags & (re.IGNORECASE | re.MULTILINE | re.DOTALL):
        return rewriter.anything, False
    return rewriter.sequence(parsed, True, True), rewriter.is_exact


class _Rewriter:
    """`left` and `right` say that a part lies at that end of the pattern, where any text may stand beside it."""

    def __init__(self, spell: Spelling, properties: dict[int, Ranges]) -> None:
        self.spell = spell
        self.properties = properties
        self.spelled: dict[Ranges, str] = {}
        self.anything = f"(?:{spell(EVERY_CHARACTER)})*"
        self.is_exact = True

    def sequence(self, parsed: Any, left: bool, right: bool) -> str:
        items = [(str(kind), value) for kind, value in parsed if not str(kind).startswith("ASSERT")]
        self.is_exact &= len(items) == len(parsed)
        if left and items and items[0][0] == "AT" and "BEGINNING" in str(items[0][1]):
            items, left = items[1:], False
        if right and items and items[-1][0] == "AT" and "END" in str(items[-1][1]):
            items, right = items[:-1], False
        if not items:
            return self.anything if left or right else "(?:)"
        last = len(items) - 1
        return "".join(self.item(*item, left and i == 0, right and i == last) for i, item in enumerate(items))

    def item(self, kind: str, value: Any, left: bool, right: bool) -> str:
        if kind == "BRANCH":
            return "(?:" + "|".join(self.sequence(branch, left, right) for branch in value[1]) + ")"
        if kind == "SUBPATTERN" and not value[1]:
            return self.sequence(value[3], left, right)
        if kind in ("MAX_REPEAT", "MIN_REPEAT"):
            most = "" if value[1] == _parser.MAXREPEAT else value[1]
            core = f"(?:{self.sequence(value[2], False, False)}){{{value[0]},{most}}}"
        elif kind in ("LITERAL", "NOT_LITERAL", "ANY", "IN"):
            if (ranges := _characters(kind, value, self.properties)) not in self.spelled:
                self.spelled[ranges] = self.spell(subtract(ranges, [(0xD800, 0xDFFF)]))
            core = self.spelled[ranges]
        else:
            self.is_exact = False
            core = "(?:)" if kind == "AT" else self.anything
        spend(5 + len(core) // 32)
        return self.anything * left + core + self.anything * right


def _characters(kind: str, value: Any, properties: dict[int, Ranges]) -> Ranges:
    match kind:
        case "LITERAL":
            return properties.get(value, ((value, value),))
        case "RANGE":
            return (value,)
        case "NOT_LITERAL":
            return subtract(EVERY_CHARACTER, _characters("LITERAL", value, properties))
        case "ANY":
            return subtract(EVERY_CHARACTER, ranges_of("\n\r\u2028\u2029"))
        case "CATEGORY":
            ranges = _CATEGORIES[str(value).rpartition("_")[2]]
            return subtract(EVERY_CHARACTER, ranges) if "_NOT_" in str(value) else ranges
    negated = str(value[0][0]) == "NEGATE"
    ranges = tuple(span for member, detail in value[negated:] for span in _characters(str(member), detail, properties))
    spend(len(ranges) // 8)
    return subtract(EVERY_CHARACTER, ranges) if negated else ranges
