"""Our scoring, against BFCL's own checker and on the cases that it does not cover."""

import ast
import collections
import enum
import re
import types

import pytest

from bench.data import packages, workload
from cgen.bench.scoring import matches, score
from cgen.bench.workload import Task

WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TASK = Task(
    id="weather",
    messages=[{"role": "user", "content": "Rain in New York?"}],
    tools=[{"name": "weather", "parameters": WEATHER}],
    answers=[{"weather": {"city": ["New York"]}}],
)


def weather(**arguments):
    return {"name": "weather", "arguments": arguments}


@pytest.fixture(scope="module")
def bfcl_verdict():
    """The checker without its imports, which would load every model vendor's client."""
    tree = ast.parse(
        (packages.package("bfcl_eval") / "eval_checker/ast_eval/ast_checker.py").read_text(encoding="utf-8")
    )
    tree.body = [node for node in tree.body if not isinstance(node, ast.Import | ast.ImportFrom)]
    language = enum.Enum("Language", "PYTHON JAVA JAVASCRIPT")
    models = collections.defaultdict(lambda: types.SimpleNamespace(underscore_to_dot=False))
    scope = {"re": re, "Language": language, "MODEL_CONFIG_MAPPING": models}
    exec(compile(tree, "ast_checker", "exec"), scope)

    def verdict(row, calls, split):
        output = [{call["name"]: call["arguments"]} for call in calls]
        try:
            return scope["ast_checker"](row["functions"], output, row["answers"], language.PYTHON, split, "any")[
                "valid"
            ]
        except (AttributeError, TypeError):  # it fails on some wrong types
            return False

    return verdict


def example(accepted, place):
    """A value that an answer key accepts."""
    if isinstance(accepted, list):
        return [example(item, place) for item in accepted]
    if not isinstance(accepted, dict):
        return accepted
    picked = {
        key: values[place] if isinstance(values, list) else values for key, values in accepted.items() if values != []
    }
    return {key: example(value, place) for key, value in picked.items() if value != ""}


def changed(value):
    yield from [None, True, 1, 1.5, "", "other", [], {}, [value], str(value)]
    if isinstance(value, str):
        yield from [value.upper(), f" {value}.", f"{value}!"]
    elif isinstance(value, int | float):
        yield from [int(value), float(value), value + 1]
    elif isinstance(value, list) and value:
        yield from [value[::-1], value[1:], *([item, *value[1:]] for item in changed(value[0]))]
    elif isinstance(value, dict):
        yield value | {"extra": 1}
        for key in value:
            yield {other: item for other, item in value.items() if other != key}
            yield from (value | {key: item} for item in changed(value[key]))


def replies(answers):
    for place in (0, -1):
        calls = [
            {"name": name, "arguments": example(keys, place)} for answer in answers for name, keys in answer.items()
        ]
        first, *rest = calls
        yield from [calls, calls[::-1], rest, [*calls, first], [first | {"name": "other"}, *rest]]
        yield from (
            [first | {"arguments": each}, *rest] for each in changed(first["arguments"]) if isinstance(each, dict)
        )


@pytest.mark.parametrize("split", workload.CALL_SPLITS)
def test_verdicts_agree_with_bfcl(split, bfcl_verdict):
    verdicts = collections.Counter()
    for row in packages.bfcl(split):
        schemas = Task(**row).schemas
        for calls in replies(row["answers"]):
            verdict = matches(calls, row["answers"], schemas)
            assert verdict == bfcl_verdict(row, calls, split), (row["id"], calls)
            verdicts[verdict] += 1
    assert min(verdicts[True], verdicts[False]) > 1000


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([weather(city="new-york")], (True, True, True, True, False)),
        ([weather(city="Paris")], (True, True, True, False, False)),
        ([weather(city=3)], (True, True, False, False, True)),
        ([weather(city="New York"), {"name": "other", "arguments": {}}], (True, False, False, False, True)),
        ([], (False, False, False, False, False)),
        (None, (False, False, False, False, True)),
    ],
)
def test_each_measure(calls, expected):
    result = score(TASK, calls)
    assert (result.parses, result.names_tool, result.validates, result.is_right, result.has_bad_call) == expected


def test_a_cut_off_reply_fails_even_with_the_right_call():
    result = score(TASK, [weather(city="New York")], is_cut_off=True)
    assert not (result.parses or result.validates or result.is_right)


def test_a_request_that_needs_no_call():
    task = TASK.model_copy(update={"answers": []})
    assert score(task, []).is_right
    assert not score(task, [weather(city="Paris")]).is_right
    assert not score(task, [], is_cut_off=True).is_right
    assert not score(task, [], has_failed=True).is_right


def test_without_a_key_nothing_is_right_or_wrong():
    assert score(TASK.model_copy(update={"answers": None}), [weather(city="Paris")]).is_right is None
