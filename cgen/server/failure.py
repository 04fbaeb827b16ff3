"""Errors as HTTP statuses, in OpenAI's shape."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from cgen.errors import BusyError, ClosedError, UpstreamError
from cgen.server.encoding import json_response
from cgen_grammars import ContextLengthError, RequestError

log = logging.getLogger(__name__)
MAX_MESSAGE_LENGTH = 2000  # a message may quote the request
CONTEXT_CODE = "context_length_exceeded"
ENGINE_STATUSES = {RequestError: 400, BusyError: 429, UpstreamError: 502, ClosedError: 503, TimeoutError: 504}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded", 502: "upstream_error", 503: "unavailable", 504: "timeout"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_LEADING_FIELD = re.compile(r"([\w.\[\]]+): ")


class Failure(Exception):
    """A message that begins `field: ` gives that field as OpenAI's `param`."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str = "") -> None:
        super().__init__(message[:MAX_MESSAGE_LENGTH])
        self.status, self.code = status, code or _CODES.get(status)
        self.param = param or _leading_field(message)

    @classmethod
    def of(cls, error: Exception, max_context: int, field_names: Mapping[str, str]) -> "Failure":
        """`field_names` are a protocol's own for the engine's fields."""
        if isinstance(error, Failure):
            return error
        message = str(error)
        if (field := _leading_field(message)) in field_names:
            message = field_names[field] + message.removeprefix(field)
        if isinstance(error, ContextLengthError):  # agents know it by Anthropic's first words, or by OpenAI's next
            words = f"prompt is too long: this model's maximum context length is {max_context} tokens"
            return cls(400, f"{words} ({message})", CONTEXT_CODE, _leading_field(message))
        for kind, status in ENGINE_STATUSES.items():
            if isinstance(error, kind):
                return cls(status, message)
        log.error("A request failed", exc_info=error)
        return cls(500, "the server failed on this request; its log says why")

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "rate_limit_error" if self.status == 429 else None
        error = {"message": str(self), "type": kind or "invalid_request_error", "param": self.param or None}
        return {"error": error | {"code": self.code}}

    def response(self, body: dict[str, Any]) -> Response:
        return json_response(body, self.status, _HEADERS.get(self.status))


def _leading_field(message: str) -> str:
    return found[1] if (found := _LEADING_FIELD.match(message[:MAX_MESSAGE_LENGTH])) else ""
