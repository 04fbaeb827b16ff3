"""JSON as a response, or as one event of a stream."""

import json
import operator
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(body), status, headers, "application/json")


def stream_event(body: Any, name: str = "") -> bytes:
    return (f"event: {name}\ndata: ".encode() if name else b"data: ") + _encode(body) + b"\n\n"


def _encode(body: Any) -> bytes:
    # ASCII, because some clients split a stream at U+2028, and an error may quote a lone surrogate.
    # A function stands for its result. Calling it lets other threads run, which `dumps` alone never does.
    return json.dumps(body, separators=(",", ":"), default=operator.call).encode()
