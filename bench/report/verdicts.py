"""One mechanical verdict for each reply to an everyday conversation, and their table by kind."""

import re
from typing import Any

from bench.data.conversations import KINDS, Conversation
from cgen.bench.regex_parsing import extract
from cgen.bench.report import intervals
from cgen.bench.report.summary import LABELS
from cgen.bench.report.tables import cell, table
from cgen.bench.scoring import score
from cgen.bench.sides import Outcome

FAULTS = ("invented call", "invalid call", "wrong call", "empty", "refusal", "other text", "cut off", "error")

_DENIES = r"\b(?:cannot|unable|not|no|none|only|lacks?|sorry)\b|n['\u2019]t\b"
_REFUSAL = re.compile(rf"(?=.*(?:{_DENIES})).*\b(?:tools?|functions?)\b")
_ASKS = re.compile(
    r"\?|\b(?:please|kindly) (?:provide|specify|tell|give|share|enter|confirm)\b"
    r"|\b(?:tell me|let me know) (?:the|your|what|which|where|when|who|how)\b"
    r"|\bi(?:['\u2019]ll|['\u2019]d| will| would| just)? need (?:to know|you to|the|your|more)\b"
)
_OFFERS_HELP = re.compile(r"\b(?:anything|something) else\b|\b(?:how|what) (?:can|may) i (?:help|assist|do for)\b")


def verdict(task: Conversation, outcome: Outcome) -> str:
    """Either "right" or one of FAULTS."""
    written = extract(outcome.text, outcome.dialect, task.tools) if outcome.text else []
    if outcome.error:
        return "error"
    if outcome.is_cut_off and (written != [] or not outcome.content.strip()):
        return "cut off"
    calls = score(task, written if outcome.calls is None else outcome.calls)
    if calls.has_bad_call:
        return "invalid call"
    if calls.has_call:
        return "right" if calls.is_right else "wrong call" if task.needs_call else "invented call"
    return _text_verdict(task, outcome.content.strip().lower(), outcome.is_cut_off)


def _text_verdict(task: Conversation, text: str, is_cut_off: bool) -> str:
    if not text:
        return "empty"
    sentences = re.split(r"(?<=[.!?])\s+|\n", text)
    refuses = any(map(_REFUSAL.match, sentences))
    is_right = {
        "small_talk": not refuses,
        "missing_argument": any(_ASKS.search(each) and not _OFFERS_HELP.search(each) for each in sentences),
        "irrelevant": True,
        "call": False,
        "after_result": any(_mentions(text, fact.lower()) for fact in task.facts),
    }[task.kind]
    return "right" if is_right else "refusal" if refuses else "cut off" if is_cut_off else "other text"


def _mentions(text: str, fact: str) -> bool:
    """Not as part of a longer word or number. A number may have a unit, and commas between its digits."""
    goes_on = r"\d" if fact[-1].isdigit() else "[a-z]"
    return bool(re.search(rf"(?<![a-z\d]){re.escape(fact)}(?!{goes_on})", re.sub(r"(?<=\d),(?=\d)", "", text)))


def tally(replies: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each kind and row among `replies`, the share that is right and a count of each fault."""
    groups: dict[tuple[str, str], list[str]] = {(kind, row): [] for kind in KINDS for row in LABELS}
    for reply in replies:
        groups[reply["kind"], reply["row"]].append(reply["verdict"])
    return [
        {"kind": kind, "row": LABELS[row], "cases": len(verdicts)}
        | {"right": intervals.share([each == "right" for each in verdicts])}
        | {fault: verdicts.count(fault) for fault in FAULTS}
        for (kind, row), verdicts in groups.items()
        if verdicts
    ]


def kinds_table(title: str, figures: list[dict[str, Any]]) -> str:
    rows = [each | {"right": cell(each["right"], ".0%")} for each in figures]
    return table(title, [{name.capitalize(): value for name, value in row.items()} for row in rows])
