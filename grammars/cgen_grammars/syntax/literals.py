"""Values written as literals: JSON, Python, and their relatives."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import regex

from cgen_grammars.errors import RequestError
from cgen_grammars.schema import Schema
from cgen_grammars.schema.budget import spend
from cgen_grammars.schema.pattern import EVERY_CHARACTER
from cgen_grammars.schema.shape import Array, Constant, Number, Object, Shape, Text
from cgen_grammars.syntax.cursor import Cursor, Emit, MalformedError, Reading
from cgen_grammars.syntax.numbers import number_rule
from cgen_grammars.syntax.rules import MAX_COUNT, NUM_BITS, Detail, Rules, either, literal, repeat
from cgen_grammars.syntax.strings import Quote, dump_string, fragment, spelling_without, text_expression

Words = tuple[str, str, str]  # true, false and null
JSON_WORDS: Words = ("true", "false", "null")
PYTHON_WORDS: Words = ("True", "False", "None")

MAX_NESTING = 200
MAX_KEY_LENGTH = 256  # of a key without quotes
_MAX_LOOSE_CONSTANTS = 1000
_SCALAR = regex.compile(r"[\w.+-]*")
_NUMBER = regex.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_INDENT = r"\n(    ){0,32}"


@dataclass(frozen=True)
class BareKeys:
    """Keys without quotes, each ended by `delimiter`."""

    delimiter: str
    forbidden = "\n\r\t\"'<>(){},"

    def can_write(self, key: str) -> bool:
        return bool(self.pattern.fullmatch(key + self.delimiter)) and key == key.strip()

    @functools.cached_property
    def pattern(self) -> Any:
        reserved = regex.escape(self.forbidden + self.delimiter)
        return regex.compile(f"([^{reserved}]{{1,{MAX_KEY_LENGTH}}}){regex.escape(self.delimiter)}")

    def lexeme(self, rules: Rules, text: Text, declared: Iterable[str]) -> str:
        spell = spelling_without(self.forbidden + self.delimiter)
        key = text_expression(rules, text, spell, spell(EVERY_CHARACTER), declared)
        return rules.lexeme(rf"({key} & /\S(.*\S)?/) {literal(self.delimiter)}")


@dataclass(frozen=True)
class Literals:
    """One way to write values. Of several `quotes` or `words`, all are allowed and the first is written."""

    quotes: tuple[Quote, ...] = (Quote(),)
    words: tuple[Words, ...] = (JSON_WORDS,)
    comma: str = ", "
    colon: str = ": "
    bare_keys: bool = False
    like_repr: bool = False  # write strings as Python's `repr` does
    indent_level: int | None = None  # write one member a line, starting this many levels of four spaces in

    @functools.cached_property
    def _bare(self) -> BareKeys:
        return BareKeys(self.colon.strip())

    # Writing

    def write(self, value: Any, depth: int = 0) -> str:
        if isinstance(value, Mapping):
            members = [self._write_key(key) + self.write(item, depth + 1) for key, item in value.items()]
            return "{" + self._join(members, depth) + "}"
        if isinstance(value, list | tuple):
            return "[" + self._join([self.write(item, depth + 1) for item in value], depth) + "]"
        if isinstance(value, str):
            return repr(str.__str__(value)) if self.like_repr else self.quotes[0].write(value)
        if not isinstance(value, int | float | Decimal | None) or (
            isinstance(value, float) and not math.isfinite(value)
        ):
            raise RequestError(f"{value!r:.60} is not a JSON value")
        return self.spellings(value)[0]

    def _write_key(self, key: Any) -> str:
        if not isinstance(key, str):
            raise RequestError(f"the key {key!r:.60} is not a string")
        return (key if self.bare_keys and self._bare.can_write(key) else self.write(key)) + self.colon

    def _join(self, items: list[str], depth: int) -> str:
        if self.indent_level is None or not items:
            return self.comma.join(items)
        outer = "\n" + "    " * (self.indent_level + depth)
        return ",".join(f"{outer}    {item}" for item in items) + outer

    def spellings(self, value: Any) -> list[str]:
        """The ways that a scalar may be written."""
        if isinstance(value, str):
            spellings = [quote.write(value) for quote in self.quotes if quote.can_write(value)]
            return [*spellings, repr(value)] if self.like_repr else spellings
        if value is None or isinstance(value, bool):
            return [words[(True, False, None).index(value)] for words in self.words]
        if isinstance(value, Decimal):
            spelled = repr(float(value)) if Decimal(repr(float(value))) == value else str(value)
            return [spelled, str(int(value))] if value == int(value) else [spelled]
        return [float.__repr__(value) if isinstance(value, float) else int.__repr__(value)]

    # Grammar

    def rule(self, rules: Rules, schema: Schema) -> str | None:
        return self.value_rule(rules, schema.shape)

    def value_rule(self, rules: Rules, shape: Shape) -> str:
        # Only a raw string can be unwritable. Any string then stands in for it, and the check refuses the call.
        def build() -> str:
            return either(self.alternatives(rules, shape.options) or self.alternatives(rules, [Text()]))

        if any(isinstance(option, Array | Object) for option in shape.options):
            return rules.deferred((self, shape), build)
        return rules.rule(body) if (body := build()).startswith("(") else body

    def alternatives(self, rules: Rules, options: Iterable[Any]) -> list[str]:
        result: list[str] = []
        strings: list[str] = []
        scalars: list[str] = []
        for option in options:
            spend(5)
            match option:
                case Constant(value):
                    (strings if isinstance(value, str) else scalars).extend(map(literal, self.spellings(value)))
                case Text():
                    strings += [quote.expression(rules, option) for quote in self.quotes]
                case Number():
                    result.append(number_rule(rules, option))
                case Array():
                    items = items_rule(rules, option, functools.partial(self.value_rule, rules), self._comma)
                    result.append(self._bracket(rules, "[", items, "]"))
                case Object():
                    result.append(self._bracket(rules, "{", self._members(rules, option), "}"))
        if rules.detail == Detail.TYPES and len(strings) > _MAX_LOOSE_CONSTANTS:
            rules.leave_out("enum")
            strings = [quote.expression(rules, Text()) for quote in self.quotes]
        result += [self._string_lexeme(rules, either(strings))] if strings else []
        return result + ([rules.lexeme(either(scalars))] if scalars else [])

    def _string_lexeme(self, rules: Rules, expression: str) -> str:
        is_lazy = any(len(quote.mark) > 1 for quote in self.quotes)
        return rules.lazy_lexeme(expression) if is_lazy else rules.lexeme(expression)

    def _bracket(self, rules: Rules, opener: str, inside: str, closer: str) -> str:
        if self.indent_level is None or not inside:
            return f"{literal(opener)} {inside} {literal(closer)}"
        line = f"/({_INDENT})?/"
        return f"{rules.lexeme(f'{literal(opener)} {line}')} {inside} {rules.lexeme(f'{line} {literal(closer)}')}"

    @property
    def _comma(self) -> str:
        return literal(self.comma) if self.indent_level is None else f"/,( |{_INDENT})/"

    def _members(self, rules: Rules, shape: Object) -> str:
        declared = {
            key: f"{self._key_lexeme(rules, key)} {self.value_rule(rules, value)}"
            for key, value in shape.properties.items()
            if value.options
        }
        others = [
            f"{self._other_key_lexeme(rules, text, shape)} {self.value_rule(rules, value)}"
            for text, value in shape.others
        ]
        return rules.members(shape, declared, others, self._comma)

    def _key_lexeme(self, rules: Rules, key: str) -> str:
        if self.bare_keys or (len(self.quotes) == 1 and not self.like_repr):
            return literal(self._write_key(key))
        return rules.lexeme(either(literal(spelling + self.colon) for spelling in self.spellings(key)))

    def _other_key_lexeme(self, rules: Rules, text: Text, shape: Object) -> str:
        if self.bare_keys:
            return self._bare.lexeme(rules, text, shape.properties)
        keys = either(quote.expression(rules, text, shape.properties) for quote in self.quotes)
        return self._string_lexeme(rules, f"{keys} {literal(self.colon)}")

    # Reading

    def read(self, cursor: Cursor, emit: Emit, schema: Schema | None) -> Reading[None]:
        if (yield from cursor.skip_space()) != "{":
            raise cursor.expected("an object of arguments")
        yield from self.read_value(cursor, emit)

    def read_value(self, cursor: Cursor, emit: Emit, depth: int = 0) -> Reading[None]:
        """Read one value and emit it as JSON."""
        first = yield from cursor.skip_space()
        if first in ("{", "["):
            if depth >= MAX_NESTING:
                raise MalformedError(f"values are nested more than {MAX_NESTING} deep")
            yield from self._read_container(cursor, emit, first, depth + 1)
        elif not (yield from self._read_string(cursor, emit)):
            pieces: list[str] = []
            yield from cursor.run(_SCALAR, pieces.append)
            scalar = "".join(pieces)
            word = next((JSON_WORDS[words.index(scalar)] for words in self.words if scalar in words), None)
            if not word and not _NUMBER.fullmatch(scalar):
                raise MalformedError(f"{scalar!r:.60} is not a value") if scalar else cursor.expected("a value")
            emit(word or scalar)

    def _read_string(self, cursor: Cursor, emit: Emit) -> Reading[bool]:
        for quote in self.quotes:
            if (yield from cursor.take(quote.mark)):
                emit('"')
                yield from quote.read(cursor, lambda text: emit(fragment(text)))
                emit('"')
                return True
        return False

    def _read_container(self, cursor: Cursor, emit: Emit, opener: str, depth: int) -> Reading[None]:
        closer = "}" if opener == "{" else "]"
        cursor.position += 1
        emit(opener)
        following = yield from cursor.skip_space()
        while following != closer:
            if opener == "{":
                yield from self._read_key(cursor, emit)
            yield from self.read_value(cursor, emit, depth)
            following = yield from cursor.skip_space()
            if following == ",":
                cursor.position += 1
                emit(", ")
            elif following != closer:
                raise cursor.expected(f"',' or {closer!r}")
        cursor.position += 1
        emit(closer)

    def _read_key(self, cursor: Cursor, emit: Emit) -> Reading[None]:
        yield from cursor.skip_space()
        if (yield from self._read_string(cursor, emit)):
            yield from cursor.skip_space()
            if not (yield from cursor.take(self.colon.strip())):
                raise cursor.expected(repr(self.colon.strip()))
        elif self.bare_keys and (match := (yield from cursor.match(self._bare.pattern))):
            emit(dump_string(match[1].strip()))
        else:
            raise cursor.expected("a key")
        emit(": ")

    def to_json(self, text: str) -> str | None:
        """The text as JSON, or None unless it is exactly one value."""
        cursor = Cursor(text, ended=True)
        pieces: list[str] = []
        try:
            next(self.read_value(cursor, pieces.append), None)
        except MalformedError:
            return None
        return None if cursor.unread or text[0].isspace() else "".join(pieces)


def items_rule(rules: Rules, array: Array, item: Callable[[Shape], str], comma: str) -> str:
    """An array's items, given the expression for one of a shape."""
    least, most = array.min_items, array.max_items
    spend(10 + len(array.rest.options) // 8)
    constants = [option for option in array.rest.options if isinstance(option, Constant)]
    if array.unique and not array.prefix and len(array.rest.options) == len(constants) <= NUM_BITS:
        distinct = dict.fromkeys(item(Shape([constant])) for constant in constants)
        if least <= len(distinct):
            return rules.any_order(list(distinct), [], comma, least=least, most=most)
    rules.leave_out("uniqueItems", array.unique and (most is None or most > 1))
    leading = (array.prefix or [array.rest])[:most]
    items = ""
    if most is None or most > len(leading):
        rest = f"{comma} {item(array.rest)}"
        items = repeat(rest, max(least - len(leading), 0), most and most - len(leading))
        rules.leave_out("minItems", least - len(leading) > MAX_COUNT)
        rules.leave_out("maxItems", most and most - len(leading) > MAX_COUNT)
    for index, shape in reversed(list(enumerate(leading))):
        items = rules.rule(f"{comma if index else ''} {item(shape)} {items}")
        items += "?" if index >= least else ""
    return items


JSON = Literals()
PYTHON = Literals((Quote('"', "python"), Quote("'", "python")), (PYTHON_WORDS, JSON_WORDS))
