"""Whether a reply's calls parse, name real tools, validate, and are right by the rules of BFCL's AST evaluation."""

import re
from dataclasses import dataclass
from typing import Any

import jsonschema

from cgen.bench.regex_parsing import Call
from cgen.bench.workload import Task

OPTIONAL = ""  # among an argument's accepted values: it may be left out
_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}


@dataclass(frozen=True)
class Score:
    parses: bool
    names_tool: bool
    validates: bool
    is_right: bool | None  # None without an answer key
    has_call: bool
    has_bad_call: bool  # one that cannot be read, names no tool or breaks its schema
    is_cut_off: bool


def score(task: Task, calls: list[Call] | None, is_cut_off: bool = False, has_failed: bool = False) -> Score:
    schemas, found = task.schemas, calls or []
    are_named = all(call["name"] in schemas for call in found)
    are_valid = are_named and all(_validates(call["arguments"], schemas[call["name"]]) for call in found)
    is_whole = not (is_cut_off or has_failed)
    parses = bool(found) and is_whole
    is_right = None if task.answers is None else is_whole and matches(found, task.answers, schemas)
    has_bad_call = not are_valid or (calls is None and is_whole)
    return Score(parses, parses and are_named, parses and are_valid, is_right, bool(found), has_bad_call, is_cut_off)


def matches(calls: list[Call], answers: list[dict[str, Any]], schemas: dict[str, dict[str, Any]]) -> bool:
    """Each answer takes the first free call that fits it, and no call is left over."""
    free = list(calls)
    for answer in answers:
        ((name, accepted),) = answer.items()
        fitting = (at for at, call in enumerate(free) if call["name"] == name and _fit(call, accepted, schemas[name]))
        if (index := next(fitting, None)) is None:
            return False
        del free[index]
    return not free


def _validates(arguments: dict[str, Any], schema: dict[str, Any]) -> bool:
    return jsonschema.validators.validator_for(schema)(schema).is_valid(arguments)


def _fit(call: Call, accepted: dict[str, list[Any]], schema: dict[str, Any]) -> bool:
    arguments, properties = call["arguments"], schema.get("properties", {})
    return (
        _has_right_keys(arguments, accepted)
        and set(schema.get("required", [])) <= arguments.keys() <= properties.keys()
        and all(_is_accepted(value, accepted[key], properties[key]) for key, value in arguments.items())
    )


def _has_right_keys(given: dict[str, Any], accepted: dict[str, Any]) -> bool:
    needed = {key for key, values in accepted.items() if OPTIONAL not in _listed(values)}
    return needed <= given.keys() <= accepted.keys()


def _is_accepted(value: Any, accepted: list[Any], schema: Any) -> bool:
    declared = _declared_type(schema)
    if declared is float and type(value) is int and abs(value) < 1e308:
        value = float(value)
    if _key_type(accepted, declared) is not declared:  # such as a variable's name for an array: no leniency
        return _has_type(value, accepted, declared) and value in accepted
    if type(value) is not declared:
        return False
    if declared is dict:
        return any(_is_same_object(value, option) for option in accepted)
    if declared is not list:
        return _folded(value) in map(_folded, accepted)
    return _is_accepted_list(value, accepted, _declared_type(schema.get("items")))


def _is_accepted_list(value: Any, accepted: list[Any], item_type: type) -> bool:
    options = [option for option in accepted if isinstance(option, list)]
    # BFCL checks the items' types only where the argument cannot be left out.
    if options == accepted and not any(all(_has_type(item, option, item_type) for item in value) for option in options):
        return False
    is_same = _is_same_object if item_type is dict else lambda item, wanted: _folded(item) == _folded(wanted)
    options += [[]] * (OPTIONAL in accepted)
    return any(len(option) == len(value) and all(map(is_same, value, option)) for option in options)


def _is_same_object(value: Any, accepted: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(accepted, dict) and _has_right_keys(value, accepted)):
        return False
    return all(_folded(item) in map(_folded, _listed(accepted[key])) for key, item in value.items())


def _declared_type(schema: Any) -> type:
    """BFCL takes an argument without one plain type for a string."""
    return _TYPES.get(str(schema.get("type")), str) if isinstance(schema, dict) else str


def _key_type(accepted: list[Any], default: type) -> type:
    return next((type(option) for option in accepted if option != OPTIONAL), default)


def _has_type(value: Any, accepted: list[Any], declared: type) -> bool:
    return type(value) in (declared, _key_type(accepted, declared))


def _listed(values: Any) -> list[Any]:
    return values if isinstance(values, list) else [values]


def _folded(value: Any) -> Any:
    """Case, spaces, the kind of quote and some punctuation do not count in a string."""
    return re.sub(r"[-,./_*^ ]", "", value.lower().replace("'", '"')) if isinstance(value, str) else value
