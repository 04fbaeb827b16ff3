"""What can be said about a candidate. The scorer has a weight for every value of every trait."""

import itertools
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

Kind = Literal["text", "number", "flag"]  # of a value
Place = Literal["prose", "head", "between", "start", "value"]  # in the reply; the last two are a value's
Source = Literal["output", "prompt", "memory"]
Joint = Literal["close", "call", "key", "item"]  # what the text after a value leads to
Owed = Literal["required", "optional", "none"]  # the keys that a call still lacks
Next = Literal["name", "word", "letter", "mark"]  # how a text begins
Length = Literal[2, 4, 7, 12, 24, 48]  # bytes
Count = Literal[0, 1, 2]


class Trait:
    """Its fields have few values: each is a bool or a Literal."""


@dataclass(frozen=True)
class Opens(Trait):
    num_written: Count
    is_named: bool


@dataclass(frozen=True)
class Repeats(Trait):
    source: Source
    length: Length
    in_prose: bool


@dataclass(frozen=True)
class RepeatsAt(Trait):
    source: Source
    place: Place
    kind: Literal[Kind, None]
    following: Next


@dataclass(frozen=True)
class Joins(Trait):
    joint: Joint
    is_begun: bool
    owed: Owed


@dataclass(frozen=True)
class LeavesUnused(Trait):
    joint: Joint
    is_begun: bool
    numbers: bool
    texts: bool


@dataclass(frozen=True)
class EndsNumber(Trait):
    is_mentioned: bool
    may_grow: bool


@dataclass(frozen=True)
class EndsText(Trait):
    kind: Kind
    following: Literal[Next, None]  # in the question, if the value is copied from there
    is_long: bool


@dataclass(frozen=True)
class Usual(Trait):
    is_begun: bool
    is_first: bool
    is_asked: bool


@dataclass(frozen=True)
class Mentioned(Trait):
    kind: Kind
    is_begun: bool
    rank: Count


@dataclass(frozen=True)
class NearKey(Trait):
    kind: Kind
    is_begun: bool
    is_near: bool


@dataclass(frozen=True)
class Copies(Trait):
    following: Next
    is_long: bool


@dataclass(frozen=True)
class SaysTrue(Trait):
    pass


def all_traits() -> list[Trait]:
    kinds: list[Any] = Trait.__subclasses__()
    return [
        kind(*values)
        for kind in kinds
        for values in itertools.product(*(get_args(field.type) or (False, True) for field in fields(kind)))
    ]
