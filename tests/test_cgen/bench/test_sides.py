from dataclasses import replace

import pytest

import cgen
from cgen.bench.report.summary import judge
from cgen.bench.sides import Cgen, Sampling
from cgen.bench.workload import Task
from scripted_engine import ScriptedEngine, call
from tiny import WEATHER, ask


@pytest.mark.parametrize(("text", "is_valid"), [(call("get_weather", city="Oslo"), True), ("<tool_call>{oops", False)])
def test_the_baseline_reads_a_dialect_that_has_no_name_in_the_catalog(text, is_valid):
    engine, task = ScriptedEngine(text), Task(id="rain", messages=ask("Rain in Oslo?"), tools=[WEATHER])
    engine.dialect = replace(cgen.dialect("hermes"), name="inferred")
    score = judge(task, {"regex": Cgen(engine, constrain=False).answer(task, Sampling(200))})["regex"].score
    assert (score.validates, score.has_bad_call) == (is_valid, not is_valid)
