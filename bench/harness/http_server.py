"""Run cgen's server on a free loopback port, in a thread or as a process, and talk to it."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from http.client import HTTPConnection
from typing import Any

import uvicorn
from fastapi import FastAPI

from cgen.bench import BenchError


@contextlib.contextmanager
def running(app: FastAPI) -> Iterator[str]:
    """Gives the URL of `app`, served from a thread."""
    server = uvicorn.Server(uvicorn.Config(app, ws="none", log_config=None, timeout_graceful_shutdown=5))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def serving(model: str, **limits: int) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """Gives the URL and the process of `cgen serve`."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in limits.items()]
    command = [sys.executable, "-m", "cgen", "serve", "--model", model, "--port=0", "--disk-prefixes=none", *flags]
    environment = os.environ | {"CGEN_API_KEY": "", "CGEN_API_KEYS": ""}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            for line in process.stderr:
                if announced := re.match(r"Serving .* at (http://\S+)/v1", line):
                    break
                sys.stderr.write(line)
            else:
                raise BenchError("cgen serve ended before it listened")
            threading.Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True).start()
            yield announced[1], process
        finally:
            process.kill()


def connect(url: str, timeout: float = 900) -> contextlib.closing[HTTPConnection]:
    """The standard library's client, which adds the least time of its own and heeds no proxy."""
    return contextlib.closing(HTTPConnection(url.removeprefix("http://"), timeout=timeout))


def send(connection: HTTPConnection, body: dict[str, Any] | bytes, route: str = "chat/completions") -> None:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("POST", f"/v1/{route}", data, {"Content-Type": "application/json"})


def chat(url: str, body: dict[str, Any]) -> dict[str, Any]:
    with connect(url) as connection:
        send(connection, body)
        return read_reply(connection)


def read_reply(connection: HTTPConnection) -> dict[str, Any]:
    reply = json.load(connection.getresponse())
    if reply.get("error"):
        raise BenchError(f"cgen refused a request: {reply['error']['message']}")
    return reply


def calls_in(message: dict[str, Any]) -> list[dict[str, Any]]:
    functions = [call["function"] for call in message.get("tool_calls", [])]
    return [function | {"arguments": json.loads(function["arguments"])} for function in functions]


def read_metrics(url: str) -> defaultdict[str, float]:
    """Values by sample, such as `cgen_requests_total{status="200"}`; zero for one that is absent."""
    with connect(url) as connection:
        connection.request("GET", "/metrics")
        lines = connection.getresponse().read().decode().splitlines()
    samples = (line.rpartition(" ") for line in lines if not line.startswith("#"))
    return defaultdict(float, {name: float(value) for name, _, value in samples})
