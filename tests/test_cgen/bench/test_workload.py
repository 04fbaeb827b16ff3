import codecs
import json

import pytest

from cgen.bench import BenchError, workload
from cgen.bench.scoring import OPTIONAL, score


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
        (b"\xff", "UTF-8"),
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


def test_each_built_in_answer_is_a_valid_call_that_scores_as_right():
    def first(accepted):
        if isinstance(accepted, dict):
            return {key: first(values[0]) for key, values in accepted.items() if values[0] != OPTIONAL}
        return list(map(first, accepted)) if isinstance(accepted, list) else accepted

    tasks = workload.built_in()
    assert len({task.key for task in tasks}) == 24
    for task in tasks:
        calls = [{"name": name, "arguments": first(each)} for answer in task.answers for name, each in answer.items()]
        assert score(task, calls).validates and score(task, calls).is_right, task.id
