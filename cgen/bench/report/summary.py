"""Outcomes of tool-call requests, scored and summed up as figures and tables."""

from dataclasses import dataclass
from typing import Any

from cgen.bench.regex_parsing import extract
from cgen.bench.report import intervals
from cgen.bench.report.tables import cell, table
from cgen.bench.scoring import Score, score
from cgen.bench.sides import Outcome
from cgen.bench.workload import Task

LABELS = {
    "cgen": "cgen",
    "regex": "regex only",
    "repair": "regex + json-repair",
    "card": "card's prompt + regex",
    "llama.cpp": "llama.cpp + regex",
    "llama.cpp q4": "llama.cpp Q4_0 + regex",
    "transformers": "transformers + regex",
    "outlines": "transformers + outlines",
}
Figures = dict[str, dict[str, Any]]  # by row, then by measure

# Heading: measure and format.
_ACCURACY = {
    "Requests": ("num_requests", ""),
    "Parses": ("parses", ".0%"),
    "Names a tool": ("names_tool", ".0%"),
    "Validates": ("validates", ".0%"),
    "Right": ("is_right", ".0%"),
    "Bad calls": ("num_bad_calls", ""),
    "Cut off": ("num_cut_off", ""),
    "Errors": ("num_errors", ""),
}
_IRRELEVANCE = {
    "Requests": ("num_irrelevant", ""),
    "Wrong call": ("wrong_call", ".0%"),
    "No call, not cut off": ("declines", ".0%"),
}
_SPEED = {
    "Requests": ("num_timed", ""),
    "p50, s": ("p50_seconds", ".2f"),
    "p95, s": ("p95_seconds", ".2f"),
    "First token p50, s": ("first_token_seconds", ".2f"),
    "Prompt tokens": ("num_prompt_tokens", ".0f"),
    "Cached": ("num_cached_tokens", ".0f"),
    "Output tokens": ("num_output_tokens", ".0f"),
    "Tokens a pass, on calls": ("tokens_per_pass", ".1f"),
    "Outside the model": ("outside_model", ".1%"),
}
_PAIRED = {
    "Requests": ("num_pairs", ""),
    "cgen's lead in right": ("lead", "+.0%"),
    "Only cgen right": ("num_wins", ""),
    "Only this right": ("num_losses", ""),
    "Time over cgen's": ("time_ratio", ".2f"),
    "Time over cgen's, both valid": ("valid_time_ratio", ".2f"),
}
_OVERVIEW = {
    "Requests": ("num_requests", ""),
    "Valid": ("validates", ".0%"),
    "Right": ("is_right", ".0%"),
    "Median time, s": ("p50_seconds", ".2f"),
}


@dataclass(frozen=True)
class Result:
    task: Task
    outcome: Outcome
    score: Score


def judge(task: Task, outcomes: dict[str, Outcome]) -> dict[str, Result]:
    """One request's result in each row. One unconstrained reply serves both baseline rows."""
    results = {}
    for row in LABELS:
        if outcome := outcomes.get("regex" if row == "repair" else row):
            calls = outcome.calls
            if calls is None:
                calls = extract(outcome.text, outcome.dialect, task.tools, repair=row == "repair")
            calls = None if outcome.is_malformed else calls
            results[row] = Result(task, outcome, score(task, calls, outcome.is_cut_off, bool(outcome.error)))
    return results


def summarize(requests: list[dict[str, Result]]) -> Figures:
    figures = {}
    for row in LABELS:
        if results := [request[row] for request in requests if row in request]:
            figures[row] = _accuracy(results) | _speed(results)
            if row != "cgen":
                figures[row] |= _paired([(request["cgen"], request[row]) for request in requests if row in request])
    return figures


def tables(title: str, figures: Figures) -> str:
    parts = {"calls": _ACCURACY, "requests that need no call": _IRRELEVANCE, "speed": _SPEED, "against cgen": _PAIRED}
    text = ""
    for part, columns in parts.items():
        text += table(f"{title}: {part}", _rows(figures, columns))
    return text


def overview(figures: Figures) -> list[dict[str, str]]:
    """The main figures, without empty columns."""
    rows = _rows(figures, _OVERVIEW) or _rows(figures, _IRRELEVANCE)
    return [{heading: text for heading, text in row.items() if any(each[heading] for each in rows)} for row in rows]


def verdict(figures: Figures) -> str:
    """cgen against regex-only parsing, in one line."""
    ours, theirs = figures["cgen"], figures["regex"]
    shares = {"validates": "valid calls", "is_right": "right calls", "declines": "no call where none is due"}
    parts = [
        f"{label} {ours[name].num_true} against {theirs[name].num_true}, of {ours[name].count}"
        for name, label in shares.items()
        if ours[name]
    ]
    if ratio := theirs["time_ratio"]:
        is_clear = ratio.count > 1 and not ratio.low <= 1 <= ratio.high
        lead = f"{ratio.value:.2f} times as fast" if ratio.value > 1 else f"{1 / ratio.value:.2f} times as slow"
        parts.append(lead if is_clear else "no clear difference in speed")
    return f"cgen against regex-only parsing: {'; '.join(parts)}."


def _rows(figures: Figures, columns: dict[str, tuple[str, str]]) -> list[dict[str, str]]:
    def shown(value: Any, spec: str, count: int) -> str:
        """A figure from only some of the row's requests says from how many."""
        is_partial = isinstance(value, intervals.Estimate) and value.count != count
        return cell(value, spec) + (f" of {value.count}" if is_partial else "")

    return [
        {"": LABELS[row]} | {heading: shown(measures[name], spec, count) for heading, (name, spec) in columns.items()}
        for row, measures in figures.items()
        if (count := measures.get(columns["Requests"][0]))
    ]


def _accuracy(results: list[Result]) -> dict[str, Any]:
    needed = [result for result in results if result.task.needs_call]
    scores = [result.score for result in needed]
    others = [result.score for result in results if not result.task.needs_call]
    return {
        "num_requests": len(scores),
        "parses": intervals.share([each.parses for each in scores]),
        "names_tool": intervals.share([each.names_tool for each in scores]),
        "validates": intervals.share([each.validates for each in scores]),
        "is_right": intervals.share([each.is_right for each in scores if each.is_right is not None]),
        "num_bad_calls": sum(each.has_bad_call for each in scores),
        "num_cut_off": sum(each.is_cut_off for each in scores),
        "num_errors": sum(bool(result.outcome.error) for result in needed),
        "num_irrelevant": len(others),
        "wrong_call": intervals.share([each.has_call for each in others]),
        "declines": intervals.share([bool(each.is_right) for each in others]),
    }


def _speed(results: list[Result]) -> dict[str, Any]:
    timed = [result.outcome for result in results if result.task.needs_call and not result.outcome.error]
    calls = [result.outcome for result in results if result.task.needs_call and result.score.parses]
    seconds = [outcome.seconds for outcome in timed]
    outside = [outcome.seconds - outcome.model_seconds for outcome in timed if outcome.model_seconds is not None]
    counts = ("num_prompt_tokens", "num_cached_tokens", "num_output_tokens")
    return {
        "num_timed": len(timed),
        "p50_seconds": intervals.percentile(seconds, 50),
        "p95_seconds": intervals.percentile(seconds, 95),
        "first_token_seconds": intervals.percentile([outcome.first_token_seconds for outcome in timed], 50),
        "tokens_per_pass": intervals.ratio(
            [each.num_output_tokens for each in calls], [each.num_passes for each in calls]
        ),
        "outside_model": intervals.ratio(outside, seconds),
    } | {name: sum(getattr(outcome, name) for outcome in timed) / max(1, len(timed)) for name in counts}


def _paired(pairs: list[tuple[Result, Result]]) -> dict[str, Any]:
    pairs = [pair for pair in pairs if pair[0].task.needs_call]
    rights = [(bool(ours.score.is_right), bool(theirs.score.is_right)) for ours, theirs in pairs if ours.task.answers]
    timed = [pair for pair in pairs if not any(result.outcome.error for result in pair)]
    valid = [pair for pair in pairs if all(result.score.validates for result in pair)]  # no runaway reply counts here
    return {
        "num_pairs": len(pairs),
        "lead": intervals.paired_difference([ours for ours, _ in rights], [theirs for _, theirs in rights]),
        "num_wins": rights.count((True, False)),
        "num_losses": rights.count((False, True)),
        "time_ratio": _time_ratio(timed),
        "valid_time_ratio": _time_ratio(valid),
    }


def _time_ratio(pairs: list[tuple[Result, Result]]) -> intervals.Estimate | None:
    return intervals.ratio([theirs.outcome.seconds for _, theirs in pairs], [ours.outcome.seconds for ours, _ in pairs])
