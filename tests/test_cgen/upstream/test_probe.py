"""The start of an engine with an upstream server."""

import asyncio
import logging
import socket
import traceback

import pytest

import cgen
from cgen.checkpoint import Checkpoint
from scripted_engine import call
from tiny import WEATHER
from upstream_server import MODEL, says

KEY = "sk-very-secret"


def test_sglang_is_found_and_asked_in_its_own_words(upstream, upstream_url):
    async def start():  # as in a notebook
        return cgen.Engine(upstream=f"{upstream_url}/v1/", dialect="hermes", prefix_cache=False)

    upstream.kind = "sglang"
    with asyncio.run(start()) as engine:
        assert (engine.model, engine.path, engine.max_context) == (MODEL, "upstream", 2042)
        upstream.model, upstream.bodies = says(call("get_weather", city="Oslo")), []
        for _ in range(2):
            assert engine.generate("Rain in Oslo?", [WEATHER]).tool_calls[0].function.arguments == '{"city": "Oslo"}'
        first, second = upstream.bodies
        assert "get_weather" in first["ebnf"] and first["cache_salt"] != second["cache_salt"]
        for options in ({"seed": 1, "temperature": 1}, {"top_logprobs": 2}):
            with pytest.raises(cgen.RequestError, match=f"^{next(iter(options))}: SGLang"):
                engine.generate("Hi", **options)
        upstream.faults = [400] * 2
        with pytest.raises(cgen.RequestError, match="refused the request: no"):
            engine.generate("Hi")


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (
            {"applies_grammars": False},
            "vLLM did not apply a grammar; start it with --structured-outputs-config.backend",
        ),
        ({"kind": "sglang", "faults": [400]}, "SGLang failed on a grammar .* --grammar-backend llguidance"),
        ({"token_shift": 1}, "has another tokenizer"),
        ({"kind": "llamacpp"}, "neither vLLM nor SGLang"),
        ({"key": KEY}, "set CGEN_UPSTREAM_API_KEY"),
    ],
)
def test_an_unfit_server_is_refused_with_the_cure(upstream, upstream_url, state, words):
    vars(upstream).update(state)
    with pytest.raises(cgen.UpstreamError, match=f"^{upstream_url}: .*{words}"):
        cgen.Engine(MODEL, upstream=upstream_url)


def test_no_server():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(cgen.UpstreamError, match="connection to the upstream server failed"):
            cgen.Engine(MODEL, upstream=f"http://127.0.0.1:{unused.getsockname()[1]}")


@pytest.mark.parametrize("form", ["", "{}", "ftp://{}", "http://me:KEY@{}", "http://{}/?key=KEY", "http://{}KEY"])
def test_a_bad_url_is_refused_and_not_quoted(upstream_url, form):
    with pytest.raises(cgen.ModelError, match=r"^upstream: ") as refusal:
        cgen.Engine(MODEL, upstream=form.format(upstream_url.removeprefix("http://")))
    assert "KEY" not in str(refusal.value).replace("API_KEY", "")


@pytest.mark.parametrize(
    "setting", [{"device": "cpu"}, {"quantize": False}, {"threads": 2}, {"kv_memory": 9}, {"disk_prefixes": "tools"}]
)
def test_a_setting_of_the_local_model_is_refused_by_name(upstream_url, setting):
    with pytest.raises(cgen.ModelError, match=f"^{next(iter(setting))}: "):
        cgen.Engine(MODEL, upstream=upstream_url, **setting)


def test_the_key_is_sent_and_never_shown(upstream, upstream_url, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    upstream.key = KEY
    monkeypatch.setenv("CGEN_UPSTREAM_API_KEY", f"{KEY}\n")
    with cgen.Engine(MODEL, upstream=upstream_url) as engine:
        upstream.faults = [500] * 4
        with pytest.raises(cgen.UpstreamError, match=r"Bearer \[key\]") as failure:
            engine.generate("Hi")
    with pytest.raises(cgen.UpstreamError, match="another key") as refusal:
        cgen.Engine(MODEL, upstream=upstream_url, upstream_key=f"{KEY}-2")
    shown = traceback.format_exception(failure.value) + traceback.format_exception(refusal.value)
    assert "stream failed" in caplog.text and KEY not in caplog.text + "".join(shown)


def test_a_large_model_needs_no_weights_here(upstream_url, smollm2_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("cgen.engine.Checkpoint", Checkpoint)
    smollm2_tokenizer.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "minimax_m2", "eos_token_id": 2}')
    with cgen.Engine(tmp_path, upstream=upstream_url) as engine:
        assert engine.generate("Hi").content == "Hello."
