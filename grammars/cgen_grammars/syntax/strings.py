"""Strings between quotes: JSON's, Python's, or raw text between two markers."""

import functools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import regex

from cgen_grammars.schema.budget import spend
from cgen_grammars.schema.formats import FORMATS
from cgen_grammars.schema.pattern import (
    EVERY_CHARACTER,
    Ranges,
    Spelling,
    character_class,
    escape,
    ranges_of,
    subtract,
    to_mask,
)
from cgen_grammars.schema.shape import Text
from cgen_grammars.syntax.cursor import Cursor, Emit, MalformedError, Reading
from cgen_grammars.syntax.rules import Detail, Rules, either, literal

dump_string = json.JSONEncoder(ensure_ascii=False).encode
ANY_CHARACTER = character_class(EVERY_CHARACTER)

MAX_LENGTH = 4096  # each count is a state of the lexer, so a larger maxLength is left to the check
_FORMATS = frozenset(FORMATS.values())
_HEX = "[0-9a-fA-F]"
_UNICODE_ESCAPE = f"u(?:[0-9a-cA-CefEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}})"
_SURROGATE_PAIR = rf"u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_ESCAPES = {
    "json": rf'["\\\x2fbfnrt]|{_UNICODE_ESCAPE}|{_SURROGATE_PAIR}',
    "python": rf"""["'\\bfnrt]|x{_HEX}{{2}}|{_UNICODE_ESCAPE}|U000[1-9a-fA-F]{_HEX}{{4}}|U0010{_HEX}{{4}}""",
}
_READ_ESCAPES = {
    "json": regex.compile(rf"\\(?:{_ESCAPES['json']})"),
    "python": regex.compile(rf"\\(?:{_ESCAPES['python']}|{_SURROGATE_PAIR}|[av]|[0-7]{{1,3}}(?=[^0-7])|[0-7]{{3}})"),
}


def fragment(text: str) -> str:
    """Part of a string, as it stands between JSON's quotes."""
    return dump_string(text)[1:-1]


def fits_before(text: str, terminator: str) -> bool:
    """Whether raw text would be read back whole."""
    return (text + terminator).find(terminator) == len(text)


def text_expression(rules: Rules, text: Text, spell: Spelling, character: str, excluded: Iterable[str] = ()) -> str:
    """A string's content, as part of a lexeme. `character` is the regex for any one character."""
    patterns = text.patterns if rules.detail > Detail.TYPES else ()
    masks = {pattern: to_mask(pattern, spell) for pattern in patterns}
    parts = [f"/{mask}/" for mask, _ in masks.values()]
    for pattern in text.patterns:
        rules.leave_out("format" if pattern in _FORMATS else "pattern", pattern not in masks or not masks[pattern][1])
    has_lengths = rules.detail >= (Detail.FULL if patterns else Detail.PATTERNS)
    least = min(text.min_length, MAX_LENGTH) if has_lengths else 0
    most = text.max_length if has_lengths and text.max_length is not None and text.max_length <= MAX_LENGTH else ""
    if least or most != "" or not parts:
        parts.append(f"/(?:{character}){{{least},{most}}}/")
    rules.leave_out("minLength", least < text.min_length)
    rules.leave_out("maxLength", most == "" and text.max_length is not None)
    for pattern in text.excluded_patterns:
        mask, is_exact = to_mask(pattern, spell) if rules.detail == Detail.FULL else ("", False)
        parts += [f"~/{mask}/"] if is_exact else []
        rules.leave_out("patternProperties", not is_exact)
    if spellings := [literal(spelling) for spelling in excluded]:
        parts.append(f"~({either(spellings)})")
    spend(5 + sum(map(len, parts)) // 32)
    return "(" + " & ".join(parts) + ")"


@functools.cache
def spelling_without(characters: str) -> Spelling:
    """The spelling of raw text that cannot hold these characters."""
    return lambda ranges: character_class(subtract(ranges, ranges_of(characters)))


@dataclass(frozen=True)
class Quote:
    """`mark` stands on both sides of a string. With no `escapes`, the string is raw and cannot hold the mark."""

    mark: str = '"'
    escapes: Literal["json", "python"] | None = "json"
    multiline: bool = False  # a Python string may also hold line breaks as they are

    def can_write(self, text: str) -> bool:
        return self.escapes is not None or fits_before(text, self.mark)

    def content(self, text: str) -> str:
        if self.escapes is None:
            return text
        if self.mark == '"':
            return fragment(text)
        return re.sub(r"['\\\x00-\x08\x0a-\x1f]", lambda match: self._escaped(match[0]), text)

    def write(self, text: str) -> str:
        return self.mark + self.content(text) + self.mark

    def _escaped(self, character: str) -> str:
        return "\\" + character if character == self.mark else fragment(character)

    @functools.cached_property
    def _reserved(self) -> str:
        """The characters that cannot stand for themselves."""
        controls = "".join(map(chr, range(32)))
        free = "" if self.escapes == "json" else "\t\n" if self.multiline else "\t"
        return self.mark + "\\" + "".join(control for control in controls if control not in free)

    def _spell(self, ranges: Ranges) -> str:
        spend(40 + 2 * len(ranges))
        plain = subtract(ranges, ranges_of(self._reserved))
        special = [c for c in {*self._reserved, "\t", "\n"} if any(low <= ord(c) <= high for low, high in ranges)]
        options = [character_class(plain), *sorted(escape(self._escaped(c)) for c in special)]
        return f"(?:{'|'.join(options)})"

    @functools.cached_property
    def _character(self) -> str:
        assert self.escapes
        plain = character_class(subtract(EVERY_CHARACTER, ranges_of(self._reserved)))
        return rf"{plain}|\\(?:{_ESCAPES[self.escapes]})"

    def expression(self, rules: Rules, text: Text, excluded: Iterable[str] = ()) -> str:
        """The whole string, as part of a lexeme: a lazy one if the mark is raw and longer than a character."""
        spell: Spelling
        if self.escapes:
            spell, character = self._spell, self._character
        else:
            spell = spelling_without(self.mark if len(self.mark) == 1 else "")
            character = spell(EVERY_CHARACTER)
        content = text_expression(rules, text, spell, character, map(self.content, excluded))
        return f"{literal(self.mark)} {content} {literal(self.mark)}"

    @functools.cached_property
    def _plain_run(self) -> regex.Pattern[str]:
        # Templates for Python literals leave control characters as they are, and JSON forbids them.
        return regex.compile(rf"[^{self.mark}\\]*" if self.escapes == "python" else r'[^"\\\x00-\x1f]*')

    def read(self, cursor: Cursor, emit: Emit) -> Reading[None]:
        """From after the opening mark. Emits the decoded text."""
        if self.escapes is None:
            yield from cursor.read_until(self.mark, emit)
            return
        fault = None
        while (following := (yield from cursor.run(self._plain_run, emit))) != self.mark:
            if not following:
                raise cursor.expected("the end of a string")
            if match := (yield from cursor.match(_READ_ESCAPES[self.escapes])):
                emit(_unescape(match[0]))
                continue
            cursor.position += 1
            if self.escapes == "python" and not (yield from cursor.look(_NUMERIC_ESCAPE)):
                emit(following)  # Python keeps the backslash of an unknown escape
            else:  # read on, so that the rest of the string is not searched for calls
                fault = "a bad escape" if following == "\\" else f"an unescaped {following!r}"
        cursor.position += 1
        if fault:
            raise MalformedError(f"a string holds {fault}")


_NUMERIC_ESCAPE = regex.compile("[xuUN]")


def _unescape(sequence: str) -> str:
    if sequence[1] in "u/":
        return json.loads(f'"{sequence}"')
    return sequence.encode().decode("unicode_escape")
