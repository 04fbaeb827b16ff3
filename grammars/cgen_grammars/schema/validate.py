"""The check that every finished call passes: jsonschema, with exact numbers and strict JSON."""

import contextlib
import contextvars
import json
import math
import re
import time
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from cgen_grammars.schema.formats import FORMATS
from cgen_grammars.schema.pattern import to_python

# A pattern that backtracks, or references that fan out, can take exponential time and would hold up the engine.
_MAX_SECONDS = 2.0
_deadline: contextvars.ContextVar[float] = contextvars.ContextVar("deadline")
_MAX_EXPONENT = 400


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    """Validators run only inside this, and raise TimeoutError when it runs out."""
    token = _deadline.set(time.thread_time() + _MAX_SECONDS)
    try:
        yield
    finally:
        _deadline.reset(token)


def matches(pattern: str, text: str) -> bool:
    return regex.search(pattern, text, timeout=_MAX_SECONDS) is not None


def is_integer(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Decimal) and value == value.to_integral_value())


def _multiple_of(validator: Any, step: Any, value: Any, schema: Any) -> Iterator[ValidationError]:
    if validator.is_type(value, "number") and Fraction(value) % Fraction(step):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _reference(validator: Any, uri: str, value: Any, schema: Any) -> Any:
    if time.thread_time() > _deadline.get():
        raise TimeoutError
    return Draft202012Validator.VALIDATORS["$ref"](validator, uri, value, schema)


def _format(validator: Any, name: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and name in FORMATS and not re.fullmatch(FORMATS[name], value, re.ASCII):
        yield ValidationError(f"{value!r} is not a {name}")
    elif isinstance(value, str) and name == "regex":
        try:
            to_python(value)
        except re.error as error:
            yield ValidationError(f"{value!r} is not a regex: {error}")


_Validator = validators.extend(
    Draft202012Validator,
    {"multipleOf": _multiple_of, "pattern": _pattern, "format": _format, "$ref": _reference},
    type_checker=Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, value: is_integer(value)),
)


def build_validator(document: dict[str, Any]) -> Any:
    return _Validator(document, registry=Registry())  # an empty registry retrieves nothing


@_time_limit()
def meets(validator: Any, schemas: list[Any], value: Any) -> bool:
    """Whether the value meets these parts of the validator's document."""
    return all(validator.evolve(schema=schema).is_valid(value) for schema in schemas)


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


@_time_limit()
def find_fault(validator: Any, text: str) -> str | None:
    """Why this JSON text is invalid, or None if it is valid."""
    try:
        exact = load(text)
        error = best_match(validator.iter_errors(exact))
        # Most callers read floats, and 0.99999999999999999999 is not below 1 for them.
        if error is None and (rounded := json.loads(text, parse_float=_rounded)) != exact:
            error = best_match(validator.iter_errors(rounded))
    except (ValueError, ArithmeticError, re.error, regex.error) as problem:
        return f"invalid JSON: {problem}"
    except RecursionError:
        return "the value is nested too deeply to check"
    except TimeoutError:
        return "a 'pattern' or '$ref' takes too long to check"
    if error is None:
        return None
    message = re.sub(r"Decimal\('([^']*)'\)", r"\1", error.message)
    return f"{error.json_path} fails {error.validator or 'false'!r}: {message:.300}"
