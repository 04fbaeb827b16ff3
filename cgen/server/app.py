"""The routes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from fastapi import Depends, FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from cgen.server.access import Access, Keys
from cgen.server.backend import Backend
from cgen.server.body import MAX_BODY_BYTES
from cgen.server.chat.request import ChatFields
from cgen.server.encoding import json_response
from cgen.server.endpoint import CountEndpoint, Endpoint
from cgen.server.failure import Failure
from cgen.server.messages.request import MessagesFields
from cgen.server.messages.response import error_body as anthropic_error
from cgen.server.metrics import Metrics
from cgen.server.models import Models
from cgen.server.responses.request import ResponsesFields
from cgen.server.responses.store import Store

_openai_error = attrgetter("body")


def create_app(
    engine: Backend,
    *,
    api_key: Keys = None,
    allow_unauthenticated: bool = False,
    name: str | Sequence[str] | None = None,
    allowed_hosts: Iterable[str] = (),
    max_body_bytes: int = MAX_BODY_BYTES,
) -> FastAPI:
    """An app to run or to mount. The engine stays the caller's to close.

    The model answers to `name`, or to each of a list, by default its own, and to "default". Clients with different
    keys share no cached message and no stored response. Without a key, a request must arrive over loopback, unless
    `allow_unauthenticated`; and one that does must be addressed to loopback or to one of `allowed_hosts`, where "*"
    allows any.
    """
    models, metrics = Models(engine, name), Metrics(engine)
    access = Access(api_key, allow_unauthenticated, allowed_hosts)
    stores = defaultdict[str | None, Store](Store)  # by the digest of a key
    guarded = [Depends(access.check)]
    app = FastAPI(title="cgen", openapi_url=None)

    core = engine, models, access, metrics, max_body_bytes
    endpoints = {
        "/v1/chat/completions": Endpoint(*core, ChatFields, ChatFields.query, _openai_error),
        "/v1/responses": Endpoint(*core, ResponsesFields, partial(ResponsesFields.query, stores=stores), _openai_error),
        "/v1/messages": Endpoint(*core, MessagesFields, MessagesFields.query, anthropic_error),
        "/v1/messages/count_tokens": CountEndpoint(*core, MessagesFields, MessagesFields.query, anthropic_error),
    }
    app.routes.extend(Route(path, endpoint, methods=["POST"]) for path, endpoint in endpoints.items())

    @app.get("/v1/responses/{response_id}")
    async def get_response(request: Request, response_id: str) -> Response:
        return json_response(stores[await access.check(request)].response(response_id))

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(request: Request, response_id: str) -> Response:
        stores[await access.check(request)].delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    @app.get("/v1/models", dependencies=guarded)
    async def list_models(request: Request) -> Response:
        return json_response(models.listing(_is_anthropic(request)))

    @app.get("/v1/models/{model:path}", dependencies=guarded)
    async def get_model(request: Request, model: str) -> Response:
        return json_response(models.card(models.find(model), _is_anthropic(request)))

    @app.get("/metrics", dependencies=guarded)
    async def get_metrics() -> Response:
        return metrics.response()

    @app.get("/health")
    async def get_health() -> Response:
        if engine.is_closed:
            raise Failure(503, "no engine is running")
        return json_response({"status": "ok"})

    @app.exception_handler(Failure)
    async def refuse(request: Request, failure: Failure) -> Response:
        return failure.response(_error_body(request, failure))

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        failure = Failure(error.status_code, f"{error.detail}; requests go by POST to {', '.join(endpoints)}")
        return json_response(_error_body(request, failure), failure.status, error.headers)

    return app


def _is_anthropic(request: Request) -> bool:
    """For routes that the protocols share."""
    return "anthropic-version" in request.headers


def _error_body(request: Request, failure: Failure) -> dict[str, Any]:
    return anthropic_error(failure) if _is_anthropic(request) else failure.body
