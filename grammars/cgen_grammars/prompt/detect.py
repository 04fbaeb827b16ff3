"""Find the dialect that a chat template writes, from what it renders for a probe call."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cgen_grammars.dialects import Dialect, catalog
from cgen_grammars.errors import RequestError
from cgen_grammars.prompt import llama_tools
from cgen_grammars.prompt.chat_template import PROBE_CALL, PROBE_TOOL, ChatTemplate
from cgen_grammars.tools import prepare_tools

SUPPLIED_DIALECT = "smollm2"
_PROBE_CALLS = [{"name": PROBE_CALL.name, "arguments": PROBE_CALL.arguments}]
_LAST_MARKER = re.compile(r"<[^<>\s]*>\s*\Z")


@dataclass(frozen=True)
class Detection:
    dialect: Dialect
    reason: str
    shows_tools: bool  # whether the template lists tools; if not, cgen supplies a tool prompt


def detect(chat_template: str | dict[str, str], special_tokens: dict[str, str] | None = None) -> Detection:
    """The dialect of a chat template, or of a set of named ones. `special_tokens` maps `eos_token` and its kin."""
    return detect_in(ChatTemplate(select_template(chat_template, has_tools=True), special_tokens or {}))


def select_template(chat_template: Any, *, has_tools: bool) -> str:
    """Some tokenizers name several templates; the one for tools is `tool_use`."""
    if isinstance(chat_template, Mapping):
        names = ("tool_use", "default") if has_tools else ("default", "tool_use")
        chat_template = next((chat_template[name] for name in names if name in chat_template), None)
    if not isinstance(chat_template, str) or not chat_template:
        raise RequestError("chat_template: the model has none to use; pass the text of a jinja2 template")
    return chat_template


def detect_in(template: ChatTemplate, given: Dialect | None = None) -> Detection:
    shows_tools = template.tool_prompt is not None
    own = own_dialect(template, given)
    turn = template.call_turn()
    supplied = "so cgen supplies a tool prompt"
    if given is not None:
        fit = (
            "the template uses it too"
            if own is given and shows_tools
            else f"the template does not teach it, {supplied}"
        )
        return Detection(given, f"the dialect was given; {fit}", shows_tools)
    if own is not None and turn is not None:
        listing = "" if shows_tools else f"; it shows no tools, {supplied}"
        return Detection(own, f"the template writes a call as {turn.strip()!r}{listing}", shows_tools)
    if own is not None and shows_tools:
        return Detection(own, "the template writes no past calls, but its tool prompt asks for this format", True)
    if own is not None:
        return Detection(own, f"the template begins a call in this format; it shows no tools, {supplied}", False)
    if turn is not None:
        raise RequestError(
            f"chat_template: it writes a call as {turn.strip()!r}, which is no known dialect. Declare the format as "
            "a Dialect and register it or pass it as `dialect`; or name a known dialect, and cgen teaches it in the "
            "prompt"
        )
    lack = "lists tools but shows no call format" if shows_tools else "shows no tools"
    return Detection(catalog.find(SUPPLIED_DIALECT), f"the template {lack}, {supplied}", shows_tools)


def own_dialect(template: ChatTemplate, preferred: Dialect | None = None) -> Dialect | None:
    """The dialect that the template writes or asks for. Among equals, `preferred` wins, then the catalog's order."""
    if preferred and preferred.form.builtin and llama_tools.writes_builtin_calls(template):
        return preferred
    dialects = ([preferred] if preferred else []) + [catalog.find(name) for name in catalog.names()]
    turn = template.call_turn()
    if turn is not None:
        scores = [_likeness(dialect, turn) for dialect in dialects]
    else:
        hint = template.tool_prompt or template.call_without_content()
        scores = [_length_of_opener_in(dialect, hint) for dialect in dialects]
    return dialects[scores.index(max(scores))] if max(scores) else None


def _likeness(dialect: Dialect, turn: str) -> float:
    """0 unless the dialect reads the turn as the probe call and nothing else; 1 if it also writes it that way."""
    tools = prepare_tools([PROBE_TOOL])
    # A turn with calls can end in a stop token of its own, which is no part of the calls.
    for text in dict.fromkeys((turn, _LAST_MARKER.sub("", turn))):
        parsed = dialect.parse(text, tools)
        if not parsed.content and [call.function.name for call in parsed.tool_calls] == [PROBE_CALL.name]:
            return difflib.SequenceMatcher(None, _written(dialect).strip(), text.strip(), autojunk=False).ratio()
    return 0


def _length_of_opener_in(dialect: Dialect, hint: str) -> float:
    """How much the dialect writes before a call's name, if `hint` quotes that and it holds a marker; else 0."""
    opener = _written(dialect).partition(PROBE_CALL.name)[0].strip('" \n')
    return len(opener) if "<" in opener and opener in hint else 0


def _written(dialect: Dialect) -> str:
    try:
        return dialect.render(_PROBE_CALLS, prepare_tools([PROBE_TOOL]))
    except RequestError:  # a format that cannot spell a number
        return ""
