"""HTTP to the server. Only this file sees its key, and every failure leaves it as one of cgen's errors."""

import contextlib
import functools
import math
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import aiohttp
from pydantic import BaseModel, NonNegativeInt, ValidationError

from cgen.core.sample import Pick
from cgen.errors import BusyError, ModelError, UpstreamError
from cgen_grammars import RequestError

Answer = TypeVar("Answer", bound=BaseModel)
KEY_VARIABLE = "CGEN_UPSTREAM_API_KEY"
CONNECT_SECONDS = 10
SILENT_SECONDS = 600  # a full server may keep a request waiting for minutes
_KEEP_ALIVE_SECONDS = 4  # both servers close an idle connection after 5
_MAX_LINE_BYTES = 1 << 24  # a stream's first event repeats the prompt
_MAX_QUOTED = 400  # characters of the server's message
_MASKED = -9999  # vLLM's log probability for a token that cannot come


class RefusedError(RequestError):
    """The server found fault with a request."""


@dataclass(frozen=True)
class Address:
    url: str
    key: str = field(repr=False)

    @classmethod
    def parse(cls, url: str, key: str | None) -> Self:
        """No message quotes the URL, in case it holds a secret."""
        try:
            parts = urlsplit(str(url))
            is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_http = False
        if not is_http:
            raise ModelError("upstream: expected the server's URL, such as http://127.0.0.1:8001")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ModelError(f"upstream: give the URL without a user or a query; a key goes in {KEY_VARIABLE}")
        key = (os.getenv(KEY_VARIABLE, "") if key is None else key).strip()
        if not (key.isascii() and key.isprintable()):
            raise ModelError("upstream: the key may hold only printable ASCII")
        return cls(parts.geturl().rstrip("/").removesuffix("/v1"), key)


class _Problem(BaseModel):
    message: str
    code: Any = None


class _Refusal(BaseModel):
    error: _Problem | str | None = None
    message: str = ""  # SGLang's, outside a stream


class _Logprobs(BaseModel):
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float | None] | None] = []


class _Choice(BaseModel):
    token_ids: list[NonNegativeInt] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Details(BaseModel):
    cached_tokens: int | None = None


class _Usage(BaseModel):
    prompt_tokens_details: _Details | None = None


class Chunk(BaseModel):
    """One event of a completion's stream."""

    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: _Problem | None = None

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason if self.choices else None

    @property
    def num_cached(self) -> int:
        details = self.usage and self.usage.prompt_tokens_details
        return (details.cached_tokens or 0) if details else 0

    @property
    def picks(self) -> list[Pick]:
        choice = self.choices[0] if self.choices else _Choice()
        logprobs, picks = choice.logprobs or _Logprobs(), []
        chosen, top = dict(enumerate(logprobs.token_logprobs)), dict(enumerate(logprobs.top_logprobs))  # may be empty
        for index, token in enumerate(choice.token_ids or ()):
            logprob = min(0.0, chosen.get(index) or 0.0)
            alternatives = _alternatives(top.get(index) or {})
            picks.append(Pick(token, "sampled", logprob, alternatives, probability=math.exp(logprob)))
        return picks


def _alternatives(top: dict[str, float | None]) -> tuple[tuple[int, float], ...]:
    pairs = [
        (int(found[1]), logprob)
        for name, logprob in top.items()
        if (found := re.fullmatch(r"token_id:(\d+)", name)) and logprob is not None and logprob > _MASKED
    ]
    return tuple(sorted(pairs, key=lambda pair: -pair[1]))


class Client:
    """For one event loop. It follows no redirect and heeds no proxy, so the key and the prompts go nowhere else."""

    def __init__(self, address: Address) -> None:
        self._address = address

    @functools.cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            headers={"Authorization": f"Bearer {self._address.key}"} if self._address.key else {},
            timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=SILENT_SECONDS),
            read_bufsize=_MAX_LINE_BYTES,
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def ask(self, route: str, answer: type[Answer], body: dict[str, Any] | None = None) -> Answer:
        async with self._request(route, body) as response:
            return answer.model_validate_json(await response.read())

    async def complete(self, body: dict[str, Any]) -> AsyncGenerator[Chunk, None]:
        """Leaving early closes the connection, which is how both servers learn to stop.

        The chunk that ends the text waits for the usage after it, and so the connection can be used again.
        """
        last = None
        async with self._request("/v1/completions", body) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                    continue
                chunk = Chunk.model_validate_json(data)
                if chunk.error:
                    raise self._error(chunk.error.code, chunk.error.message)
                if last:
                    last.usage = chunk.usage or last.usage
                elif chunk.finish_reason:
                    last = chunk
                else:
                    yield chunk
        if not last or last.finish_reason not in ("stop", "length"):
            raise UpstreamError("the upstream server broke off its reply")
        yield last

    @contextlib.asynccontextmanager
    async def _request(self, route: str, body: dict[str, Any] | None) -> AsyncIterator[aiohttp.ClientResponse]:
        method, url = "POST" if body else "GET", self._address.url + route
        try:
            async with self._session.request(method, url, json=body, allow_redirects=False) as response:
                if response.status != 200:
                    raise self._error(response.status, _message(await response.read()) or response.reason or "")
                yield response
            return
        except aiohttp.SocketTimeoutError:
            error: Exception = TimeoutError(f"the upstream server sent nothing for {SILENT_SECONDS:g} s")
        except aiohttp.ClientError as cause:
            error = UpstreamError(f"the connection to the upstream server failed: {self._quoted(str(cause))}")
        except (ValidationError, aiohttp.http.HttpProcessingError):
            error = UpstreamError(f"the upstream server's answer to {route} is not in vLLM's or SGLang's form")
        raise error  # outside the handlers, so that it holds no cause: aiohttp's errors carry the request's headers

    def _error(self, status: Any, message: str) -> Exception:
        message = self._quoted(message)
        if status in (400, 413, 422):
            return RefusedError(f"the upstream server refused the request: {message}")
        if status in (429, 503):
            return BusyError(f"the upstream server is busy; try again later ({status}: {message})")
        if status in (401, 403):
            return UpstreamError(f"the upstream server wants another key ({status}); set {KEY_VARIABLE}")
        return UpstreamError(f"the upstream server failed ({status}: {message})")

    def _quoted(self, message: str) -> str:
        key = self._address.key
        return " ".join((message.replace(key, "[key]") if key else message).split())[:_MAX_QUOTED]


def _message(body: bytes) -> str:
    try:
        refusal = _Refusal.model_validate_json(body)
    except ValidationError:
        return ""
    return refusal.error.message if isinstance(refusal.error, _Problem) else refusal.error or refusal.message
