"""A schema in its two halves: the shape that the mask enforces, and the check after generation."""

import functools
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from cgen_grammars.cache import remembered
from cgen_grammars.errors import RequestError
from cgen_grammars.json_input import json_text
from cgen_grammars.schema.budget import compiling
from cgen_grammars.schema.normalize import normalize
from cgen_grammars.schema.shape import Object, Shape, build_shape
from cgen_grammars.schema.validate import checking, find_fault
from cgen_grammars.tools import Tool


@dataclass
class Schema:
    """One request's view of a schema. Raises RequestError, starting with `owner`, if it is broken or too large."""

    text: str  # as JSON, by which the compiled parts are cached
    owner: str
    source: Any = field(default=None, repr=False)  # the function or pydantic model that must accept the value too
    only_objects: bool = False
    close_objects: bool = True
    keep_order: bool = False

    def __post_init__(self) -> None:
        self.document = self._compiled("document", self._normalize)

    @classmethod
    def of_tool(cls, tool: Tool) -> Self:
        return cls(tool.schema_text, f"tool {tool.name!r}", tool.source, only_objects=True)

    @classmethod
    def of_answer(cls, schema: dict[str, Any] | type) -> Self:
        source = schema if isinstance(schema, type) else None
        if source:
            from cgen_grammars.tools.python_types import json_schema_of  # loads pydantic

            schema = json_schema_of(source)
        return cls(json_text(schema, "response_format"), "response_format", source, keep_order=True)

    @property
    def key(self) -> tuple[Any, ...]:
        """All that the compiled parts depend on."""
        return self.text, self.only_objects, self.close_objects, self.keep_order

    def _compiled(self, part: str, build: Callable[[], Any]) -> Any:
        def build_within_budget() -> Any:
            with compiling(self.owner):
                return build()

        return remembered((part, *self.key), build_within_budget)

    def _normalize(self) -> dict[str, Any]:
        document = normalize(json.loads(self.text), self.owner)
        if self.only_objects:
            document["type"] = [name for name in document.get("type", ["object"]) if name == "object"]
        return document

    @functools.cached_property
    def shape(self) -> Shape:
        return self._compiled(
            "shape", lambda: build_shape(self.document, self.owner, self.close_objects, self.keep_order)
        )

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
        if fault := find_fault(self.document, text):
            return fault.message
        return None if self.source is None else self._find_python_fault(text)

    def first_valid(self, texts: Iterable[str], length: int) -> int | None:
        """The index of the first valid text, for the work that one text of this length may take."""
        with checking(length):
            return next((index for index, text in enumerate(texts) if not self.find_fault(text)), None)

    @functools.cached_property
    def _find_python_fault(self) -> Callable[[str], str | None]:
        from cgen_grammars.tools.signature import checker_of

        return checker_of(self.source)
