"""A tag for each argument, member and item. Values stand raw, so only the schema tells their types."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import regex

from cgen_grammars.errors import RequestError
from cgen_grammars.schema import Schema
from cgen_grammars.schema.budget import spend
from cgen_grammars.schema.pattern import EVERY_CHARACTER
from cgen_grammars.schema.shape import Array, Constant, Object, Option, Shape, Text, is_string
from cgen_grammars.syntax import raw
from cgen_grammars.syntax.cursor import GAP, Cursor, Emit, MalformedError, Reading
from cgen_grammars.syntax.literals import JSON, MAX_KEY_LENGTH, MAX_NESTING, items_rule
from cgen_grammars.syntax.rules import ANYTHING, Rules, either, literal
from cgen_grammars.syntax.strings import dump_string, spelling_without, text_expression

_Element = str | list[tuple[str, "_Element"]]  # its text, or the keys and elements in it


@dataclass(frozen=True)
class Nested:
    """`open` and `close` hold `$key`. The items of a list are elements named `item`."""

    open: str = "<$key>"
    close: str = "</$key>"
    item: str = "item"

    def __post_init__(self) -> None:
        if not all(regex.fullmatch(r"(?s)\S.*\$key\S.*", tag) for tag in (self.open, self.close)):
            raise RequestError(f"dialect: the tags {self.open!r} and {self.close!r} need text before and after $key")

    @functools.cached_property
    def _parts(self) -> list[str]:
        """Before and after the key in the opening tag, and then in the closing one."""
        return [*self.open.split("$key"), *self.close.split("$key")]

    @functools.cached_property
    def _reserved(self) -> str:
        """The characters that no key holds."""
        return self._parts[1][0] + self._parts[3][0] + "/\n"

    @functools.cached_property
    def _patterns(self) -> tuple[Any, Any]:
        """An opening tag, and a closing one from its key on."""
        before, after, _, end = map(regex.escape, self._parts)
        key = f"([^{regex.escape(self._reserved)}]{{0,{MAX_KEY_LENGTH}}})"
        return regex.compile(GAP + before + key + after), regex.compile(key + end)

    def write(self, value: Any) -> str:
        if not isinstance(value, Mapping | list | tuple):
            return value if isinstance(value, str) else JSON.write(value)
        members = value.items() if isinstance(value, Mapping) else ((self.item, item) for item in value)
        before, after, closer, end = self._parts
        return "".join(f"{before}{key}{after}{self.write(item)}{closer}{key}{end}" for key, item in members)

    # Grammar

    def rule(self, rules: Rules, schema: Schema) -> str | None:
        options = [rule for shape in schema.objects if (rule := self._members(rules, shape)) is not None]
        return either(options) if options else None

    def _members(self, rules: Rules, shape: Object) -> str | None:
        declared = {
            key: self._element(rules, literal(key), value)
            for key, value in shape.properties.items()
            if value.options and len(key) <= MAX_KEY_LENGTH and not set(key) & set(self._reserved)
        }
        spell = spelling_without(self._reserved)
        others = [  # no grammar can make a free key's two tags agree, so the first counts
            self._element(rules, text_expression(rules, text, spell, spell(EVERY_CHARACTER), shape.properties), value)
            for text, value in shape.others
        ]
        return rules.members(shape, declared, others, "") if shape.required <= declared.keys() else None

    def _element(self, rules: Rules, key: str, shape: Shape) -> str:
        before, after, _, end = map(literal, self._parts)
        content = rules.deferred((self, shape), lambda: self._content(rules, shape.options))
        return f"{rules.lexeme(f'{before} {key} {after}')} {content} {rules.lexeme(f'{key} {end}')}"

    def _content(self, rules: Rules, options: list[Option]) -> str:
        """All between an opening tag and the key of the closing one."""
        spend(5 + len(options))
        before, closer = self._parts[0], self._parts[2]
        scalars = [option for option in options if not isinstance(option, Array | Object) and not is_string(option)]
        texts = raw.strings(rules, options, closer)
        if any(isinstance(option, Text) for option in options):  # one lexeme must then cover every scalar
            rules.leave_out("type", scalars)
            texts, scalars = texts + [raw.outline(option, JSON) for option in scalars], []
        inner = JSON.alternatives(rules, scalars) + [""] * _is_null_when_empty(options)
        for option in options:
            if isinstance(option, Array):
                inner.append(items_rule(rules, option, functools.partial(self._element, rules, literal(self.item)), ""))
            elif isinstance(option, Object) and (members := self._members(rules, option)) is not None:
                inner.append(members)
        choices = [f"{rule} {literal(closer)}" for rule in inner]
        if texts or not choices:  # any text stands in for what cannot be spelled, and the check refuses the call
            text = rf"({either(texts or [ANYTHING])} & ~(/\s*/ {literal(before)} {ANYTHING}))"
            choices.append(rules.lazy_lexeme(f"{text} {literal(closer)}"))
        return either(choices)

    # Reading

    def read(self, cursor: Cursor, emit: Emit, schema: Schema | None) -> Reading[None]:
        emit(self._object((yield from self._read_elements(cursor, 0)), schema.objects if schema else []))

    def _read_elements(self, cursor: Cursor, depth: int) -> Reading[list[tuple[str, _Element]]]:
        opening, closing = self._patterns
        elements: list[tuple[str, _Element]] = []
        while tag := (yield from cursor.match(opening)):
            if depth >= MAX_NESTING:
                raise MalformedError(f"values are nested more than {MAX_NESTING} deep")
            inner, pieces = (yield from self._read_elements(cursor, depth + 1)), list[str]()
            yield from cursor.read_until(self._parts[2], pieces.append)
            if (inner and "".join(pieces).strip()) or not (yield from cursor.match(closing)):
                raise cursor.expected(repr(self.close.replace("$key", tag[1])))
            elements.append((tag[1], inner or "".join(pieces)))
        return elements

    def _object(self, elements: list[tuple[str, _Element]], shapes: list[Object]) -> str:
        members = (f"{dump_string(key)}: {self._json(value, raw.options_for(shapes, key))}" for key, value in elements)
        return "{" + ", ".join(members) + "}"

    def _json(self, element: _Element, options: list[Option]) -> str:
        arrays = [option for option in options if isinstance(option, Array)]
        objects = [option for option in options if isinstance(option, Object)]
        if isinstance(element, str):
            if not element and _is_null_when_empty(options):
                return "null"
            if not element and (arrays or objects) and not any(map(is_string, options)):
                return "[]" if arrays else "{}"
            scalar = None if element.lstrip()[:1] in '"[{' else JSON.to_json(element)
            return scalar if scalar and raw.takes(options, scalar) else dump_string(element)
        if (objects and not arrays) or any(key != self.item for key, _ in element):
            return self._object(element, objects)
        items = (
            self._json(item, [o for array in arrays for o in (array.prefix[at : at + 1] or [array.rest])[0].options])
            for at, (_, item) in enumerate(element)
        )
        return "[" + ", ".join(items) + "]"


def _is_null_when_empty(options: list[Option]) -> bool:
    """Whether null is allowed, and nothing else that has no text."""
    return any(isinstance(option, Constant) and option.value is None for option in options) and not any(
        is_string(option)
        or (isinstance(option, Array) and not option.min_items)
        or (isinstance(option, Object) and not option.required)
        for option in options
    )
