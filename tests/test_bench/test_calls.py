"""The benchmark as a user runs it."""

import json
from types import SimpleNamespace

import pytest

import cgen
from bench import calls
from bench.data import conversations
from cgen.bench.sides import Outcome, Sampling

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


def test_conversations_share_the_cache_and_resume(tmp_path, monkeypatch):
    arguments = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--out", str(tmp_path), "--threads", "1"]
    arguments += ["--kinds", "small_talk", "after_result", "--per-kind", "1", "--tuning", "--max-tokens", "8"]
    calls.main(arguments)

    results = json.loads((tmp_path / "kinds.json").read_text())
    assert [(each["kind"], each["row"], each["cases"]) for each in results["figures"]] == [
        (kind, row, 1) for kind in ("small_talk", "after_result") for row in ("cgen", "regex only")
    ]
    assert all(reply["text"] and not reply["error"] for reply in results["replies"])
    assert all(reply["num_cached_tokens"] > 100 for reply in results["replies"] if reply["row"] == "regex")
    assert "Invented call" in (tmp_path / "kinds.md").read_text()

    monkeypatch.setattr(cgen, "Engine", lambda *_, **__: pytest.fail("a finished run loads no model"))
    calls.main(arguments)
    assert json.loads((tmp_path / "kinds.json").read_text()) == results


@pytest.mark.parametrize(("kind", "limits"), [("small_talk", [48]), ("missing_argument", [48, 256]), ("call", [256])])
def test_a_short_reply_is_written_again_only_if_its_verdict_is_open(kind, limits):
    asked = []

    def answer(task, sampling):
        asked.append(sampling.max_tokens)
        return Outcome(text="Well, so", content="Well, so", dialect="hermes", is_cut_off=True)

    calls.converse(SimpleNamespace(answer=answer), conversations.load([kind])[0], Sampling(256))
    assert asked == limits


def test_a_missing_file_gives_one_line(tmp_path):
    with pytest.raises(SystemExit, match=r"^error: .*nowhere\.jsonl"):
        calls.main(["--requests", str(tmp_path / "nowhere.jsonl"), "--out", str(tmp_path)])
