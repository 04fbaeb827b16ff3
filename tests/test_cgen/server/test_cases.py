"""Every request case through the official client, whole and streamed."""

import json
from pathlib import Path

import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

LINES = (Path(__file__).parents[2] / "cases" / "requests.jsonl").read_text(encoding="utf-8").splitlines()
CASES = [json.loads(line) for line in LINES]


def cases(status):
    chosen = [case for case in CASES if case["expect"]["status"] == status]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["id"])


def fields(case, *left_out):
    return {name: value for name, value in case["request"].items() if name not in left_out}


def gist(choice):
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
    return choice.finish_reason, choice.message.content, calls


def with_nullable(schema):
    """jsonschema does not know OpenAPI's keyword."""
    return {"anyOf": [schema, {"type": "null"}]} if schema.get("nullable") is True else schema


def assembled(client, request):
    """`completions.stream` is this class over `create`, but it raises on a reply that ends in `length`."""
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def test_every_case_is_run():
    assert {case["expect"]["status"] for case in CASES} == {200, 400}


@cases(200)
def test_reply_is_as_expected_and_the_stream_assembles_the_same(client, case):
    expect = case["expect"]
    whole = client.chat.completions.create(**fields(case, "stream", "stream_options"))
    finish_reason, _, calls = gist(whole.choices[0])

    tools = {tool["function"]["name"]: tool["function"] for tool in case["request"].get("tools") or []}
    for name, arguments in calls:
        text = json.dumps(tools[name].get("parameters", {}))
        schema = json.loads(text, object_hook=with_nullable)
        validator = jsonschema.Draft4Validator if case["id"] == "r-draft7-tuple" else None
        jsonschema.validate(json.loads(arguments), schema, validator)
    counts = {"none": len(calls) == 0, "one": len(calls) == 1, "some": len(calls) >= 1, None: True}
    assert counts[expect.get("tool_calls")], calls
    assert all(name == expect.get("name", name) for name, _ in calls)
    assert finish_reason == expect.get("finish_reason", finish_reason)

    streamed = assembled(client, fields(case, "stream"))
    assert gist(streamed.choices[0]) == gist(whole.choices[0])
    assert (streamed.usage is not None) == ("stream_options" in case["request"])


@cases(400)
@pytest.mark.parametrize("stream", [False, True])
def test_bad_request_is_refused_before_any_output(client, case, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**fields(case, "stream"), stream=stream)
    assert case["expect"]["error_mentions"] in refusal.value.body["message"]
