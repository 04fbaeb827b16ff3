"""The names that the model answers to, and its entries in either maker's list."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from cgen.server.backend import Backend
from cgen.server.failure import Failure


class Models:
    def __init__(self, engine: Backend, name: str | Sequence[str] | None) -> None:
        self._names = [name] if name and isinstance(name, str) else list(dict.fromkeys(name or [engine.model]))
        self._max_context, self._created = engine.max_context, int(time.time())

    def find(self, model: str) -> str:
        """The name to answer under."""
        if model in self._names:
            return model
        if model == "default":
            return self._names[0]
        known = ", ".join(map(repr, self._names))
        advice = "--served-model-name gives it other names"
        raise Failure(404, f"model: this server has only {known}, or 'default'; {advice}", "model_not_found")

    def listing(self, is_anthropic: bool) -> dict[str, Any]:
        page = {"has_more": False, "first_id": self._names[0], "last_id": self._names[-1]}
        cards = [self.card(name, is_anthropic) for name in self._names]
        return {"data": cards} | (page if is_anthropic else {"object": "list"})

    def card(self, name: str, is_anthropic: bool) -> dict[str, Any]:
        card = {"id": name, "max_model_len": self._max_context}  # vLLM's name, which clients look for
        if not is_anthropic:
            return card | {"object": "model", "created": self._created, "owned_by": "cgen"}
        created = datetime.fromtimestamp(self._created, UTC).isoformat()
        about = {"type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}
        return card | about | {"max_input_tokens": self._max_context}
