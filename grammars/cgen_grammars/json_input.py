"""Turn what a caller gives into plain JSON data that is ours alone."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from cgen_grammars.errors import RequestError


def json_text(value: Any, field: str, *, mend: bool = False) -> str:
    """`value` as JSON, keys in their order. SDK objects and dataclasses count as their fields.

    `mend` turns half of a surrogate pair, as a client leaves when it cuts a text, into U+FFFD.
    """
    try:
        text = json.dumps(value, ensure_ascii=False, default=_fields)
        text.encode()
    except UnicodeEncodeError:
        if mend:
            return _mended(text)
        raise RequestError(f"{field}: holds a lone surrogate, which is not valid Unicode") from None
    except RecursionError:
        raise RequestError(f"{field}: is nested too deeply") from None
    except (TypeError, ValueError) as error:
        raise RequestError(f"{field}: is not JSON data: {error}") from None
    return text


def plain_copy(value: Any, field: str, *, mend: bool = False) -> Any:
    return json.loads(json_text(value, field, mend=mend))


def given_fields(value: Any, field: str) -> dict[str, Any]:
    """The fields of a dict or an SDK object, less the null ones, which count as absent."""
    try:
        return {key: item for key, item in _fields(value).items() if item is not None}
    except TypeError:
        raise RequestError(f"{field}: must be an object, not {type(value).__name__}") from None
    except ValueError as error:
        raise RequestError(f"{field}: is not JSON data: {error}") from None


def given_text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{field}: must be a string, not {type(value).__name__}")
    return _mended(value)


def _mended(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if not isinstance(value, type):
        if hasattr(value, "model_dump"):
            return dict(value.model_dump(mode="json", by_alias=True))
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"it holds a value of type {type(value).__name__}")
