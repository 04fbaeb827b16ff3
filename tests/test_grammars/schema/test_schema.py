import itertools
import json
import random
import re
from decimal import Decimal
from ipaddress import IPv6Address

import pytest
from jsonschema import Draft202012Validator, FormatChecker

from cgen_grammars import Constraint, RequestError, Turn, Vocabulary, catalog, prepare_tools, unmasked_keywords
from cgen_grammars.schema.formats import FORMATS
from test_grammars.samples import FAMILIES, WEATHER, calls_of, cases, tool

HERMES = catalog.find("hermes")
BYTES = Vocabulary.of_bytes()
CHECKED_AFTERWARDS = {"s-hard-if-then": "if", "s-hard-not": "not", "s-hard-lookahead": "pattern"}
UNSPELLABLE = {"s-hard-raw-ambiguous"}
UNTYPED = {("minimax_m3", "s-array-untyped")}  # nested tags tell an empty list from a string only by the schema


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
                assert label == "invalid" or case["id"] in UNSPELLABLE or (name, case["id"]) in UNTYPED, (
                    name,
                    arguments,
                )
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


def test_declared_objects_are_closed_by_the_mask_only():
    text = HERMES.render([{"name": "weather", "arguments": {"city": "Cork", "mood": 1}}])
    assert not HERMES.accepts(text, [WEATHER]) and HERMES.parse(text, [WEATHER]).tool_calls


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "llama4_pythonic"])
def test_empty_properties_mean_no_arguments_at_the_root_and_any_object_inside(name):
    dialect, free = catalog.find(name), {"type": "object", "properties": {}}
    arguments = {"inputs": {"ref": "main"}}
    for declared, is_open in [
        (tool({"inputs": free}), True),
        (tool({"inputs": free | {"additionalProperties": False}}), False),
        (tool({"inputs": free | {"unevaluatedProperties": False}}), False),
        (tool({}), False),
    ]:
        assert is_masked_in(dialect, dialect.render([{"name": "f", "arguments": arguments}]), [declared]) == is_open


def test_an_answer_has_its_keys_in_the_declared_order():
    rng = random.Random(0)
    for _ in range(16):
        keys = rng.sample("abc", 3)
        extras = {"minProperties": rng.randint(0, 3), "maxProperties": rng.randint(2, 4)}
        extras |= {"dependentRequired": {rng.choice(keys): [rng.choice(keys)]}}
        inner = tool({key: {} for key in keys}, required=rng.sample(keys, rng.randint(0, 2)))["parameters"]
        inner |= dict(rng.sample(list(extras.items()), rng.randint(0, 1))) | {
            "additionalProperties": rng.random() < 0.5
        }
        turn = Turn(answer_schema={"items": inner})
        for written in (order for count in range(4) for order in itertools.permutations("abcz", count)):
            value = dict.fromkeys(written, 1)
            is_in_order = list(written) == [key for key in [*keys, "z"] if key in written]
            expected = is_in_order and Draft202012Validator(inner).is_valid(value)
            assert Constraint(BYTES, HERMES, turn).accepts(json.dumps([value]).encode()) == expected, (inner, value)


def test_the_replaced_keywords_agree_with_jsonschema():
    rng = random.Random(0)
    values = [0, 1, True, "a", [], [1], [1, True], [1, 1], [[0], [False]], [1, "a", 0], {}, {"a": 1}, {"a": True}]
    values += [{"a": 1, "b": "a"}, {"ab": 0, "c": 1}]

    def schema(depth):
        if not depth:
            return rng.choice([True, False, {"type": "integer"}, {"$ref": "#/$defs/x"}, {"required": ["a"]}])
        inner = [schema(rng.randrange(depth)) for _ in range(2)]
        keywords = {"enum": rng.sample(values, 9), "const": rng.choice(values), "uniqueItems": True}
        keywords |= dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), inner)
        keywords |= {key: {"a": inner[0]} for key in ("properties", "patternProperties", "dependentSchemas")}
        for key in ("if", "then", "else", "items", "contains", "additionalProperties"):
            keywords[key] = rng.choice(inner)
        return dict(rng.sample(list(keywords.items()), 3))

    for _ in range(250):
        rest = dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), schema(0))
        document = schema(3) | rest | {"$defs": {"x": {"properties": {"b": True}, "prefixItems": [True]}}}
        ours, reference = Turn(answer_schema=document).answer, Draft202012Validator(document)
        for value in values:
            assert (ours.find_fault(json.dumps(value)) is None) == reference.is_valid(value), (document, value)


@pytest.mark.parametrize(
    ("schema", "keywords"),
    [
        ({"type": "integer", "multipleOf": 1_000_003}, ["multipleOf"]),
        ({"type": "integer", "multipleOf": 7, "maximum": 99}, []),
        ({"type": "integer", "exclusiveMaximum": 10**50}, ["exclusiveMaximum"]),
        ({"type": "string", "maxLength": 5000, "pattern": r"\ba"}, ["maxLength", "pattern"]),
        ({"type": "array", "uniqueItems": True, "maxItems": 5000}, ["maxItems", "uniqueItems"]),
        ({"type": "array", "uniqueItems": True, "items": {"enum": [1, 2]}}, []),
        ({"enum": [1, 2], "not": {"const": 1}}, []),
        ({"allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": ["b"]}]} for i in range(9)]}, ["allOf"]),
    ],
    ids=str,
)
def test_the_grammar_says_what_it_leaves_out(schema, keywords):
    assert unmasked_keywords(*prepare_tools([tool({"v": schema})])) == keywords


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
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_schemas_are_refused_by_name(schema, reason):
    tools = prepare_tools([WEATHER, tool({"v": schema}, "culprit")])
    with pytest.raises(RequestError, match=f"culprit.*{re.escape(reason)}"):
        Constraint(BYTES, HERMES, Turn(tools))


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
