"""Past responses and their items, for requests that name them by id."""

import json
import threading
from typing import Any

import cachetools

from cgen.server.failure import Failure

MAX_BYTES = 32 * 2**20
_ENTRY_BYTES = 300  # the id and the cache's own records
_NOT_FOUND = "not found; only recent ones are kept, until the server stops, so send the whole conversation"


class Store:
    """One API key's. What was used least lately goes first."""

    def __init__(self) -> None:
        self._entries = cachetools.LRUCache[str, str](MAX_BYTES, getsizeof=lambda text: len(text) + _ENTRY_BYTES)
        self._lock = threading.Lock()  # a large request is read on another thread

    def keep(self, response: dict[str, Any], messages: list[dict[str, Any]]) -> None:
        """`messages` end with the response's own, so that it does not depend on an earlier entry."""
        entries = {item["id"]: item for item in response["output"]}
        for key, value in (entries | {response["id"]: {"response": response, "messages": messages}}).items():
            text = json.dumps(value)  # ASCII, so that its length is its size
            if len(text) + _ENTRY_BYTES <= MAX_BYTES:
                with self._lock:
                    self._entries[key] = text

    def item(self, item_id: str, where: str) -> dict[str, Any]:
        return self._find(item_id, "type", Failure(404, f"{where}: item {_NOT_FOUND}"))

    def messages(self, response_id: str) -> list[dict[str, Any]]:
        missing = Failure(400, f"previous_response_id: previous response {_NOT_FOUND}", "previous_response_not_found")
        return self._find(response_id, "messages", missing)["messages"]

    def response(self, response_id: str) -> dict[str, Any]:
        return self._find(response_id, "response", Failure(404, f"response {_NOT_FOUND}"))["response"]

    def delete(self, response_id: str) -> None:
        item_ids = [item["id"] for item in self.response(response_id)["output"]]
        with self._lock:
            for key in (response_id, *item_ids):
                self._entries.pop(key, None)

    def _find(self, key: str, field: str, missing: Failure) -> dict[str, Any]:
        with self._lock:
            text = self._entries.get(key, "{}")
        if field not in (entry := json.loads(text)):
            raise missing
        return entry
