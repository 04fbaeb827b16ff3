"""What goes in and comes out, read against the openai package's own types."""

import json

import httpx
import openai
import pydantic
import pytest
from openai.types import Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

import tiny
from cgen.server.chat.request import ChatFields
from cgen.server.fields import MAX_UNKNOWN
from chatting import ENDLESS, HELLO, THOUGHT_AND_CALLS, error_of, post, strictly, unruled
from scripted_engine import call

CALL = HELLO | {"tools": [tiny.FAN], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 96}


@pytest.mark.parametrize("body", [HELLO, CALL], ids=["text", "call"])
def test_whole_and_streamed_replies_fit_openais_types(url, body):
    body = body | {"logprobs": True, "top_logprobs": 2}
    whole = strictly(ChatCompletion, post(url, body).text)
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens

    response = post(url, body | {"stream": True, "stream_options": {"include_usage": True}})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    first, *_, last, usage = chunks = [strictly(ChatCompletionChunk, event.removeprefix("data: ")) for event in events]
    assert len({chunk.id for chunk in chunks}) == 1
    assert first.choices[0].delta.role == "assistant"
    assert last.choices[0].finish_reason == whole.choices[0].finish_reason
    assert [entry.token for entry in last.choices[0].logprobs.content] == [
        entry.token for entry in whole.choices[0].logprobs.content
    ]
    assert usage.choices == []
    assert usage.usage.total_tokens == whole.usage.total_tokens
    assert usage.usage.prompt_tokens_details.cached_tokens > 0 or usage.usage.prompt_tokens < 64


def test_logprobs_spell_the_content(client):
    choice = client.chat.completions.create(**HELLO, logprobs=True, top_logprobs=3).choices[0]
    tokens = choice.logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode().strip() == choice.message.content.strip()
    assert all(len(token.top_logprobs) == 3 and token.logprob <= 0 for token in tokens)


def test_stream_helper_gives_parsed_arguments(client):
    class Lamp(pydantic.BaseModel):
        on: bool

    with client.chat.completions.stream(**CALL | {"tools": [openai.pydantic_function_tool(Lamp)]}) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Lamp)


def test_choices_differ_repeat_with_a_seed_and_stream_alike(client):
    request = ENDLESS | {"n": 3, "seed": 5, "temperature": 1.5, "max_tokens": 6}
    whole = client.chat.completions.create(**request)
    texts = {choice.index: choice.message.content for choice in whole.choices}
    assert len(set(texts.values())) == 3
    assert whole.usage.completion_tokens == 3 * 6

    streamed = dict.fromkeys(range(3), "")
    for chunk in client.chat.completions.create(**request, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts


def test_reasoning_is_kept_apart_from_content(scripted_client, script):
    script.will_write(THOUGHT_AND_CALLS)
    request = HELLO | {"tools": [tiny.FAN], "max_tokens": None}
    message = scripted_client.chat.completions.create(**request).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm é.", "On it.")
    deltas = [
        chunk.choices[0].delta.to_dict() for chunk in scripted_client.chat.completions.create(**request, stream=True)
    ]
    assert deltas[1] == {"reasoning_content": "Hm"}


def test_a_custom_call_comes_and_goes_as_its_text(scripted_client, script):
    script.will_write(written := call("sql", input='SELECT "a"'))
    request = {"model": "default", "tools": [{"type": "custom", "custom": {"name": "sql"}}]}
    request["tool_choice"] = {"type": "custom", "custom": {"name": "sql"}}
    response = scripted_client.chat.completions.with_raw_response.create(messages=tiny.ask("Go."), **request)
    turn = strictly(ChatCompletion, response.text).choices[0].message
    assert turn.tool_calls[0].custom.input == 'SELECT "a"'
    result = {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": "1"}
    chunks = list(
        scripted_client.chat.completions.create(messages=[*tiny.ask("Go."), turn, result], stream=True, **request)
    )
    assert chunks[1].choices[0].delta.tool_calls[0].custom == {"name": "sql", "input": 'SELECT "a"'}
    assert written in script.prompt.text


def test_allowed_tools_change_the_call_and_not_the_prompt(client):
    def answer(*names):
        allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": name}} for name in names]}
        request = CALL | {"tools": [tiny.tool(name, now={"type": "boolean"}) for name in ("up", "down")]}
        reply = client.chat.completions.create(
            **request | {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
        )
        return reply.choices[0].message.tool_calls[0].function.name, reply.usage

    (first, usage), (second, later) = answer("up"), answer("down")
    assert (first, second) == ("up", "down")
    assert later.prompt_tokens_details.cached_tokens >= usage.prompt_tokens - 1
    for names in (["sideways"], []):
        with pytest.raises(openai.BadRequestError, match="tool_choice"):
            answer(*names)


def test_models_are_listed_and_no_other_is_loaded(client, url):
    (card,) = httpx.get(f"{url}/v1/models").json()["data"]
    assert card.pop("max_model_len") == 8192
    assert strictly(Model, json.dumps(card)).id == client.models.retrieve(tiny.SMALL).id == tiny.SMALL
    assert client.chat.completions.create(**HELLO | {"model": tiny.SMALL}).model == tiny.SMALL
    error = error_of(post(url, HELLO | {"model": "another"}), 404)
    assert (error["param"], error["code"]) == ("model", "model_not_found")


def test_every_field_of_openais_request_has_a_ruling():
    assert unruled(CompletionCreateParamsStreaming, ChatFields) == set()


def test_an_unknown_field_is_passed_over_and_logged_once(url, caplog):
    for _ in range(2):
        assert post(url, HELLO | {"partial_calls": True, "reasoning_format": "auto", "a\n\ud800": 1}).is_success
    assert [record.args[1] for record in caplog.records if record.name == "cgen.server.fields"] == [
        "partial_calls",
        "reasoning_format",
        "a\n\ud800",
    ]
    error_of(post(url, HELLO | {f"field_{number}": 1 for number in range(MAX_UNKNOWN + 1)}), 400)


def test_fields_that_ask_for_nothing_change_nothing(url):
    harmless = {"user": "u", "store": True, "metadata": {"a": "b"}, "modalities": ["text"], "audio": None}
    harmless |= {"ignore_eos": False, "bad_words": [], "verbosity": "low", "add_generation_prompt": True}
    assert post(url, HELLO | harmless).json()["choices"] == post(url, HELLO).json()["choices"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"functions": [{"name": "a"}]}, "functions"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"temprature": 1}, "temprature"),
        ({"maxTokens": 1}, "maxTokens"),
        ({"tool": []}, "tool"),
        ({"guided_regex": "a"}, "guided_regex"),
        ({"guidedRegex": "a"}, "guidedRegex"),
        ({"system": "Be brief."}, "system"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"options": {}}, "options"),
        ({"cache_scope": "mine"}, "cache_scope"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"n": 0}, "n"),
        ({"n": 17}, "n"),
        ({"n": 2, "seed": "x"}, "seed"),
        ({"stream": "yes"}, "stream"),
        ({"stream_options": 1}, "stream_options"),
        ({"model": 1}, "model"),
        ({"temperature": -1}, "temperature"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
        (
            {"messages": tiny.ask([{"type": "image_url", "image_url": {"url": "cat.png"}}])},
            "messages[0].content[0].type",
        ),
        ({"messages": tiny.ask("word " * 9000)}, "messages"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
    ],
)
def test_a_refusal_names_the_field(url, fields, param):
    error = error_of(post(url, HELLO | fields), 400)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")


def test_template_arguments_cannot_replace_the_template(url):
    response = post(url, HELLO | {"chat_template_kwargs": {"chat_template": "{{ 'x' }}"}})
    own_length = post(url, HELLO).json()["usage"]["prompt_tokens"]
    assert response.status_code == 400 or response.json()["usage"]["prompt_tokens"] == own_length
