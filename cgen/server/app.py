"""The routes."""

import time
from collections.abc import Iterable

from fastapi import Depends, FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from cgen.server.access import Access, Keys
from cgen.server.backend import Backend
from cgen.server.body import MAX_BODY_BYTES
from cgen.server.chat.endpoint import ChatEndpoint
from cgen.server.encoding import json_response
from cgen.server.failure import Failure
from cgen.server.metrics import Metrics


def create_app(
    engine: Backend,
    *,
    api_key: Keys = None,
    allow_unauthenticated: bool = False,
    name: str | None = None,
    allowed_hosts: Iterable[str] = (),
    max_body_bytes: int = MAX_BODY_BYTES,
) -> FastAPI:
    """An app to run or to mount. The engine stays the caller's to close.

    The model answers to `name`, by default its own, and to "default". Clients with different keys share no cached
    message. Without a key, a request must arrive over loopback, unless `allow_unauthenticated`; and one that does must
    be addressed to loopback or to one of `allowed_hosts`, where "*" allows any.
    """
    served = name or engine.model
    card = {"id": served, "object": "model", "created": int(time.time()), "owned_by": "cgen"}
    access, metrics = Access(api_key, allow_unauthenticated, allowed_hosts), Metrics(engine)
    guarded = [Depends(access.check)]
    app = FastAPI(title="cgen", openapi_url=None)

    def check_model(model: str) -> None:
        if model not in (served, "default"):
            raise Failure(404, f"model: this server has only {served!r}, or 'default'", "model_not_found")

    chat = ChatEndpoint(engine, served, check_model, access, metrics, max_body_bytes)
    app.routes.append(Route("/v1/chat/completions", chat, methods=["POST"]))

    @app.get("/v1/models", dependencies=guarded)
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{model:path}", dependencies=guarded)
    async def get_model(model: str) -> Response:
        check_model(model)
        return json_response(card)

    @app.get("/metrics", dependencies=guarded)
    async def get_metrics() -> Response:
        return metrics.response()

    @app.get("/health")
    async def get_health() -> Response:
        if engine.is_closed:
            raise Failure(503, "no engine is running")
        return json_response({"status": "ok"})

    @app.exception_handler(Failure)
    async def refuse(_: Request, failure: Failure) -> Response:
        return failure.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(_: Request, error: HTTPException) -> Response:
        failure = Failure(error.status_code, f"{error.detail}; chat requests go by POST to /v1/chat/completions")
        return json_response(failure.body, failure.status, error.headers)

    return app
