"""Reshape a checked conversation into the messages that one template can render."""

import hashlib
import itertools
import json
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from cgen_grammars.prompt import wording
from cgen_grammars.prompt.messages import Message, PastCall


@dataclass(frozen=True)
class Needs:
    """What a template needs done to a conversation. With the defaults, it is passed as it came."""

    content_parts: bool = False
    one_system_message: bool = False
    no_system_role: bool = False
    alternating_roles: bool = False
    tools_in_system_message: bool = False
    string_arguments: bool = False
    call_ids: Literal["any", "nine_characters", "named"] = "any"
    one_call_a_turn: bool = False
    text_results: bool = False
    answer_after_results: bool = False
    question: Literal["optional", "somewhere", "first"] = "optional"  # a message of the user
    reasoning_or_content: bool = False  # beside calls
    calls_or_content: bool = False
    empty_reasoning: bool = False  # where there is none


def template_messages(messages: list[Message], needs: Needs) -> list[dict[str, Any]]:
    if needs.question != "optional":
        messages = _with_question(messages, is_first=needs.question == "first")
    if needs.one_system_message or needs.no_system_role:
        messages = _gather_system_messages(messages, as_user=needs.no_system_role)
    if needs.alternating_roles:
        messages = _merge_repeated_roles(messages)
    if needs.call_ids != "any":
        messages = list(_rename_calls(messages, needs))
    if needs.one_call_a_turn:
        messages = list(_split_call_turns(messages))
    if needs.answer_after_results:
        messages = list(_acknowledge_results(messages))
    return [_as_dict(message, needs) for message in messages]


def with_tools_in_system_message(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    text = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
    return [messages[0] | {"tools": text}, *messages[1:]]


def with_instructions(messages: list[Message], instructions: str) -> list[Message]:
    """`instructions` added to the opening system message, or as one."""
    if messages[0].role == "system":
        return [_merged([messages[0], Message("system", instructions)]), *messages[1:]]
    return [Message("system", instructions), *messages]


def with_last_words(messages: list[Message], words: str) -> list[Message]:
    """`words` at the very end, where they leave all before them as a cache may hold it."""
    if messages[-1].role == "assistant":
        return [*messages, Message("user", words)]
    return [*messages[:-1], replace(_merged([messages[-1], Message("user", words)]), is_json=False)]


def may_lead(words: str, messages: list[Message]) -> bool:
    """Whether `words` go before a lone question, where a cache keeps them for the next one.

    A question that is followed up is then read again, so the longer of the two goes first.
    """
    *opening, last = messages
    return all(each.role == "system" for each in opening) and last.role == "user" and len(last.content) < len(words)


def with_last_two_merged(messages: list[Message]) -> list[Message]:
    return [*messages[:-2], replace(_merged(messages[-2:]), name=messages[-1].name)]


def with_speakers(messages: list[Message], named_roles: Collection[str]) -> list[Message]:
    """Speakers' names put before their text, but for `named_roles`, whose names the template shows."""
    return [
        replace(message, content=wording.SPEAKER.format(name=message.name, content=message.content), name="")
        if message.name and message.content and message.role not in (*named_roles, "tool")
        else message
        for message in messages
    ]


def orphans_as_text(messages: list[Message]) -> Iterator[Message]:
    """A result that follows no call of its own becomes the user's text. Templates drop it, misname it or fail."""
    call_ids: set[str] = set()
    for message in messages:
        if message.role != "tool":
            call_ids = {call.id for call in message.calls}
        elif message.call_id not in call_ids:
            message, call_ids = Message("user", _told(message)), set()
        yield message


def calls_as_text(messages: list[Message], write_turn: Callable[[Message], str], keeps_results: bool) -> list[Message]:
    """Calls become the assistant's text, and results the user's unless they are kept."""
    plain: list[Message] = []
    for are_results, run in itertools.groupby(messages, key=lambda message: message.role == "tool"):
        if are_results and not keeps_results:
            text = wording.RESULTS_MESSAGE.format(results=wording.RESULT_SEPARATOR.join(map(_told, run)))
            plain.append(Message("user", text))
        else:
            plain += [replace(turn, content=write_turn(turn), calls=()) if turn.calls else turn for turn in run]
    return plain


def _told(result: Message) -> str:
    return wording.RESULT.format(name=result.name or wording.UNNAMED_TOOL, content=result.content)


def _with_question(messages: list[Message], *, is_first: bool) -> list[Message]:
    opening = list(itertools.takewhile(lambda message: message.role == "system", messages))
    rest = messages[len(opening) :]
    if any(message.role == "user" for message in (rest[:1] if is_first else rest)):
        return messages
    return [*opening, Message("user", wording.NO_QUESTION), *rest]


def _split_call_turns(messages: list[Message]) -> Iterator[Message]:
    """One turn for each call, followed by that call's result."""
    waiting = deque(messages)
    while waiting:
        message = waiting.popleft()
        if not message.calls:
            yield message
        for place, call in enumerate(message.calls):
            yield Message("assistant", calls=(call,)) if place else replace(message, calls=(call,))
            if waiting and waiting[0].role == "tool" and waiting[0].call_id == call.id:
                yield waiting.popleft()


def _gather_system_messages(messages: list[Message], *, as_user: bool) -> list[Message]:
    system = [message for message in messages if message.role == "system"]
    rest = [message for message in messages if message.role != "system"]
    if not system:
        return messages
    if not as_user:
        return [_merged(system), *rest]
    num_joined = int(bool(rest) and rest[0].role == "user")
    return [replace(_merged(system + rest[:num_joined]), role="user"), *rest[num_joined:]]


def _merge_repeated_roles(messages: list[Message]) -> list[Message]:
    runs = itertools.groupby(messages, key=lambda message: message.role)
    return [message for role, run in runs for message in (run if role == "tool" else [_merged(list(run))])]


def _merged(messages: list[Message]) -> Message:
    return replace(
        messages[0],
        content="\n\n".join(message.content for message in messages if message.content),
        reasoning="\n\n".join(message.reasoning for message in messages if message.reasoning),
        calls=tuple(call for message in messages for call in message.calls),
    )


def _rename_calls(messages: list[Message], needs: Needs) -> Iterator[Message]:
    numbers = itertools.count()
    new_ids: dict[str, deque[str]] = {}

    def renamed(call: PastCall) -> PastCall:
        new_id = f"functions.{call.name}:{next(numbers)}" if needs.call_ids == "named" else _nine_characters(call.id)
        new_ids.setdefault(call.id, deque()).append(new_id)
        return replace(call, id=new_id)

    for message in messages:
        if message.role == "tool":
            waiting = new_ids.get(message.call_id)
            yield replace(message, call_id=waiting.popleft() if waiting else _nine_characters(message.call_id))
        else:
            new_ids.clear()
            yield replace(message, calls=tuple(map(renamed, message.calls)))


def _nine_characters(call_id: str) -> str:
    # A hash, so that an id is written the same way in every request and the prompt's prefix stays cached.
    return call_id if re.fullmatch("[A-Za-z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _acknowledge_results(messages: list[Message]) -> Iterator[Message]:
    yield messages[0]
    for previous, message in itertools.pairwise(messages):
        if previous.role == "tool" and message.role == "user":
            yield Message("assistant", wording.ACKNOWLEDGEMENT)
        yield message


def _as_dict(message: Message, needs: Needs) -> dict[str, Any]:
    content: Any = "" if needs.calls_or_content and message.calls else message.content
    if message.is_json and not needs.text_results:
        content = json.loads(content)
    elif needs.content_parts:
        content = [{"type": "text", "text": content}]
    reasoning = "" if needs.reasoning_or_content and message.calls and message.content else message.reasoning
    optional = {
        "name": message.name,
        "tool_call_id": message.call_id,
        "reasoning_content": reasoning,
        "reasoning": reasoning,
        "thinking": reasoning,  # templates read it under any of these names
        "tool_calls": [_call_as_dict(call, needs) for call in message.calls],
    }
    empty = {"reasoning_content": ""} if needs.empty_reasoning and message.role == "assistant" else {}
    return {"role": message.role, "content": content} | empty | {key: value for key, value in optional.items() if value}


def _call_as_dict(call: PastCall, needs: Needs) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False) if needs.string_arguments else call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
