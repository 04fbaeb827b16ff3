"""A model that runs on a vLLM or SGLang server: finding it, proving it fit, and driving sequences with its tokens."""

from cgen.upstream.probe import find_server, probe
from cgen.upstream.relay import Relay, RelayWorker
from cgen.upstream.server import Server

__all__ = ["Relay", "RelayWorker", "Server", "find_server", "probe"]
