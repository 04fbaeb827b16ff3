"""A schema in its two halves: the shape that the mask enforces, and the check after generation."""

import functools
import json
import weakref
from collections.abc import Iterable
from typing import Any

from cgen_grammars.errors import RequestError
from cgen_grammars.schema.normalize import MAX_SIZE, normalize
from cgen_grammars.schema.shape import Object, Shape, build_shape
from cgen_grammars.schema.validate import build_validator, find_fault
from cgen_grammars.tools.tool import Tool


class Schema:
    """Raises RequestError, starting with `owner`, if the schema is broken or too large."""

    def __init__(self, schema: Any, owner: str, *, only_objects: bool = False, close_objects: bool = True) -> None:
        self.owner = owner
        self.document, self.size = normalize(schema, owner)
        if only_objects:
            self.document["type"] = [name for name in self.document.get("type", ["object"]) if name == "object"]
        self._close_objects = close_objects
        self._validator = build_validator(self.document)

    @functools.cached_property
    def shape(self) -> Shape:
        return build_shape(self.document, self._validator, self.owner, self._close_objects)

    @property
    def objects(self) -> list[Object]:
        return [option for option in self.shape.options if isinstance(option, Object)]

    def require_satisfiable(self) -> None:
        if not self.shape.options:
            raise RequestError(
                f"{self.owner}: no value can meet the schema; look for a required key with contradictory bounds or "
                "types, an empty enum, or an object that requires itself"
            )

    def find_fault(self, text: str) -> str | None:
        """Why this JSON text does not meet the schema, or None if it does."""
        return find_fault(self._validator, text)


_TOOL_SCHEMAS: weakref.WeakKeyDictionary[Tool, Schema] = weakref.WeakKeyDictionary()


def tool_schemas(tools: Iterable[Tool]) -> dict[str, Schema]:
    """Each tool's schema, by name. A schema is kept for as long as its Tool is."""
    schemas = {}
    size = 0
    for tool in tools:
        if (schema := _TOOL_SCHEMAS.get(tool)) is None:
            parameters = tool.parameters or {"properties": {}}
            schema = _TOOL_SCHEMAS[tool] = Schema(parameters, f"tool {tool.name!r}", only_objects=True)
        size += schema.size
        if size > MAX_SIZE:
            raise RequestError(f"tools: more than {MAX_SIZE:,} subschemas in all, reached at {schema.owner}")
        schemas[tool.name] = schema
    return schemas


def answer_schema(schema: Any) -> Schema | None:
    """The schema of a `response_format`; the same object for a repeated one."""
    if schema is None:
        return None
    try:
        text = json.dumps(schema.model_json_schema() if isinstance(schema, type) else schema)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"response_format: the schema is not JSON: {error}") from error
    return _answer_schema(text)


@functools.lru_cache(maxsize=64)
def _answer_schema(text: str) -> Schema:
    return Schema(json.loads(text), "response_format")
