"""Errors as HTTP statuses, in OpenAI's shape."""

import logging
import re
from typing import Any

from starlette.responses import Response

from cgen.errors import BusyError, ClosedError
from cgen.server.encoding import json_response
from cgen_grammars import RequestError

log = logging.getLogger(__name__)
MAX_MESSAGE_LENGTH = 2000  # a message may quote the request
ENGINE_STATUSES = {RequestError: 400, BusyError: 429, ClosedError: 503, TimeoutError: 504}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded", 503: "unavailable", 504: "timeout"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_LEADING_FIELD = re.compile(r"([\w.\[\]]+): ")


class Failure(Exception):
    """A message that begins `field: ` gives that field as OpenAI's `param`."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message[:MAX_MESSAGE_LENGTH])
        self.status, self.code = status, code or _CODES.get(status)

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, Failure):
            return error
        for kind, status in ENGINE_STATUSES.items():
            if isinstance(error, kind):
                return cls(status, str(error))
        log.error("A request failed", exc_info=error)
        return cls(500, "the server failed on this request; its log says why")

    @property
    def body(self) -> dict[str, Any]:
        field = _LEADING_FIELD.match(str(self))
        kind = "server_error" if self.status >= 500 else "rate_limit_error" if self.status == 429 else None
        error = {"message": str(self), "type": kind or "invalid_request_error", "param": field and field[1]}
        return {"error": error | {"code": self.code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, _HEADERS.get(self.status))
