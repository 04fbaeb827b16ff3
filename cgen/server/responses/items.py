"""The items of `input`, as chat messages."""

from typing import Any

from cgen.server.conversation import Conversation, text_field
from cgen.server.responses.store import Store
from cgen.server.responses.tools import full_name
from cgen_grammars import RequestError
from cgen_grammars.json_input import given_fields
from cgen_grammars.tools.tool import CUSTOM_INPUT


def add_items(conversation: Conversation, items: list[Any], store: Store) -> None:
    referenced = set()
    for index, given in enumerate(items):
        item = given_fields(given, where := f"input[{index}]")
        if item.get("type") == "item_reference" or item.keys() == {"id"}:
            if (item_id := text_field(item, "id", where)) in referenced:  # or a small body could stand for gigabytes
                raise RequestError(f"{where}.id: this item is already in the input")
            referenced.add(item_id)
            item = store.item(item_id, f"{where}.id")
        _add_item(conversation, item, where)


def _add_item(conversation: Conversation, item: dict[str, Any], where: str) -> None:
    match item.get("type", "message"):
        case "message":
            if (role := item.get("role")) not in ("system", "developer", "user", "assistant"):
                raise RequestError(f"{where}.role: must be system, developer, user or assistant, not {role!r}")
            conversation.add_message(role, item.get("content"), f"{where}.content")
        case "reasoning":  # a summary or encrypted text comes from another model
            conversation.add_message("assistant", item.get("content", []), f"{where}.content")
        case "function_call" | "custom_tool_call" as kind:
            is_custom = kind == "custom_tool_call"
            arguments = {CUSTOM_INPUT: text_field(item, "input", where)} if is_custom else item.get("arguments")
            name = full_name(item.get("namespace"), text_field(item, "name", where))
            conversation.add_call(text_field(item, "call_id", where), name, arguments, f"{where}.arguments")
        case "function_call_output" | "custom_tool_call_output":
            conversation.add_result(text_field(item, "call_id", where), item.get("output", ""), f"{where}.output")
        case kind:
            raise RequestError(f"{where}.type: use messages, reasoning, and calls and their outputs, not {kind!r}")
