"""Read a request's JSON, within limits."""

import asyncio
import contextlib
import ctypes
import json
import platform
from collections.abc import AsyncIterator
from typing import Any, NoReturn

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from cgen.server.failure import Failure

MAX_BODY_BYTES = 4 * 2**20
BYTES_PER_VALUE = 32  # the limit on a body's JSON values is its limit in bytes over this
MAX_DEPTH = 128
READ_SECONDS = 60
_LARGE_BYTES = 2**17
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"


@contextlib.asynccontextmanager
async def json_body(request: Request, max_bytes: int) -> AsyncIterator[tuple[dict[str, Any], bool]]:
    """The body and whether it is large, for a block that answers it."""
    data = await _read(request, max_bytes)
    is_large = len(data) > _LARGE_BYTES
    try:
        yield _parse(data, max(max_bytes, MAX_BODY_BYTES) // BYTES_PER_VALUE), is_large
    finally:
        # Tokenizing takes hundreds of times the text's size, and glibc would keep that much for every thread.
        if is_large and _HAS_GLIBC:
            await run_in_threadpool(ctypes.CDLL(None).malloc_trim, 0)


async def _read(request: Request, max_bytes: int) -> bytes:
    # A browser sends this type to another origin only after asking, and we never agree.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Failure(415, "send the header Content-Type: application/json")
    too_large = f"the body is larger than the limit of {max_bytes} bytes"
    length = request.headers.get("content-length", "")
    if length.isdecimal() and int(length) > max_bytes:
        raise Failure(413, too_large)
    data = bytearray()
    try:
        async with asyncio.timeout(READ_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > max_bytes:
                    raise Failure(413, too_large)
    except TimeoutError:
        raise Failure(408, f"the body did not arrive within {READ_SECONDS} s") from None
    return bytes(data)


def _has_more_values(data: bytes, limit: int) -> bool:
    """Counted without parsing: each value inside another follows a comma or an opening bracket outside strings."""
    pieces = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 4 * limit)  # at most two strings a value
    return sum(map(b"".join(pieces[::2]).count, b",[{")) > limit


def _parse(data: bytes, max_values: int) -> dict[str, Any]:
    # Parsing holds the GIL, so a thread would spare no one. Its time, and that of all later work, goes by the values.
    if len(data) > max_values and _has_more_values(data, max_values):
        raise Failure(413, f"the body has more than the limit of {max_values} JSON values")
    too_deep = f"the body is nested deeper than the limit of {MAX_DEPTH} levels"
    try:
        body = json.loads(data.decode("utf-8-sig"), parse_constant=_refuse_constant)
    except RecursionError:
        raise Failure(400, too_deep) from None
    except ValueError as error:
        raise Failure(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise Failure(400, "the body must be a JSON object")
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            return body
    raise Failure(400, too_deep)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
