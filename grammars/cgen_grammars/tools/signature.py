"""Describe a Python function or a pydantic model as a tool."""

import functools
import inspect
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any

import docstring_parser
import pydantic

from cgen_grammars.errors import RequestError


def declare(source: Callable[..., Any]) -> dict[str, Any]:
    """The tool's `name`, `description` and `parameters`. The result may be shared: do not change it."""
    is_definition = inspect.isroutine(source) or inspect.isclass(source)
    return _declare_once(source) if is_definition else _declare(source)


def _declare(source: Callable[..., Any]) -> dict[str, Any]:
    definition = source.func if isinstance(source, functools.partial) else source
    name = getattr(definition, "__name__", type(definition).__name__)
    if name == "<lambda>":
        raise RequestError("tools: a lambda has no name; define the tool with def")
    try:
        if inspect.isclass(source) and issubclass(source, pydantic.BaseModel):
            schema = source.model_json_schema()
            schema.pop("description", None)
            text = source.__doc__  # not inherited: BaseModel's own says nothing about the tool
        else:
            schema = _signature_schema(source, definition)
            text = inspect.getdoc(definition) or inspect.getdoc(_code_of(definition))
    except (NameError, SyntaxError, TypeError, ValueError, pydantic.PydanticUserError) as error:
        reason = str(error).partition("\n")[0]
        raise RequestError(f"tool {name!r}: its annotations give no JSON Schema: {reason}") from error

    docstring = docstring_parser.parse(text or "")
    for argument in docstring.params:
        if argument.description and argument.arg_name in schema.get("properties", {}):
            schema["properties"][argument.arg_name].setdefault("description", argument.description)
    _drop_generated_titles(schema)
    return {"name": name, "description": (docstring.description or "").strip(), "parameters": schema}


_declare_once = functools.lru_cache(maxsize=2048)(_declare)


def _signature_schema(source: Callable[..., Any], definition: Callable[..., Any]) -> dict[str, Any]:
    from outlines.types.utils import get_schema_from_signature  # takes a second to import

    # What a partial has bound is not the model's to choose, or to see.
    bound = source.keywords if isinstance(source, functools.partial) else {}
    parameters: list[inspect.Parameter] = []
    takes_any_key = False
    for name, parameter in inspect.signature(source).parameters.items():
        takes_any_key |= parameter.kind is parameter.VAR_KEYWORD
        if name not in bound and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            # pydantic drops or refuses some field names (`_x`, `model_config`), but takes any alias.
            annotation = Annotated[_resolved(parameter, definition), pydantic.Field(alias=name)]  # type: ignore[valid-type]
            field = f"field_{len(parameters)}"
            parameters.append(parameter.replace(name=field, kind=parameter.KEYWORD_ONLY, annotation=annotation))

    def arguments() -> None: ...

    arguments.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    schema = get_schema_from_signature(arguments)
    schema = {"type": "object", **schema}
    return schema | {"additionalProperties": True} if takes_any_key else schema


def _resolved(parameter: inspect.Parameter, definition: Callable[..., Any]) -> Any:
    """One parameter's type, with names in string annotations looked up where the function was written."""
    if parameter.annotation is parameter.empty:
        return Any
    holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
    names = getattr(_code_of(definition), "__globals__", {})
    return typing.get_type_hints(holder, names, {}, include_extras=True)["value"]


def _code_of(definition: Callable[..., Any]) -> Any:
    definition = inspect.unwrap(definition)
    if inspect.isroutine(definition):
        return definition
    return definition.__init__ if inspect.isclass(definition) else inspect.unwrap(type(definition).__call__)


def _drop_generated_titles(schema: dict[str, Any]) -> None:
    """pydantic titles each model and field with its own name, which costs prompt tokens and says nothing."""
    for model in (schema, *schema.get("$defs", {}).values()):
        model.pop("title", None)
        for key, field in model.get("properties", {}).items():
            if field.get("title") == key.title().replace("_", " ").strip():
                del field["title"]
