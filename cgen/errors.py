from cgen_grammars import RequestError


class ModelError(RuntimeError):
    """A model that cannot be loaded or run. The message says why and what to do."""


class InvalidCallError(RequestError):
    """Every attempt at a call broke a keyword that no mask can express. The message names the tool and keyword."""


class BusyError(RuntimeError):
    """The engine's queue is full. Nothing was started, so the request can be sent again."""


class ClosedError(RuntimeError):
    """The engine was closed before the request finished."""
