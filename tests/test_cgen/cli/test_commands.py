import io
import json
import shutil
import subprocess
import sys
from unittest.mock import Mock

import llguidance.hf
import pytest

from cgen.cli.commands import main
from cgen.cli.terminal import printable
from cgen.cli.tool_file import read_tools
from tiny import FAN, SMALL, tool

MCP_FAN = {"name": "set_fan", "description": "Set the fan.", "inputSchema": FAN["function"]["parameters"]}


@pytest.fixture
def tools(tmp_path):
    (path := tmp_path / "my tools.json").write_text(json.dumps([FAN]))
    return str(path)


@pytest.fixture
def run(tools, capsys):
    def run(*arguments):
        status = main(["run", "Fan on high.", "--model", SMALL, "--tools", tools, *arguments])
        return status, *capsys.readouterr()

    return run


def test_run_prints_a_call_or_the_message(run):
    status, out, _ = run("--tool-choice", "set_fan", "--json")
    (call,) = json.loads(out)["tool_calls"]
    assert (status, call["function"]["name"]) == (0, "set_fan")
    assert run("--tool-choice", "set_fan") == (0, f"set_fan({call['function']['arguments']})\n", "")


def test_run_says_when_a_reply_is_cut_off(run):
    assert run("--tool-choice", "required", "--max-tokens", "3") == (
        0,
        "",
        "cgen: the reply was cut off after 3 tokens\n",
    )


def test_run_reads_its_question_from_standard_input(tiny_folder, monkeypatch, capsys):
    arguments = ["run", "-", "--model", str(tiny_folder), "--explain", "--max-tokens", "1"]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\ufeffCafé\r\nopen?\r\n".encode()), "latin-1"))
    assert main(arguments) == 0
    assert "user\nCafé\nopen?<|im_end|>" in capsys.readouterr().out
    monkeypatch.setattr("sys.stdin", io.StringIO(" \n"))
    assert main(arguments) == 1
    assert "no question" in capsys.readouterr().err


def test_explain_shows_the_prompt_the_origins_and_the_call(run, monkeypatch):
    out = run("--tool-choice", "set_fan", "--explain")[1]
    assert out.index("<|im_start|>user\nFan on high.") < out.index("«<tool_call>[{") < out.index('set_fan {"')
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[36m<tool_call>[{" in run("--tool-choice", "set_fan", "--explain")[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--tool-choice", "open_door"], "open_door"),
        (["--tools", "absent.json"], "absent.json"),
        (["--model", "./no/such/folder"], "no such folder"),
        (["--dialect", "klingon"], "klingon"),
        (["--chat-template", "absent.jinja"], "absent.jinja"),
    ],
)
def test_a_failure_is_one_line(run, arguments, cause):
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err


def test_quantize_then_check_without_the_weights(tiny_folder, tmp_path, tools, capsys):
    assert main(["quantize", str(tiny_folder), str(tmp_path / "fp8")]) == 0
    (tmp_path / "fp8" / "model.safetensors").unlink()
    with open(tools, "w") as file:
        json.dump([FAN, tool("pick", side={"type": "string", "not": {"pattern": "x"}})], file)
    assert main(["check", str(tmp_path / "fp8"), "--tools", tools]) == 0
    out = capsys.readouterr().out
    assert all(part in out for part in ("smollm2", "as stored", "numba", "MB of weights", "pick: not"))


def test_grammar_prints_what_llguidance_runs_and_names_what_it_leaves_out(tools, smollm2_tokenizer, capsys):
    with open(tools, "w") as file:
        json.dump([FAN, tool("pick", side={"type": "string", "not": {"pattern": "x"}})], file)
    assert main(["grammar", SMALL, "--tools", tools, "--tool-choice", "required", "--one-call"]) == 0
    out, err = capsys.readouterr()
    matcher = llguidance.LLMatcher(
        llguidance.hf.from_tokenizer(smollm2_tokenizer), llguidance.grammar_from("grammar", out)
    )
    call = smollm2_tokenizer.encode('<tool_call>[{"name": "pick", "arguments": {"side": "a"}}]</tool_call>')
    assert matcher.validate_tokens(smollm2_tokenizer.encode("Hello")) == 0
    assert matcher.consume_tokens(call) and matcher.is_stopped()
    assert "not in 'pick'" in err


@pytest.mark.parametrize("content", [[FAN], FAN, {"tools": [FAN]}, {"jsonrpc": "2.0", "result": {"tools": [MCP_FAN]}}])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_tool_file_reads_the_same_however_it_was_saved(content, encoding, tmp_path):
    (path := tmp_path / "tools.json").write_text(json.dumps(content, indent=1), encoding=encoding, newline="\r\n")
    assert [(each.name, each.parameters) for each in read_tools(path)] == [("set_fan", FAN["function"]["parameters"])]


def test_a_tool_file_may_hold_comments_and_trailing_commas(tmp_path):
    (path := tmp_path / "tools.jsonc").write_text(
        '// mine\n[{"name": "a", /* é */ "description": "//,] /*x*/",},] // end'
    )
    assert [(each.name, each.description) for each in read_tools(path)] == [("a", "//,] /*x*/")]


def test_a_python_file_gives_its_own_public_functions(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    code = "from functools import cache\nfrom os.path import join\n"
    code += "@cache\ndef a(): ...\nasync def b(): ...\ndef _c(): ...\n"
    (path := tmp_path / "json.py").write_text(code + "if __name__ == '__main__': exit()")
    assert [each.name for each in read_tools(path)] == ["a", "b"]
    path.write_text(code + "__all__ = ['b']")
    assert [each.name for each in read_tools(path)] == ["b"]
    path.write_text(code + "1 / 0")
    with pytest.raises(ValueError, match=r"json\.py, line 7: ZeroDivisionError"):
        read_tools(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b'[\n{"name": "a"}\n}', "line 3, column 1"), (b'["caf\xe9"]', "byte 5"), (b"[{}]", "name"), (b"[" * 10**5, "")],
    ids=["comma", "latin-1", "nameless", "deep"],
)
def test_a_bad_tool_file_is_named_with_the_place(content, cause, tmp_path):
    (path := tmp_path / "tools.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"tools.json.*{cause}"):
        read_tools(path)


@pytest.mark.parametrize(
    ("flags", "environment", "keys"),
    [
        ([], {}, []),
        ([], {"CGEN_API_KEY": "a,b c"}, ["a,b c"]),
        ([], {"CGEN_API_KEY": "a", "CGEN_API_KEYS": "b,c,"}, ["a", "b", "c"]),
        (["--api-key", "b", "c", "--api-key", "d"], {"CGEN_API_KEY": "a"}, ["b", "c", "d"]),
    ],
)
def test_serve_gathers_its_keys(flags, environment, keys, monkeypatch):
    for name in ("CGEN_API_KEY", "CGEN_API_KEYS"):
        monkeypatch.setenv(name, environment.get(name, ""))
    monkeypatch.setattr("cgen.server.serve", serve := Mock())
    assert main(["serve", *flags]) == 0
    assert serve.call_args.args[3] == keys


@pytest.mark.parametrize(
    "command", ["run Hi --model {}", "serve --port 0 --model {}", "quantize {} {}", "check {}", "grammar {} --tools {}"]
)
def test_every_command_hands_its_revision_to_the_checkpoint(command, tools, monkeypatch, capsys):
    def refuse(_, model, revision=None):
        raise ValueError(f"{model} at {revision}")

    monkeypatch.setattr("cgen.checkpoint.Checkpoint.__init__", refuse)
    monkeypatch.setattr("signal.signal", Mock())
    values = iter([SMALL, tools if "tools" in command else f"{tools}.out"])
    assert main([*(next(values) if word == "{}" else word for word in command.split()), "--revision", "v1"]) == 1
    assert f"{SMALL} at v1" in capsys.readouterr().err


def test_output_cannot_steer_the_terminal():
    assert printable("a\x1b[2J\tb\r\n") == "a\\u001b[2J\tb\\u000d\n"


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "cgen", "--help"], capture_output=True, text=True
    )
    assert "quantize" in result.stdout
    assert not any(name in result.stderr for name in ("torch", "llguidance", "pydantic"))


def test_check_blames_the_architecture_before_the_template_and_takes_one(tiny_folder, tmp_path, capsys):
    folder = shutil.copytree(tiny_folder, tmp_path / "bare")
    template = (folder / "chat_template.jinja").rename(tmp_path / "mine.jinja")
    assert main(["check", str(folder)]) == 1
    assert "chat_template" in capsys.readouterr().err
    assert main(["check", str(folder), "--chat-template", str(template)]) == 0
    (folder / "config.json").write_text('{"model_type": "t5"}')
    assert main(["check", str(folder)]) == 1
    assert "needs an encoder" in capsys.readouterr().err
