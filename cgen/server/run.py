"""Load a model and serve it until a signal comes."""

import gc
import socket
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import uvicorn

from cgen.defaults import DEFAULT
from cgen.server.access import Keys, checked_keys, is_loopback
from cgen.server.app import create_app

if TYPE_CHECKING:
    from cgen.engine import Engine

_FLUSH_SECONDS = 5  # after the grace, for the last errors to reach their clients


def serve(
    model: str = DEFAULT,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: Keys = None,
    allow_unauthenticated: bool = False,
    *,
    name: str | Sequence[str] | None = None,
    grace: float = 10,
    **engine_options: Any,
) -> None:
    """Serve until SIGTERM or SIGINT. Requests in flight then have `grace` seconds to finish, and the rest get a 503."""
    if not 0 <= port < 2**16:
        raise ValueError(f"port: must be from 0 to 65535, not {port}")
    keys = checked_keys(api_key or None)
    family, kind, protocol, _, address = _resolve(host, port)
    if not (keys or allow_unauthenticated or is_loopback(address[0])):
        raise ValueError(
            f"other machines can reach {host!r}; set an API key (CGEN_API_KEY or --api-key), "
            "or pass --allow-unauthenticated"
        )
    with socket.socket(family, kind, protocol) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(address)  # now, so that a taken port does not wait for the model
        except OSError as error:
            raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from error

        from cgen.engine import Engine

        with Engine(model, **engine_options) as engine:
            hosts = ["*" if allow_unauthenticated else host]
            app = create_app(
                engine, api_key=keys, allow_unauthenticated=allow_unauthenticated, name=name, allowed_hosts=hosts
            )
            config = uvicorn.Config(
                app,
                ws="none",
                log_level="warning",
                access_log=False,
                timeout_keep_alive=75,  # longer than clients and proxies keep a connection, so that they close first
                timeout_graceful_shutdown=int(grace) + _FLUSH_SECONDS,
            )
            gc.freeze()  # or a large request makes the collector stop every thread to walk all of torch
            listener.listen(config.backlog)
            shown_host = f"[{address[0]}]" if family == socket.AF_INET6 else address[0]
            print(f"Serving {model} at http://{shown_host}:{listener.getsockname()[1]}/v1", file=sys.stderr, flush=True)
            _Server(config, engine, grace).run([listener])


def _resolve(host: str, port: int) -> tuple[Any, ...]:
    try:
        return socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
    except socket.gaierror as error:
        raise ValueError(f"host: cannot resolve {host!r}: {error.strerror}") from error


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: "Engine", grace: float) -> None:
        super().__init__(config)
        self._closer = threading.Thread(target=engine.close, args=(grace,), daemon=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._closer.start()  # uvicorn waits for open requests, and closing the engine is what ends them
        await super().shutdown(sockets)
