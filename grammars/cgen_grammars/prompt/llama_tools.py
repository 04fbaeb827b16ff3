"""The tools that Llama 3.1's template takes as keyword arguments: `custom_tools` and `builtin_tools`."""

from typing import Any

from cgen_grammars.errors import RequestError
from cgen_grammars.prompt.chat_template import PROBE_CALL, ChatTemplate
from cgen_grammars.prompt.messages import Message, PastCall
from cgen_grammars.tools import Tool, prepare_tools

BUILTIN_DIALECT = "llama3_builtin"
_TRAINED_TOOLS = {  # name: its description and its one argument
    "brave_search": ("Search the web.", "query"),
    "wolfram_alpha": ("Answer a question of mathematics or science.", "query"),
    "code_interpreter": ("Run Python code.", "code"),
}


def writes_builtin_calls(template: ChatTemplate) -> bool:
    call = PastCall(PROBE_CALL.name, {"label": PROBE_CALL.arguments["label"]}, PROBE_CALL.id)
    text = template.after_question(Message("assistant", calls=(call,)), builtin_tools=[call.name])
    return f"<|python_tag|>{call.name}.call(" in text


def trained_names(tools: tuple[Tool, ...]) -> list[str]:
    return [tool.name for tool in tools if tool.name in _TRAINED_TOOLS]


def with_custom_tools(tools: tuple[Tool, ...], custom_tools: Any) -> tuple[Tool, ...]:
    try:
        both = tools + prepare_tools(custom_tools)
        return prepare_tools({(tool.name, tool.description, tool.schema_text): tool for tool in both}.values())
    except RequestError as error:
        raise RequestError(f"chat_template_kwargs.custom_tools: {error}") from None


def with_builtin_tools(tools: tuple[Tool, ...], names: Any) -> tuple[Tool, ...]:
    """`tools`, and a schema for each named built-in tool that they do not declare."""
    field = "chat_template_kwargs.builtin_tools"
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise RequestError(f"{field}: must be a list of tool names")
    declared = {tool.name for tool in tools}
    missing = [name for name in dict.fromkeys(names) if name not in declared]
    for name in missing:
        if name not in _TRAINED_TOOLS:
            raise RequestError(f"{field}: {name!r} is not one of {', '.join(_TRAINED_TOOLS)}; declare it in tools")
    return tools + prepare_tools(map(_declaration, missing))


def _declaration(name: str) -> dict[str, Any]:
    description, argument = _TRAINED_TOOLS[name]
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return {"name": name, "description": description, "parameters": parameters}
