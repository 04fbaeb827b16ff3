"""The benchmark as a user runs it."""

import json

import pytest

import cgen
from bench import calls

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
REQUESTS = [
    {
        "messages": [{"role": "user", "content": question}],
        "tools": [{"name": "get_weather", "parameters": CITY}],
        "answers": answers,
    }
    for question, answers in [("Weather in Oslo?", [{"get_weather": {"city": ["Oslo"]}}]), ("Say thanks.", [])]
]


def test_a_run_reports_and_resumes(tmp_path, monkeypatch):
    requests, out = tmp_path / "requests.jsonl", tmp_path / "out"
    requests.write_text("\n".join(map(json.dumps, REQUESTS)))
    arguments = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--requests", str(requests), "--out", str(out)]
    arguments += ["--modes", "cold", "cached", "--max-tokens", "12", "--threads", "1"]
    calls.main(arguments)

    results = json.loads((out / "calls.json").read_text())
    assert [list(rows) for rows in results["figures"].values()] == [["cgen", "regex", "repair"]] * 2
    assert len(results["replies"]) == 12
    for reply in results["replies"]:
        assert reply["text"] and not reply["error"]
        num_read = reply["num_prompt_tokens"] - reply["num_cached_tokens"]
        # With the tools cached, each side still reads the question, and no more than that turn.
        assert 5 < num_read < 20 if "cached" in reply["condition"] else not reply["num_cached_tokens"]
    assert "regex + json-repair" in (out / "calls.md").read_text()
    assert (out / "calls.png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.setattr(cgen, "Engine", lambda *_, **__: pytest.fail("a finished run loads no model"))
    calls.main(arguments)
    assert json.loads((out / "calls.json").read_text()) == results


def test_a_missing_file_gives_one_line(tmp_path):
    with pytest.raises(SystemExit, match=r"^error: .*nowhere\.jsonl"):
        calls.main(["--requests", str(tmp_path / "nowhere.jsonl"), "--out", str(tmp_path)])
