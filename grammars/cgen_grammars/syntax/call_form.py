"""The parts that a Dialect is declared from."""

import functools
import re
from dataclasses import KW_ONLY, dataclass, replace

from cgen_grammars.errors import RequestError
from cgen_grammars.syntax import JSON, Literals, Syntax
from cgen_grammars.syntax.strings import fragment

NAME_CHARACTER = "[A-Za-z0-9_.:/-]"
_MARKER = re.compile(r"<[^<>\s$]+>|\[[A-Z_]+\]|<[^<>\n$]+(?=\$)|\w[^$<\[{]*\[|[^\s$]+")
_TAG = re.compile(r"\s*<[^<>$]{4}")


@dataclass(frozen=True)
class Markers:
    """The markers around reasoning or an answer. `before` and `after` are what the model writes outside them."""

    open: str
    close: str = ""
    _: KW_ONLY
    before: str = ""
    after: str = ""
    optional: bool = False  # an answer may go without them
    repeats: bool = False  # reasoning may begin again after text


@dataclass(frozen=True)
class Form:
    """One way to write a block of calls: `open`, the calls joined by `separator`, and `close`.

    `call` holds `$name` and `$arguments`, and may hold `$index` (a count from 0), `$number` (from 1) or `$id` (nine
    letters or digits).
    """

    call: str
    syntax: Syntax = JSON
    _: KW_ONLY
    open: str = ""
    separator: str = ""
    close: str = ""
    unmarked: bool = False  # no marker announces the block, so it counts only at the start of a message
    may_be_empty: bool = False  # a block with no call means "no call"
    builtin: bool = False  # only for the tools in `Turn.builtin_tools`
    read_only: bool = False  # parsed, but never generated
    slip: bool = False  # a known mistake: followed where the model begins it, but not offered where a call must come

    def __post_init__(self) -> None:
        if "$name" not in self.call or self.call.count("$arguments") != 1:
            raise RequestError(f"dialect: the call {self.call!r} must hold $name, and $arguments once")
        if "$name" not in self.head and not self.read_only and not isinstance(self.syntax, Literals):
            raise RequestError(f"dialect: $name must come before $arguments in {self.call!r}, to tell their types")
        if not self.unmarked and not (self.open + self.call).partition("$")[0].strip():
            raise RequestError(f"dialect: the call {self.call!r} needs text before it, to tell it from an answer")

    @property
    def head(self) -> str:
        return self.call.partition("$arguments")[0]

    @property
    def tail(self) -> str:
        return self.call.partition("$arguments")[2]

    @functools.cached_property
    def trigger(self) -> str:
        """The block's first marker. Once it is written, a call must follow."""
        marker = _MARKER.search(self.open if self.open.strip() else self.call)
        assert marker
        return marker[0]

    def without_opener(self) -> tuple["Form", ...]:
        """The slip of beginning at the second marker, if there is one before the name."""
        before, trigger, rest = (self.open + self.call).partition(self.trigger)
        if self.unmarked or len(self.open) > len(before + trigger + rest) - len(rest.lstrip()) or not _TAG.match(rest):
            return ()
        skipped = self.call.removesuffix(rest.lstrip())
        return (replace(self, call=rest.lstrip(), open="", separator=self.separator + skipped, slip=True),)

    def spell(self, name: str) -> str:
        """A tool's name as it stands in a call."""
        return fragment(name) if '"$name"' in self.call and isinstance(self.syntax, Literals) else name


@dataclass(frozen=True)
class BareCode:
    """Text after `marker` that is no call is the `key` argument of the built-in `tool`."""

    marker: str
    tool: str
    key: str

    not_code = r"[ \t\r\n]*(\{|[^ \t\r\n(]{0,256}\.call\()"
