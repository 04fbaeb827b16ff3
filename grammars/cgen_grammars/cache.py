"""One cache for all that is derived from tools and schemas, bounded by the memory that it really holds."""

import functools
import gc
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import cachetools

F = TypeVar("F", bound=Callable[..., Any])

MAX_BYTES = 48 << 20
_ENTRY_BYTES = 300  # the cache's own records
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_entries: cachetools.LRUCache[Any, tuple[Any, int]] = cachetools.LRUCache(MAX_BYTES, getsizeof=lambda entry: entry[1])
_lock = threading.Lock()


def cached(build: F) -> F:
    """Remember a function's results. Its arguments and results must be our own data, never a user's objects."""

    @functools.wraps(build)
    def lookup(*arguments: Any) -> Any:
        return remembered((build, *arguments), lambda: build(*arguments))

    return cast(F, lookup)


def remembered(key: tuple[Any, ...], build: Callable[[], Any]) -> Any:
    with _lock:
        entry = _entries.get(key)
    if entry is None:
        value = build()
        entry = value, _ENTRY_BYTES + _size_of(key, value)
        if entry[1] <= MAX_BYTES // 2:
            with _lock:
                entry = _entries.setdefault(key, entry)
    return entry[0]


def _size_of(*layer: Any) -> int:
    sizes: dict[int, int] = {}
    while new := {id(item): item for item in layer if id(item) not in sizes and not isinstance(item, _CODE)}:
        sizes.update(zip(new, map(sys.getsizeof, new.values()), strict=True))
        keys = (key for item in new.values() if type(item) is dict for key in item)  # the collector skips strings
        layer = (*gc.get_referents(*new.values()), *keys)
    return sum(sizes.values())
