"""Schemas that would take without end are answered or refused, and what is cached stays small."""

import functools
import gc
import json
import tracemalloc

import cachetools
import pytest

from cgen_grammars import Constraint, RequestError, Turn, Vocabulary, cache, catalog, prepare_tools
from cgen_grammars.syntax.rules import Detail
from test_grammars.samples import WEATHER, allowed, tool

HERMES = catalog.find("hermes")
BYTES = Vocabulary.of_bytes()
TEXT = {"type": "string"}


def chain(length, link, last=TEXT):
    links = {str(i): link({"$ref": f"#/properties/v/$defs/{i + 1}"}, i) for i in range(length)}
    return {"$ref": "#/properties/v/$defs/0", "$defs": links | {str(length): last}}


def nest(depth, wrap, inner):
    return functools.reduce(lambda schema, _: wrap(schema), range(depth), inner)


def turn_of(schema):
    return Turn(prepare_tools([WEATHER, tool({"v": schema}, "dear")]), named="dear", reasoning="off")


def call(value):
    return HERMES.render([{"name": "dear", "arguments": {"v": value}}])


ANSWERED = {
    "anyOf doubles": (chain(24, lambda ref, _: {"anyOf": [ref, ref]}), "a", 1),
    "allOf doubles": (chain(40, lambda ref, _: {"allOf": [ref, ref]}), "a", 1),
    "a key backtracks": (
        {"patternProperties": {"^([a-z0-9]+_?)+$": TEXT}, "additionalProperties": {"type": "null"}},
        {"a" * 48 + "-": None},
        {"a" * 48: None},
    ),
    "unevaluated nests": (
        nest(15, lambda inner: {"allOf": [inner], "unevaluatedProperties": False}, {"properties": {"a": TEXT}}),
        {"a": "x"},
        {"b": "x"},
    ),
    "many unique objects": ({"uniqueItems": True}, [{"a": i} for i in range(1500)], [{"a": 1}, {"a": 1.0}]),
    "many properties": ({"pattern": r"^[\p{L}\p{N}]{2,200}\P{L}$"}, "hé1!", "hé1é"),
}


@pytest.mark.parametrize(("schema", "valid", "invalid"), ANSWERED.values(), ids=ANSWERED)
def test_dear_schemas_that_are_answered(schema, valid, invalid):
    tools = turn_of(schema).tools
    assert HERMES.accepts(call(valid), tools)
    assert " fails " in HERMES.parse(call(invalid), tools).errors[0]


REFUSED = {
    "branches double": chain(24, lambda ref, i: {"anyOf": [ref | {"minLength": i}, ref | {"maxLength": 99 + i}]}),
    "repeats multiply": {"pattern": "^(x|((a{1000}){1000}){100})$"},
    "properties expand": {"pattern": r"\p{L}" * 3000},
    "enums meet": {"allOf": [{"enum": list(range(20_000))}] * 2},
    "remainders": {"anyOf": [{"type": "integer", "multipleOf": 99_000 + i} for i in range(100)]},
}


@pytest.mark.parametrize("schema", REFUSED.values(), ids=REFUSED)
def test_dear_schemas_that_are_refused(schema):
    with pytest.raises(RequestError, match=r"^tool 'dear': too much work"):
        Constraint(BYTES, HERMES, turn_of(schema))


def test_the_budget_is_for_all_the_tools_together():
    tools = prepare_tools(tool({"v": {"pattern": f"({i}{{300}}){{300}}"}}, f"t{i}") for i in range(9))
    with pytest.raises(RequestError, match=r"^tool 't[1-8]': too much work"):
        Constraint(BYTES, HERMES, Turn(tools))


def test_a_chain_that_would_overflow_the_mask_engines_stack_is_refused():
    with pytest.raises(RequestError, match="chain"):
        Constraint(BYTES, HERMES, turn_of({"prefixItems": [TEXT] * 4000}))


def test_a_check_that_would_never_end_fails_the_call():
    tools = turn_of({"pattern": "^(?=(a|aa)+$)"}).tools
    assert "too much work" in HERMES.parse(call("a" * 80 + "b"), tools).errors[0]


def test_a_large_argument_is_checked():
    schema = turn_of({"items": tool({"a": {"type": "integer"}, "b": TEXT})["parameters"]}).schemas["dear"]
    items = [{"a": i, "b": "x"} for i in range(10_000)]
    assert "$.v[10000]" in schema.find_fault(json.dumps({"v": [*items, {"a": 1}]}))


def test_endless_forced_text_is_masked_token_by_token():
    schema = nest(3, lambda inner: {"type": "array", "items": inner, "minItems": 1000}, {"const": "word " * 200})
    constraint = Constraint(BYTES, HERMES, turn_of(schema))
    constraint.advance(call([[["word"]]]).partition("word")[0].encode())
    assert not constraint.forced_tokens() and allowed(constraint, BYTES) == [ord("w")]


def test_a_grammar_too_ambiguous_to_follow_gives_way_to_the_check():
    arrays = [{"type": "array", "items": {"$ref": "#/properties/v"}, "maxItems": 50 + i} for i in range(300)]
    constraint = Constraint(BYTES, HERMES, turn_of({"anyOf": [*arrays, {"type": "null"}]}))
    for token in call(nest(12, lambda inner: [None, inner, None], None)).encode():
        assert token in allowed(constraint, BYTES)
        constraint.advance([token])
    assert constraint.is_complete and constraint._detail == Detail.SYNTAX


def test_the_cache_holds_no_more_memory_than_its_bound(monkeypatch):
    def compile_new(index):
        members = {f"k{index}_{k}": {"enum": [f"{index} {k} {v}" for v in range(9)]} for k in range(9)}
        Constraint(BYTES, HERMES, turn_of(tool(members | {"p": {"pattern": f"({index}){{200}}"}})["parameters"]))

    compile_new(0)
    monkeypatch.setattr(cache, "_entries", cachetools.LRUCache(1 << 20, getsizeof=lambda entry: entry[1]))
    tracemalloc.start()
    try:
        for index in range(1, 40):
            compile_new(index)
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.5 < held / (1 << 20) < 1.3
