"""OpenAI's chat completions over an engine."""

from cgen.server.app import create_app
from cgen.server.run import serve

__all__ = ["create_app", "serve"]
