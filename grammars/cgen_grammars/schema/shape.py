"""The part of a schema that a mask can enforce, as a graph of plain alternatives.

A shape never forbids a valid value, except that it closes objects which declare `properties`.
"""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from typing import Any

from cgen_grammars.errors import RequestError
from cgen_grammars.schema import lark
from cgen_grammars.schema.budget import spend
from cgen_grammars.schema.formats import FORMATS
from cgen_grammars.schema.normalize import TYPES
from cgen_grammars.schema.pattern import least_length, matches
from cgen_grammars.schema.validate import find_error, is_integer
from cgen_grammars.tools.tool import LARK_KEYWORD

_MAX_BRANCHES = 256  # of unions multiplied together; a union past this is left to the check
_JOINERS = frozenset({"$ref", "$defs", "allOf", "anyOf", "oneOf"})  # settled by making branches
_NO_SHAPE = frozenset({"not", "if", "contains", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"})

Clause = dict[str, Any]  # one subschema, whose own unions and references are accounted for elsewhere
Branch = tuple[Clause, ...]  # clauses that must all hold


@dataclass(eq=False)
class Shape:
    """A value is one of `options`. With none, no value fits."""

    options: list["Option"] = field(default_factory=list)
    left_out: frozenset[str] = frozenset()  # on a schema's root: the keywords that its shapes do not hold in full
    most_forced: int = 0  # on a schema's root: about the most characters that may follow each other with no choice


@dataclass(frozen=True, eq=False)
class Constant:
    value: str | int | Decimal | bool | None


@dataclass(frozen=True)
class Text:
    patterns: tuple[str, ...] = ()
    min_length: int = 0
    max_length: int | None = None
    excluded_patterns: tuple[str, ...] = ()


@dataclass(frozen=True)
class Bound:
    value: int | Decimal
    exclusive: bool = False


@dataclass(frozen=True)
class Number:
    integer: bool
    low: Bound | None = None
    high: Bound | None = None
    step: int | Decimal | None = None


@dataclass(eq=False)
class Array:
    prefix: list[Shape]
    rest: Shape
    min_items: int
    max_items: int | None
    unique: bool


@dataclass(eq=False)
class Object:
    properties: dict[str, Shape]
    required: set[str]
    others: list[tuple[Text, Shape]]  # undeclared keys, and their values
    min_properties: int
    max_properties: int | None
    dependencies: list[tuple[str, str]]  # the first key needs the second
    is_ordered: bool = False  # keys come as they are declared


Option = Constant | Text | Number | Array | Object


def is_string(option: Option) -> bool:
    return isinstance(option, Text) or (isinstance(option, Constant) and isinstance(option.value, str))


def type_of(value: Any) -> str:
    if is_integer(value):
        return "integer"
    kinds = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "number")


def build_shape(document: Clause, owner: str, close_objects: bool, keep_order: bool) -> Shape:
    builder = _Builder(document, owner, close_objects, keep_order)
    root = builder.shape([document])
    try:
        for shape, schemas in builder.queue:  # grows as it is read
            shape.options = [option for branch in builder.branches(schemas, ()) for option in builder.options(branch)]
            builder.is_at_root = False
    except RecursionError as error:
        raise RequestError(f"{owner}: the schema's references are chained too deeply") from error
    except re.error as error:
        raise RequestError(f"{owner}: a pattern is not a regular expression: {error}") from error
    root.most_forced = _prune([shape for shape, _ in builder.queue])
    root.left_out = frozenset(builder.left_out)
    return root


def _values(branch: Branch, keyword: str) -> list[Any]:
    return [clause[keyword] for clause in branch if keyword in clause]


def _limits(branch: Branch, noun: str) -> tuple[int, int | None]:
    return max(_values(branch, "min" + noun), default=0), min(_values(branch, "max" + noun), default=None)


class _Builder:
    def __init__(self, document: Clause, owner: str, close_objects: bool, keep_order: bool) -> None:
        self.document = document
        self.owner = owner
        self.close_objects = close_objects
        self.keep_order = keep_order
        self.is_at_root = True
        self.left_out: set[str] = set()
        self.shapes: dict[frozenset[int], Shape] = {}
        self.queue: list[tuple[Shape, list[Any]]] = []
        self.expanded: dict[int, list[Branch]] = {}

    def target(self, schema: Clause) -> Any:
        return self.document["$defs"][schema["$ref"].rpartition("/")[2]]

    def shape(self, schemas: Iterable[Any]) -> Shape:
        """The shape of values that meet all the schemas. Its options are filled in later, which allows recursion."""
        direct = [self.target(s) if isinstance(s, dict) and s.keys() == {"$ref"} else s for s in schemas]
        spend(3 + len(direct))
        binding = [s for s in direct if s is False or (s and s is not True)]
        key = frozenset(map(id, binding))
        if key not in self.shapes:
            self.shapes[key] = Shape()
            self.queue.append((self.shapes[key], binding))
        return self.shapes[key]

    def branches(self, schemas: list[Any], path: tuple[int, ...]) -> list[Branch]:
        result: list[Branch] = [()]
        for schema in schemas:
            result = self.combine(result, self.expand(schema, path), "allOf")
        return result

    def expand(self, schema: Any, path: tuple[int, ...]) -> list[Branch]:
        if isinstance(schema, bool):
            return [()] if schema else []
        if id(schema) in path:
            raise RequestError(f"{self.owner}: a $ref leads back to itself with no object or array between")
        if id(schema) not in self.expanded:
            path = (*path, id(schema))
            parts = schema.get("allOf", []) + ([self.target(schema)] if "$ref" in schema else [])
            own: Branch = (schema,) if schema.keys() - _JOINERS else ()
            is_never_met = schema.get("not") in ({}, True)
            result = [] if is_never_met else self.combine([own], self.branches(parts, path), "allOf")
            for keyword in filter(schema.__contains__, ("anyOf", "oneOf")):
                members = [branch for member in schema[keyword] for branch in self.expand(member, path)]
                result = self.combine(result, members, keyword)
            if len(schema.get("oneOf", ())) > 1:
                self.left_out.add("oneOf")  # taken for anyOf, which differs where the branches overlap
            self.expanded[id(schema)] = result
        spend(1 + len(self.expanded[id(schema)]))
        return self.expanded[id(schema)]

    def combine(self, left: list[Branch], right: list[Branch], keyword: str) -> list[Branch]:
        if min(len(left), len(right)) > 1 and len(left) * len(right) > _MAX_BRANCHES:
            self.left_out.add(keyword)
            right = [(_LEFT_OPEN,)]
        distinct = {}
        for first, second in itertools.product(left, right):
            spend(2 + (len(first) + len(second)) // 4)
            clauses = {id(clause): clause for clause in first + second}
            distinct[frozenset(clauses)] = tuple(clauses.values())
        return list(distinct.values())

    def options(self, branch: Branch) -> Iterator[Option]:
        spend(8 + 4 * len(branch))
        types = set(TYPES)
        for names in _values(branch, "type"):
            types &= {*names, "integer"} if "number" in names else {*names}
        if listed := [[value] for value in _values(branch, "const")] + _values(branch, "enum"):
            spend(len(listed[0]))
            values = [value for value in listed[0] if type_of(value) in types]
            if len(listed) > 1 or any(clause.keys() - {"type", "enum", "const"} for clause in branch):
                clauses = [_without(clause, listed[0]) for clause in branch]
                values = [value for value in values if not find_error(self.document, clauses, value)]
            yield from (_constant(value, "number" in types) for value in values)
            return
        self.left_out.update(*(_NO_SHAPE.intersection(clause) for clause in branch))
        if "string" in types:
            self.left_out.update(["format"] if "regex" in _values(branch, "format") else [])
            self.left_out.update([LARK_KEYWORD] if _values(branch, LARK_KEYWORD) else [])
            yield from _text(branch)
        if "integer" in types:
            self.left_out.update(["multipleOf"] if len(set(_values(branch, "multipleOf"))) > 1 else [])
            yield from _number(branch, "number" not in types)
        if "boolean" in types:
            yield from (Constant(True), Constant(False))
        if "null" in types:
            yield Constant(None)
        if "array" in types:
            yield self.array(branch)
        if "object" in types:
            yield self.object(branch)

    def array(self, branch: Branch) -> Array:
        def item(clause: Clause, index: int) -> Any:
            prefix = clause.get("prefixItems", ())
            return prefix[index] if index < len(prefix) else clause.get("items", True)

        length = max(map(len, _values(branch, "prefixItems")), default=0)
        *prefix, rest = (self.shape(item(clause, index) for clause in branch) for index in range(length + 1))
        least, most = _limits(branch, "Items")
        least = max([least, *(clause.get("minContains", 1) for clause in branch if "contains" in clause)])
        return Array(prefix, rest, least, most, any(_values(branch, "uniqueItems")))

    def object(self, branch: Branch) -> Object:
        required = [key for keys in _values(branch, "required") for key in keys]
        needs = [pair for table in _values(branch, "dependentRequired") for pair in table.items()]
        dependencies = [(key, other) for key, others in needs for other in others]
        mentioning = [*branch, *self.conditional_clauses(branch)]
        keys = [
            key for keyword in ("properties", "required") for clause in mentioning for key in clause.get(keyword, ())
        ]
        keys += [key for pair in dependencies for key in pair]
        spend(15 + len(keys) + len(needs) + 8 * len(dependencies))
        least, most = _limits(branch, "Properties")

        extras = _values(branch, "additionalProperties") + _values(branch, "unevaluatedProperties")
        # An empty `properties` means "no arguments" at the root, and "any object" inside.
        declares = any(listed or self.is_at_root or extras for listed in _values(branch, "properties"))
        is_closed = self.close_objects and declares and all(extra is False for extra in extras)
        is_closed = is_closed and least <= len(set(keys))
        patterns = tuple(dict.fromkeys(p for clause in mentioning for p in clause.get("patternProperties", ())))
        key_options: list[Option] = [Text()]
        if names := _values(branch, "propertyNames"):
            key_options = [o for b in self.branches([*names, _STRING], ()) for o in self.options(b)]
            keys += [str(o.value) for o in key_options if isinstance(o, Constant) and not is_closed]
            keys = [key for key in keys if not find_error(self.document, names, key)]

        others = []
        for text in (option for option in key_options if isinstance(option, Text)):
            spend(len(patterns))
            self.left_out.update(["patternProperties"] if len(patterns) > 1 else [])  # a key may match several
            for pattern in patterns:
                key_text = Text((*text.patterns, pattern), text.min_length, text.max_length)
                others.append((key_text, self.shape(_pattern_schema(clause, pattern) for clause in branch)))
            if not is_closed:
                key_text = Text(text.patterns, text.min_length, text.max_length, patterns)
                others.append((key_text, self.shape(_values(branch, "additionalProperties"))))
        properties = {
            key: self.shape(schema for clause in branch for schema in _key_schemas(clause, key))
            for key in dict.fromkeys(keys)
        }
        return Object(properties, set(required), others, least, most, dependencies, self.keep_order)

    def conditional_clauses(self, branch: Branch) -> list[Clause]:
        """Clauses that apply only sometimes. Closing an object must not forbid their keys."""
        found = {id(clause): clause for clause in branch}
        clauses = list(branch)
        for clause in clauses:  # grows as it is read
            schemas = [clause[keyword] for keyword in ("if", "then", "else") if keyword in clause]
            for schema in (*schemas, *clause.get("dependentSchemas", {}).values()):
                inner = (c for b in self.expand(schema, ()) for c in b if id(c) not in found)
                spend(sum(map(len, self.expand(schema, ()))) // 4)
                clauses += [found.setdefault(id(c), c) for c in inner]
        return clauses[len(branch) :]


_STRING = {"type": ["string"]}
_LEFT_OPEN = {"additionalProperties": True}  # stands for a union too large to expand, whose keys are unknown


def _without(clause: Clause, listed: list[Any]) -> Clause:
    """The clause less what its branch has settled, which would take quadratic time to check again."""
    return {k: v for k, v in clause.items() if v is not listed and k not in _JOINERS}


def _key_schemas(clause: Clause, key: str) -> list[Any]:
    schemas = [schema for pattern, schema in clause.get("patternProperties", {}).items() if matches(pattern, key)]
    if key in clause.get("properties", ()):
        schemas.append(clause["properties"][key])
    return schemas or [clause.get("additionalProperties", True)]


def _pattern_schema(clause: Clause, pattern: str) -> Any:
    if patterns := clause.get("patternProperties"):
        return patterns.get(pattern, True)
    return clause.get("additionalProperties", True)


def _constant(value: Any, may_be_float: bool = True) -> Option:
    spend(2)
    if type(value) is int and may_be_float:
        return Constant(Decimal(value))  # which may be written 2 or 2.0
    if isinstance(value, list):
        return Array([Shape([_constant(item)]) for item in value], Shape(), len(value), len(value), False)
    if isinstance(value, dict):
        return Object({key: Shape([_constant(item)]) for key, item in value.items()}, set(value), [], 0, None, [])
    return Constant(value if may_be_float or not isinstance(value, Decimal) else int(value))


def _text(branch: Branch) -> Iterator[Text]:
    patterns = _values(branch, "pattern") + [FORMATS[name] for name in _values(branch, "format") if name in FORMATS]
    patterns += map(lark.to_pattern, _values(branch, LARK_KEYWORD))
    least, most = _limits(branch, "Length")
    if most is None or least <= most:
        yield Text(tuple(dict.fromkeys(patterns)), least, most)


def _number(branch: Branch, integer: bool) -> Iterator[Number]:
    def bounds(inclusive: str, exclusive: str) -> list[Bound]:
        return [Bound(v) for v in _values(branch, inclusive)] + [Bound(v, True) for v in _values(branch, exclusive)]

    low = max(bounds("minimum", "exclusiveMinimum"), key=lambda b: (b.value, b.exclusive), default=None)
    high = min(bounds("maximum", "exclusiveMaximum"), key=lambda b: (b.value, not b.exclusive), default=None)
    step = max(_values(branch, "multipleOf"), default=None)
    if integer and step is not None:
        step = Fraction(step).numerator  # the whole multiples of 1.5 are the multiples of 3
    if has_multiple(Fraction(step or integer), low, high):
        yield Number(integer, low, high, None if integer and step == 1 else step)


def has_multiple(unit: Fraction, low: Bound | None, high: Bound | None) -> bool:
    """Whether a multiple of the unit lies within the bounds. A unit of 0 stands for any number."""
    if not low or not high:
        return True
    first, last = Fraction(low.value), Fraction(high.value)
    if not unit:
        return first < last or (first == last and not low.exclusive and not high.exclusive)
    first = (math.floor(first / unit) + 1 if low.exclusive else math.ceil(first / unit)) * unit
    return first < last or (first == last and not high.exclusive)


def _prune(shapes: list[Shape]) -> int:
    """Drop what no finite value can meet, so that the mask never leads into a dead end. Returns `most_forced`."""
    empty = set(shapes)  # until shown otherwise
    lengths: dict[Shape, int] = {}  # of some value, so no less than what the shape can force
    num_empty = None
    while num_empty != len(empty):
        num_empty = len(empty)
        spend(len(shapes) // 8)
        for shape in reversed(shapes):  # children first, so that few rounds are needed
            if shape in empty and (first := next((o for o in shape.options if _is_possible(o, empty)), None)):
                empty.remove(shape)
                lengths[shape] = _forced_length(first, lengths)
    for shape in shapes:
        shape.options = [option for option in shape.options if _is_possible(option, empty)]
        for option in shape.options:
            if isinstance(option, Array):
                option.max_items = _most_items(option, empty)
            elif isinstance(option, Object):
                option.others = [(key, value) for key, value in option.others if value not in empty]
    return max((_forced_length(option, lengths) for shape in shapes for option in shape.options), default=0)


def _forced_length(option: Option, lengths: dict[Shape, int]) -> int:
    if isinstance(option, Constant):
        return len(str(option.value)) + 2
    if isinstance(option, Text):
        return max(map(least_length, option.patterns), default=0) + 2
    if isinstance(option, Array):
        rest = max(option.min_items, 1) * (lengths.get(option.rest, 0) + 2)
        return sum(lengths.get(item, 0) + 2 for item in option.prefix) + rest
    if isinstance(option, Object):
        members = {key: len(key) + lengths.get(value, 0) + 6 for key, value in option.properties.items()}
        needed = members if option.min_properties or option.dependencies else option.required
        chosen = max((length for key, length in members.items() if key not in needed), default=0)
        return sum(members[key] for key in needed) + chosen
    return 2


def _most_items(array: Array, empty: set[Shape]) -> int | None:
    limits = [index for index, item in enumerate([*array.prefix, array.rest]) if item in empty]
    return min(limits if array.max_items is None else [*limits, array.max_items], default=None)


def _is_possible(option: Option, empty: set[Shape]) -> bool:
    if isinstance(option, Array):
        spend(3 + len(option.prefix) // 8)
        most = _most_items(option, empty)
        return most is None or option.min_items <= most
    if isinstance(option, Object):
        spend(3 + (len(option.properties) + len(option.others)) // 8)
        keys = {key for key, value in option.properties.items() if value not in empty}
        least = max(option.min_properties, len(option.required))
        has_room = least <= len(keys) or any(value not in empty for _, value in option.others)
        return (
            option.required <= keys and has_room and (option.max_properties is None or least <= option.max_properties)
        )
    return True
