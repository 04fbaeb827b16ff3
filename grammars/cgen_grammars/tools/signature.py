"""A Python function or a pydantic model as a tool: its schema, the check of its types, and its call."""

import functools
import inspect
import json
import types
import typing
import weakref
from collections.abc import Callable, Container
from typing import Annotated, Any

import docstring_parser
import pydantic
from pydantic.fields import FieldInfo

from cgen_grammars.errors import RequestError
from cgen_grammars.tools.python_types import json_schema_of

_FIELD = "field_"  # before a parameter's name, in the model of a function's arguments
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
    validator = _own_validator(source) or _arguments_model(source, with_defaults=False).__pydantic_validator__

    def find_fault(text: str) -> str | None:
        try:
            validator.validate_json(text)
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


def call_with(source: Callable[..., Any], arguments: str) -> Any:
    """The source's result for a JSON object of arguments, each converted to its annotated type."""
    if validator := _own_validator(source):
        return validator.validate_json(arguments)
    parameters, given = inspect.signature(source).parameters, json.loads(arguments)
    defaulted = [name for name, each in parameters.items() if name not in given and _has_plain_default(each)]
    model = _arguments_model(source, with_defaults=False, without=defaulted)
    converted = model.model_validate_json(arguments)
    values = {name: value for name, value in (converted.model_extra or {}).items() if name not in _bound(source)}
    values |= {field.removeprefix(_FIELD): getattr(converted, field) for field in model.model_fields}
    positional = [
        values.pop(name, each.default) for name, each in parameters.items() if each.kind is each.POSITIONAL_ONLY
    ]
    return source(*positional, **values)


def _own_validator(source: Callable[..., Any]) -> Any:
    return getattr(source, "__pydantic_validator__", None) if inspect.isclass(source) else None


def _bound(source: Callable[..., Any]) -> Container[str]:
    """What a partial has bound is not the model's to choose, or to see."""
    return source.keywords if isinstance(source, functools.partial) else ()


def _has_plain_default(parameter: inspect.Parameter) -> bool:
    return parameter.default is not parameter.empty and not isinstance(parameter.default, FieldInfo)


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
    for model in (schema, *schema.get("$defs", {}).values()):
        model.pop("title", None)  # it repeats a name
    return {"name": name, "description": (docstring.description or "").strip(), "parameters": schema}


def _arguments_model(
    source: Callable[..., Any], with_defaults: bool = True, without: Container[str] = ()
) -> type[pydantic.BaseModel]:
    fields: dict[str, Any] = {}
    config = pydantic.ConfigDict()
    for name, parameter in inspect.signature(source).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            config["extra"] = "allow"
        elif name not in _bound(source) and name not in without and parameter.kind is not parameter.VAR_POSITIONAL:
            # pydantic drops or refuses some field names (`_x`, `model_config`), but takes any alias.
            # The list cannot be hashed, which keeps the user's types out of typing's cache.
            annotation: Any = Annotated[_resolved(parameter, _definition(source)), pydantic.Field(alias=name), []]
            default = ... if parameter.default is parameter.empty else parameter.default
            if not with_defaults and _has_plain_default(parameter):
                default = ...  # a check would copy it, and it may be large or hold a lock
            fields[_FIELD + name] = annotation, default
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
