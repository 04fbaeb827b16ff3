"""The loop of call, result and answer through unmodified clients.

So small a model rarely chooses well, so each test requires a call first and forbids one after.
"""

import asyncio
import json
import sys
from pathlib import Path
from typing import Literal

import openai
import pytest

import tiny

QUESTION = "Is it raining in Oslo?"
SETTINGS = {"temperature": 0, "max_tokens": 48}


def get_weather(city: Literal["Oslo", "Lima"]) -> str:
    """Current weather in a city."""
    return f"Light rain in {city}"


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


def converse(client, tools, run_tool):
    messages, request = tiny.ask(QUESTION), {"model": "default", "tools": tools, **SETTINGS}
    first = client.chat.completions.create(
        messages=messages, tool_choice="required", parallel_tool_calls=False, **request
    )
    (call,) = first.choices[0].message.tool_calls
    result = run_tool(call.function.name, json.loads(call.function.arguments))
    assert result.startswith("Light rain in")
    messages += [first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    second = client.chat.completions.create(messages=messages, tool_choice="none", **request)
    assert second.choices[0].message.content
    assert not second.choices[0].message.tool_calls


def test_openai(client):
    tool = tiny.tool("get_weather", "Current weather in a city.", city={"enum": ["Oslo", "Lima"]})
    converse(client, [tool], lambda _, arguments: get_weather(**arguments))


def test_tools_of_an_mcp_server(client):
    from mcp import Client, StdioServerParameters, stdio_client

    async def main():
        command = StdioServerParameters(command=sys.executable, args=[str(Path(__file__).with_name("weather_mcp.py"))])
        async with Client(stdio_client(command, sys.stderr)) as mcp:
            event_loop = asyncio.get_running_loop()

            def run_tool(name, arguments):
                return (
                    asyncio.run_coroutine_threadsafe(mcp.call_tool(name, arguments), event_loop)
                    .result()
                    .content[0]
                    .text
                )

            tools = [tool.model_dump(by_alias=True, mode="json") for tool in (await mcp.list_tools()).tools]
            await asyncio.to_thread(converse, client, tools, run_tool)

    asyncio.run(main())


@pytest.mark.parametrize("streaming", [False, True])
def test_langchain(url, streaming):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="default", base_url=f"{url}/v1", api_key="unused", streaming=streaming, **SETTINGS)
    weather, messages = tool(get_weather), [("user", QUESTION)]
    first = model.bind_tools([weather], tool_choice="get_weather").invoke(messages)
    (call,) = first.tool_calls
    result = weather.invoke(call)
    assert result.content.startswith("Light rain in")
    second = model.bind_tools([weather], tool_choice="none").invoke([*messages, first, result])
    assert second.content
    assert not second.tool_calls


def test_pydantic_ai(url):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def settings(context):
        return SETTINGS | {"tool_choice": "required" if context.run_step <= 1 else "none", "parallel_tool_calls": False}

    async def main():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as client:
            model = OpenAIChatModel("default", provider=OpenAIProvider(openai_client=client))
            return await Agent(model, tools=[get_weather], model_settings=settings).run(QUESTION)

    result = asyncio.run(main())
    parts = [part for message in result.all_messages() for part in message.parts]
    assert [part.part_kind for part in parts] == ["user-prompt", "tool-call", "tool-return", "text"]
    assert parts[2].content.startswith("Light rain in")
    assert result.output
