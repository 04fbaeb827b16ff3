"""Describe a Python function or a pydantic model as a tool."""

import functools
import inspect
import types
import typing
import weakref
from collections.abc import Callable
from typing import Annotated, Any

import docstring_parser
import pydantic
from pydantic.fields import FieldInfo

from cgen_grammars.errors import RequestError
from cgen_grammars.tools.python_types import json_schema_of

# By function, and by whether it is bound. The values are plain data, so an entry goes when its function does.
_declared: weakref.WeakKeyDictionary[Any, dict[bool, dict[str, Any]]] = weakref.WeakKeyDictionary()


def declare(source: Callable[..., Any]) -> dict[str, Any]:
    """The tool's `name`, `description` and `parameters`. The result may be shared: do not change it."""
    is_bound = inspect.ismethod(source)
    definition = source.__func__ if inspect.ismethod(source) else source
    if not (inspect.isfunction(definition) or inspect.isclass(definition)):
        return _declare(source)
    known = _declared.setdefault(definition, {})
    return known.get(is_bound) or known.setdefault(is_bound, _declare(source))


def checker_of(source: Callable[..., Any]) -> Callable[[str], str | None]:
    """A function that says why the source's own types and validators refuse some JSON, or None if they accept it."""
    validator = getattr(source, "__pydantic_validator__", None) if inspect.isclass(source) else None
    validate = (validator or _arguments_model(source, with_defaults=False).__pydantic_validator__).validate_json

    def find_fault(text: str) -> str | None:
        try:
            validate(text)
        except pydantic.ValidationError as error:
            for problem in error.errors():
                # The schema has checked for its required keys. One that it hides is the caller's to supply.
                if problem["type"] != "missing" or len(problem["loc"]) != 1:
                    path = ".".join(["$", *map(str, problem["loc"])])
                    return f"{path} fails {problem['type']!r}: {problem['msg']:.300}"
        except Exception as error:  # pydantic passes on all but a ValueError
            return f"a validator raised {error!r:.300}"
        return None

    return find_fault


def _definition(source: Callable[..., Any]) -> Callable[..., Any]:
    return source.func if isinstance(source, functools.partial) else source


def _declare(source: Callable[..., Any]) -> dict[str, Any]:
    definition = _definition(source)
    name = getattr(definition, "__name__", type(definition).__name__)
    if name == "<lambda>":
        raise RequestError("tools: a lambda has no name; define the tool with def")
    try:
        if inspect.isclass(source) and issubclass(source, pydantic.BaseModel):
            schema = json_schema_of(source)
            schema.pop("description", None)
            text = source.__doc__  # not inherited: BaseModel's own says nothing about the tool
        else:
            schema = {"type": "object", **json_schema_of(_arguments_model(source))}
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


def _arguments_model(source: Callable[..., Any], with_defaults: bool = True) -> type[pydantic.BaseModel]:
    # What a partial has bound is not the model's to choose, or to see.
    bound = source.keywords if isinstance(source, functools.partial) else {}
    fields: dict[str, Any] = {}
    config = pydantic.ConfigDict()
    for name, parameter in inspect.signature(source).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            config["extra"] = "allow"
        elif name not in bound and parameter.kind is not parameter.VAR_POSITIONAL:
            # pydantic drops or refuses some field names (`_x`, `model_config`), but takes any alias.
            # The list cannot be hashed, which keeps the user's types out of typing's cache.
            annotation: Any = Annotated[_resolved(parameter, _definition(source)), pydantic.Field(alias=name), []]
            default = ... if parameter.default is parameter.empty else parameter.default
            if not (with_defaults or isinstance(default, FieldInfo)):
                default = ...  # a check would copy it, and it may be large or hold a lock
            fields[f"field_{len(fields)}"] = annotation, default
    return pydantic.create_model("Arguments", __config__=config, **fields)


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
