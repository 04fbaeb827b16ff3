"""`generate` and `act` without an `Engine`: the last model's engine is kept."""

import os
import threading
from collections.abc import Mapping
from typing import Any

from cgen.agent import Agent, Approve
from cgen.core.reply import Reply
from cgen.core.request import Request
from cgen.defaults import DEFAULT
from cgen.engine import Engine, Messages, Tools
from cgen.runtime import require_unforked

_last_engine: Engine | None = None
_last_device = "auto"
_loading = threading.Lock()


def generate(
    messages: Messages,
    tools: Tools = None,
    *,
    model: str | os.PathLike[str] = DEFAULT,
    device: str = "auto",
    **options: Any,
) -> Reply:
    """One reply from `model`. The last model's engine is kept, so only the first call loads."""
    return _kept_engine(model, device, options).generate(messages, tools, **options)


def act(
    messages: Messages,
    tools: Tools,
    *,
    model: str | os.PathLike[str] = DEFAULT,
    device: str = "auto",
    max_steps: int = 8,
    approve: Approve | None = None,
    **options: Any,
) -> Reply:
    """`Engine.act` on the engine that `generate` keeps."""
    return Agent(messages, tools, max_steps, approve, options).run(_kept_engine(model, device, options).generate)


def _kept_engine(model: str | os.PathLike[str], device: str, options: Mapping[str, Any]) -> Engine:
    global _last_engine, _last_device
    Request.parse(options, {})  # a mistyped option should not wait for a download
    require_unforked()
    with _loading:
        if _last_engine is None or (_last_engine.model, _last_device) != (os.fspath(model), device):
            _last_engine = None  # frees the old model first, unless a request still runs on it
            _last_engine, _last_device = Engine(model, device=device), device
        return _last_engine
