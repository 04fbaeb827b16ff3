"""Tool calls that always parse. Names load on first use, so `cgen.dialect` imports no torch."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cgen.core.reply import Reply
    from cgen.defaults import DEFAULT
    from cgen.engine import Engine
    from cgen.errors import BusyError, ClosedError, InvalidCallError, ModelError, UpstreamError
    from cgen.guide import Guide
    from cgen.kept import act, generate
    from cgen_grammars import Dialect, Event, RequestError, ToolCall
    from cgen_grammars.dialects.catalog import find as dialect
    from cgen_grammars.dialects.catalog import names as dialects
    from cgen_grammars.dialects.catalog import register as register_dialect
    from cgen_grammars.errors import ContextLengthError

_EXPORTS = {
    "BusyError": "cgen.errors:BusyError",
    "ClosedError": "cgen.errors:ClosedError",
    "ContextLengthError": "cgen_grammars.errors:ContextLengthError",
    "DEFAULT": "cgen.defaults:DEFAULT",
    "Dialect": "cgen_grammars:Dialect",
    "Engine": "cgen.engine:Engine",
    "Event": "cgen_grammars:Event",
    "Guide": "cgen.guide:Guide",
    "InvalidCallError": "cgen.errors:InvalidCallError",
    "ModelError": "cgen.errors:ModelError",
    "Reply": "cgen.core.reply:Reply",
    "RequestError": "cgen_grammars:RequestError",
    "ToolCall": "cgen_grammars:ToolCall",
    "UpstreamError": "cgen.errors:UpstreamError",
    "act": "cgen.kept:act",
    "dialect": "cgen_grammars.dialects.catalog:find",
    "dialects": "cgen_grammars.dialects.catalog:names",
    "generate": "cgen.kept:generate",
    "register_dialect": "cgen_grammars.dialects.catalog:register",
}
__all__ = [
    "DEFAULT", "BusyError", "ClosedError", "ContextLengthError", "Dialect", "Engine", "Event", "Guide",
    "InvalidCallError", "ModelError", "Reply", "RequestError", "ToolCall", "UpstreamError", "act", "dialect",
    "dialects", "generate", "register_dialect",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'cgen' has no attribute {name!r}")
    return pkgutil.resolve_name(_EXPORTS[name])


def __dir__() -> list[str]:
    return __all__
