"""Requests and checks that the server's tests share."""

import time

import httpx

import tiny

HELLO = {"model": "default", "messages": tiny.ask("Say hello."), "temperature": 0, "max_tokens": 4}
# Without its stop tokens, the model writes for minutes.
ENDLESS = HELLO | {"max_tokens": 7000, "logit_bias": {"0": -100, "2": -100}}


def post(url, body, **options):
    return httpx.post(f"{url}/v1/chat/completions", json=body, **{"timeout": 120} | options)


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result
