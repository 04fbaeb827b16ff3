"""What goes in and comes out, read against the openai package's own types."""

import dataclasses
import json

import httpx
import openai
import pydantic
import pytest
from openai.types import Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

import cgen
import tiny
from cgen.core.request import Request
from cgen.server.chat.request import IGNORED, UNSUPPORTED, Chat
from cgen.server.chat.response import Completion
from chatting import ENDLESS, HELLO, error_of, post

CALL = HELLO | {"tools": [tiny.FAN], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 96}


def unknown_fields(value):
    if isinstance(value, list):
        return [name for item in value for name in unknown_fields(item)]
    if isinstance(value, pydantic.BaseModel):
        return [*value.model_extra, *unknown_fields([item for _, item in value])]
    return []


def strictly(kind, text):
    value = kind.model_validate_json(text, strict=True)
    assert unknown_fields(value) == []
    return value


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


def test_reasoning_is_kept_apart_from_content(engine):
    completion = Completion("model")
    reply = engine.generate(HELLO["messages"], max_tokens=2)
    completion.replies[0] = dataclasses.replace(reply, reasoning="Hm.")
    assert completion.whole()["choices"][0]["message"]["reasoning_content"] == "Hm."
    *_, chunk = completion.chunks(0, cgen.Event("reasoning", "Hm."))
    assert chunk["choices"][0]["delta"] == {"reasoning_content": "Hm."}


def test_models_are_listed_and_no_other_is_loaded(client, url):
    (card,) = httpx.get(f"{url}/v1/models").json()["data"]
    assert strictly(Model, json.dumps(card)).id == client.models.retrieve(tiny.SMALL).id == tiny.SMALL
    assert client.chat.completions.create(**HELLO | {"model": tiny.SMALL}).model == tiny.SMALL
    error = error_of(post(url, HELLO | {"model": "another"}), 404)
    assert (error["param"], error["code"]) == ("model", "model_not_found")


def test_every_field_of_openais_request_has_a_ruling():
    ruled = {*IGNORED, *UNSUPPORTED, *Chat.model_fields, *Request.model_fields}
    assert set(CompletionCreateParamsStreaming.__annotations__) <= ruled


def test_fields_that_ask_for_nothing_change_nothing(url):
    harmless = {"user": "u", "store": True, "metadata": {"a": "b"}, "modalities": ["text"], "audio": None}
    assert post(url, HELLO | harmless).json()["choices"] == post(url, HELLO).json()["choices"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"functions": []}, "functions"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"temprature": 1}, "temprature"),
        ({"partial_calls": True}, "partial_calls"),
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
