"""Any JSON Schema that people bring, checked and rewritten as one flat 2020-12 document.

The result holds validation keywords only, exact numbers, patterns for `regex`, and references of the form `#/$defs/N`.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from jsonschema_specifications import REGISTRY
from referencing import Anchor, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DynamicAnchor

from cgen_grammars.errors import RequestError
from cgen_grammars.schema import lark
from cgen_grammars.schema.budget import OverBudgetError, spend
from cgen_grammars.schema.pattern import to_python
from cgen_grammars.tools.tool import LARK_KEYWORD

MAX_DEPTH = 100  # of subschemas; a reference starts again from zero

TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_TYPE_ALIASES = {
    **dict.fromkeys(("dict", "map", "hashmap"), "object"),
    **dict.fromkeys(("list", "tuple", "arraylist"), "array"),
    **dict.fromkeys(("float", "double"), "number"),
    **dict.fromkeys(("int", "long"), "integer"),
    "str": "string",
    "bool": "boolean",
    "none": "null",
}
_ONE_SCHEMA = {"items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"}
_ONE_SCHEMA |= {"unevaluatedItems", "unevaluatedProperties"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_COUNTS = {end + noun for end in ("min", "max") for noun in ("Length", "Items", "Properties", "Contains")}
_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_KEYWORDS = _ONE_SCHEMA | _SCHEMA_LISTS | _SCHEMA_MAPS | _COUNTS | _NUMBERS
_KEYWORDS |= {
    "type",
    "enum",
    "const",
    "pattern",
    "format",
    "required",
    "dependentRequired",
    "uniqueItems",
    LARK_KEYWORD,
}


def _id_of(schema: Any) -> str | None:
    uri = schema.get("$id", schema.get("id")) if isinstance(schema, dict) else None
    return uri if isinstance(uri, str) and not uri.startswith("#") else None


def _subschemas(schema: Any) -> Iterator[Any]:
    spend(10)
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        if isinstance(value, list) and (keyword in _SCHEMA_LISTS or keyword == "items"):
            yield from value
        elif isinstance(value, dict) and (keyword in _SCHEMA_MAPS or keyword in ("$defs", "definitions")):
            yield from value.values()
        elif keyword in _ONE_SCHEMA:
            yield value


def _anchors(specification: Specification[Any], schema: Any) -> Iterator[Any]:
    for keyword in ("$anchor", "$dynamicAnchor", "$id", "id"):
        name = schema.get(keyword) if isinstance(schema, dict) else None
        if isinstance(name, str) and (keyword.endswith("nchor") or name.startswith("#")):
            kind: Any = DynamicAnchor if keyword == "$dynamicAnchor" else Anchor
            yield kind(name=name.removeprefix("#"), resource=specification.create_resource(schema))


# Real schemas mix the drafts, whatever their `$schema` says.
_ANY_DRAFT: Specification[Any] = Specification(  # type: ignore[call-arg]  # mypy misses the fields
    name="any draft",
    id_of=_id_of,
    subresources_of=_subschemas,
    anchors_in=_anchors,
    maybe_in_subresource=lambda segments, resolver, subresource: resolver.in_subresource(subresource),
)


def normalize(schema: Any, owner: str) -> dict[str, Any]:
    """The flat document. `owner` starts the message of a RequestError."""
    return _Normalizer(schema, owner).document(schema)


class _Normalizer:
    def __init__(self, schema: Any, owner: str) -> None:
        self.root_resolver = REGISTRY.resolver_with_root(_ANY_DRAFT.create_resource(schema))
        self.owner = owner
        self.names: dict[tuple[Any, ...], str] = {}
        self.targets: list[tuple[str, str, Any]] = []

    def document(self, schema: Any) -> dict[str, Any]:
        root = self.schema(schema, self.root_resolver, "#", 0)
        definitions = {}
        for name, path, target in self.targets:  # grows as it is read
            definitions[name] = self.schema(target.contents, target.resolver, path, 0)
        return {**(root if isinstance(root, dict) else {"allOf": [root]}), "$defs": definitions}

    def refuse(self, path: str, problem: str) -> RequestError:
        return RequestError(f"{self.owner}: {path[:200]} {problem}")

    def schema(self, schema: Any, resolver: Any, path: str, depth: int) -> Any:
        spend(8 + len(path) // 1000 + (len(schema) if isinstance(schema, dict) else 0))
        if depth > MAX_DEPTH:
            raise self.refuse("the schema", f"is nested more than {MAX_DEPTH} deep")
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise self.refuse(path, f"must be a schema, not {schema!r:.60}")
        if depth and _id_of(schema):
            resolver = resolver.in_subresource(_ANY_DRAFT.create_resource(schema))
        result: dict[str, Any] = {}
        for keyword, value in _modernize(schema).items():
            if keyword in _REFERENCES:
                reference = {"$ref": self.reference(value, resolver, path)}
                result = {"allOf": [result], **reference} if "$ref" in result else result | reference
            elif keyword in _KEYWORDS and (value is not None or keyword == "const"):
                value = self.keyword(keyword, value, resolver, f"{path}/{keyword}", depth + 1)
                result[keyword] = result[keyword] + value if keyword in result else value
        return {"anyOf": [result, {"type": ["null"]}]} if schema.get("nullable") is True else result

    def keyword(self, keyword: str, value: Any, resolver: Any, path: str, depth: int) -> Any:
        if keyword == "type":
            return self.types(value, path)
        if keyword in _ONE_SCHEMA:
            return self.schema(value, resolver, path, depth)
        if keyword in _SCHEMA_LISTS:
            members = enumerate(self.expect(value, list | tuple, path, "a list"))
            return [self.schema(member, resolver, f"{path}/{index}", depth) for index, member in members]
        if keyword in _SCHEMA_MAPS:
            read_key = self.pattern if keyword == "patternProperties" else self.text
            entries = self.expect(value, dict, path, "an object").items()
            return {read_key(key, path): self.schema(sub, resolver, f"{path}/{key}", depth) for key, sub in entries}
        if keyword in _COUNTS or keyword in _NUMBERS:
            return self.number(keyword, value, path)
        if keyword == LARK_KEYWORD:
            return self.grammar(self.text(value, path))
        match keyword:
            case "required":
                return self.keys(value, path)
            case "dependentRequired":
                return {key: self.keys(keys, path) for key, keys in self.expect(value, dict, path, "an object").items()}
            case "enum":
                return self.value(self.expect(value, list | tuple, path, "a list"), path, depth)
            case "const":
                return self.value(value, path, depth)
            case "pattern":
                return self.pattern(value, path)
            case "format":
                return self.text(value, path)
        return self.expect(value, bool, path, "true or false")

    def expect(self, value: Any, kind: Any, path: str, description: str) -> Any:
        if not isinstance(value, kind):
            raise self.refuse(path, f"must be {description}, not {value!r:.60}")
        return value

    def text(self, value: Any, path: str) -> str:
        spend(1)
        if not self.expect(value, str, path, "a string").isascii() and re.search("[\ud800-\udfff]", value):
            raise self.refuse(ascii(path), f"holds half of a surrogate pair: {value!a:.60}")
        return str.__str__(value)

    def keys(self, value: Any, path: str) -> list[str]:
        return [self.text(key, path) for key in self.expect(value, list | tuple, path, "a list of keys")]

    def types(self, value: Any, path: str) -> list[str]:
        names = [str(name).lower() for name in (value if isinstance(value, list | tuple) else [value])]
        types = {_TYPE_ALIASES.get(name, name) for name in names}
        if not types <= TYPES | {"any"}:
            raise self.refuse(path, f"is {value!r:.60}; use one of {sorted(TYPES)}")
        return sorted(TYPES if "any" in types else types)

    def number(self, keyword: str, value: Any, path: str) -> int | Decimal:
        if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
            raise self.refuse(path, f"must be a number, not {value!r:.60}")
        number = self.value(value, path, 0)
        if keyword in _COUNTS and (number < 0 or number != int(number)):
            raise self.refuse(path, f"must be a whole number, zero or more, not {value}")
        if keyword == "multipleOf" and number <= 0:
            raise self.refuse(path, f"must be above zero, not {value}")
        return int(number) if keyword in _COUNTS else number

    def value(self, value: Any, path: str, depth: int) -> Any:
        spend(1)
        if depth > MAX_DEPTH + 1:
            raise self.refuse("the schema", f"is nested more than {MAX_DEPTH} deep")
        if isinstance(value, str):
            return self.text(value, path)
        if isinstance(value, dict):
            return {self.text(key, path): self.value(member, path, depth + 1) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(member, path, depth + 1) for member in value]
        if isinstance(value, float | Decimal) and Decimal(value).is_finite():
            return Decimal(str(value))
        return self.expect(value, int | None, path, "a JSON value")

    def pattern(self, value: Any, path: str) -> str:
        try:
            return to_python(self.expect(value, str, path, "a string"))
        except re.error as error:
            raise self.refuse(path, f"is not a regular expression: {error}") from error

    def grammar(self, text: str) -> str:
        try:
            lark.to_pattern(text)
        except OverBudgetError:
            raise
        except ValueError as error:
            raise self.refuse("the grammar", f"cannot be used: {error}") from error
        return text

    def reference(self, uri: Any, resolver: Any, path: str) -> str:
        spend(30 + len(self.text(uri, f"{path}/$ref")))
        try:
            target = resolver.lookup(uri)
        except (Unresolvable, ValueError, TypeError, AttributeError) as error:  # the others: a pointer into a scalar
            if resolver is not self.root_resolver:  # many schemas use ids as labels, and point from the root
                return self.reference(uri, self.root_resolver, path)
            reason = "points at nothing" if uri.startswith("#") else "is in another document, which is never loaded"
            raise self.refuse(path, f"has a $ref that {reason}: {uri!r}") from error
        # What a dynamic reference inside the target means depends on the documents passed on the way to it.
        scope = dict.fromkeys(reversed([base for base, _ in target.resolver.dynamic_scope()]))
        spend(10 * len(scope))
        key = (id(target.contents), *scope)
        if key not in self.names:
            self.names[key] = str(len(self.names))
            self.targets.append((self.names[key], uri, target))
        return f"#/$defs/{self.names[key]}"


def _modernize(schema: dict[str, Any]) -> dict[str, Any]:
    """The keywords of older drafts under their present names."""
    schema = dict(schema)
    if isinstance(schema.get("items"), list | tuple):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.get("additionalItems")
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool):
            schema[exclusive] = schema.pop(bound, None) if schema[exclusive] else None
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    if isinstance(properties := schema.get("properties"), dict):
        flagged = [key for key, sub in properties.items() if isinstance(sub, dict) and sub.get("required") is True]
        if flagged and isinstance(required := schema.get("required") or [], list):
            schema["required"] = required + flagged
    if isinstance(dependencies := schema.get("dependencies"), dict):
        for key, needed in dependencies.items():
            keyword = "dependentRequired" if isinstance(needed, list) else "dependentSchemas"
            if isinstance(known := schema.get(keyword, {}), dict):
                spend(1 + len(known) // 64)
                schema[keyword] = {**known, key: needed}
    return schema
