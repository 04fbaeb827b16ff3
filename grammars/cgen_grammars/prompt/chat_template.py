"""Learn what a chat template can do, by rendering small conversations and reading the result."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cgen_grammars.errors import RequestError
from cgen_grammars.prompt.adapt import Needs, template_messages, with_tools_in_system_message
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
        [_QUESTION],
        ["probe-description"],
        [{"tools_in_system_message": True}],
    ),
    ([_QUESTION, _ANSWER], ["probe-answer"], [{"empty_reasoning": True}]),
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
    ([_QUESTION, replace(_CALLING, calls=(replace(PROBE_CALL, id="a"),))], [], [{"call_ids": "nine_characters"}]),
    ([_QUESTION, replace(_CALLING, content="Wait.")], ["probe-value"], [{"calls_or_content": True}]),
    *(
        ([_QUESTION, _CALLING, replace(_RESULT, content=data, is_json=True)], [mark], [{"text_results": True}])
        for data, mark in (
            ('{"probe": null}', '{"probe": null}'),
            ('["probe", null]', '["probe", null]'),
            ('{"probe": "probe-data"}', "probe-data"),  # some quote a text, and drop data
        )
    ),
    ([_QUESTION, _CALLING, _RESULT, _SYSTEM], ["probe-result", "probe-system"], [{"one_system_message": True}]),
    ([_QUESTION, _CALLING, _RESULT, _FOLLOW_UP], ["probe-result"], [{"answer_after_results": True}]),
    ([_QUESTION, replace(_CALLING, content="Wait.", reasoning="Hm."), _RESULT], [], [{"reasoning_or_content": True}]),
]
_QUESTION_TRIALS: list[_Trial] = [
    (
        messages,
        ["probe-description", *(message.content or "probe-value" for message in messages)],
        [{"question": "somewhere"}, {"question": "first"}],
    )
    for messages in (
        [_SYSTEM],
        [_SYSTEM, _ANSWER, _FOLLOW_UP],
        [_SYSTEM, _CALLING, _RESULT],
        [_CALLING, _RESULT, _ANSWER, _FOLLOW_UP],
    )
]


class ChatTemplate:
    """A template with its tokenizer's special tokens, and what the probes found out about it."""

    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        check_template(source)
        self.source = source
        self._special_tokens = {"bos_token": "", "eos_token": ""} | dict(special_tokens)
        self.eos_token = self._special_tokens["eos_token"]
        self.needs = Needs()
        for trial in _PLAIN_TRIALS + _CALL_TRIALS:
            self.needs = self._needs_for(*trial)
        whole = self._probe([_SYSTEM, _QUESTION, _CALLING, _RESULT, _ANSWER, _FOLLOW_UP], tools=[PROBE_TOOL])
        for messages, expected, changes in _QUESTION_TRIALS:  # without a question, all that it shows with one
            self.needs = self._needs_for(messages, [mark for mark in expected if mark in whole], changes)
        prompt = self._probe([_QUESTION], add_generation_prompt=True, tools=[PROBE_TOOL])
        self.tool_prompt = prompt if "probe-description" in prompt else None
        as_result, as_question = (
            self.after_question(_ANSWER, replace(_RESULT, role=role)) for role in ("tool", "user")
        )
        self.marks_results = _RESULT.content in as_result and as_result != as_question
        self.named_roles = frozenset(filter(self._shows_name, ("system", "user", "assistant")))
        asked, answered = self._probe([_QUESTION]), self._probe([_QUESTION], add_generation_prompt=True)
        self.reply_header = "".join(answered.removeprefix(asked).lstrip().splitlines()[:1]) * answered.startswith(asked)

    def render(self, messages: list[Message], variables: Mapping[str, Any], needs: Needs | None = None) -> str:
        needs = needs or self.needs
        conversation = template_messages(messages, needs)
        if needs.tools_in_system_message and variables.get("tools"):
            conversation = with_tools_in_system_message(conversation, variables["tools"])
        return run_template(self.source, {**self._special_tokens, **variables, "messages": conversation})

    def after_question(self, *messages: Message, **variables: Any) -> str:
        """What follows a question that tools come with. Empty if the template fails."""
        return self._probe([_QUESTION, *messages], tools=[PROBE_TOOL], **variables).partition(_QUESTION.content)[2]

    def failure(self) -> str | None:
        """How a template that is written for tools fails on a call."""
        # With text, a string of arguments and a short id, since many templates refuse other calls on purpose.
        needs = replace(self.needs, string_arguments=True, call_ids="nine_characters")
        calling = [_QUESTION, replace(_CALLING, content="Wait.")]
        if re.search(r"\btool(s|_calls)\b", self.source) and not self._probe(calling, needs, tools=[PROBE_TOOL]):
            try:
                self.render(calling, {"tools": [PROBE_TOOL], "add_generation_prompt": False})
            except RequestError as error:
                return str(error.__cause__).rstrip(".")
        return None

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
