"""An engine over HTTP. `chat/`, `responses/` and `messages/` each translate one protocol, and the rest is shared."""

from cgen.server.app import create_app
from cgen.server.run import serve

__all__ = ["create_app", "serve"]
