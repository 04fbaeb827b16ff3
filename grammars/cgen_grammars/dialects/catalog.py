"""Dialects by name."""

from cgen_grammars.dialects.builtin import DIALECTS
from cgen_grammars.dialects.dialect import Dialect
from cgen_grammars.errors import RequestError

_BY_NAME = {name: dialect for dialect in DIALECTS for name in (dialect.name, *dialect.aliases)}


def find(name: str) -> Dialect:
    """The dialect with this name or alias."""
    if not isinstance(name, str) or name not in _BY_NAME:
        raise RequestError(
            f"dialect: no dialect {name!r}; leave it to the template, or use one of {', '.join(names())}"
        )
    return _BY_NAME[name]


def names() -> list[str]:
    """Every dialect's name, without aliases: the built-in ones, then those registered."""
    return [name for name, dialect in _BY_NAME.items() if name == dialect.name]


def registered() -> list[Dialect]:
    return [find(name) for name in names()[len(DIALECTS) :]]


def register(dialect: Dialect) -> Dialect:
    """Make a dialect of your own known by its name and aliases."""
    if not isinstance(dialect, Dialect):
        raise RequestError(f"dialect: expected a Dialect, not {type(dialect).__name__}")
    entries = dict.fromkeys((dialect.name, *dialect.aliases), dialect)
    for name in entries:
        if _BY_NAME.get(name, dialect) != dialect:
            raise RequestError(f"dialect: the name {name!r} is taken; choose another")
    _BY_NAME.update(entries)
    return dialect
