"""The text between the values of a call or a JSON answer, learnt by rendering samples."""

import itertools
import json
import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cgen_grammars import Dialect, RequestError, Tool
from cgen_grammars.cache import cached

MAX_KEYS = 32
_NAME, _KEYS, _TEXT, _NUMBER = "zqname", ("zqka", "zqkb"), "zqtext", 7654321
_SAMPLES = {"text": _TEXT, "texts": [_TEXT], "numbers": [_NUMBER], "number": _NUMBER, "flag": _NUMBER}


@dataclass(frozen=True)
class Key:
    name: bytes
    kind: str  # one of _SAMPLES
    is_required: bool
    usual_values: tuple[bytes, ...]  # its default, then its enum


_KEYS_OF: weakref.WeakKeyDictionary[Tool, tuple[Key, ...]] = weakref.WeakKeyDictionary()


def keys_of(tool: Tool) -> tuple[Key, ...]:
    if (tool := tool.plain) not in _KEYS_OF:
        _KEYS_OF[tool] = _keys_in(tool.parameters)
    return _KEYS_OF[tool]


@cached
def keys_of_answer(schema_text: str) -> tuple[Key, ...]:
    return _keys_in(json.loads(schema_text))


def _keys_in(schema: dict[str, Any]) -> tuple[Key, ...]:
    """Its own, and then those of the objects inside it."""
    keys, models = [], [schema, *_subschemas(schema, "$defs").values()]
    for model in itertools.islice(models, 4 * MAX_KEYS):  # grows as it is read
        properties, required = _subschemas(model, "properties"), model.get("required")
        keys += [
            _key(name, inner, isinstance(required, list) and name in required) for name, inner in properties.items()
        ]
        if len(keys) >= MAX_KEYS:
            break
        models += [each for each in (model.get("items"), *properties.values()) if isinstance(each, dict)]
    return tuple(keys[:MAX_KEYS])


def _subschemas(schema: dict[str, Any], keyword: str) -> dict[str, dict[str, Any]]:
    entries = itertools.islice(found.items(), MAX_KEYS) if isinstance(found := schema.get(keyword), dict) else ()
    return {name: inner if isinstance(inner, dict) else {} for name, inner in entries}


def _key(name: str, schema: dict[str, Any], is_required: bool) -> Key:
    items = schema.get("items") if schema.get("type") == "array" else None
    inner = items if isinstance(items, dict) else schema
    kind = (
        "number" if inner.get("type") in ("integer", "number") else "flag" if inner.get("type") == "boolean" else "text"
    )
    if schema.get("type") == "array":
        kind = "numbers" if kind == "number" else "texts"
    options = inner.get("enum")
    values = [schema.get("default"), *(options[:MAX_KEYS] if isinstance(options, list) else ())]
    usual = tuple(
        str(value).encode(errors="replace") for value in values if type(value) in (str, int, float) and value != ""
    )
    return Key(name.encode(errors="replace"), kind, is_required, usual)


class CallLayout:
    """Each piece is empty where the dialect cannot spell the sample. With no dialect, a call is a bare JSON object."""

    def __init__(self, dialect: Dialect | None) -> None:
        self._dialect = dialect
        self._rendered: dict[tuple[tuple[str, ...], ...], list[bytes]] = {}

    def opening(self, name: bytes, first: Key | None) -> bytes:
        """From the start of the calls to the first value."""
        return _fill(self._pieces((first.kind,) if first else ())[0], name, first)

    def lead(self, key: Key) -> bytes:
        """From a key's name to its value."""
        return key.name + self._pieces((key.kind,))[0].partition(_KEYS[0].encode())[2]

    def to_key(self, current: Key, following: Key) -> bytes:
        return _fill(self._pieces((current.kind, following.kind))[1], b"", current, following)

    def to_item(self, current: Key) -> bytes:
        return self._pieces((f"two {current.kind}",))[1]

    def to_call(self, current: Key, name: bytes, first: Key) -> bytes:
        return _fill(self._pieces((current.kind,), (first.kind,))[1], name, first)

    def closing(self, current: Key) -> bytes:
        return self._pieces((current.kind,))[1]

    def _pieces(self, *calls: tuple[str, ...]) -> list[bytes]:
        """The text around the values, for calls given by the kinds of their arguments."""
        if calls not in self._rendered:
            samples = [{"name": _NAME, "arguments": dict(zip(_KEYS, _values(kinds), strict=False))} for kinds in calls]
            try:
                text = self._dialect.render(samples, ()) if self._dialect else _as_objects(samples)
            except RequestError:
                text = ""
            self._rendered[calls] = [*re.split(f"{_TEXT}|{_NUMBER}".encode(), text.encode()), b""]
        return self._rendered[calls]


def _as_objects(calls: list[dict[str, Any]]) -> str:
    return ", ".join(json.dumps(call["arguments"]) for call in calls)


def _values(kinds: tuple[str, ...]) -> Iterator[Any]:
    for kind in kinds:
        sample: Any = _SAMPLES[kind.removeprefix("two ")]
        yield sample * 2 if kind.startswith("two ") else sample


def _fill(piece: bytes, name: bytes, *keys: Key | None) -> bytes:
    for placeholder, key in zip(_KEYS, keys, strict=False):
        piece = piece.replace(placeholder.encode(), key.name) if key else piece
    return piece.replace(_NAME.encode(), name)
