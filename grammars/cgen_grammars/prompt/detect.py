"""Find the dialect of a chat template: the one that it writes, or else the one that it or its tokenizer shows."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cgen_grammars.dialects import Dialect, builtin, catalog
from cgen_grammars.errors import RequestError
from cgen_grammars.prompt import llama_tools
from cgen_grammars.prompt.chat_template import ChatTemplate
from cgen_grammars.prompt.infer import check, hints
from cgen_grammars.prompt.infer.form import infer_form
from cgen_grammars.prompt.infer.frame import NAME, ONE, Frame
from cgen_grammars.prompt.infer.units import leading_space
from cgen_grammars.syntax.call_form import Form, Markers

SUPPLIED_DIALECT, INFERRED = "smollm2", "inferred"
_SUPPLIED = "so cgen supplies a tool prompt"
_REMEDY = (
    "Declare the format as a Dialect and register it or pass it as `dialect`; or name a known dialect, and cgen "
    "teaches it in the prompt"
)
_STRAY_INDENT = re.compile(r"(?:^|\S)  ")  # of the template's own source, which no model was trained on


@dataclass(frozen=True)
class Detection:
    """Plain data."""

    dialect: Dialect
    reason: str
    shows_tools: bool  # whether the template lists tools; if not, cgen supplies a tool prompt
    is_own: bool = True  # whether the model knows the dialect; if not, cgen teaches it
    writes_calls: bool = False  # whether the template writes past calls in it; if not, cgen does
    is_inferred: bool = False  # no named dialect spells its calls so
    reasoning: Markers | None = None  # the model's, whichever dialect its calls are in


def detect(
    chat_template: str | dict[str, str],
    special_tokens: dict[str, str] | None = None,
    added_tokens: Collection[str] = (),
    response_template: Any = None,
) -> Detection:
    """The dialect of a chat template, or of a set of named ones. The rest is from the model's tokenizer."""
    template = ChatTemplate(select_template(chat_template, has_tools=True), special_tokens or {})
    return detect_in(template, None, added_tokens, response_template)


def select_template(chat_template: Any, *, has_tools: bool) -> str:
    """Some tokenizers name several templates; the one for tools is `tool_use`."""
    if isinstance(chat_template, Mapping):
        names = ("tool_use", "default") if has_tools else ("default", "tool_use")
        chat_template = next((chat_template[name] for name in names if name in chat_template), None)
    if not isinstance(chat_template, str) or not chat_template:
        raise RequestError("chat_template: the model has none to use; pass the text of a jinja2 template")
    return chat_template


def detect_in(
    template: ChatTemplate, given: Dialect | None, added_tokens: Collection[str], response_template: Any
) -> Detection:
    frame = Frame(template, hints.declared_reasoning(response_template))
    dialects = ([given] if given else []) + [catalog.find(name) for name in catalog.names()]  # the first of equals wins
    shows_tools = template.tool_prompt is not None
    if given is None:
        found = _written(template, frame, dialects) or _shown(template, dialects, added_tokens, response_template)
    else:
        is_builtin = given.form.builtin and llama_tools.writes_builtin_calls(template)
        is_own = writes_calls = is_builtin or (frame.writes_calls and given is _relative(frame, dialects))
        if (
            not is_own
            and not _is_marked(frame)
            and (shown := _hinted(template, dialects, added_tokens, response_template))
        ):
            is_own = shown[0].name == given.name
        fit = "the template uses it too" if is_own and shows_tools else f"the template does not teach it, {_SUPPLIED}"
        found = Detection(given, f"the dialect was given; {fit}", shows_tools, is_own, writes_calls)
    return replace(found, reasoning=frame.reasoning)


def _written(template: ChatTemplate, frame: Frame, dialects: list[Dialect]) -> Detection | None:
    """The dialect of the template's own calls."""
    if not frame.writes_calls:
        return None
    shows_tools, call = template.tool_prompt is not None, frame.block(ONE).strip()
    reason = f"the template writes a call as {call!r}" + ("" if shows_tools else f"; it shows no tools, {_SUPPLIED}")
    relative = _relative(frame, dialects)
    asked = hints.quoted_in(template.tool_prompt or "", dialects)
    if asked and not _is_marked(frame):
        return None  # it leaves out the marker that its own prompt asks for
    if relative and relative not in builtin.DIALECTS:
        return Detection(relative, reason, shows_tools, writes_calls=True)
    is_parallel, fault = not template.needs.one_call_a_turn, frame.whole_call
    for dialect, is_inferred in _guesses(frame, relative, is_parallel):
        if not (fault := check.first_fault(dialect, frame, is_parallel) or ""):
            return Detection(dialect, reason, shows_tools, writes_calls=True, is_inferred=is_inferred)
    if relative and check.is_carelessly_written(relative, frame):
        reason += "; cgen allows only a spelling of its values that can be read back"
        return Detection(_fitted(relative, frame), reason, shows_tools, writes_calls=True)
    raise RequestError(
        f"chat_template: it writes {fault.strip()!r}, which is in no format that cgen can learn. {_REMEDY}"
    )


def _is_marked(frame: Frame) -> bool:
    """Whether the template writes calls, and not as bare JSON."""
    return frame.writes_calls and not frame.block(ONE).lstrip().startswith("{")


def _relative(frame: Frame, dialects: list[Dialect]) -> Dialect | None:
    """The named dialect that reads the template's call, though it may space it otherwise."""
    scores = [check.likeness(dialect, frame) for dialect in dialects]
    if max(scores):
        return dialects[scores.index(max(scores))]
    return next((dialect for dialect in dialects if check.is_carelessly_written(dialect, frame)), None)


def _guesses(frame: Frame, relative: Dialect | None, is_parallel: bool) -> Iterator[tuple[Dialect, bool]]:
    """Dialects to try, the best first, and whether each has an inferred form."""
    named = relative and _fitted(relative, frame)
    if named and leading_space(check.written(named, ONE)) == leading_space(frame.block(ONE)):
        yield named, False
    form = infer_form(frame, is_parallel)
    if form and named and any(map(_STRAY_INDENT.search, (form.open, form.call, form.separator, form.close))):
        yield replace(named, variants=(*named.variants, form)), False
    elif form and named:
        others = [variant for variant in named.variants if not variant.slip]
        variants, max_calls = (*others, *form.without_opener()), None if is_parallel else named.max_calls
        yield replace(named, form=form, variants=variants, max_calls=max_calls, aliases=()), True
    elif form:
        yield _fitted(_unnamed(form, max_calls=None if is_parallel else 1), frame), True
    if named:
        yield named, False


def _unnamed(form: Form, **fields: Any) -> Dialect:
    return Dialect(INFERRED, form, variants=form.without_opener(), **fields)


def _fitted(dialect: Dialect, frame: Frame) -> Dialect:
    """With the template's own markers around the calls."""
    reasoning, answer = dialect.reasoning, frame.answer
    if frame.reasoning and (frame.shows_reasoning or not reasoning or reasoning.open != frame.reasoning.open):
        reasoning = frame.reasoning
    changes: dict[str, Any] = {"reasoning": reasoning}
    if answer and not any(markers.open == answer.open for markers in dialect.answers):
        is_words = not answer.close and not dialect.form.unmarked and "<" not in answer.open
        changes |= {"answer": replace(answer, optional=is_words), "other_answers": (), "preamble": frame.preamble}
    if not answer and dialect.answer and dialect.answer.optional:  # they go with another model's template
        changes |= {"answer": None, "ending": ""}
    changes |= {"ending": frame.ending} if frame.ending else {}
    changes["stop_tokens"] = tuple(dict.fromkeys(dialect.stop_tokens + frame.stop_tokens))
    return replace(_narrowed(dialect), **changes)


def _narrowed(dialect: Dialect) -> Dialect:
    """Other models' spellings are read but never written, so more of a call is forced."""
    if not dialect.respellings or dialect not in builtin.DIALECTS:
        return dialect
    return replace(dialect, respellings=tuple(replace(form, read_only=True) for form in dialect.respellings))


def _shown(
    template: ChatTemplate, dialects: list[Dialect], added_tokens: Collection[str], response_template: Any
) -> Detection:
    """The dialect of a template that writes no calls."""
    shows_tools = template.tool_prompt is not None
    if failure := template.failure():
        raise RequestError(
            f"chat_template: it fails on a probe call: {failure}. Pass a mended one, or name the `dialect`"
        )
    if hinted := _hinted(template, dialects, added_tokens, response_template):
        dialect, sign = hinted
        reason = f"the template writes no past calls, but {sign}" + (
            "" if shows_tools else f"; it shows no tools, {_SUPPLIED}"
        )
        return Detection(_narrowed(dialect), reason, shows_tools, is_inferred=dialect.name == INFERRED)
    lack = (
        "lists tools but shows no call format, so cgen teaches one" if shows_tools else f"shows no tools, {_SUPPLIED}"
    )
    return Detection(catalog.find(SUPPLIED_DIALECT), f"the template {lack}", shows_tools, is_own=False)


def _hinted(
    template: ChatTemplate, dialects: list[Dialect], added_tokens: Collection[str], response_template: Any
) -> tuple[Dialect, str] | None:
    """A dialect that is shown otherwise than by a whole call, and what shows it."""
    prompt = template.tool_prompt
    if form := hints.declared_form(response_template):
        declared = _unnamed(form)
        text, tools = check.written(declared, ONE), [{"name": NAME, "parameters": {"type": "object"}}]
        readers = (d for d in dialects if (parsed := d.parse(text, tools)).tool_calls and not parsed.content)
        return next(readers, declared), "the tokenizer's response_template reads this format"
    if prompt is None:
        dialect = hints.quoted_in(template.call_without_content(), dialects)
        return (dialect, "it begins one in this format") if dialect else None
    if dialect := hints.quoted_in(prompt, dialects):
        return dialect, "its tool prompt asks for this format"
    dialect = hints.marked_in(prompt, added_tokens, dialects)
    return (dialect, "its tool prompt and its tokens show this format's markers") if dialect else None
