"""One cache for all that is derived from tools and schemas, bounded by the memory that it really holds."""

import abc
import enum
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
_SHARED = {type, abc.ABCMeta, enum.EnumType, types.FunctionType, types.ModuleType, types.NoneType, bool}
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


def _size_of(*roots: Any) -> int:
    found: dict[int, Any] = {}
    pending = list(roots)
    for item in pending:  # grows as it is read
        kind = type(item)
        if kind is str:
            found[id(item)] = item
        elif kind not in _SHARED and id(item) not in found:
            found[id(item)] = item
            pending += (*item, *item.values()) if kind is dict else gc.get_referents(item)
    return sum(map(sys.getsizeof, found.values()))
