"""The check that every finished call passes: jsonschema, with exact numbers, strict JSON and a budget.

Every use of a subschema is paid for. The keywords whose work that does not bound are replaced.
"""

import contextlib
import contextvars
import json
import math
import re
from collections.abc import Callable, Hashable, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from cgen_grammars.schema import lark
from cgen_grammars.schema.budget import OverBudgetError, budget, spend
from cgen_grammars.schema.formats import FORMATS
from cgen_grammars.schema.pattern import matches, to_python
from cgen_grammars.tools.tool import LARK_KEYWORD

Errors = Iterator[ValidationError]

_MAX_EXPONENT = 400
# By the ids of a subschema and a value. Without it, references that fan out take exponential time.
_verdicts: contextvars.ContextVar[dict[tuple[int, int], ValidationError | None]] = contextvars.ContextVar("verdicts")


class Fault(NamedTuple):
    message: str
    keyword: str | None = None
    rule: Any = None  # the keyword's value in the schema
    value: Any = None  # that breaks it


def checking(length: int) -> contextlib.AbstractContextManager[None]:
    """The budget for a text of this many characters."""
    return budget(min(200_000 + 100 * length, 1_500_000))


def is_integer(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Decimal) and value == value.to_integral_value())


def _multiple_of(validator: Any, step: Any, value: Any, schema: Any) -> Errors:
    if validator.is_type(value, "number") and Fraction(value) % Fraction(step):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Errors:
    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _lark(validator: Any, grammar: str, value: Any, schema: Any) -> Errors:
    if isinstance(value, str) and not lark.accepts(grammar, value):
        yield ValidationError(f"{value!r} does not match the grammar")


def _format(validator: Any, name: str, value: Any, schema: Any) -> Errors:
    if isinstance(value, str) and name in FORMATS and not matches(f"(?a){FORMATS[name]}(?!\n)", value):
        yield ValidationError(f"{value!r} is not a {name}")
    elif isinstance(value, str) and name == "regex":
        try:
            to_python(value)
        except re.error as error:
            yield ValidationError(f"{value!r} is not a regex: {error}")


def _frozen(value: Any) -> Hashable:
    """Equal for values that JSON Schema calls equal."""
    spend(1)
    if isinstance(value, dict):
        return frozenset((key, _frozen(member)) for key, member in value.items())
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    return (bool, value) if isinstance(value, bool) else value


def _enum(validator: Any, listed: list[Any], value: Any, schema: Any) -> Errors:
    if not (value in listed if isinstance(value, str) else _frozen(value) in map(_frozen, listed)):
        yield ValidationError(f"{value!r} is not one of {listed[:20]!r}")


def _const(validator: Any, const: Any, value: Any, schema: Any) -> Errors:
    if _frozen(value) != _frozen(const):
        yield ValidationError(f"{const!r} was expected")


def _unique_items(validator: Any, is_unique: bool, value: Any, schema: Any) -> Errors:
    if is_unique and isinstance(value, list) and len(set(map(_frozen, value))) < len(value):
        yield ValidationError(f"{value!r} has non-unique elements")


def _pattern_properties(validator: Any, patterns: dict[str, Any], value: Any, schema: Any) -> Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, subschema in patterns.items():
            if matches(pattern, key):
                yield from validator.descend(value[key], subschema, path=key)


def _declared(validator: Any, value: Any, schema: Any) -> set[Any]:
    """The keys or indices that this schema itself names."""
    spend(len(value))
    if isinstance(value, list):
        return set(range(min(len(value), len(schema.get("prefixItems", ())))))
    names, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    return {key for key in value if key in names or any(matches(pattern, key) for pattern in patterns)}


def _evaluated(validator: Any, value: Any, schema: Any, is_outermost: bool = True) -> set[Any]:
    """The keys or indices that a schema, and the subschemas that apply beside it, have evaluated."""

    def passes(subschema: Any, item: Any = value) -> bool:
        return not any(validator.descend(item, subschema))

    if isinstance(schema, bool):
        return set()
    spend(10)
    is_list = isinstance(value, list)
    rest, unevaluated = ("items", "unevaluatedItems") if is_list else ("additionalProperties", "unevaluatedProperties")
    if rest in schema or (unevaluated in schema and not is_outermost):
        return set(_places(value))
    found = _declared(validator, value, schema)
    if is_list and "contains" in schema:
        found |= {index for index, item in enumerate(value) if passes(schema["contains"], item)}
    beside = [*schema.get("allOf", ()), *schema.get("anyOf", ()), *schema.get("oneOf", ())]
    beside += [inner for key, inner in schema.get("dependentSchemas", {}).items() if not is_list and key in value]
    if "$ref" in schema:
        beside.append(validator._resolver.lookup(schema["$ref"]).contents)
    if "if" in schema:
        beside += [schema["if"], schema.get("then" if passes(schema["if"]) else "else", True)]
    return found.union(*(_evaluated(validator, value, inner, False) for inner in beside if passes(inner)))


def _places(value: Any) -> Any:
    spend(len(value))
    return range(len(value)) if isinstance(value, list) else value


def _the_rest(kind: type, find_taken: Callable[[Any, Any, Any], set[Any]]) -> Callable[..., Errors]:
    """A keyword that applies to the members which `find_taken` leaves."""

    def check(validator: Any, subschema: Any, value: Any, schema: Any) -> Errors:
        if isinstance(value, kind):
            taken = find_taken(validator, value, schema)
            for place in (place for place in _places(value) if place not in taken):
                if subschema is False:
                    yield ValidationError(f"{place!r} is not allowed")
                yield from validator.descend(value[place], subschema, path=place)  # type: ignore[index]

    return check


_Validator: Any = validators.extend(
    Draft202012Validator,
    {
        "multipleOf": _multiple_of,
        "pattern": _pattern,
        "format": _format,
        LARK_KEYWORD: _lark,
        "enum": _enum,
        "const": _const,
        "uniqueItems": _unique_items,
        "patternProperties": _pattern_properties,
        "additionalProperties": _the_rest(dict, _declared),
        "unevaluatedProperties": _the_rest(dict, _evaluated),
        "unevaluatedItems": _the_rest(list, _evaluated),
    },
    type_checker=Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, value: is_integer(value)),
)
_descend = _Validator.descend


def _first_error(validator: Any, instance: Any, schema: Any, path: Any = None, **rest: Any) -> Errors:
    spend(2)
    verdicts, key = _verdicts.get(), (id(schema), id(instance))
    if key not in verdicts:
        if isinstance(schema, dict):
            spend(10 + sum(2 + len(part) // 8 if isinstance(part, list | dict) else 2 for part in schema.values()))
            spend(sum(map(len, schema.get("dependentRequired", {}).values())) // 8)
        error = verdicts[key] = next(_descend(validator, instance, schema, path, **rest), None)
    elif error := verdicts[key]:  # its path has been written to since
        details = {name: getattr(error, name) for name in ("validator", "validator_value", "instance")}
        error = ValidationError(error.message, path=[] if path is None else [path], **details)
    if error:
        spend(15 + len(error.message) // 16)
        yield error


_Validator.descend = _first_error
_Validator.iter_errors = lambda self, instance: self.descend(instance, self.schema)


def find_error(document: dict[str, Any], schemas: list[Any], value: Any) -> ValidationError | None:
    """The first way in which the value fails these parts of the document."""
    spend(30)
    validator = _Validator(document, registry=Registry())  # an empty registry retrieves nothing
    token = _verdicts.set({})
    try:
        return next((error for schema in schemas for error in validator.descend(value, schema)), None)
    finally:
        _verdicts.reset(token)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} appears twice")
        members[key] = value
    return members


def _exact(text: str) -> Decimal:
    if not math.isfinite(float(text)) or abs(Decimal(text).adjusted()) > _MAX_EXPONENT:
        raise ValueError(f"the number {text} is out of range")
    return Decimal(text)


def _rounded(text: str) -> Decimal:
    return Decimal(repr(float(text)))


def load(text: str) -> Any:
    """Strict JSON with exact numbers. Raises ValueError."""
    return json.loads(text, parse_float=_exact, parse_constant=_exact, object_pairs_hook=_unique_keys)


def find_fault(document: dict[str, Any], text: str) -> Fault | None:
    """Why this JSON text is invalid, or None if it is valid."""
    try:
        with checking(len(text)):
            spend(len(text) // 16)
            exact = load(text)
            error = find_error(document, [document], exact)
            # Most callers read floats, and 0.99999999999999999999 is not below 1 for them.
            if error is None and (rounded := json.loads(text, parse_float=_rounded)) != exact:
                error = find_error(document, [document], rounded)
    except OverBudgetError:
        return Fault("the schema takes too much work to check on this value")
    except (ValueError, ArithmeticError, re.error) as problem:
        return Fault(f"invalid JSON: {problem}")
    except RecursionError:
        return Fault("the value is nested too deeply to check")
    if error is None:
        return None
    error = best_match([error])
    message = re.sub(r"Decimal\('([^']*)'\)", r"\1", error.message[:1000])
    keyword = str(error.validator or "false")
    return Fault(f"{error.json_path} fails {keyword!r}: {message:.300}", keyword, error.validator_value, error.instance)
