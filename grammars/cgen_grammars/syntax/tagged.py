"""One tag for each argument. A string stands raw in its tag, so only the schema tells `007` from a number."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import regex

from cgen_grammars.errors import RequestError
from cgen_grammars.schema import Schema
from cgen_grammars.schema.budget import spend
from cgen_grammars.schema.pattern import EVERY_CHARACTER
from cgen_grammars.schema.shape import Array, Constant, Number, Object, Option, Text, is_string, type_of
from cgen_grammars.syntax import raw
from cgen_grammars.syntax.cursor import GAP, Cursor, Emit, Reading
from cgen_grammars.syntax.literals import JSON, MAX_KEY_LENGTH, PYTHON, Literals
from cgen_grammars.syntax.rules import ANYTHING, Rules, either, literal
from cgen_grammars.syntax.slots import loose_pattern
from cgen_grammars.syntax.strings import (
    dump_string,
    fragment,
    spelling_without,
    text_expression,
)

_MAX_READINGS = 256
TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")


class _Tag:
    """The text around one key and value."""

    def __init__(self, template: str) -> None:
        parts = regex.fullmatch(r"(?s)(\S.*)\$key(.*\S.*)\$value(.*\S.*)", template)
        if not parts:
            raise RequestError(f"dialect: the tag {template!r} needs text before, between and after $key and $value")
        self.before, self.between, self.after = parts.groups()
        self.terminator = self.after.rstrip()
        self.padding = self.between[len(self.between.rstrip()) :]
        key = f"(?P<key>[^{regex.escape(self.between[0])}\\n]{{0,{MAX_KEY_LENGTH}}})"
        between = regex.escape(self.between.removesuffix(self.between.lstrip()))
        between += loose_pattern(self.between).removeprefix(GAP)
        before = loose_pattern(self.before) + regex.escape(self.before[len(self.before.rstrip()) :])
        self.pattern = regex.compile(before + key + between)

    def can_hold(self, key: str) -> bool:
        return len(key) <= MAX_KEY_LENGTH and self.between[0] not in key and "\n" not in key


@dataclass(frozen=True)
class Tagged:
    """`tag` holds `$key` and `$value`. Values other than strings are written as `values`.

    `string_tag` is for formats that mark strings by a tag of their own. `scalars` is how a top-level number, boolean or
    null is written, if not as `values` are. `empty` is written for a call with no arguments. `$type` in the tag is
    the value's type, by its name in `type_names`. A string may also stand between the two texts of `wrapper`.
    """

    tag: str
    values: Literals = JSON
    string_tag: str | None = None
    scalars: Literals | None = None
    empty: str = ""
    separator: str = ""  # whitespace between two tags
    type_names: tuple[str, ...] = TYPES
    wrapper: tuple[str, str] | None = None

    def __post_init__(self) -> None:
        _ = self._tags  # a bad template fails where it is declared

    @functools.cached_property
    def _tags(self) -> dict[str, _Tag]:
        """By type."""
        if len(self.type_names) != len(TYPES) or self.separator.strip():
            raise RequestError(f"dialect: type_names must name {', '.join(TYPES)}, and separator be whitespace")
        texts = {kind: self.tag.replace("$type", name) for kind, name in zip(TYPES, self.type_names, strict=True)}
        texts["string"] = self.string_tag or texts["string"]
        tags = {text: _Tag(text) for text in set(texts.values())}
        return {kind: tags[text] for kind, text in texts.items()}

    @functools.cached_property
    def _distinct_tags(self) -> list[_Tag]:
        return list(dict.fromkeys(self._tags.values()))

    @property
    def _marks_strings(self) -> bool:
        return self._tags["string"] is not self._tags["number"]

    def write(self, arguments: dict[str, Any]) -> str:
        members = []
        for key, value in arguments.items():
            tag = self._tags["array" if isinstance(value, tuple) else type_of(value)]
            syntax = self.values if isinstance(value, dict | list | tuple) else self.scalars or self.values
            text = value if isinstance(value, str) else syntax.write(value)
            if self.wrapper and isinstance(value, str) and set(value) & set("<&\n"):
                text = value.join(self.wrapper)
            members.append(f"{tag.before}{key}{tag.between}{text}{tag.after}")
        return self.separator.join(members) or self.empty

    # Grammar

    def rule(self, rules: Rules, schema: Schema) -> str | None:
        options = [rule for shape in schema.objects if (rule := self._members(rules, shape, schema)) is not None]
        if self.empty and any(not shape.required and not shape.min_properties for shape in schema.objects):
            options.append(literal(self.empty))
        return either(options) if options else None

    def _members(self, rules: Rules, shape: Object, schema: Schema) -> str | None:
        declared = {}
        for key, value in shape.properties.items():
            options = value.options
            if options and len(schema.shape.options) > 1 and not self._marks_strings:
                # The lexer cannot follow raw text in one branch of a union and another value in the next.
                merged = [
                    o for other in schema.objects if key in other.properties for o in other.properties[key].options
                ]
                spend(len(schema.shape.options) + len(merged))
                rules.leave_out("anyOf", len(merged) > len(options) and any(isinstance(o, Text) for o in merged))
                options = merged if any(isinstance(option, Text) for option in merged) else options
            tagged = [(tag, rule) for tag, rule in self._values(rules, options) if tag.can_hold(key)]
            if tagged:
                declared[key] = either(f"{literal(tag.before + key + tag.between)} {rule}" for tag, rule in tagged)
        others = []
        for text, value in shape.others:
            for tag, rule in self._values(rules, value.options):
                spell = spelling_without(tag.between[0] + "\n")
                key = text_expression(rules, text, spell, spell(EVERY_CHARACTER), shape.properties)
                others.append(f"{rules.lexeme(f'{literal(tag.before)} {key} {literal(tag.between)}')} {rule}")
        is_spelled = shape.required <= declared.keys()
        return rules.members(shape, declared, others, literal(self.separator)) if is_spelled else None

    def _values(self, rules: Rules, options: list[Option]) -> list[tuple[_Tag, str]]:
        """For each tag that can hold one of the options, the rule for its value and all that follows the value."""
        spend(5 + len(options))
        string_tag = self._tags["string"]
        texts = strings = raw.strings(rules, options, string_tag.terminator)
        rest = [o for o in options if not is_string(o)]
        if any(isinstance(o, Text) for o in options) and not self._marks_strings:  # one lexeme must cover every option
            rules.leave_out("type", rest)
            texts, rest = strings + [raw.outline(option, self.scalars or self.values) for option in rest], []
        result = []
        if texts:
            body = f"{either(texts)} {literal(string_tag.terminator)}"
            bodies = [body]
            if self.wrapper:
                start, end = map(literal, self.wrapper)
                wrapped = f"{start} {either(strings)} {end} {literal(string_tag.terminator)}"
                bodies = [f"({body}) & ~({start} {ANYTHING})", wrapped]
            space = literal(string_tag.after.removeprefix(string_tag.terminator))
            result.append((string_tag, f"{either(map(rules.lazy_lexeme, bodies))} {space}"))
        for tag in self._distinct_tags:
            if held := [option for option in rest if tag in map(self._tags.get, _types(option))]:
                result.append((tag, f"{either(self._other_values(rules, held))} {literal(tag.after)}"))
        return result

    def _other_values(self, rules: Rules, options: list[Option]) -> list[str]:
        containers = [option for option in options if isinstance(option, Array | Object)]
        scalars = [option for option in options if not isinstance(option, Array | Object)]
        return self.values.alternatives(rules, containers) + (self.scalars or self.values).alternatives(rules, scalars)

    # Reading

    def read(self, cursor: Cursor, emit: Emit, schema: Schema | None) -> Reading[None]:
        members: list[list[str]] = []  # the readings of each member, the likeliest first
        num_emitted = 0
        emit("{")
        while found := (yield from self._read_key(cursor)):
            tag, key = found
            options = raw.options_for(schema.objects if schema else [], key)
            start = f"{', ' if members else ''}{dump_string(key)}: "
            is_padded = yield from cursor.take(tag.padding)
            terminator = tag.terminator if is_padded else tag.terminator.lstrip()
            is_marked = self._marks_strings
            if self.wrapper and tag is self._tags["string"] and (yield from cursor.take(self.wrapper[0])):
                is_marked, terminator = True, self.wrapper[1] + terminator
            takes_string = tag is self._tags["string"] and (is_marked or _takes_string(options))
            only_string = takes_string and (is_marked or _takes_only_strings(options))
            is_live = num_emitted == len(members)  # nothing is emitted past a member with two readings
            pieces: list[str] = []
            if only_string and is_live:
                emit(start + '"')
                yield from cursor.read_until(terminator, functools.partial(_emit_raw, emit, pieces))
                emit('"')
            elif takes_string:
                yield from cursor.read_until(terminator, pieces.append)
            else:
                yield from self._read_literal(cursor, terminator, pieces)
            text = "".join(pieces)
            readings = [dump_string(text)] if only_string else self._readings(text, options, takes_string)
            members.append([start + reading for reading in readings])
            if is_live and len(readings) == 1:
                num_emitted += 1
                emit("" if only_string else members[-1][0])
        chosen = [readings[0] for readings in members]
        if schema and any(len(readings) > 1 for readings in members):
            chosen = (yield from cursor.wait_for(lambda: _choose(members, schema))) or chosen
        emit("".join(chosen[num_emitted:]) + "}")

    def _read_key(self, cursor: Cursor) -> Reading[tuple[_Tag, str] | None]:
        for tag in self._distinct_tags:
            if match := (yield from cursor.match(tag.pattern)):
                return tag, match["key"]
        return None

    def _read_literal(self, cursor: Cursor, terminator: str, pieces: list[str]) -> Reading[None]:
        """Read up to the terminator, which inside a quoted string of a list or object is only data."""
        yield from cursor.read_until(terminator, pieces.append)
        if pieces and "".join(pieces).lstrip()[:1] in ("[", "{"):
            unclosed = _unclosed_quote("".join(pieces))
            while unclosed:
                more = [terminator]
                yield from cursor.read_until(terminator, more.append)
                pieces += more
                unclosed = _unclosed_quote(unclosed + "".join(more))

    def _readings(self, text: str, options: list[Option], takes_string: bool) -> list[str]:
        string = dump_string(text)
        if not takes_string:
            return [self.values.to_json(text.strip()) or PYTHON.to_json(text.strip()) or string]
        other = self.values.to_json(text) or (self.scalars and self.scalars.to_json(text))
        return [other, string] if other and other[0] != '"' and raw.takes(options, other) else [string]


_CLOSED_STRINGS = regex.compile(r"""(?s)(?:[^"']++|"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')*+""")


def _unclosed_quote(text: str) -> str:
    end = _CLOSED_STRINGS.match(text).end()
    return text[end : end + 1]


def _emit_raw(emit: Emit, pieces: list[str], text: str) -> None:
    pieces.append(text)
    emit(fragment(text))


def _types(option: Option) -> list[str]:
    """Of an option that is no string."""
    if isinstance(option, Number):
        return ["integer"] if option.integer else ["integer", "number"]
    return [
        type_of(option.value) if isinstance(option, Constant) else "array" if isinstance(option, Array) else "object"
    ]


def _takes_string(options: list[Option]) -> bool:
    return not options or any(map(is_string, options))


def _takes_only_strings(options: list[Option]) -> bool:
    return bool(options) and all(map(is_string, options))


def _choose(members: list[list[str]], schema: Schema) -> list[str] | None:
    """The first reading of all the members that the schema allows."""
    readings = list(itertools.islice(itertools.product(*members), _MAX_READINGS))
    index = schema.first_valid(("{" + "".join(reading) + "}" for reading in readings), sum(map(len, readings[0])))
    return None if index is None else list(readings[index])
