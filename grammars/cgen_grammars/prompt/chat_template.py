"""Learn what a chat template can do, by rendering small conversations and reading the result."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from cgen_grammars.errors import RequestError
from cgen_grammars.prompt.adapt import Needs, template_messages
from cgen_grammars.prompt.jinja import check_template, run_template
from cgen_grammars.prompt.messages import Message, PastCall

PROBE_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "probe-description",
        "parameters": {
            "type": "object",
            "properties": {
                "label": {"type": "string", "description": "A label."},
                "number": {"type": "integer", "description": "A number."},
            },
            "required": ["label"],
        },
    },
}
PROBE_CALL = PastCall("probe_tool", {"label": "probe-value", "number": 7}, "call_of_any_length")

_SYSTEM = Message("system", "probe-system")
_QUESTION = Message("user", "probe-question")
_FOLLOW_UP = Message("user", "probe-more")
_ANSWER = Message("assistant", "probe-answer")
_CALLING = Message("assistant", calls=(PROBE_CALL,))
_RESULT = Message("tool", "probe-result", name=PROBE_CALL.name, call_id=PROBE_CALL.id)
_OTHER_CALL = PastCall("probe_tool", {"label": "probe-other"}, "another_call")
_OTHER_RESULT = replace(_RESULT, call_id=_OTHER_CALL.id)

# A conversation, the texts that must come out of it, and the changes to try in turn if they do not.
_Trial = tuple[list[Message], list[str], list[dict[str, Any]]]
_PLAIN_TRIALS: list[_Trial] = [
    ([_QUESTION], ["probe-question"], [{"content_parts": True}]),
    ([_SYSTEM, _QUESTION], ["probe-system"], [{"no_system_role": True}]),
    ([_QUESTION, _FOLLOW_UP], ["probe-question", "probe-more"], [{"alternating_roles": True}]),
    (
        [_SYSTEM, _QUESTION, Message("system", "probe-late"), _FOLLOW_UP],
        ["probe-system", "probe-late"],
        [{"one_system_message": True}],
    ),
]
_CALL_TRIALS: list[_Trial] = [
    (
        [_QUESTION, replace(_CALLING, calls=(replace(PROBE_CALL, name="probe_unlisted"),))],
        ["probe_unlisted", "probe-value"],
        [
            {"call_ids": call_ids, "string_arguments": string_arguments}
            for call_ids in ("any", "nine_characters", "named")
            for string_arguments in (False, True)
        ],
    ),
    (
        [_QUESTION, replace(_CALLING, calls=(PROBE_CALL, _OTHER_CALL)), _RESULT, _OTHER_RESULT],
        ["probe-value", "probe-other"],
        [{"one_call_a_turn": True}],
    ),
    *(
        ([_QUESTION, _CALLING, replace(_RESULT, content=data, is_json=True)], [data], [{"text_results": True}])
        for data in ('{"probe": null}', '["probe", null]')
    ),
    ([_QUESTION, _CALLING, _RESULT, _SYSTEM], ["probe-result", "probe-system"], [{"one_system_message": True}]),
    ([_QUESTION, _CALLING, _RESULT, _FOLLOW_UP], ["probe-result"], [{"answer_after_results": True}]),
    ([_QUESTION, replace(_CALLING, content="Wait.", reasoning="Hm."), _RESULT], [], [{"reasoning_or_content": True}]),
]
_QUESTION_TRIALS: list[_Trial] = [
    (
        [_SYSTEM, *rest],
        ["probe-system", "probe-description", *(m.content or "probe-value" for m in rest)],
        [{"question": "somewhere"}, {"question": "first"}],
    )
    for rest in ([], [_ANSWER, _FOLLOW_UP], [_CALLING, _RESULT], [_CALLING, _RESULT, _ANSWER, _FOLLOW_UP])
]

# Whole markers, or else single characters: two turns part ways at a marker, never inside one.
_UNITS = re.compile(r"<[^<>\s]*>|\[[A-Z_/]+\]|.", re.DOTALL)


class ChatTemplate:
    """A template with its tokenizer's special tokens, and what the probes found out about it."""

    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        check_template(source)
        self.source = source
        self._special_tokens = {"bos_token": "", "eos_token": ""} | dict(special_tokens)
        self.needs = Needs()
        for trial in _PLAIN_TRIALS + _CALL_TRIALS:
            self.needs = self._needs_for(*trial)
        whole = self._probe([_SYSTEM, _QUESTION, _CALLING, _RESULT, _ANSWER, _FOLLOW_UP], tools=[PROBE_TOOL])
        for messages, expected, changes in _QUESTION_TRIALS:  # without a question, all that it shows with one
            self.needs = self._needs_for(messages, [mark for mark in expected if mark in whole], changes)
        prompt = self._probe([_QUESTION], add_generation_prompt=True, tools=[PROBE_TOOL])
        self.tool_prompt = prompt if "probe-description" in prompt else None
        self.named_roles = frozenset(filter(self._shows_name, ("system", "user", "assistant")))
        asked, answered = self._probe([_QUESTION]), self._probe([_QUESTION], add_generation_prompt=True)
        self.reply_header = "".join(answered.removeprefix(asked).lstrip().splitlines()[:1]) * answered.startswith(asked)

    def render(self, messages: list[Message], variables: Mapping[str, Any], needs: Needs | None = None) -> str:
        conversation = template_messages(messages, needs or self.needs)
        return run_template(self.source, {**self._special_tokens, **variables, "messages": conversation})

    def call_turn(self, call: PastCall = PROBE_CALL, **variables: Any) -> str | None:
        """What sets a turn with `call` apart from a turn with an answer; None if the template writes no calls."""
        calling, answering = (
            self._probe([_QUESTION, turn], tools=[PROBE_TOOL], **variables).partition(_QUESTION.content)[2]
            for turn in (replace(_CALLING, calls=(call,)), _ANSWER)
        )
        if PROBE_CALL.arguments["label"] not in calling:
            return None
        before, _, after = answering.partition(_ANSWER.content)
        units = _without_shared_start(_UNITS.findall(calling), _UNITS.findall(before))
        return "".join(_without_shared_start(units[::-1], _UNITS.findall(after)[::-1])[::-1])

    def call_without_content(self) -> str:
        """A conversation with a call whose content is null. Some templates write calls, or their start, only then."""
        question, turn = template_messages([_QUESTION, _CALLING], replace(self.needs, string_arguments=True))
        try:
            text = run_template(self.source, self._special_tokens | {"messages": [question, turn | {"content": None}]})
        except RequestError:
            return ""
        return text if PROBE_CALL.name in text else ""

    def _shows_name(self, role: str) -> bool:
        speaker = Message(role, "probe-text", name="probe-speaker")
        messages = [speaker, _QUESTION] if role == "system" else [_QUESTION, speaker]
        return speaker.name in self._probe(messages)

    def _needs_for(self, messages: list[Message], expected: list[str], changes: list[dict[str, Any]]) -> Needs:
        has_calls = "probe-description" in expected or any(message.calls for message in messages)
        for change in ({}, *changes):
            needs = replace(self.needs, **change)
            text = self._probe(messages, needs, tools=[PROBE_TOOL] if has_calls else None)
            prints_a_python_dict = repr(PROBE_CALL.arguments) in text
            if text and all(mark in text for mark in expected) and not prints_a_python_dict:
                return needs
        return self.needs

    def _probe(self, messages: list[Message], needs: Needs | None = None, **variables: Any) -> str:
        try:
            return self.render(messages, {"add_generation_prompt": False} | variables, needs)
        except RequestError:
            return ""


def _without_shared_start(units: Sequence[str], other: Sequence[str]) -> Sequence[str]:
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(units, other, strict=False))
    return units[len(list(shared)) :]
