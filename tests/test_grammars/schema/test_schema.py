import itertools
import json
import random
import re
import time
from decimal import Decimal
from ipaddress import IPv6Address

import pytest
from jsonschema import FormatChecker

from cgen_grammars import Constraint, RequestError, Turn, Vocabulary, catalog, prepare_tools, unmasked_keywords
from cgen_grammars.schema.formats import FORMATS
from test_grammars.samples import FAMILIES, WEATHER, calls_of, cases, tool

HERMES = catalog.find("hermes")
BYTES = Vocabulary.of_bytes()
CHECKED_AFTERWARDS = {"s-hard-if-then": "if", "s-hard-not": "not", "s-hard-lookahead": "pattern"}
UNSPELLABLE = {"s-hard-raw-ambiguous"}


def is_masked_in(dialect, text, tools):
    return Constraint(BYTES, dialect, Turn(prepare_tools(tools))).accepts(text.encode())


def mask_allows(schema, text):
    return Constraint(BYTES, HERMES, Turn(answer_schema=schema)).accepts(text.encode())


@pytest.mark.parametrize("case", cases("schemas"), ids=lambda case: case["id"])
def test_case(case):
    tools = prepare_tools([case["tool"]])
    unmasked = set(unmasked_keywords(tools[0])) - {"oneOf", "maxLength"}
    assert unmasked == ({CHECKED_AFTERWARDS[case["id"]]} if case["id"] in CHECKED_AFTERWARDS else set())
    for name, label in itertools.product(FAMILIES, ("valid", "invalid")):
        dialect = catalog.find(name)
        for arguments in case[label]:
            calls = [{"name": tools[0].name, "arguments": arguments}]
            try:
                text = dialect.render(calls, tools)
            except RequestError:
                assert name not in ("hermes", "granite", "kimi_k2", "gpt_oss")
                assert label == "invalid" or case["id"] in UNSPELLABLE, (name, arguments)
                continue
            parsed = dialect.parse(text, tools)
            if label == "valid":
                assert json.dumps(calls_of(parsed)) == json.dumps(calls), (name, text)
                assert dialect.accepts(text, tools), (name, text)
            else:
                assert not parsed.tool_calls and not dialect.accepts(text, tools), (name, text)
                assert case["id"] in CHECKED_AFTERWARDS or not is_masked_in(dialect, text, tools), (name, text)


def test_numeric_bounds_are_exact():
    rng = random.Random(0)
    for _ in range(60):
        low, high = sorted(Decimal(rng.randint(-1200, 1200)) / rng.choice([1, 10, 100, 1000]) for _ in range(2))
        low = Decimal(0) if rng.random() < 0.2 and high > 0 else low
        high = Decimal(0) if rng.random() < 0.2 and low < 0 else high
        opens = rng.random() < 0.5, rng.random() < 0.5
        keywords = "exclusiveMinimum" if opens[0] else "minimum", "exclusiveMaximum" if opens[1] else "maximum"
        schema = {"type": "number", keywords[0]: float(low), keywords[1]: float(high)}
        for bound, offset in itertools.product((low, high, 0), ("0", "0.0001", "-0.0001", "1", "-1", "0.10", "1000")):
            value = bound + Decimal(offset)
            inside = low < value < high or (value == low and not opens[0]) or (value == high and not opens[1])
            assert mask_allows(schema, format(value, "f")) == inside, (schema, value)


@pytest.mark.parametrize(
    "pattern", ["^a|b$", "(^ab|c)d?", r"^\d{2,3}$", r"^[^a'\\]+$", "a.c", r"^(a|)\W*$", "^$", r"[\d-]\"", "b*?$"]
)
def test_patterns_are_masked_as_python_searches_them(pattern):
    rng = random.Random(pattern)
    tools = prepare_tools([tool({"v": {"type": "string", "pattern": pattern}})])
    for dialect in map(catalog.find, ("hermes", "lfm2", "glm47", "gemma4")):
        for _ in range(40):
            value = "".join(rng.choices("abcd12-'\"\\\t", k=rng.randint(0, 4)))
            text = dialect.render([{"name": "f", "arguments": {"v": value}}], tools)
            assert is_masked_in(dialect, text, tools) == bool(re.search(pattern, value)), text


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "pattern": r"^\p{Lu}[\p{L}-]+$"}, "Éa-б", "éa"),
        ({"type": "string", "pattern": r"^(?<x>[ab])\k<x>\b"}, "aa", "ab"),
        ({"type": "string", "pattern": r"^[\w-.]+$"}, "a-.", "a,"),
        ({"type": "string", "enum": ["s"], "nullable": True}, None, "m"),
        ({"type": "dict", "properties": {"a": {"type": "float", "required": True}}}, {"a": 1.5}, {}),
        ({"items": [{"minimum": 0, "exclusiveMinimum": True}], "additionalItems": False}, [1], [0]),
        ({"type": "number", "multipleOf": 0.01}, 19.99, 19.999),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, 1e-07, -1e-07),
        ({"type": "number", "multipleOf": 0.25, "maximum": 9}, 2.5, 2.6),
        ({"type": "number", "multipleOf": 2.5}, 5.0, 6.0),
        ({"type": "number", "multipleOf": 0.75}, 1.5, 1.0),
        ({"type": "number", "multipleOf": 5}, 10.0, 11.0),
        ({"type": "string", "format": "uri-reference"}, "../a?b#c", "a b"),
        ({"type": "string", "format": "regex"}, "a+", "(a"),
        ({"type": "array", "contains": {"const": 1}}, [2, 1], [2]),
        ({"dependencies": {"a": ["b"], "c": {"required": ["d"]}}}, {"a": 1, "b": 1}, {"c": 1}),
        ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, 1, 3),
        ({"$id": "urn:x", "$defs": {"a": {"$anchor": "n", "type": "null"}}, "items": {"$ref": "#n"}}, [None], [1]),
        ({"properties": {"a": {}}, "if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"b": 1, "a": 1}, {"a": 1}),
        (
            {"allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": ["b"]}]} for i in range(12)]},
            {"b": 1},
            {"a0": 1},
        ),
        (
            tool({f"k{i}": {"type": "null"} for i in range(70)})["parameters"],
            {f"k{69 - i}": None for i in range(70)},
            {},
        ),
        ({"enum": [f"value {i}" for i in range(20_000)]}, "value 19999", "value 20000"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_schemas_from_other_generators(schema, valid, invalid):
    tools = prepare_tools([tool({"v": schema})])
    for value in (valid, invalid):
        text = HERMES.render([{"name": "f", "arguments": {"v": value}}], tools)
        assert HERMES.accepts(text, tools) == (value is valid)


def test_a_number_that_rounds_onto_its_bound_is_refused():
    tools = [tool({"v": {"exclusiveMaximum": 1}})]
    text = HERMES.render([{"name": "f", "arguments": '{"v": 0.99999999999999999999}'}], tools)
    assert "exclusiveMaximum" in HERMES.parse(text, tools).errors[0]


def test_a_check_that_would_never_end_fails_the_call(monkeypatch):
    monkeypatch.setattr("cgen_grammars.schema.validate._MAX_SECONDS", 0.05)
    doubling = {str(i): {"allOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(40)} | {"40": {}}
    for schema in ({"$ref": "#/$defs/0"}, {"pattern": "^(a|aa)+$"}):
        tools = [tool({"v": schema}, **{"$defs": doubling})]
        text = HERMES.render([{"name": "f", "arguments": {"v": "a" * 80 + "b"}}])
        assert "too long" in HERMES.parse(text, tools).errors[0]


def test_declared_objects_are_closed_by_the_mask_only():
    text = HERMES.render([{"name": "weather", "arguments": {"city": "Cork", "mood": 1}}])
    assert not HERMES.accepts(text, [WEATHER]) and HERMES.parse(text, [WEATHER]).tool_calls


def test_formats_agree_with_the_standard_library():
    for year, month, day in itertools.product((0, 4, 1900, 2000, 2023, 2024), range(14), range(33)):
        date = f"{year:04}-{month:02}-{day:02}"
        assert bool(re.search(FORMATS["date"], date)) == FormatChecker().conforms(date, "date")
    rng = random.Random(0)
    for _ in range(3000):
        address = ":".join(rng.choices(["", "1", "abcd", "0", "1.2.3.4"], [2, 4, 4, 4, 1], k=rng.randint(2, 9)))
        try:
            is_valid = bool(IPv6Address(address))
        except ValueError:
            is_valid = False
        assert bool(re.search(FORMATS["ipv6"], address)) == is_valid, address


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"$ref": "#/$defs/Gone"}, "points at nothing"),
        ({"$ref": "#/required/0/x"}, "points at nothing"),
        ({"$ref": "common.json#/Zone"}, "never loaded"),
        ({"$ref": "#/properties/v"}, "back to itself"),
        ({"$ref": "#"}, "no value"),
        ({"type": "integer", "minimum": 10, "maximum": 5}, "no value"),
        ({"type": "integer", "exclusiveMinimum": 1, "exclusiveMaximum": 2}, "no value"),
        ({"type": "string", "enum": [1]}, "no value"),
        ({"type": "array", "items": False, "minItems": 1}, "no value"),
        ({"type": "text"}, "#/properties/v/type"),
        ({"minLength": "3"}, "must be a number"),
        ({"multipleOf": 0}, "above zero"),
        ({"pattern": "(a"}, "not a regular expression"),
        ({"properties": ["a"]}, "must be an object"),
        ("string", "must be a schema"),
        (nested(101), "deep"),
        ({"anyOf": [{}] * 20_001}, "subschemas"),
        ({"enum": list(range(100_001))}, "enum values"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_schemas_are_refused_quickly_and_by_name(schema, reason):
    tools = prepare_tools([WEATHER, tool({"v": schema}, "culprit")])
    start = time.process_time()
    with pytest.raises(RequestError, match=f"culprit.*{re.escape(reason)}"):
        Constraint(BYTES, HERMES, Turn(tools))
    assert time.process_time() - start < 1


def test_tools_past_the_limit_together_are_refused_quickly():
    tools = prepare_tools([tool({f"k{k}": {"maximum": i} for k in range(30)}, f"t{i}") for i in range(1000)])
    start = time.process_time()
    with pytest.raises(RequestError, match="20,000 subschemas in all"):
        Constraint(BYTES, HERMES, Turn(tools))
    assert time.process_time() - start < 1


def test_an_optional_key_that_nothing_meets_is_left_out():
    tools = [tool({"a": {"enum": []}, "b": {"type": "null"}}, required=[])]
    assert HERMES.accepts(HERMES.render([{"name": "f", "arguments": {"b": None}}]), tools)
    assert not is_masked_in(HERMES, HERMES.render([{"name": "f", "arguments": {"a": None}}]), tools)


def test_a_required_key_that_the_format_cannot_spell_is_refused():
    with pytest.raises(RequestError, match=r"'f'.*cannot spell"):
        catalog.find("pythonic").accepts("", [tool({"a=b": {}})])


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "llama4_pythonic"])
def test_a_thousand_tools(name):
    dialect = catalog.find(name)
    properties = [{f"k{i}_{k}": {"type": "integer", "maximum": i + k} for k in range(8)} for i in range(1000)]
    tools = [tool(members, f"tool_{i}", required=[]) for i, members in enumerate(properties)]
    assert dialect.accepts(dialect.render([{"name": "tool_999", "arguments": {"k999_3": 1}}], tools), tools)
