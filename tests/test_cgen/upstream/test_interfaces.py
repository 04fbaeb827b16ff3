"""All above the engine, with the model on a server."""

import json

import pytest

import cgen
from bench.harness.http_server import connect, read_metrics, running, send
from cgen.cli.commands import main
from cgen.server import create_app
from scripted_engine import call
from tiny import FAN, WEATHER, ask, assert_valid
from upstream_server import MODEL, says

OSLO = call("get_weather", city="Oslo")


def test_the_three_protocols_and_their_failures(relayed, upstream, upstream_url):
    function, messages = WEATHER["function"], ask("Rain in Oslo?")
    bodies = {
        "chat/completions": {"messages": messages, "tools": [WEATHER]},
        "responses": {"input": messages, "tools": [{"type": "function", **function}]},
        "messages": {"messages": messages, "tools": [{"name": "get_weather", "input_schema": function["parameters"]}]},
    }
    upstream.model = says(OSLO)

    def post(route, **fields):
        with connect(url) as connection:
            send(connection, bodies[route] | fields, route)
            response = connection.getresponse()
            return response.status, response.read().decode()

    with running(create_app(relayed)) as url:
        for route in bodies:
            status, text = post(route, stream=True)
            assert status == 200 and "get_weather" in text and "Oslo" in text
            status, text = post(route, upstream=upstream_url)
            assert status == 400 and "upstream: " in text
            for theirs, ours in [(500, 502), (401, 502), (503, 429)]:
                upstream.faults = [theirs] * 4
                assert post(route)[0] == ours
        assert read_metrics(url)["cgen_tool_calls_total"] == 3


def test_act(relayed, upstream):
    def get_weather(city: str) -> str:
        """Current weather in a city."""
        upstream.model = says(f"Wet in {city}.")
        return "rain"

    upstream.model = says(OSLO)
    assert relayed.act("Rain in Oslo?", [get_weather]).content == "Wet in Oslo."


def test_the_command_line_takes_the_servers_model(upstream, upstream_url, tmp_path, capsys):
    assert main(["run", "Hi", "--upstream", upstream_url]) == 0
    assert capsys.readouterr().out == "Hello.\n"
    upstream.model = says(call("get_weather", city="Oslo"))
    (requests := tmp_path / "requests.jsonl").write_text(json.dumps({"messages": "Rain in Oslo?", "tools": [WEATHER]}))
    flags = ["--upstream", upstream_url, "--dialect=hermes", f"--requests={requests}", f"--out={tmp_path / 'out'}"]
    assert main(["bench", *flags]) == 0
    assert f"SmolLM2-135M-Instruct on {upstream_url}" in capsys.readouterr().out


@pytest.mark.parametrize("dialect", ["deepseek_v32", "glm47", "minimax_m2", "llama4_pythonic", "qwen3_coder"])
def test_a_random_model_writes_valid_calls_in_the_large_models_dialects(upstream, upstream_url, dialect):
    with cgen.Engine(MODEL, upstream=upstream_url, dialect=dialect) as engine:
        upstream.model = lambda *_: None
        reply = engine.generate("Fan!", [FAN], tool_choice="set_fan", reasoning_effort="none", max_tokens=300)
    assert len(reply.tool_calls) == 1
    assert_valid(reply, [FAN])
