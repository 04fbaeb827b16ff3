"""The form of a template's calls, from what it writes for one call and for two, and for each kind of value."""

import re
from dataclasses import replace
from typing import Any

from cgen_grammars.errors import RequestError
from cgen_grammars.prompt.infer.frame import CALL_IDS, KEY, NAME, ONE, VALUE, Frame
from cgen_grammars.prompt.infer.units import between, leading_space, shared_end, shared_start, trailing_space
from cgen_grammars.syntax import (
    JSON,
    JSON_WORDS,
    PYTHON,
    PYTHON_WORDS,
    Keywords,
    Literals,
    Nested,
    Quote,
    Syntax,
    Tagged,
)
from cgen_grammars.syntax.call_form import Form
from cgen_grammars.syntax.tagged import TYPES

_NEXT_KEY, _NEXT_VALUE = "probe_next", "probe-more"
_PAIR = ONE | {_NEXT_KEY: _NEXT_VALUE}
_AWKWARD = "probe < & value"
_SAMPLES: dict[str, Any] = dict(zip(TYPES, (VALUE, 731, 7.25, True, None, [VALUE, True], {"k": None}), strict=True))
_COMPACT = Literals(comma=",", colon=":")
_CONTAINERS = (JSON, _COMPACT, replace(PYTHON, like_repr=True))
_OBJECT = re.compile(
    rf"\{{(?P<indent>\s*)(?P<key_mark>[^\w\s{{]?){KEY}(?P=key_mark)(?P<colon>\s*:\s*)(?P<mark>\S+?){VALUE}(?P=mark)"
    rf"(?P<comma>,\s*)(?P=key_mark){_NEXT_KEY}(?P=key_mark)(?P=colon)(?P=mark){_NEXT_VALUE}(?P=mark)\s*\}}"
)
_KEYWORDS = re.compile(rf"""{KEY}=(["']){VALUE}\1, {_NEXT_KEY}=""")


def infer_form(frame: Frame, is_parallel: bool) -> Form | None:
    """None if the calls are in no syntax that cgen has. The result is a guess, until it is checked on other calls."""
    try:
        syntax, arguments = _syntax(frame)
        before, found, after = _with_slots(frame.block(ONE), arguments).partition("$arguments")
        pieces = _with_slots(frame.block(ONE, ONE), arguments).split("$arguments") if is_parallel else []
        form = _split(before, pieces[1], after) if len(pieces) == 3 else Form(before + found + after, unmarked=True)
        start = (form.open + form.call).lstrip()
        # Where answers have markers, a call may share their first one. A bare bracket or name is no marker at all.
        others = "".join(markers.open for markers in (frame.answer, frame.reasoning) if markers)
        unmarked = bool(re.match(r"\$|\[?\s*[{$]" + r"|\w" * bool(frame.answer), start)) or form.trigger in others
        return replace(form, syntax=syntax, unmarked=unmarked)
    except RequestError:  # the parts make no declaration
        return None


def _with_slots(block: str, arguments: str) -> str:
    text = block.replace(arguments, "$arguments").replace(NAME, "$name")
    return re.sub("|".join(CALL_IDS), "$id", text)


def _split(before: str, middle: str, after: str) -> Form:
    """From the text before the first call's arguments, between those of two calls, and after the last's."""
    for slot, first, second in (("$index", "0", "1"), ("$number", "1", "2")):
        counted = (re.sub(rf"(?<!\d){count}(?!\d)", slot, text) for count, text in ((first, before), (second, middle)))
        if slot in shared_end(*(texts := list(counted))):
            before, middle = texts
    tail = shared_start(middle, after).rstrip()
    head = shared_end(middle.removeprefix(tail), before)
    opener, separator = before.removesuffix(head), middle.removeprefix(tail).removesuffix(head)
    return Form(
        f"{head}$arguments{tail}", open=opener, separator=separator, close=after.removeprefix(tail), unmarked=True
    )


def _syntax(frame: Frame) -> tuple[Syntax, str]:
    """The syntax, and the text of one argument in it."""
    pair = frame.block(_PAIR)
    syntax: Syntax
    if found := _OBJECT.search(pair):
        return _literals(frame, found), re.sub(rf"(?s),\s*\S?{_NEXT_KEY}.*?(?=\s*\}}\Z)", "", found[0])
    if found := _KEYWORDS.search(pair):
        quotes = tuple(sorted(PYTHON.quotes, key=lambda quote: quote.mark != found[1]))
        syntax = Keywords(replace(PYTHON, quotes=quotes), _containers(frame))
    else:
        syntax = _tags(frame, pair)
    return syntax, syntax.write(ONE)


def _literals(frame: Frame, found: re.Match[str]) -> Literals:
    mark, text = found["mark"], frame.block({KEY: [True, None]})
    words = (*(PYTHON_WORDS if "True" in text else JSON_WORDS)[:2], "None" if "None" in text else "null")
    syntax = Literals(
        PYTHON.quotes if mark == "'" else (Quote(mark, "json" if mark == '"' else None),),
        tuple(dict.fromkeys([(words[0], words[1], words[2]), JSON_WORDS])),
        colon=found["colon"],
        bare_keys=not found["key_mark"],
        like_repr=mark == "'",
    )
    if "\n" in found["indent"]:
        return replace(syntax, indent_level=max(found["indent"].count(" ") // 4 - 1, 0))
    return replace(syntax, comma=found["comma"])


def _containers(frame: Frame) -> Literals:
    text = frame.block({KEY: _SAMPLES["array"]})
    return next((syntax for syntax in _CONTAINERS if syntax.write(_SAMPLES["array"]) in text), JSON)


def _tags(frame: Frame, pair: str) -> Tagged | Nested:
    start, middle = pair.partition(KEY)[0], between(pair, KEY, VALUE)
    joint, end = between(pair, VALUE, _NEXT_KEY), pair.partition(_NEXT_VALUE)[2].replace(_NEXT_KEY, KEY)
    if KEY in joint:  # a tag named after its key can hold others
        before = shared_end(joint.rpartition(KEY)[2].removeprefix(middle), start)
        item = between(frame.block({KEY: [VALUE]}), KEY + middle + before, middle)
        return Nested(f"{before}$key{middle}", joint.removesuffix(before).replace(KEY, "$key"), item)
    after = shared_start(joint, end)
    before = joint.removeprefix(after).lstrip()
    separator = leading_space(joint.removeprefix(after))
    values = _containers(frame)
    is_python = any(word in frame.block({KEY: True, _NEXT_KEY: None}) for word in PYTHON_WORDS)
    scalars = Literals(words=(PYTHON_WORDS, JSON_WORDS)) if is_python and not values.like_repr else None
    syntax = Tagged(f"{before}$key{middle}$value{after}", values, scalars=scalars, separator=separator)

    opener, found, rest = frame.block({KEY: _AWKWARD}).partition(KEY + middle)[2].partition(_AWKWARD)
    if opener and found:
        syntax = replace(syntax, wrapper=(opener, rest.partition(after)[0]))
    if space := trailing_space(frame.block({}).removesuffix(end.removeprefix(after))):
        syntax = replace(syntax, empty=space.removeprefix(trailing_space(start.removesuffix(before))))
    return _with_types(frame, syntax, middle) if KEY + middle not in frame.block({KEY: 731}) else syntax


def _with_types(frame: Frame, syntax: Tagged, middle: str) -> Tagged:
    """`middle` stands between a string's key and its value, and names its type."""
    other = between(frame.block({KEY: 731}), KEY, "731")
    start, end = shared_start(middle, other), shared_end(middle, other)
    names = tuple(between(frame.block({KEY: sample}), KEY + start, end or start) for sample in _SAMPLES.values())
    return replace(syntax, tag=syntax.tag.replace(f"$key{middle}", f"$key{start}$type{end}"), type_names=names)
