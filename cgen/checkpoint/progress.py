"""Signs of life during a slow load."""

import contextlib
import io
import logging
import sys
import time
from collections.abc import Iterator
from typing import Any

from tqdm.auto import tqdm

log = logging.getLogger("cgen.progress")
BAR_SECONDS, LOG_SECONDS = 0.5, 5  # before a bar shows, and before each line
COMPILING = "Compiling the kernels, which takes a minute or two and is needed only once"


class Progress(tqdm):
    """A bar on a terminal, and else a line in the log now and then. Both show only for work that takes a while."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)
        options.update(disable=False, leave=False)
        self._is_logged = not _is_terminal()
        # Not tqdm's own delay: the hub's client draws bars within that, and they are then never wiped.
        self._quiet_until = time.monotonic() + (LOG_SECONDS if self._is_logged else BAR_SECONDS)
        if self._is_logged:
            options.update(file=io.StringIO(), ncols=0, bar_format=None)
        super().__init__(*arguments, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if time.monotonic() < self._quiet_until:
            return False
        if not self._is_logged:
            return super().display(msg, pos)
        if msg is None:  # else the bar is closing
            self._quiet_until = time.monotonic() + LOG_SECONDS
            log.info("%s", self)
        return False


@contextlib.contextmanager
def announcing_compiles() -> Iterator[None]:
    """Say why a load is slow, if numba turns out to lack a kernel."""
    from numba.core import event

    class Notice(event.Listener):
        is_given = False

        def on_start(self, _: Any) -> None:
            if not self.is_given:
                self.is_given = True
                if _is_terminal():
                    Progress.write(COMPILING, sys.stderr)
                else:
                    log.info(COMPILING)

        def on_end(self, _: Any) -> None:
            pass

    with event.install_listener("numba:compile", Notice()):
        yield


def _is_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty())
