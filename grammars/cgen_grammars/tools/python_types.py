"""JSON Schemas for pydantic's types that say all that a schema can, so that the mask steers to values that pass."""

import inspect
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from cgen_grammars.errors import RequestError

_HOST = r"(?:[^/?#@]+@)?(?:(?:[\w-]+\.)*[A-Za-z][\w-]*\.?|\d+(?:\.\d+){3}|\[[\w:.]+\])(?::\d{1,5})?(?:[/?#]|$)"


def json_schema_of(model: Any) -> dict[str, Any]:
    if not hasattr(model, "model_json_schema"):
        raise RequestError(f"response_format: {model.__name__} is not a pydantic model")
    if not inspect.signature(model.model_json_schema).parameters:  # an override that takes no options
        return model.model_json_schema()
    return model.model_json_schema(schema_generator=_Generator)


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # it repeats the field's name, at a cost in prompt tokens

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        is_naive = schema.get("tz_constraint") == "naive"
        return super().datetime_schema(schema) | ({"format": "date-time-local"} if is_naive else {})

    def timedelta_schema(self, schema: Any) -> dict[str, Any]:
        result = super().timedelta_schema(schema)
        return result | {"pattern": r"^P(?:T?\d{1,6}[A-Z])+$"} if result["type"] == "string" else result

    def url_schema(self, schema: Any) -> dict[str, Any]:
        schemes = schema.get("allowed_schemes") or ()
        rest = f"//{_HOST}" if {"http", "ws", "ftp"}.intersection(schemes) else ""
        pattern = "^(?:" + "|".join(schemes).replace("+", r"\+") + "):" + rest
        return super().url_schema(schema) | ({"pattern": pattern} if schemes else {})

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        # pydantic also offers a string, which no bound applies to. A number keeps all its digits here.
        result = super().decimal_schema(schema)
        number = next((option for option in result.get("anyOf", ()) if option["type"] == "number"), result)
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        if places is not None:
            number.setdefault("multipleOf", float(f"1e-{places}"))
        if digits is not None:
            limit = 10 ** (digits - (places or 0))
            number["exclusiveMaximum"] = min(number.get("exclusiveMaximum", limit), limit)
            number["exclusiveMinimum"] = max(number.get("exclusiveMinimum", -limit), -limit)
        return number

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        has_int_keys = schema.get("keys_schema", {}).get("type") == "int"
        return super().dict_schema(schema) | ({"propertyNames": {"pattern": r"^-?\d+$"}} if has_int_keys else {})
