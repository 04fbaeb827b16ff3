import contextlib
import io
import json
import sys
from pathlib import Path

import pytest

import cgen
from cgen.cli.commands import main
from scripted_engine import ScriptedEngine, call
from tiny import FAN

WEATHER_SERVER = {"command": sys.executable, "args": [str(Path(__file__).parents[1] / "server" / "weather_mcp.py")]}
TOOLS = """
def double(number: int):
    return 2 * number

def hang():
    raise KeyboardInterrupt
"""


@pytest.fixture
def chat(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("tools.py").write_text(TOOLS)

    def chat(typed, turns, *arguments):
        engine = ScriptedEngine(*turns)
        monkeypatch.setattr("cgen.cli.commands._load", lambda _: contextlib.nullcontext(engine))
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(typed)))
        status = main(["chat", *arguments])
        last = [message["content"] for message in engine.prompts[-1]] if engine.prompts else None
        assert not engine.turns
        return status, last, *capsys.readouterr()

    return chat


def test_a_call_runs_only_when_approved(chat):
    turns = [*(call("double", number=number) for number in range(1, 6)), "Done."]
    status, last, out, err = chat(["Go.", "", "y", "n", "a"], turns, "--tools", "tools.py", "--system", "Be brief.")
    assert (status, last[0]) == (0, "Be brief.")
    assert ["refused" in text or text for text in last[3::2]] == [True, "4", True, "8", "10"]
    assert out.splitlines() == [*(f'double({{"number": {number}}})' for number in range(1, 6)), "Done."]
    assert err.count("Run double") == 4 and "-> 10" in err


def test_other_words_refuse_a_call_and_go_to_the_model(chat):
    _, last, *_ = chat(["Go.", "no, take 2"], [call("double", number=1), "Oh.", "Fine."], "--tools", "tools.py")
    assert "refused" in last[2] and last[-1] == "no, take 2"


def test_an_interrupt_or_error_keeps_the_conversation_and_the_calls_that_ran(chat):
    turns = [call("double", number=1) + "\n" + call("hang"), cgen.RequestError("too odd"), KeyboardInterrupt(), "Yes."]
    status, last, _, err = chat(["Go.", "Odd.", "Slow.", "Still there?"], turns, "--tools", "tools.py", "--yes")
    assert last == ["Go.", None, "2", "Stopped before it gave a result.", "I was stopped.", "Still there?"]
    assert status == 0 and "cgen: too odd" in err


def test_old_turns_give_way_and_clear_forgets_all(chat):
    _, last, _, err = chat(["a" * 400, "b" * 400, "c" * 400], ["1", "2", "3"])
    assert last == ["b" * 400, "2", "c" * 400] and "dropped" in err
    assert chat(["a", "/clear", "b", "/exit", "c"], ["1", "2"])[1] == ["b"]


def test_the_user_gives_the_result_of_a_declared_tool(chat):
    Path("fan.json").write_text(json.dumps(FAN))
    _, last, *_ = chat(["Go.", "It spins."], [call("set_fan", speed="low", hours=1), "Done."], "--tools", "fan.json")
    assert last[-1] == "It spins."


def test_tools_of_live_mcp_servers(chat):
    servers = {"north": WEATHER_SERVER, "south": WEATHER_SERVER, "off": {"command": "absent", "disabled": True}}
    Path("mcp.json").write_text(f'// mine\n{{"mcpServers": {json.dumps(servers)},}}')
    status, last, *_ = chat(["Go.", "y"], [call("south_get_weather", city="Lima"), "Wet."], "--mcp", "mcp.json")
    assert (status, last[-1]) == (0, "Light rain in Lima")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"command": "./absent"}, "absent"),
        ({"command": sys.executable, "args": ["-c", "exit('no token')"]}, "no token"),
        ({"command": "x", "args": "-y"}, "args"),
        ({}, "url"),
    ],
)
def test_a_server_that_cannot_start_is_named_with_the_cause(chat, entry, cause):
    Path("mcp.json").write_text(json.dumps({"mcpServers": {"mine": entry}}))
    status, _, _, err = chat([], [], "--mcp", "mcp.json")
    assert status == 1 and err.startswith("cgen: mcp.json: server 'mine'") and cause in err
