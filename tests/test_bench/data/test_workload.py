import codecs
import json

import pytest

from bench.data import workload
from bench.harness.command import BenchError


def line(question="Hi", **fields):
    return json.dumps(
        {"messages": [{"role": "user", "content": question}], "tools": [{"name": "f"}]} | fields, ensure_ascii=False
    )


def test_a_file_may_have_a_bom_blank_lines_and_crlf(tmp_path):
    path = tmp_path / "requests.jsonl"
    path.write_bytes(codecs.BOM_UTF8 + "\r\n".join([line("a\u2028b"), " ", line(answers=[]), line(), ""]).encode())
    tasks = workload.from_file(path)
    assert [(task.id, task.needs_call) for task in tasks] == [(f"{path}:1", True), (f"{path}:3", False)]


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (b"{", "not JSON"),
        (b"[]", "must be an object"),
        (b"\xff", "utf-8"),
        (line(messages=[]).encode(), "messages"),
        (line(tools=[{"description": "no name"}]).encode(), "name"),
        (line(answers=[{"g": {}}]).encode(), "no tool 'g'"),
        (line(answers=[{"f": {"x": 1}}]).encode(), "answers.0.f.x"),
    ],
)
def test_errors_name_the_file_and_the_line(tmp_path, bad, problem):
    path = tmp_path / "requests.jsonl"
    path.write_bytes(line().encode() + b"\n\n" + bad)
    with pytest.raises(BenchError, match=f"requests.jsonl:3: .*{problem}"):
        workload.from_file(path)


def test_skipped_requests_are_held_out_whatever_the_splits():
    def questions(tasks):
        return [json.dumps(task.messages) for task in tasks]

    tuning, rest = workload.from_bfcl(workload.CALL_SPLITS)[:30], workload.from_bfcl(workload.CALL_SPLITS, skip=10)
    assert {task.id.rpartition("_")[0] for task in tuning[:3]} == set(workload.CALL_SPLITS)
    assert len(set(questions(tuning + rest))) == len(tuning + rest)
    assert set(questions(workload.from_bfcl(["multiple"], skip=10))) <= set(questions(rest))
    assert workload.from_bfcl(workload.CALL_SPLITS, seed=1)[:30] != tuning
