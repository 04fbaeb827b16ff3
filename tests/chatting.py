"""Requests and checks that the server's tests share."""

import json
import time

import httpx
import pydantic

import tiny
from cgen.core.request import Request
from cgen.server.fields import IGNORED
from scripted_engine import call

HELLO = {"model": "default", "messages": tiny.ask("Say hello."), "temperature": 0, "max_tokens": 4}
# Without its stop tokens, the model writes for minutes.
ENDLESS = HELLO | {"max_tokens": 7000, "logit_bias": {"0": -100, "2": -100}}
THOUGHT_AND_CALLS = "\n".join(
    [
        "<think>\nHm é.\n</think>\n\nOn it.",
        call("set_fan", speed="low", hours=1),
        call("set_fan", speed="high", hours=2),
    ]
)


def post(url, body, **options):
    """As ASCII, which can spell half of a surrogate pair."""
    headers = {"content-type": "application/json"} | options.pop("headers", {})
    options = {"timeout": 120, "content": json.dumps(body)} | options
    return httpx.post(f"{url}/v1/chat/completions", headers=headers, **options)


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def unknown_fields(value):
    if isinstance(value, list):
        return [name for item in value for name in unknown_fields(item)]
    if isinstance(value, pydantic.BaseModel):
        return [*value.model_extra, *unknown_fields([item for _, item in value])]
    return []


def strictly(kind, text):
    adapter = kind if isinstance(kind, pydantic.TypeAdapter) else pydantic.TypeAdapter(kind)
    value = adapter.validate_json(text, strict=True)
    assert unknown_fields(value) == [], text
    return value


def named_events(stream):
    """The data of each event, whose name must be its type."""
    events = [event.partition("\ndata: ")[::2] for event in stream.removesuffix("\n\n").split("\n\n")]
    assert [name for name, _ in events] == [f"event: {json.loads(data)['type']}" for _, data in events]
    return [data for _, data in events]


def unruled(parameters, fields):
    """The parameters of an official client that the server would take for unknown."""
    return set(parameters.__annotations__) - {
        *IGNORED,
        *fields.unsupported,
        *fields.model_fields,
        *Request.model_fields,
    }


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result
