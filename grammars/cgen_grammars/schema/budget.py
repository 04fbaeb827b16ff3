"""The bound on the work of compiling schemas, and of checking a value.

Whatever grows with a schema or a value calls `spend`. A step is about a microsecond, and allocates some tens of bytes.
"""

import contextlib
import contextvars
import time
from collections.abc import Iterator

from cgen_grammars.errors import RequestError

COMPILE_STEPS = 1_500_000  # for all the tools and the `response_format` of a request
_STEPS_BEFORE_PAUSES = 10_000  # ten tools compile without one
_STEPS_BETWEEN_PAUSES = 400


class OverBudgetError(RequestError):
    """The work would take too long."""


class _Budget:
    def __init__(self, num_steps: int) -> None:
        self.num_left = num_steps
        self.next_pause = max(num_steps - _STEPS_BEFORE_PAUSES, 0)
        # Steps decide, so that results do not depend on load. The thread's own clock only catches a miscount.
        self.deadline = time.thread_time() + 1 + num_steps * 0.7e-6


_current: contextvars.ContextVar[_Budget | None] = contextvars.ContextVar("budget", default=None)


@contextlib.contextmanager
def budget(num_steps: int = COMPILE_STEPS) -> Iterator[None]:
    """Allow this many steps. Inside another budget, that one goes on."""
    token = _current.set(_current.get() or _Budget(num_steps))
    try:
        yield
    finally:
        _current.reset(token)


@contextlib.contextmanager
def compiling(owner: str) -> Iterator[None]:
    """A budget whose end is blamed on `owner`."""
    try:
        with budget():
            yield
    except OverBudgetError as error:
        error.args = error.args or (f"{owner}: too much work to compile; offer fewer tools or simpler schemas",)
        raise


def spend(num_steps: int) -> None:
    if (current := _current.get()) is None:
        return
    current.num_left -= num_steps
    if current.num_left < current.next_pause:
        if current.num_left < 0 or time.thread_time() > current.deadline:
            raise OverBudgetError
        current.next_pause = max(current.num_left - _STEPS_BETWEEN_PAUSES, 0)
        time.sleep(0)  # or the engine's thread would wait 5 ms for the GIL after each kernel


@contextlib.contextmanager
def paid_by_time() -> Iterator[None]:
    """For a library's work that reports no count."""
    start = time.thread_time()
    yield
    spend(5 + int((time.thread_time() - start) * 1e6))


def seconds_left() -> float:
    return (current.num_left if (current := _current.get()) else COMPILE_STEPS) * 1e-6
