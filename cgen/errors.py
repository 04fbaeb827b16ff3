from cgen_grammars import RequestError


class ModelError(RuntimeError):
    """A model that cannot be loaded or run. The message says why and what to do."""


class UpstreamError(ModelError):
    """The server that runs the model cannot be reached, has failed, or is not fit for cgen."""


class InvalidCallError(RequestError):
    """Every attempt at a call broke a keyword that no mask can express. The message names the tool and keyword."""


class BusyError(RuntimeError):
    """The engine's queue is full. Nothing was started, so the request can be sent again."""


class ClosedError(RuntimeError):
    """The engine was closed before the request finished."""


def as_exception(error: BaseException) -> Exception:
    """`error` in a form that callers catch. A panic in a Rust library, for one, is no `Exception`."""
    if isinstance(error, Exception):
        return error
    wrapped = RuntimeError(f"internal error: {error!r}")
    wrapped.__cause__ = error
    return wrapped
