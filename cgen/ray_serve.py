"""The server on Ray Serve: a gateway that speaks HTTP, in front of replicas with one engine each.

Ray does not promise to keep the names from `_private`, the router or `serve.status`. No other module uses them.
"""

import asyncio
import contextlib
import contextvars
import hashlib
import json
import os
import threading
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, Literal

import joblib
from fastapi import FastAPI
from ray import serve
from ray._private.authentication.authentication_utils import is_token_auth_enabled
from ray.exceptions import RayActorError, RayError
from ray.serve._private.common import ReplicaState
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentHandle

from cgen.core.limits import Limits
from cgen.core.reply import Reply
from cgen.defaults import DEFAULT
from cgen.errors import BusyError, ClosedError
from cgen.server import create_app
from cgen.server.access import Keys, checked_keys
from cgen.server.backend import Tokenized
from cgen.server.failure import ENGINE_STATUSES
from cgen_grammars import Event

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_NUM_ATTEMPTS = 3
_HEALTH_SECONDS = 1
Method = Literal["astream", "agenerate", "render"]


def build_app(
    model: str = DEFAULT,
    *,
    num_replicas: int = 1,
    num_gpus: float = 0,
    api_key: Keys = None,
    allow_unauthenticated: bool = False,
    allowed_hosts: Iterable[str] = (),
    name: str | Sequence[str] | None = None,
    **engine_options: Any,
) -> serve.Application:
    """An application for `serve.run`. Each replica reserves `num_gpus`, and a CPU for each of its `threads`.

    By default the replicas share out as many threads as this machine has cores.
    """
    keys = checked_keys(api_key or None)
    if not (keys or allow_unauthenticated):
        raise ValueError("Ray may listen beyond loopback; give an api_key, or allow_unauthenticated=True")
    if not (is_token_auth_enabled() or allow_unauthenticated):
        raise ValueError(
            "Ray's token authentication is off, so anyone who can reach a replica's port can run code in it; "
            "start Ray and this process with RAY_AUTH_MODE=token, or give allow_unauthenticated=True"
        )
    if num_replicas < 1:
        raise ValueError(f"num_replicas: must be at least 1, not {num_replicas}")
    limits = Limits.parse({name: value for name, value in engine_options.items() if name in Limits.model_fields})
    threads = limits.threads or max(1, joblib.cpu_count(only_physical_cores=True) // num_replicas)
    replicas = serve.deployment(
        Replica,
        num_replicas=num_replicas,
        ray_actor_options={"num_cpus": threads, "num_gpus": num_gpus},
        health_check_period_s=_HEALTH_SECONDS,
        # Requests wait in Ray and not in an engine, so a full replica's share spills over to the others.
        max_ongoing_requests=limits.max_batch,
        max_queued_requests=max(1, limits.max_queue),
        request_router_config={
            "request_router_class": _ROUTER,
            "request_router_kwargs": {"num_fallback_replicas": num_replicas - 1},
        },
    )
    gateway = serve.deployment(
        serve.ingress()(Gateway),
        ray_actor_options={"num_cpus": 0},
        # More than the replicas can hold, so that overload is answered with a 429 and does not wait in Ray's proxy.
        max_ongoing_requests=2 * (num_replicas * limits.max_batch + limits.max_queue) + 64,
    )
    app_options = {
        "api_key": keys,
        "allow_unauthenticated": not keys,
        "allowed_hosts": list(allowed_hosts),
        "name": name,
    }
    if engine_options.get("upstream") is None:  # an engine with one has no threads to set
        engine_options["threads"] = threads
    return gateway.bind(model, replicas.bind(model, engine_options), app_options)


def from_config(arguments: dict[str, Any]) -> serve.Application:
    """`build_app` as the `import_path` of a Serve config file."""
    return build_app(**arguments)


class Replica:
    def __init__(self, model: str, engine_options: dict[str, Any]) -> None:
        from cgen.engine import Engine

        self._engine = Engine(model, **engine_options)

    async def check_health(self) -> None:
        """Go down with the engine. Ray takes a dead process out of its rotation at once, and an error only later."""
        if self._engine.is_closed:
            os._exit(1)

    async def max_context(self) -> int:
        return self._engine.max_context

    async def answer(self, method: Method, messages: Any, tools: Any, options: dict[str, Any]) -> AsyncIterator[Any]:
        await self.check_health()
        try:
            if method == "astream":
                async for item in self._engine.astream(messages, tools, **options):
                    yield item
            elif method == "agenerate":
                yield await self._engine.agenerate(messages, tools, **options)
            else:
                prompt = await asyncio.to_thread(self._engine.render, messages, tools, **options)
                yield SimpleNamespace(token_ids=prompt.token_ids)
        except tuple(ENGINE_STATUSES) as error:
            yield error  # raised, it would be logged, and it may quote the request


class Gateway:
    async def __init__(self, model: str, replicas: DeploymentHandle, app_options: dict[str, Any]) -> None:  # type: ignore[misc]
        max_context: Any = replicas.options(method_name="max_context").remote()
        self._app = create_app(Replicas(model, await max_context, replicas), **app_options)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app


class Replicas:
    """All the replicas, in the shape of one engine."""

    load = None  # Ray's own metrics cover its queues
    is_closed = True  # while no replica is up

    def __init__(self, model: str, max_context: int, handle: DeploymentHandle) -> None:
        self.model, self.max_context, self._handle = model, max_context, handle
        self._event_loop = asyncio.get_running_loop()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        """Ask Ray, since a probe of our own would wait in the queue behind requests."""
        while True:
            with contextlib.suppress(RayError, RayServeException, KeyError):  # replicas outlive Ray's controller
                deployments = serve.status().applications[self._handle.app_name].deployments
                self.is_closed = not deployments[self._handle.deployment_name].replica_states.get(ReplicaState.RUNNING)
            time.sleep(_HEALTH_SECONDS)

    def render(self, messages: Any, tools: Any = None, **options: Any) -> Tokenized:
        """It blocks, as an engine's does, so the server calls it from a thread."""
        return asyncio.run_coroutine_threadsafe(
            self._ask("render", messages, tools, options), self._event_loop
        ).result()

    async def agenerate(self, messages: Any, tools: Any = None, **options: Any) -> Reply:
        return await self._ask("agenerate", messages, tools, options)

    def astream(self, messages: Any, tools: Any = None, **options: Any) -> AsyncIterator[Event | Reply]:
        return self._follow("astream", messages, tools, options)

    async def _ask(self, method: Method, messages: Any, tools: Any, options: dict[str, Any]) -> Any:
        (answer,) = [item async for item in self._follow(method, messages, tools, options)]
        return answer

    async def _follow(self, method: Method, messages: Any, tools: Any, options: dict[str, Any]) -> AsyncIterator[Any]:
        timeout = options["timeout"]  # kept here too, since it covers the wait for a replica
        deadline = timeout and asyncio.get_running_loop().time() + timeout
        handle = self._handle.options(method_name="answer", stream=True, session_id=_routing_key(tools))
        for attempt in range(1, _NUM_ATTEMPTS + 1):
            # In the HTTP request's own context its choices would share one id, and Ray's router would lose some.
            response: Any = contextvars.Context().run(handle.remote, method, messages, tools, options)
            item = None
            try:
                while isinstance(item, Event | None):
                    async with asyncio.timeout_at(deadline):
                        item = await anext(response)
                    if isinstance(item, Exception):
                        raise item
                    yield item
                return
            except BackPressureError:
                raise BusyError("every replica is full; try again later") from None
            except (RayActorError, DeploymentUnavailableError) as error:
                if item is not None or attempt == _NUM_ATTEMPTS:  # another replica would repeat what was sent
                    raise ClosedError("the replica stopped before the reply was finished") from error
            except TimeoutError:
                raise TimeoutError(f"timeout: no reply within {timeout:g} s") from None
            finally:
                if isinstance(item, Event | Exception | None):
                    with contextlib.suppress(RayServeException, RayActorError):  # it repeats a failure to route
                        response.cancel()


def _routing_key(tools: Any) -> str:
    """Equal for equal tool lists, whose grammar and prompt a replica caches. Ray spreads requests with an empty key."""
    return hashlib.sha256(json.dumps(tools).encode()).hexdigest() if tools else ""
