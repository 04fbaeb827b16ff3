"""What in a tool's schema is left to the check after generation."""

from collections.abc import Iterator
from typing import Any

from cgen_grammars.schema.normalize import subschemas
from cgen_grammars.schema.pattern import character_class, to_mask
from cgen_grammars.schema.schema import tool_schemas
from cgen_grammars.syntax.rules import MAX_COUNT, NUM_BITS
from cgen_grammars.syntax.strings import MAX_LENGTH
from cgen_grammars.tools.tool import Tool

_NEVER_MASKED = ("if", "contains", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties")
_MASKED_UP_TO = {"minLength": MAX_LENGTH, "maxLength": MAX_LENGTH, "minItems": MAX_COUNT, "maxItems": MAX_COUNT}


def unmasked_keywords(tool: Tool) -> list[str]:
    """The keywords that may make a call of this tool fail the check, and so be sampled again."""
    schemas = [tool_schemas([tool])[tool.name].document]
    for schema in schemas:  # grows as it is read
        schemas += [inner for inner in subschemas(schema) if isinstance(inner, dict)]
    return sorted({keyword for schema in schemas for keyword in _unmasked(schema)})


def _unmasked(schema: dict[str, Any]) -> Iterator[str]:
    yield from (keyword for keyword in _NEVER_MASKED if keyword in schema)
    yield from (keyword for keyword, limit in _MASKED_UP_TO.items() if schema.get(keyword, 0) > limit)
    if schema.get("not") and "enum" not in schema:
        yield "not"
    if "oneOf" in schema:
        yield "oneOf"  # masked as anyOf, so it fails only where the branches overlap
    if "pattern" in schema and not to_mask(schema["pattern"], character_class)[1]:
        yield "pattern"
    if schema.get("format") == "regex":
        yield "format"
    items = schema.get("items")
    if schema.get("uniqueItems") and not (isinstance(items, dict) and 0 < len(items.get("enum", ())) <= NUM_BITS):
        yield "uniqueItems"
    if len(schema.get("required", ())) > NUM_BITS:
        yield "required"
    if "properties" in schema and (
        schema.get("additionalProperties", False) is not False or "patternProperties" in schema
    ):
        yield from (keyword for keyword in ("minProperties", "maxProperties") if keyword in schema)
