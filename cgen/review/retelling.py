"""The prompts with which a model is asked again."""

import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any

from cgen_grammars import Function, Prompt, RequestError, Tool
from cgen_grammars.json_input import given_fields
from cgen_grammars.prompt import wording
from cgen_grammars.prompt.messages import Message, prepare_messages

_CALL_ID = "retried00"  # some templates insist on nine letters and digits
_MIN_ROOM = 64  # tokens that another prompt must leave for the reply


class Retelling:
    """One request's conversation. Each prompt is None if the template refuses it or the context is too short."""

    def __init__(self, messages: list[Any], render: Callable[..., Prompt], max_context: int) -> None:
        """`render(messages, **options)` gives the request's prompt for other messages and options."""
        self._messages, self._render, self.max_context = messages, render, max_context

    @functools.cached_property
    def _prepared(self) -> list[Message]:
        return prepare_messages(self._messages)

    @functools.cached_property
    def ends_with_user(self) -> bool:
        return given_fields(self._messages[-1], "messages").get("role") == "user"

    def text(self) -> str:
        calls = (json.dumps(call.arguments, ensure_ascii=False) for each in self._prepared for call in each.calls)
        return "\n".join([*(message.content for message in self._prepared), *calls])

    def with_fault(self, call: Function, fault: str) -> Prompt | None:
        """The call has been made, and its result is the rule that it breaks."""
        made = {"id": _CALL_ID, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        result = {"role": "tool", "tool_call_id": _CALL_ID, "content": wording.BROKEN_RULE.format(fault=fault)}
        return self._prompt([*self._messages, {"role": "assistant", "content": None, "tool_calls": [made]}, result])

    def with_doubt(self, call: Function) -> Prompt | None:
        """A question that a model can answer with `wording.VOUCHING`."""
        question = wording.DOUBT.format(name=call.name, arguments=call.arguments)
        return self._prompt([*self._messages, {"role": "user", "content": question}], reasoning_effort="none")

    def for_words(self, wanted: Tool | None = None) -> Prompt | None:
        """Without tools, whose sight makes a small model call or refuse. It asks what a `wanted` tool needs."""
        rule, examples = wording.DECLINING
        if wanted:
            rule, examples = wording.ASKING
            keys = " and ".join(wanted.parameters["required"]).replace("_", " ")
            examples += ((wanted.description[:200] or wanted.name, wording.ASKING_FOR.format(keys=keys)),)
        turns = [
            {"role": role, "content": text}
            for example in examples
            for role, text in zip(("user", "assistant"), example, strict=True)
        ]
        first = next(index for index, message in enumerate(self._prepared) if message.role != "system")
        messages = [*self._messages[:first], {"role": "system", "content": rule}, *turns, *self._messages[first:]]
        return self._prompt(messages, tool_choice="none", reasoning_effort="none")

    def _prompt(self, messages: list[Any], **options: Any) -> Prompt | None:
        with contextlib.suppress(RequestError):
            prompt = self._render(messages, **options)
            return prompt if len(prompt.token_ids) + _MIN_ROOM <= self.max_context else None
        return None
