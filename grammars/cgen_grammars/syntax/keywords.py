"""Arguments as in a Python call: `city="Cork", days=2`."""

from dataclasses import dataclass
from typing import Any

from cgen_grammars.errors import RequestError
from cgen_grammars.schema import Schema
from cgen_grammars.schema.shape import Object, Shape, is_string
from cgen_grammars.syntax.cursor import Cursor, Emit, Reading
from cgen_grammars.syntax.literals import PYTHON, BareKeys, Literals
from cgen_grammars.syntax.rules import Rules, either, literal
from cgen_grammars.syntax.strings import dump_string

_KEYS = BareKeys("=")


@dataclass(frozen=True)
class Keywords:
    values: Literals = PYTHON
    containers: Literals | None = None  # how lists and objects are written, if not as `values` are
    only_strings: bool = False

    def write(self, arguments: dict[str, Any]) -> str:
        members = []
        for key, value in arguments.items():
            if self.only_strings and not isinstance(value, str):
                raise RequestError(f"{key!r} is not a string, and the format has only strings")
            syntax = self.containers if self.containers and isinstance(value, dict | list | tuple) else self.values
            members.append(f"{key}={syntax.write(value)}")
        return ", ".join(members)

    def rule(self, rules: Rules, schema: Schema) -> str | None:
        options = [rule for shape in schema.objects if (rule := self._members(rules, shape)) is not None]
        return either(options) if options else None

    def _members(self, rules: Rules, shape: Object) -> str | None:
        declared = {
            key: f"{literal(key + '=')} {rule}"
            for key, value in shape.properties.items()
            if _KEYS.can_write(key) and (rule := self._value(rules, value))
        }
        others = [
            f"{_KEYS.lexeme(rules, text, shape.properties)} {rule}"
            for text, value in shape.others
            if (rule := self._value(rules, value))
        ]
        return rules.members(shape, declared, others, literal(", ")) if shape.required <= declared.keys() else None

    def _value(self, rules: Rules, shape: Shape) -> str | None:
        if self.only_strings:
            strings = filter(is_string, shape.options)
            return either(options) if (options := self.values.alternatives(rules, strings)) else None
        return self.values.value_rule(rules, shape) if shape.options else None

    def read(self, cursor: Cursor, emit: Emit, schema: Schema | None) -> Reading[None]:
        emit("{")
        separator = ""
        yield from cursor.skip_space()
        while match := (yield from cursor.match(_KEYS.pattern)):
            emit(f"{separator}{dump_string(match[1].strip())}: ")
            yield from self.values.read_value(cursor, emit)
            if (yield from cursor.skip_space()) != ",":
                break
            cursor.position += 1
            separator = ", "
            yield from cursor.skip_space()
        emit("}")
