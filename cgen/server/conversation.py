"""Chat messages, from a protocol that sends a turn in pieces. Checked here, so that errors name its own fields."""

from typing import Any

from cgen_grammars.json_input import given_text
from cgen_grammars.prompt.messages import read_arguments, read_content


class Conversation:
    def __init__(self, messages: list[dict[str, Any]] | None = None) -> None:
        self.messages = messages or []

    def add_message(self, role: str, content: Any, where: str) -> None:
        """The assistant's goes on its turn, and any other stands alone."""
        text, reasoning = read_content(content, role, where)
        if role == "assistant":
            self.extend(role, text, reasoning)
        else:
            self.messages.append({"role": role, "content": [{"type": "text", "text": text}]})

    def extend(self, role: str, text: str, reasoning: str = "") -> None:
        for kind, part in (("reasoning", reasoning), ("text", text)):
            if part:
                self._turn(role)["content"].append({"type": kind, "text": part})

    def add_call(self, call_id: str, name: str, arguments: Any, where: str) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": read_arguments(arguments, where)}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, content: Any, where: str, form: str = "{content}") -> None:
        text = form.format(content=read_content(content, "tool", where)[0])
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def _turn(self, role: str) -> dict[str, Any]:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
        return self.messages[-1]


def text_field(fields: dict[str, Any], name: str, where: str) -> str:
    return given_text(fields.get(name), f"{where}.{name}")
