"""A native llama.cpp server on loopback, as a peer."""

import argparse
import contextlib
import json
import os
import shlex
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import joblib

HOST = "127.0.0.1"
START_SECONDS = 300
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # a proxy must never see loopback requests


class LlamaError(RuntimeError):
    """The server did not start, or did not answer."""


class LlamaRefusal(LlamaError, ValueError):
    """The server refused one request, and can take others."""


def add_options(parser: argparse.ArgumentParser) -> None:
    """Adds `llama_server`, `gguf` and `llama_args`, which is a list."""
    parser.add_argument("--llama-server", type=Path, metavar="PATH", help="a native build of llama-server")
    parser.add_argument("--gguf", type=Path, metavar="PATH", help="the same model for llama.cpp, at Q8_0")
    parser.add_argument(
        "--llama-args", type=shlex.split, default=[], metavar="ARGS", help="more for it, as in --llama-args='-fa off'"
    )


@contextlib.contextmanager
def serve(
    server: Path,
    gguf: Path | None,
    *,
    slots: int = 1,
    context: int = 8192,
    threads: int | None = None,
    arguments: Sequence[str] = (),
) -> Iterator[str]:
    """Run llama-server and give its URL. `context` is for each slot; `arguments` override our settings."""
    if gguf is None or not gguf.is_file():
        raise LlamaError(f"--gguf: llama.cpp needs the model as a GGUF file, and {gguf} is not one")
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    command = [server, "--model", gguf, "--parallel", slots, "--ctx-size", slots * context, "--no-webui", "--offline"]
    command += ["--threads", threads or joblib.cpu_count(only_physical_cores=True)]
    # Weights on huge pages, as cgen has them, make its decoding faster.
    command += ["--load-mode", "none"]
    environment = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **os.environ}
    if slots == 1:  # the slot keeps the last prompt; copying older ones aside would only cost the peer time
        command += ["--cache-ram", 0]
    command += [*arguments, "--host", HOST, "--port", port]
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
            )
        except OSError as error:
            raise LlamaError(f"--llama-server: cannot run {server}: {error.strerror}") from error
        try:
            url = f"http://{HOST}:{port}"
            if not _becomes_ready(process, url):
                log.seek(0)
                raise LlamaError(f"llama-server did not start:\n{log.read()[-1000:].decode(errors='replace')}")
            yield url
        finally:
            process.kill()  # it holds nothing worth saving, and a polite stop waits for the running request
            process.wait()


def complete(url: str, token_ids: Sequence[int], **settings: Any) -> dict[str, Any]:
    """The server's answer from `/completion`. Temperature, 0 unless given, is the only sampler."""
    body = {"prompt": list(token_ids), "temperature": 0, "samplers": ["temperature"], "return_tokens": True} | settings
    request = urllib.request.Request(
        f"{url}/completion", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    try:
        with _DIRECT.open(request) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        raise LlamaRefusal(f"llama-server refused a request: {error.read().decode(errors='replace')}") from error
    except OSError as error:
        raise LlamaError(f"llama-server stopped answering: {error}") from error


def _becomes_ready(process: subprocess.Popen[bytes], url: str) -> bool:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), _DIRECT.open(f"{url}/health", timeout=5):
            return True
        time.sleep(0.1)
    return False
