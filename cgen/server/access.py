"""Who may use the server, and whose cache a request may share."""

import hashlib
import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.requests import Request

from cgen.server.failure import Failure

Keys = str | Iterable[str] | None


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def checked_keys(api_key: Keys) -> list[str] | None:
    if api_key is None:
        return None
    keys = list(api_key) if isinstance(api_key, Iterable) and not isinstance(api_key, str) else [api_key]
    if not keys or not all(isinstance(key, str) and key.strip() for key in keys):
        raise ValueError("api_key: give a key or a list of keys, each a string that is not empty; or None for no key")
    return keys


class Access:
    def __init__(self, api_key: Keys, allow_unauthenticated: bool, allowed_hosts: Iterable[str]) -> None:
        self._digests = {_digest(key.encode()) for key in checked_keys(api_key) or ()}
        self._is_open = allow_unauthenticated
        self._allowed_hosts = {host.lower() for host in allowed_hosts}

    async def check(self, request: Request) -> str | None:
        """Refuse the request, or give its `cache_scope`: the digest of its key."""
        if self._digests:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            for given in (key if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")):
                if (digest := _digest(given.encode("latin-1"))) in self._digests:
                    return digest
            raise Failure(401, "the API key is missing or wrong; send Authorization: Bearer KEY, or x-api-key: KEY")
        arrived_at, _ = request.scope.get("server") or ("", None)
        if not is_loopback(arrived_at):
            if not self._is_open:
                raise Failure(403, "this app answers only over loopback; give it an api_key, or allow_unauthenticated")
        elif self._is_rebound(request):
            raise Failure(403, "Host: without an API key, this server answers only to localhost and loopback addresses")
        return None

    def _is_rebound(self, request: Request) -> bool:
        """A web page can point its own domain at loopback, but its requests still carry that domain."""
        try:
            host = urlsplit("//" + request.headers.get("host", "localhost")).hostname or ""
        except ValueError:
            return True
        return not is_loopback(host) and self._allowed_hosts.isdisjoint((host, "*"))


def _digest(key: bytes) -> str:
    """The time that it takes to compare digests tells nothing about the key."""
    return hashlib.sha256(key.strip()).hexdigest()
