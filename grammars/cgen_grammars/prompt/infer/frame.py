"""What a template writes around calls: the markers of reasoning and of text, and the token that ends a turn."""

import re
from dataclasses import replace
from typing import Any

from cgen_grammars.dialects import catalog
from cgen_grammars.prompt.chat_template import ChatTemplate
from cgen_grammars.prompt.infer.units import MARKER, between, leading_space, past, shared_start, trailing_space
from cgen_grammars.prompt.messages import Message, PastCall
from cgen_grammars.syntax.call_form import Markers

NAME, KEY, VALUE = "probe_tool", "probe_key", "probe-value"
CALL_IDS = ("probeidaa", "probeidbb")
TEXT, _THOUGHT = "probe-answer", "probe-thought"
ONE = {KEY: VALUE}
_THINKING: dict[str, Any] = {"enable_thinking": True, "thinking": True}
_THINKING_TAG = re.compile(r"</([\w:|]*(?:think|thought|reason)[\w:|]*)>")


class Frame:
    """`declared` are the markers of reasoning that the tokenizer names, for a template that writes none."""

    def __init__(self, template: ChatTemplate, declared: Markers | None = None) -> None:
        self._template = template
        self._dialects = [catalog.find(name) for name in catalog.names()]
        self._prompt, self._epilogue = template.after_question(add_generation_prompt=True), ""
        self._blocks: dict[str, str] = {}
        before, _, after = template.after_question(Message("assistant", TEXT)).partition(TEXT)
        asked = template.after_question()
        epilogue = past(asked, before)  # words that follow every conversation, before the reply's header
        if epilogue.strip() and after.endswith(epilogue) and asked != self._prompt:
            self._prompt, self._epilogue, after = before, epilogue, after.removesuffix(epilogue)
        thinking = template.after_question(Message("assistant", TEXT, _THOUGHT), **_THINKING)
        self.whole_call = calling = self._calling(ONE)
        self.writes_calls = VALUE in calling
        header = shared_start(before, calling).removeprefix(self._prompt)
        if "add_generation_prompt" not in template.source and header not in between(thinking, _THOUGHT, TEXT):
            self._prompt += header  # no part of the format, unless the model writes it again within a turn
        if _THOUGHT not in thinking:  # some templates write reasoning only beside calls
            start, _, rest = self._calling(ONE, reasoning=_THOUGHT, **_THINKING).partition(_THOUGHT)
            if (found := MARKER.match(rest.lstrip())) and found[0] not in calling:
                thinking = start + _THOUGHT + found[0] + TEXT

        known = [found for found in (declared, *(dialect.reasoning for dialect in self._dialects)) if found]
        known += [Markers(f"<{tag}>", f"</{tag}>") for tag in _THINKING_TAG.findall(template.source)]
        self.shows_reasoning = TEXT in thinking.partition(_THOUGHT)[2]
        self.reasoning = declared or next((found for found in known if found.open.strip() in template.source), None)
        if self.shows_reasoning:
            self.reasoning = self._reasoning(thinking, before, calling, known)
            self.shows_reasoning = self.reasoning is not None

        twice = self._calling(ONE, ONE) if self.writes_calls and not template.needs.one_call_a_turn else calling
        inside = past(twice.rpartition(VALUE)[0], self._prompt) + between(thinking, _THOUGHT, TEXT)
        self.stop_tokens = self._stops(after, calling.rpartition(VALUE)[2], inside)
        opener, closer = self._from_start(before), self._to_stop(after).rstrip()
        self.answer = Markers(opener, closer.lstrip()) if opener.strip() else None
        self.ending = "" if self.answer else closer
        self.preamble = self._preamble() if self.answer and self.writes_calls else None

    def block(self, *calls: dict[str, Any]) -> str:
        """What a model would write for calls with these arguments, and nothing else. Empty if the template fails."""
        if (key := repr(calls)) not in self._blocks:
            text = self._from_start(self._calling(*calls))
            if markers := self.preamble:  # some templates write one with no text in it
                text = text.removeprefix(markers.open + markers.close + markers.after)
            self._blocks[key] = self._to_stop(text).removesuffix(self.ending)
        return self._blocks[key]

    def _calling(self, *calls: dict[str, Any], content: str = "", reasoning: str = "", **variables: Any) -> str:
        made = tuple(PastCall(NAME, arguments, call_id) for arguments, call_id in zip(calls, CALL_IDS, strict=False))
        text = self._template.after_question(Message("assistant", content, reasoning, made), **variables)
        return text.removesuffix(self._epilogue)

    def _from_start(self, text: str) -> str:
        """Less what the prompt holds already, and less reasoning that is empty."""
        text, markers = past(text, self._prompt), self.reasoning
        if markers and (empty := re.match(rf"\s*(?:{re.escape(markers.open)})?\s*{re.escape(markers.close)}", text)):
            return past(text[empty.end() :], markers.after)
        return text

    def _to_stop(self, text: str) -> str:
        return re.split("|".join(map(re.escape, self.stop_tokens)) or "(?!)", text)[0]

    def _reasoning(self, thinking: str, before_answer: str, calling: str, known: list[Markers]) -> Markers | None:
        before, middle = thinking.partition(_THOUGHT)[0], between(thinking, _THOUGHT, TEXT).lstrip()
        written = past(before, self._template.after_question(add_generation_prompt=True, **_THINKING))
        fitting = (
            found
            for found in known
            if before.rstrip().endswith(found.open)
            and found.open.endswith(written.strip())
            and middle.startswith(found.close)
        )
        last_line = before.rstrip().rpartition("\n")[2]  # where the prompt has opened the block
        opener = written.strip() or next((m for m in MARKER.findall(last_line) if last_line.endswith(m)), last_line)
        markers = next(fitting, Markers(opener, _first_marker(middle)))
        if not markers.open or not markers.close:
            return None
        _, is_closed, answer_opener = past(before_answer, self._prompt).rpartition(markers.close)
        answer_opener = answer_opener.lstrip() if is_closed or answer_opener.isspace() else answer_opener
        after = middle.removeprefix(markers.close).removesuffix(answer_opener)
        closed = self._template.after_question(add_generation_prompt=True, **dict.fromkeys(_THINKING, False))
        if not after.strip() and markers.close in calling and closed.rstrip().endswith(markers.close):
            after = trailing_space(closed)  # any more is the model's to write, with reasoning off too
        return replace(markers, before=leading_space(written) if written.strip() else "", after=after)

    def _stops(self, after_answer: str, after_value: str, inside: str) -> tuple[str, ...]:
        """The tokens that end an answer and a call. `inside` is text from within turns, which holds neither."""
        markers = [marker for marker in MARKER.findall(after_answer) if marker not in inside]
        shared = [marker for marker in markers if marker in after_value]
        tokens = [marker for marker in shared if marker == self._template.eos_token or not marker.startswith("</")]
        if shared:
            return (tokens[0] if tokens else shared[-1],)
        if after_answer.strip() and not MARKER.search(after_answer):
            return (after_answer.split()[0],)
        if not after_answer.strip():  # the next speaker's marker ends the turn
            result = Message("tool", "probe-result", name=NAME, call_id=CALL_IDS[0])
            calling = Message("assistant", calls=(PastCall(NAME, ONE, CALL_IDS[0]),))
            following = [
                self._template.after_question(Message("assistant", TEXT), Message("user", "More.")).partition(TEXT)[2],
                past(self._template.after_question(calling, result).partition(VALUE)[2], after_value),
            ]
            return tuple(dict.fromkeys(found[0] for text in following if (found := MARKER.match(text.lstrip()))))
        own = [marker for marker in MARKER.findall(after_value)[-1:] if marker not in inside]
        closers = "".join(form.tail + form.close for dialect in self._dialects for form in dialect.forms)
        return (*(marker for marker in own if marker not in closers and not marker.startswith("</")), *markers[-1:])

    def _preamble(self) -> Markers | None:
        opener, found, rest = self._from_start(self._calling(ONE, content=TEXT)).partition(TEXT)
        if not found or VALUE not in rest or not opener.strip() or (self.reasoning and self.reasoning.open in opener):
            return None
        rest, plain = self._to_stop(rest), self._to_stop(self._from_start(self._calling(ONE)))
        if plain == opener + rest:  # it is written with no text too, so only its closer tells where the calls begin
            close = self.answer.close if self.answer else ""
            header = self._template.reply_header
            middle = close + header * rest.startswith(close + header)
        else:
            middle = rest.removesuffix(plain)
        close = self.answer.close if self.answer and self.answer.close and middle.startswith(self.answer.close) else ""
        close = close or _first_marker(middle.lstrip())
        return Markers(opener, close, after=middle.partition(close)[2]) if close and VALUE not in middle else None


def _first_marker(text: str) -> str:
    return found[0] if (found := MARKER.match(text)) else text.partition("\n")[0].strip()
