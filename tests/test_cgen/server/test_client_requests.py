"""Requests of the kinds that real clients send. A key that this runner does not know fails its case."""

import copy
import json
from pathlib import Path

import httpx
import jsonschema
import pytest
from fastapi.testclient import TestClient

from bench.data import packages
from cgen.server import create_app
from cgen.server.choices import HEARTBEAT_SECONDS
from chatting import post
from scripted_backend import ScriptedBackend

LINES = (Path(__file__).parents[2] / "cases" / "client_requests.jsonl").read_text(encoding="utf-8").splitlines()
TEMPLATES = {"openai-gpt-oss-120b": "gptoss", "Qwen3.5-4B": "qwen3_5_think"}  # by their names in trl


def send(url, tokenizer, id, why, request, seen_with=None, route=None, repeat=None, template=None, model_writes=None):
    """The response, and the scripted engine if one gave it."""
    if route:
        return httpx.get(url + route), None
    if repeat:
        request = copy.deepcopy(request)
        request["messages"][repeat["message"]]["content"] *= repeat["times"]
    if not template and not model_writes:
        return post(url, request), None
    engine = ScriptedBackend(tokenizer, template and packages.chat_template(TEMPLATES[template]))
    if model_writes:
        reasoning = "open" if model_writes.get("reasoning_open") else "off"
        engine.will_write(model_writes["text"], dialect=model_writes["dialect"], reasoning=reasoning)
        request = request | {"max_tokens": None}  # a script's tokens are single bytes
    return TestClient(create_app(engine), "http://localhost").post("/v1/chat/completions", json=request), engine


@pytest.mark.parametrize("case", [json.loads(line) for line in LINES], ids=lambda case: case["id"])
def test_the_case_holds(url, engine, smollm2_tokenizer, monkeypatch, case):
    expect, request = case.pop("expect"), case["request"]
    if "longest_silence_seconds" in expect:  # a shorter beat, in a shorter reply
        monkeypatch.setattr("cgen.server.choices.HEARTBEAT_SECONDS", 0.005)
        request["max_tokens"] = 32
    response, scripted = send(url, smollm2_tokenizer, **case)

    def choice():
        return response.json()["choices"][0]

    def calls():
        return [call["function"] for call in choice()["message"].get("tool_calls", [])]

    def content():
        return choice()["message"]["content"]

    def prompt():
        options = {name: value for name, value in request.items() if name not in ("model", "add_generation_prompt")}
        return (scripted.prompt if scripted else engine.render(**options)).text

    checks = {
        "status": lambda status: response.status_code == status,
        "body_mentions": lambda text: text in response.text,
        "error_code": lambda code: response.json()["error"]["code"] == code,
        "error_mentions": lambda text: text in response.json()["error"]["message"],
        "finish_reason": lambda reason: choice()["finish_reason"] == reason,
        "completion_tokens_below": lambda most: response.json()["usage"]["completion_tokens"] < most,
        "tool_calls": lambda count: {"none": not calls(), "one": len(calls()) == 1, "some": calls()}[count],
        "name": lambda name: all(call["name"] == name for call in calls()),
        "arguments_mention": lambda text: any(text in call["arguments"] for call in calls()),
        "content_excludes": lambda text: text not in content(),
        "content_keys": lambda keys: list(json.loads(content())) == keys,
        "content_schema": lambda schema: jsonschema.Draft202012Validator(schema).is_valid(json.loads(content())),
        "prompt_mentions": lambda text: text in prompt(),
        "prompt_excludes": lambda text: text not in prompt(),
        "prompt_ends_with": lambda text: prompt().endswith(text),
        "longest_silence_seconds": lambda most: most > HEARTBEAT_SECONDS and response.text.count('"delta":{}') > 2,
    }
    for key, value in expect.items():
        assert checks[key](value), (key, response.text[:1000])
