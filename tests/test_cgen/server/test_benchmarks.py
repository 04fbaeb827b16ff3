"""The serving benchmarks must tell a good answer from a bad one."""

import json
import random

import pytest

from bench import serving, soak
from bench.data import patterned_questions


@pytest.mark.parametrize("kind", [*(kind for kind in soak.MIX if kind not in soak.DEAR), "overload"])
def test_each_kind_of_soak_request_gets_what_it_expects(url, kind):
    probe = soak.probe(kind, random.Random(0))
    assert soak.outcome(url, probe) == ("left" if kind == "disconnect" else str(probe.statuses[0]))
    assert soak.held_at_rest(url) == 0


@pytest.mark.parametrize("kind", soak.DEAR)
def test_each_dear_request_is_answered_or_refused(url, kind):
    probe = soak.probe(kind, random.Random(0))
    assert soak.outcome(url, probe) in map(str, probe.statuses)


def test_the_soak_notices_wrong_answers(url):
    call = soak.probe("call", random.Random(0))
    cut_off = soak.Probe(call.kind, call.body | {"max_tokens": 1}, values=call.values)
    assert soak.outcome(url, soak.Probe(call.kind, call.body, values=[-1])) == "FAULT: a wrong answer"
    assert soak.outcome(url, cut_off) == "FAULT: a wrong answer"
    assert soak.outcome(url, soak.Probe("text", b"{")) == "FAULT: status 400"


def test_the_soak_watches_another_client_beside_a_dear_request(url):
    row = soak.beside_a_stream(url, serving.talker(soak.SMALL), soak.probe("many values", random.Random(0)))
    assert row["outcome"] == "413" and row["health"] > 0
    assert soak.held_at_rest(url) == 0


def test_no_question_comes_twice():
    assert len({json.dumps(task.messages) for task in patterned_questions.tasks(500)}) == 500


def test_only_valid_calls_count_and_each_once():
    task = patterned_questions.task("Assign ticket 7 to Bao.")
    call = {"name": "assign_ticket", "arguments": {"ticket": 7, "person": "Bao"}}
    assert serving.count_valid(task, [call, call], is_cut_off=False) == 1
    assert serving.count_valid(task, [call], is_cut_off=True) == 0
    assert serving.count_valid(task, [call | {"arguments": {"ticket": "seven"}}], is_cut_off=False) == 0
    assert serving.count_valid(task, None, is_cut_off=False) == 0
