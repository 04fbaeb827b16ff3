import itertools
import json
import re
from collections import Counter

from bench.data import conversations
from cgen.bench.scoring import OPTIONAL, score

HELD_OUT, TUNING = conversations.load(), conversations.load(tuning=True)


def test_held_out_cases_share_no_tool_or_question_with_tuning():
    assert list(Counter(task.kind for task in HELD_OUT).values()) == [100, 100, 100, 40, 40]
    assert list(Counter(task.kind for task in TUNING).values()) == [18] * 5
    assert not {name for task in HELD_OUT for name in task.schemas} & {name for task in TUNING for name in task.schemas}
    turns = {json.dumps([each for each in task.messages if each["role"] != "system"]) for task in HELD_OUT + TUNING}
    assert len(turns) == len(HELD_OUT + TUNING)


def test_a_sample_is_spread_over_the_tool_lists_and_reads_each_once():
    tasks = conversations.load(["irrelevant", "call"], per_kind=6)
    assert [len(list(run)) for _, run in itertools.groupby(tasks, lambda task: task.tools)] == [4, 4, 2, 2]


def test_each_answer_is_a_valid_call_and_each_fact_comes_from_the_result_alone():
    for task in HELD_OUT + TUNING:
        for answer in task.answers:
            ((name, accepted),) = answer.items()
            arguments = {key: values[0] for key, values in accepted.items() if OPTIONAL not in values}
            result = score(task, [{"name": name, "arguments": arguments}])
            assert result.is_right and result.validates, task.id
        if task.kind == "after_result":
            *earlier, result = (message["content"] or "" for message in task.messages)
            fact = re.compile(rf"\b{re.escape(task.facts[0])}\b", re.IGNORECASE)
            assert fact.search(result) and not any(map(fact.search, earlier)), task.id
