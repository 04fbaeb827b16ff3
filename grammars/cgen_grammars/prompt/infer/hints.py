"""The dialect of a template that writes no calls, from what its prompt and its tokenizer show."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from cgen_grammars.dialects import Dialect
from cgen_grammars.dialects.builtin import IMPLIED_MARKERS
from cgen_grammars.errors import RequestError
from cgen_grammars.prompt.infer.units import MARKER
from cgen_grammars.syntax import JSON, Syntax, Tagged
from cgen_grammars.syntax.call_form import Form, Markers
from cgen_grammars.syntax.slots import words

_SLOT_GROUP = re.compile(r"\(\?P<(name|key|value)>(?:\[(?:\\.|[^\]])*\]|\\.|[^()])*\)")
_OPTIONAL = re.compile(r"\\s\*|\\n\?|\(\?:[^()]*\)\?")


def quoted_in(prompt: str, dialects: list[Dialect]) -> Dialect | None:
    """The dialect of which the prompt quotes most before a call's name, however it is spaced."""
    text = "".join(prompt.split())

    def length(form: Form) -> int:
        opener = "".join(words((form.open + form.call).partition("$")[0])).rstrip('"')
        return len(opener) * (opener in text and not form.unmarked)

    best = max(dialects, key=lambda dialect: length(dialect.form))
    return best if length(best.form) else None


def marked_in(prompt: str, added_tokens: Collection[str], dialects: list[Dialect]) -> Dialect | None:
    """The dialect with the most markers, all of which the prompt shows or implies or the tokenizer has."""
    shown = {
        *MARKER.findall(prompt),
        *(m for sign, implied in IMPLIED_MARKERS.items() if sign in prompt for m in implied),
    }

    def weight(form: Form) -> tuple[int, int]:
        tag = form.syntax.tag if isinstance(form.syntax, Tagged) else ""
        markers = set(MARKER.findall(form.open + form.call + tag + form.close))
        is_whole = not (form.unmarked or form.builtin or form.slip or form.read_only) and form.trigger in markers
        is_whole = is_whole and all(marker in shown or marker in added_tokens for marker in markers)
        return (len(markers & shown), len(markers)) if is_whole else (0, 0)

    dialect, form = max(((d, form) for d in dialects for form in d.forms), key=lambda pair: weight(pair[1]))
    others = tuple(other for other in (dialect.form, *dialect.variants) if other != form)
    return (
        None
        if not any(weight(form))
        else dialect
        if form is dialect.form
        else replace(dialect, form=form, variants=others)
    )


def declared_reasoning(response_template: Any) -> Markers | None:
    """From transformers' `response_template`."""
    field = _field(response_template, "reasoning_content", "thinking", "reasoning")
    opener, closer = (_text(field, side).strip() for side in ("open", "close"))
    return Markers(opener, closer) if opener and closer else None


def declared_form(response_template: Any) -> Form | None:
    """From transformers' `response_template`, where its patterns are plain enough to be written out."""
    field = _field(response_template, "tool_calls")
    opener, closer, options = _text(field, "open"), _text(field, "close"), field.get("content_args", {})
    try:
        syntax: Syntax = JSON
        if field.get("content") == "xml-inline":
            syntax = Tagged(_text(options, "tag"))
        elif field.get("content") != "json" or options.get("unquoted_keys") or not opener:
            return None
        call = "$arguments" if "$name" in opener else '{"name": "$name", "arguments": $arguments}'
        if field.get("transform_each"):
            return Form(call, syntax, open=opener + "[", separator=", ", close="]" + closer)
        return Form(opener + call + closer, syntax, unmarked=opener.startswith("{"))
    except RequestError:
        return None


def _field(response_template: Any, *names: str) -> Mapping[str, Any]:
    fields = response_template.get("fields", {}) if isinstance(response_template, Mapping) else {}
    return next((fields[name] for name in names if name in fields), {})


def _text(field: Mapping[str, Any], key: str) -> str:
    """The shortest text that a field's literal or pattern stands for, with slots; empty if the pattern has choices."""
    if given := field.get(key):
        return given if isinstance(given, str) else str(given[0])
    parts = _SLOT_GROUP.split(field.get(f"{key}_pattern", ""))
    plain = [_OPTIONAL.sub("", part).replace(r"\s+", " ").replace(r"\n", "\n") for part in parts[::2]]
    if not all(re.fullmatch(r"(?s)(?:\\\W|[^\\|()\[\]*+?^$])*", part) for part in plain):
        return ""
    parts[::2], parts[1::2] = [re.sub(r"\\(\W)", r"\1", part) for part in plain], [f"${slot}" for slot in parts[1::2]]
    return "".join(parts)
