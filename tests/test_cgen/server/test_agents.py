"""A call, its result and the answer through agent frameworks, with a real model and nothing sent elsewhere.

The model is the smallest that chooses well, so the clients keep their defaults. A second turn finds the first cached.
"""

import asyncio
import json
import socket
from typing import Literal

import openai
import pytest

import cgen
import tiny
from bench.harness.http_server import running
from cgen.server import create_app
from cgen.server.access import is_loopback

MODEL = "ibm-granite/granite-4.0-350m"
QUESTION = "Is it raining in Oslo?"
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Current weather in a city."}


def get_weather(city: Literal["Oslo", "Lima"]) -> str:
    """Current weather in a city."""
    return f"Light rain in {city}"


@pytest.fixture(scope="module")
def url():
    with cgen.Engine(MODEL, max_context=1024) as engine, running(create_app(engine)) as url:
        yield url


@pytest.fixture(autouse=True)
def stay_on_loopback(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    for name in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS"):
        monkeypatch.setenv(f"LITELLM_LOCAL_{name}", "True")
    monkeypatch.setenv("LITELLM_MODE", "PRODUCTION")  # or it reads .env files
    for name in ("http_proxy", "https_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    resolve, outside = socket.getaddrinfo, []

    def resolve_loopback(host, *rest, **options):
        if not is_loopback(host.decode() if isinstance(host, bytes) else host):
            outside.append(host)
            raise socket.gaierror("only loopback")
        return resolve(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    yield
    assert outside == []


def assert_cached(first_prompt, second_cached):
    assert second_cached >= first_prompt - 1 > 0


@pytest.mark.parametrize("is_streamed", [False, True])
def test_openai_agents(url, is_streamed):
    import agents

    async def main():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as client:
            agent = agents.Agent("forecaster", tools=[agents.function_tool(get_weather)])
            config = agents.RunConfig("default", agents.OpenAIProvider(openai_client=client), tracing_disabled=True)
            if not is_streamed:
                return await agents.Runner.run(agent, QUESTION, run_config=config, auto_previous_response_id=True)
            result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
            assert [event async for event in result.stream_events()]
            return result

    result = asyncio.run(main())
    assert [item.type for item in result.new_items] == [
        "tool_call_item",
        "tool_call_output_item",
        "message_output_item",
    ]
    assert result.new_items[1].output.startswith("Light rain in") and result.final_output
    first, second = (response.usage for response in result.raw_responses)
    assert_cached(first.input_tokens, second.input_tokens_details.cached_tokens)


def test_pydantic_ai_on_responses(url):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def main():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as client:
            model = OpenAIResponsesModel("default", provider=OpenAIProvider(openai_client=client))
            return await Agent(model, tools=[get_weather]).run(QUESTION)

    result = asyncio.run(main())
    parts = [part for message in result.all_messages() for part in message.parts]
    assert [part.part_kind for part in parts] == ["user-prompt", "tool-call", "tool-return", "text"]
    assert parts[2].content.startswith("Light rain in") and result.output


def test_anthropic(url):
    import anthropic

    request = {"model": "default", "tools": [TOOL | {"input_schema": SCHEMA}], "max_tokens": 256}
    with anthropic.Anthropic(base_url=url, api_key="unused") as client:
        messages = tiny.ask(QUESTION)
        first = client.messages.create(messages=messages, **request)
        (call,) = first.content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}
        messages += [{"role": "assistant", "content": first.content}, *tiny.ask([result])]
        with client.messages.stream(messages=messages, **request) as stream:
            second = stream.get_final_message()
    assert first.stop_reason == "tool_use" and second.content[0].text
    assert_cached(first.usage.input_tokens + first.usage.cache_read_input_tokens, second.usage.cache_read_input_tokens)


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # about its own types
@pytest.mark.parametrize(("provider", "path"), [("openai", "/v1"), ("openai/responses", "/v1"), ("anthropic", "")])
def test_litellm(url, provider, path):
    import litellm

    request = {"model": f"{provider}/default", "api_base": url + path, "api_key": "unused"}
    request["tools"] = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    messages = tiny.ask(QUESTION)
    first = litellm.completion(messages=messages, **request)
    (call,) = first.choices[0].message.tool_calls
    result = get_weather(**json.loads(call.function.arguments))
    messages += [first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    second = litellm.completion(messages=messages, **request)
    assert second.choices[0].message.content
    assert_cached(first.usage.prompt_tokens, second.usage.prompt_tokens_details.cached_tokens)
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(messages=tiny.ask("word " * 1100), **request)
