import json

import pytest

import cgen
from cgen.cli.commands import main
from tiny import FAN, ask

GOOD = [
    json.dumps({"id": "a", "model": "gpt", "messages": "Hi"}).encode(),
    json.dumps({"messages": ask("Fan."), "tools": [FAN], "tool_choice": "set_fan", "max_tokens": 60}).encode(),
]


@pytest.fixture
def run(tiny_folder, tmp_path, capsys):
    def run(lines, *arguments):
        (path := tmp_path / "in.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
        given = ["--requests", path, "--model", tiny_folder, "--max-tokens", 2, "--threads", 1, *arguments]
        return main(["run", *map(str, given)]), *capsys.readouterr()

    return run


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_each_line_gets_its_reply_or_its_error_in_order(run):
    status, out, err = run([GOOD[0], b"{", b"", b'"\xff"', b'{"messages": "Hi", "top": 1}', GOOD[1], GOOD[0]])
    first, *bad, called, again = records(out)
    assert (status, first["id"], first["usage"]["completion_tokens"]) == (1, "a", 2)
    assert [(each["line"], each["error"][:6]) for each in bad] == [(2, "not JS"), (4, "byte 1"), (5, "top: u")]
    assert (called["line"], called["message"]["tool_calls"][0]["function"]["name"]) == (6, "set_fan")
    assert again["message"] == first["message"] and "in.jsonl:2: not JSON" in err and "3 of 6" in err


def test_a_run_resumes_after_a_kill_and_a_mended_line(run, tmp_path, monkeypatch):
    out = tmp_path / "out.jsonl"
    assert run([b"{", GOOD[1], GOOD[0]], "--out", out)[0] == 1
    called = records(out.read_text())[1]
    out.write_bytes(out.read_bytes()[:-9])
    mended = [b'{"messages": "Mended"}', b"", GOOD[1], GOOD[0]]
    assert run(mended, "--out", out)[:2] == (0, "")
    whole = out.read_text()
    assert [each["line"] for each in records(whole) if "message" in each] == [1, 3, 4]
    assert records(whole)[1] == called | {"line": 3}  # with the same call id, so it was not asked again

    monkeypatch.setattr(cgen.engine, "Engine", lambda *_, **__: pytest.fail("there is nothing to generate"))
    assert run(mended, "--out", out)[0] == 0
    for other in (["--out", out, "--seed", 1], ["--out", tmp_path / "in.jsonl"]):
        assert "name another --out" in run(mended, *other)[2]
    assert out.read_text() == whole
