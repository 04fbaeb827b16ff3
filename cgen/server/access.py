"""Who may use the server."""

import hashlib
import hmac
import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.requests import Request

from cgen.server.failure import Failure


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Access:
    def __init__(self, api_key: str | None, allowed_hosts: Iterable[str]) -> None:
        if api_key is not None and not api_key.strip():
            raise ValueError("api_key: must not be empty; give a key, or None for no key")
        self._digest = None if api_key is None else _digest(api_key.encode())
        self._allowed_hosts = {host.lower() for host in allowed_hosts}

    async def check(self, request: Request) -> None:
        if self._digest is not None:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if not hmac.compare_digest(_digest(key.encode("latin-1")), self._digest) or scheme.lower() != "bearer":
                raise Failure(401, "the API key is missing or wrong; send it as Authorization: Bearer KEY")
        elif self._is_rebound(request):
            raise Failure(403, "Host: without an API key, this server answers only to localhost and loopback addresses")

    def _is_rebound(self, request: Request) -> bool:
        """A web page can point its own domain at loopback, but its requests still carry that domain."""
        listening_at = request.scope.get("server")
        if "*" in self._allowed_hosts or not listening_at or not is_loopback(listening_at[0]):
            return False
        try:
            host = urlsplit("//" + request.headers.get("host", "localhost")).hostname or ""
        except ValueError:
            return True
        return not is_loopback(host) and host not in self._allowed_hosts


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key.strip()).digest()
