import json

from cgen.cli.commands import main
from tiny import FAN


def test_bench_ends_in_a_verdict_a_table_and_a_plot(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fan.json").write_text(json.dumps(FAN))
    (tmp_path / "mine.jsonl").write_text('{"messages": "Fan on."}\n{"messages": "Hi", "answers": []}')
    arguments = ["--requests", "mine.jsonl", "--tools", "fan.json", "--max-tokens", "2", "--threads", "1"]
    assert main(["bench", "--model", str(tiny_folder), *arguments]) == 0
    verdict, table = capsys.readouterr().out.split("\n", 1)
    assert verdict.startswith("cgen against regex-only parsing: valid calls 0 against 0, of 1; no call where none")
    assert "regex only" in table and "Right" not in table
    (plot,) = tmp_path.glob("cgen-bench-*/calls.png")
    assert str(plot.relative_to(tmp_path)) in table and plot.read_bytes().startswith(b"\x89PNG")
