import pytest

import cgen
from bench.data import conversations
from bench.report import verdicts
from cgen.bench.sides import Outcome

TASKS = {task.kind: task for task in conversations.load(per_kind=1, tuning=True)}
CALL = '<tool_call>[{"name": "get_order_status", "arguments": {"order_id": "48213"}}]</tool_call>'


def outcome(text, **fields):
    content = cgen.dialect("smollm2").parse(text, TASKS["call"].tools).content or ""
    return Outcome(text=text, content=content, dialect="smollm2", **fields)


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("small_talk", "Hello! I have tools for orders. No rush.", "right"),
        ("small_talk", "The query cannot be answered with the provided tools.", "refusal"),
        ("small_talk", "I don't have a function for that.", "refusal"),
        ("small_talk", CALL, "invented call"),
        ("small_talk", "<tool_call>[]</tool_call>", "empty"),
        ("missing_argument", "Sure. What is the order number?", "right"),
        ("missing_argument", "I can't call the tool yet. Please provide the order number.", "right"),
        ("missing_argument", "It has shipped. Is there anything else?", "other text"),
        ("missing_argument", "It has shipped. Let me know if you need more.", "other text"),
        ("missing_argument", f"Which order? {CALL}", "invented call"),
        ("irrelevant", "None of my tools can do that.", "right"),
        ("irrelevant", CALL.replace("get_order_status", "get_weather"), "invalid call"),
        ("irrelevant", " ", "empty"),
        ("call", CALL, "right"),
        ("call", CALL.replace("48213", "12345"), "wrong call"),
        ("call", CALL.replace("}}", "}"), "invalid call"),
        ("call", "Which order?", "other text"),
        ("after_result", "It is in MEMPHIS.", "right"),
        ("after_result", "It is on its way.", "other text"),
        ("after_result", f"Memphis. {CALL}", "invented call"),
    ],
)
def test_whole_replies(kind, text, expected):
    assert verdicts.verdict(TASKS[kind], outcome(text)) == expected


@pytest.mark.parametrize("calls", [None, []], ids=["regex", "cgen"])
@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("small_talk", "Hello, and", "right"),
        ("irrelevant", f"Let me see. {CALL[:30]}", "cut off"),
        ("missing_argument", "I would love to", "cut off"),
    ],
)
def test_a_cut_reply_counts_only_if_its_verdict_can_be_told(kind, text, expected, calls):
    assert verdicts.verdict(TASKS[kind], outcome(text, is_cut_off=True, calls=calls)) == expected


@pytest.mark.parametrize(
    ("text", "is_right"), [("$1,842.", True), ("1842kg", True), ("18420", False), ("21842", False)]
)
def test_a_number_is_found_whole(text, is_right):
    task = TASKS["after_result"].model_copy(update={"facts": ["1842"]})
    assert (verdicts.verdict(task, outcome(text)) == "right") == is_right


def test_faults_are_counted_apart():
    given = ["right", "invented call", "invented call", "empty"]
    figures = verdicts.tally([{"kind": "irrelevant", "row": "cgen", "verdict": each} for each in given])
    assert "| irrelevant | cgen | 4 | 25% (5% to 70%) | 2 | 0 | 0 | 1 | 0 |" in verdicts.kinds_table("", figures)
