"""Compare a template's texts by whole markers and words: two turns part ways at a marker, never inside one."""

import itertools
import re

MARKER = re.compile(r"<[^<>\n]*>|\[/?[A-Z_ ]+\]")
_UNITS = re.compile(rf"{MARKER.pattern}|\$?\w+|.", re.DOTALL).findall
_SPACED_UNITS = re.compile(rf"\s*(?:{MARKER.pattern}|\w+|\S)").findall


def shared_start(text: str, other: str) -> str:
    return "".join(_shared(_UNITS(text), _UNITS(other)))


def shared_end(text: str, other: str) -> str:
    return "".join(_shared(_UNITS(text)[::-1], _UNITS(other)[::-1])[::-1])


def past(text: str, start: str) -> str:
    """`text` from where it departs from `start`, however the two are spaced until then."""
    units, others = _SPACED_UNITS(text), _SPACED_UNITS(start)
    num_shared = len(_shared([unit.lstrip() for unit in units], [unit.lstrip() for unit in others]))
    text, start = text.removeprefix("".join(units[:num_shared])), start.removeprefix("".join(others[:num_shared]))
    return text.removeprefix(shared_start(text, leading_space(start)))


def leading_space(text: str) -> str:
    return text.removesuffix(text.lstrip())


def trailing_space(text: str) -> str:
    return text.removeprefix(text.rstrip())


def between(text: str, start: str, end: str) -> str:
    return text.partition(start)[2].partition(end)[0]


def _shared(units: list[str], others: list[str]) -> list[str]:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(units, others, strict=False))
    return [unit for unit, _ in pairs]
