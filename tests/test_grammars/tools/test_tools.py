from __future__ import annotations

import copy
import functools
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest

from cgen_grammars.errors import RequestError
from cgen_grammars.tools.tool import MAX_TOOLS, prepare_tools

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
WEATHER = {"name": "weather", "description": "Forecast.", "parameters": SCHEMA}


class Address(pydantic.BaseModel):
    """A postal address.

    Attributes:
        street_name: Without the number.
    """

    street_name: str
    title: str = pydantic.Field("", title="Form of address")


class McpTool(pydantic.BaseModel):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] = pydantic.Field(alias="inputSchema")


def one(source):
    (tool,) = prepare_tools([source])
    return tool


@pytest.mark.parametrize(
    "form",
    [
        {"type": "function", "function": WEATHER},
        {"function": WEATHER | {"strict": None}},
        {"type": "function", **WEATHER, "strict": True},
        {"name": "weather", "description": "Forecast.", "inputSchema": SCHEMA, "annotations": {"readOnlyHint": True}},
        McpTool(name="weather", description="Forecast.", inputSchema=SCHEMA),
        SimpleNamespace(name="weather", description="Forecast.", inputSchema=SCHEMA),
    ],
)
def test_every_form_gives_the_same_tool(form):
    tool = one(form)
    assert (tool.name, tool.description, tool.parameters) == ("weather", "Forecast.", SCHEMA)
    assert tool is one(WEATHER) is one(tool)


def test_absent_and_null_fields():
    assert prepare_tools(None) == prepare_tools([]) == ()
    tool = one({"name": "fs.list-dir", "description": None, "parameters": None})
    assert (tool.name, tool.description, tool.parameters) == ("fs.list-dir", "", {})


def test_the_cache_tells_key_order_and_types_apart():
    schemas = [{"const": 1, "a": 0}, {"a": 0, "const": 1}, {"const": True, "a": 0}, {"const": 1.0, "a": 0}]
    assert len({one({"name": "t", "parameters": schema}) for schema in schemas}) == len(schemas)


def test_changing_a_dict_afterwards_leaves_its_tool_alone():
    given = copy.deepcopy(WEATHER) | {"name": "changed_later"}
    tool = one(given)
    given["parameters"]["properties"]["city"]["type"] = "number"
    assert tool.parameters == SCHEMA
    assert one(given).parameters["properties"]["city"] == {"type": "number"}


def test_threads_get_one_tool():
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(one, [WEATHER | {"name": "threaded"}] * 64))) == 1


@pytest.mark.parametrize(
    "arguments",
    [
        "Args:\n    city: Where.\n\nReturns:\n    The sky.",
        "Parameters\n----------\ncity : str\n    Where.",
        ":param city: Where.\n:returns: The sky.",
    ],
)
def test_function_with_each_docstring_style(arguments):
    def forecast(city: str, unit: Literal["c", "f"] = "c") -> NotDefinedAnywhere: ...  # noqa: F821

    forecast.__doc__ = f"The weather.\n\nFor today only.\n\n{arguments}"
    tool = one(forecast)
    assert (tool.name, tool.description) == ("forecast", "The weather.\n\nFor today only.")
    assert tool.parameters == {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where."},
            "unit": {"default": "c", "enum": ["c", "f"], "type": "string"},
        },
        "required": ["city"],
    }
    assert one(forecast).plain is tool.plain


@pytest.mark.filterwarnings("error::UserWarning")
def test_awkward_signatures():
    def ship(
        to: Address,
        _id: int,
        loose,
        *rest: int,
        model_config: Annotated[int, pydantic.Field(ge=1, description="Count.")] = 1,
        schema: str = pydantic.Field("x", max_length=2),
        **extra: str,
    ): ...

    schema = one(ship).parameters
    assert list(schema["properties"]) == ["to", "_id", "loose", "model_config", "schema"]
    assert schema["required"] == ["to", "_id", "loose"]
    assert schema["properties"]["loose"] == {}
    assert schema["properties"]["model_config"]["description"] == "Count."
    assert schema["additionalProperties"] is True
    valid = {"to": {"street_name": "Elm"}, "_id": 1, "loose": [None]}
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid(valid)
    assert not any(validator.is_valid(valid | fault) for fault in ({"to": {}}, {"model_config": 0}, {"schema": "abc"}))


def test_methods_partials_wrappers_and_callable_objects():
    class Mailer:
        def __call__(self, to: Address):
            """Send a letter."""

        async def send(self, to: Address, api_key: str = ""):
            """Send a letter."""

    for source in (Mailer(), functools.partial(Mailer().send, api_key="secret"), functools.cache(Mailer().__call__)):
        tool = one(source)
        assert (tool.description, list(tool.parameters["properties"])) == ("Send a letter.", ["to"])


def test_pydantic_model_keeps_only_titles_that_were_written():
    tool = one(Address)
    assert (tool.name, tool.description) == ("Address", "A postal address.")
    assert tool.parameters == {
        "type": "object",
        "properties": {
            "street_name": {"type": "string", "description": "Without the number."},
            "title": {"type": "string", "default": "", "title": "Form of address"},
        },
        "required": ["street_name"],
    }


def unknown_type(value: Missing): ...  # noqa: F821
def opaque_type(value: ThreadPoolExecutor): ...


@pytest.mark.parametrize(
    ("tools", "mention"),
    [
        (WEATHER, "tools: must be a list"),
        ([WEATHER, WEATHER | {"description": "Other."}], "two tools are named 'weather'"),
        ([WEATHER, "weather"], r"tools\[1\]"),
        ([{"type": "web_search"}], r"tools\[0\].type"),
        ([{"function": "weather"}], r"tools\[0\].function"),
        *[([{"name": name}], r"tools\[0\].name") for name in (None, "", 3, "a\nb", " a", "a" * 300, "\ud800")],
        ([WEATHER | {"description": 3}], "'weather': description"),
        ([WEATHER | {"description": "\udfff"}], "'weather'.*surrogate"),
        ([WEATHER | {"parameters": "{}"}], "'weather': parameters"),
        ([WEATHER | {"parameters": {"enum": {1, 2}}}], "'weather'.*set"),
        ([WEATHER | {"parameters": functools.reduce(lambda s, _: {"items": s}, range(50_000), {})}], "'weather'.*deep"),
        ([lambda city: city], "lambda"),
        ([unknown_type], "'unknown_type'.*Missing"),
        ([opaque_type], "'opaque_type'.*ThreadPoolExecutor"),
    ],
)
def test_bad_tools_are_named(tools, mention):
    with pytest.raises(RequestError, match=mention):
        prepare_tools(tools)


def test_the_limit_on_tools():
    assert len(prepare_tools(WEATHER | {"name": f"t{n}"} for n in range(MAX_TOOLS))) == MAX_TOOLS >= 1000
    start = time.process_time()
    with pytest.raises(RequestError, match=f"at most {MAX_TOOLS}"):
        prepare_tools([WEATHER] * 1_000_000)
    assert time.process_time() - start < 1
