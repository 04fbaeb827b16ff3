"""Signs of life during a slow load."""

from typing import Any

from tqdm.auto import tqdm


class Progress(tqdm):
    """A bar that shows only on a terminal, and only for work that takes a while."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)
        options.update(disable=None, leave=False, delay=0.5)
        super().__init__(*arguments, **options)
