"""The tools of live MCP servers, as Python functions."""

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

import httpx2
import mcp
import pydantic
from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from cgen.cli import json_file
from cgen.core.request import first_problem
from cgen_grammars import RequestError, Tool, prepare_tools

START_SECONDS = 120  # a server's first start may download it
CALL_SECONDS = 3600


class _Remote(pydantic.BaseModel):
    url: str
    type: str = "http"
    headers: dict[str, str] = {}


_Server = mcp.StdioServerParameters | _Remote


@contextlib.contextmanager
def connect(config: Path) -> Iterator[list[Tool]]:
    """Starts or reaches each server. Tools that share a name get their server's in front."""
    servers = _read_config(config)
    # An error that passed through a client would come out wrapped in groups, so each is closed as if all were well.
    with (
        tempfile.TemporaryFile("a+", errors="replace") as log,  # the servers' own messages would garble the prompt
        start_blocking_portal() as portal,
        contextlib.closing(contextlib.ExitStack()) as stack,
    ):
        found = []
        for name, server in servers.items():
            log_start = log.seek(0, os.SEEK_END)
            try:
                client, tools = stack.enter_context(portal.wrap_async_context_manager(_session(server, log)))
            except Exception as error:
                log.seek(log_start)
                last_words = "".join(f"\n  {line}" for line in log.read().splitlines()[-5:])
                raise RequestError(f"{config}: server {name!r} did not start: {_cause(error)}{last_words}") from error
            found += [(name, tool, _function(portal, client, tool.name)) for tool in tools]
        counts = Counter(tool.name for _, tool, _ in found)
        yield [
            _runnable(tool, f"{server}_{tool.name}" if counts[tool.name] > 1 else tool.name, function)
            for server, tool, function in found
        ]


def _read_config(path: Path) -> dict[str, _Server]:
    with json_file.reading(path) as data:
        match data:
            case {"mcpServers": dict(servers)} | {"servers": dict(servers)}:
                return {name: server for name, entry in servers.items() if (server := _server(name, entry))}
        raise RequestError('it must hold {"mcpServers": {NAME: {"command": ..., "args": [...]}}}')


def _server(name: str, entry: Any) -> _Server | None:
    try:
        match entry:
            case {"disabled": True}:
                return None
            case {"command": _}:
                return mcp.StdioServerParameters.model_validate(entry)
            case {"url": _}:
                return _Remote.model_validate(entry)
    except pydantic.ValidationError as error:
        raise RequestError(f"server {name!r}: {first_problem(error)}") from error
    raise RequestError(f'server {name!r}: it needs a "command" or a "url"')


@contextlib.asynccontextmanager
async def _session(server: _Server, log: TextIO) -> AsyncIterator[tuple[mcp.Client, list[Any]]]:
    async with contextlib.AsyncExitStack() as stack:
        if not isinstance(server, _Remote):
            transport = mcp.stdio_client(server, log)
        elif server.type == "sse":
            transport = sse_client(server.url, server.headers)
        else:
            http = httpx2.AsyncClient(headers=server.headers, timeout=httpx2.Timeout(START_SECONDS, read=CALL_SECONDS))
            await stack.enter_async_context(http)
            transport = streamable_http_client(server.url, http_client=http, keep_open_on_network_error=True)
        client = await stack.enter_async_context(mcp.Client(transport, read_timeout_seconds=START_SECONDS))
        pages = [await client.list_tools()] if client.server_capabilities.tools else []
        while pages and (cursor := pages[-1].next_cursor):
            pages.append(await client.list_tools(cursor=cursor))
        yield client, [tool for page in pages for tool in page.tools]


def _function(portal: BlockingPortal, client: mcp.Client, name: str) -> Callable[..., Any]:
    def call(**arguments: Any) -> Any:
        running = portal.start_task_soon(client.call_tool, name, arguments, CALL_SECONDS)
        try:
            result = running.result()
        finally:
            running.cancel()  # after an interrupt, this tells the server to stop
        text = "\n".join(map(_text, result.content))
        return f"Error: {text}" if result.is_error else text or result.structured_content

    return call


def _runnable(tool: Any, name: str, function: Callable[..., Any]) -> Tool:
    (plain,) = prepare_tools([{"name": name, "description": tool.description, "parameters": tool.input_schema}])
    return replace(plain, source=function, _plain=plain)


def _text(block: Any) -> str:
    content = getattr(block, "resource", block)
    return content.text if hasattr(content, "text") else f"[{block.type}: {getattr(content, 'uri', 'not shown')}]"


def _cause(error: BaseException) -> str:
    return _cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else str(error) or repr(error)
