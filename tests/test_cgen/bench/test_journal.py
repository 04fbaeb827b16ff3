import pytest

from cgen.bench import BenchError
from cgen.bench.journal import Condition, Journal
from cgen.bench.sides import Outcome

COLD = Condition("cold", 0.0)
OUTCOMES = {"cgen": Outcome(text="é\u2028", seconds=1.5, calls=[{"name": "f", "arguments": {}}])}


def test_a_killed_run_keeps_its_whole_lines(tmp_path):
    path = tmp_path / "journal.jsonl"
    journal = Journal(path, {"model": "a"})
    journal.add(COLD, "first", OUTCOMES)
    journal.add(COLD, "second", OUTCOMES)
    path.write_bytes(path.read_bytes()[:-9])
    Journal(path, {"model": "a"}).add(COLD, "third", OUTCOMES)
    resumed = Journal(path, {"model": "a"})
    assert [resumed.get(COLD, key) for key in ("first", "second", "third")] == [OUTCOMES, {}, OUTCOMES]
    assert not resumed.get(Condition("cached", 0.0), "first")


def test_other_settings_are_not_mixed_in(tmp_path):
    Journal(tmp_path / "journal.jsonl", {"model": "mistyped"})
    Journal(tmp_path / "journal.jsonl", {"model": "a"}).add(COLD, "first", OUTCOMES)
    with pytest.raises(BenchError, match="started with model a"):
        Journal(tmp_path / "journal.jsonl", {"model": "b"})
