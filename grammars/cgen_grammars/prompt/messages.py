"""Check a conversation as clients send it, and bring it to one shape."""

import json
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from cgen_grammars.errors import ContextLengthError, RequestError
from cgen_grammars.json_input import given_fields, given_text, json_text, plain_copy
from cgen_grammars.prompt import wording
from cgen_grammars.tools.tool import CUSTOM_INPUT

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "ipython": "tool",
}
_LEAST_LENGTH = 64  # that a message counts for, since even an empty one takes tokens
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# The key that holds the text, for each kind of part.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_MEDIA_PARTS = ("image_url", "image", "input_image", "input_audio", "audio", "video_url", "file", "input_file")
_MEDIA_KEYS = ("mimeType", "source", "image_url", "file_data", "file_id")


@dataclass(frozen=True)
class PastCall:
    name: str
    arguments: dict[str, Any]
    id: str


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str = ""
    reasoning: str = ""
    calls: tuple[PastCall, ...] = ()
    name: str = ""  # of the speaker, or of the tool that gave a result
    call_id: str = ""
    is_json: bool = False  # a result given as data; `content` is its JSON


def require_room(length: int, max_length: int | None, field: str) -> None:
    if max_length is not None and length > max_length:
        raise ContextLengthError(f"{field}: over {max_length:,} characters, far more than the context holds")


def message_list(messages: Any) -> list[Any]:
    """A new list of the messages. A string is one message from the user."""
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages: must be a string, or a list of at least one message")
    return list(messages)


def prepare_messages(messages: Any, max_length: int | None = None) -> list[Message]:
    """Checked copies of `messages`. Results are tied to their calls and put in the order of those calls."""
    prepared: list[Message] = []
    length = 0
    earlier: dict[str, str] = {}  # the name of each past call, by its id
    turn = _CallTurn(())
    for index, given in enumerate(message_list(messages)):
        where = f"messages[{index}]"
        fields = given_fields(given, where)
        message = _message(fields, where)
        require_room(length := length + max(len(message.content), _LEAST_LENGTH), max_length, "messages")
        if message.role == "tool":
            turn.add(message, where, needs_id=fields["role"] == "tool")
        else:
            prepared += turn.results(earlier)
            earlier |= {call.id: call.name for call in turn.calls}
            turn = _CallTurn(message.calls, index)
            prepared.append(replace(message, calls=turn.calls) if turn.calls else message)
    return prepared + turn.results(earlier)


class _CallTurn:
    """One message's calls and their results. Most templates write no ids, so order is all that pairs them."""

    def __init__(self, calls: tuple[PastCall, ...], index: int = 0) -> None:
        self.calls = tuple(replace(call, id=call.id or f"call_{index}_{place}") for place, call in enumerate(calls))
        self._has_ids = not calls or all(call.id for call in calls)
        self._given: list[Message] = []

    def add(self, result: Message, where: str, *, needs_id: bool) -> None:
        if needs_id and self._has_ids and not result.call_id:
            raise RequestError(f"{where}.tool_call_id: a tool result must give the id of its call")
        self._given.append(result)

    def results(self, earlier: dict[str, str]) -> list[Message]:
        """One for each call, up to the last that has one. Those of other calls, and repeats, follow them all."""
        waiting: dict[str, list[int]] = {}  # some providers give every call the same id
        for place, call in reversed(list(enumerate(self.calls))):
            waiting.setdefault(call.id, []).append(place)
        names = ChainMap({call.id: call.name for call in self.calls}, earlier)
        placed, unknown, extra = {}, [], []
        for result in self._given:
            if waiting.get(result.call_id):
                placed[waiting[result.call_id].pop()] = result
            elif result.call_id in names:
                extra.append(replace(result, name=names[result.call_id]))
            else:
                unknown.append(result)
        free = [place for place in range(len(self.calls)) if place not in placed]
        placed |= zip(free, unknown, strict=False)
        extra += unknown[len(free) :]
        shown = self.calls if extra else self.calls[: max(placed, default=-1) + 1]
        missing = Message("tool", wording.NO_RESULT)
        return [replace(placed.get(at, missing), name=c.name, call_id=c.id) for at, c in enumerate(shown)] + extra


def _message(fields: dict[str, Any], where: str) -> Message:
    role = _ROLES.get(fields["role"]) if isinstance(fields.get("role"), str) else None
    if role is None:
        raise RequestError(f"{where}.role: must be one of {', '.join(_ROLES)}, not {fields.get('role')!r}")
    if "function_call" in fields:
        raise RequestError(f"{where}.function_call: is not supported; use tool_calls")
    calls = fields.get("tool_calls", ())
    if not isinstance(calls, list | tuple):
        raise RequestError(f"{where}.tool_calls: must be a list")
    if calls and role != "assistant":
        raise RequestError(f"{where}.tool_calls: only an assistant message can hold calls")
    if "content" not in fields and role in ("system", "user"):
        raise RequestError(f"{where}.content: a {role} message needs content")

    content = fields.get("content", fields.get("refusal", ""))
    is_json = role == "tool" and _is_data(content)
    reasoning_key = next((key for key in _REASONING_KEYS if key in fields), _REASONING_KEYS[0])
    if is_json:
        text, reasoning = json_text(content, f"{where}.content", mend=True), ""
    else:
        text, reasoning = read_content(content, role, f"{where}.content")
    return Message(
        role=role,
        content=text,
        reasoning=given_text(fields.get(reasoning_key, ""), f"{where}.{reasoning_key}") or reasoning,
        calls=tuple(_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)),
        name=given_text(fields.get("name", ""), f"{where}.name"),
        call_id=given_text(fields.get("tool_call_id", ""), f"{where}.tool_call_id"),
        is_json=is_json,
    )


def _is_data(result: Any) -> bool:
    """Whether a tool's result is a value of its own, as against text or a list of content parts."""
    if isinstance(result, list | tuple):
        return not result or not all(_is_part(item) for item in result)
    return not isinstance(result, str)


def _is_part(item: Any) -> bool:
    fields = item if isinstance(item, Mapping) else getattr(item, "__dict__", {})
    kind = fields.get("type")
    if kind in _MEDIA_PARTS:
        return any(key in fields for key in (kind, *_MEDIA_KEYS))  # a listing's {"type": "file", "name": ...} is data
    return isinstance(kind, str) and kind in _TEXT_PARTS and _TEXT_PARTS[kind] in fields


def read_content(content: Any, role: str, where: str) -> tuple[str, str]:
    """The text and the reasoning in a string or a list of parts."""
    if not isinstance(content, list | tuple):
        return given_text(content, where), ""
    parts = [read_part(part, role, f"{where}[{index}]") for index, part in enumerate(content)]
    return "\n".join(text for text, _ in parts if text), "\n".join(reasoning for _, reasoning in parts if reasoning)


def read_part(part: Any, role: str, where: str) -> tuple[str, str]:
    """A part's text or its reasoning. A user can take back an image, but a tool's would end the conversation."""
    fields = given_fields(part, where)
    kind = given_text(fields.get("type"), f"{where}.type")
    if key := _TEXT_PARTS.get(kind):
        return given_text(fields.get(key), f"{where}.{key}"), ""
    if role == "assistant" and kind in _REASONING_PARTS:
        key = kind if kind in fields else "text"
        return "", read_content(fields.get(key, ""), "reasoning", f"{where}.{key}")[0]
    if role == "tool":
        return wording.NO_MEDIA.format(kind=kind.removeprefix("input_").removesuffix("_url")), ""
    raise RequestError(f"{where}.type: only text parts are supported, not {kind!r}")


def _call(call: Any, where: str) -> PastCall:
    fields = given_fields(call, where)
    call_id = given_text(fields.get("id", ""), f"{where}.id")
    kind = fields.get("type", "function")
    if kind not in ("function", "custom"):
        raise RequestError(f"{where}.type: only function and custom calls are supported, not {kind!r}")
    if kind in fields:
        where = f"{where}.{kind}"
        fields = given_fields(fields[kind], where)
    name = given_text(fields.get("name", ""), f"{where}.name")
    if not name:
        raise RequestError(f"{where}.name: a call needs the name of its tool")
    if kind == "custom":
        return PastCall(name, {CUSTOM_INPUT: given_text(fields.get("input"), f"{where}.input")}, call_id)
    return PastCall(name, read_arguments(fields.get("arguments", {}), f"{where}.arguments"), call_id)


def read_arguments(arguments: Any, where: str) -> dict[str, Any]:
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{where}: is not valid JSON: {error}") from None
    arguments = plain_copy({} if arguments is None else arguments, where, mend=True)
    if not isinstance(arguments, dict):
        raise RequestError(f"{where}: must be a JSON object, not {type(arguments).__name__}")
    return arguments
