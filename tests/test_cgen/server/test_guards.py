"""Limits on the body, the key, browsers, and mounting."""

import json
import logging
from unittest.mock import Mock

import httpx
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import tiny
from bench.harness.http_server import running
from cgen.server import create_app
from cgen.server.body import BYTES_PER_VALUE, MAX_BODY_BYTES, MAX_DEPTH
from chatting import HELLO, error_of, post

JSON = {"content-type": "application/json"}


def nested(depth):
    return b'{"metadata":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


@pytest.mark.parametrize(
    ("content", "mention"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": [', "not valid JSON"),
        (b'{"user": "\xff"}', "not valid JSON"),
        (b'{"temperature": NaN}', "NaN"),
        (b'{"seed": ' + b"1" * 5000 + b"}", "not valid JSON"),
        (b"[]", "object"),
        (b'{"seed\\ud800": 1}', "unknown field"),
        (nested(MAX_DEPTH), "messages"),
        (nested(MAX_DEPTH + 1), "nested"),
        (nested(100_000), "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_refused(url, content, mention):
    assert mention in error_of(post(url, None, content=content, headers=JSON), 400)["message"]


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_large_body_is_refused(url, is_chunked):
    content = b" " * (MAX_BODY_BYTES + 1)
    response = post(url, None, content=iter([content]) if is_chunked else content, headers=JSON)
    assert str(MAX_BODY_BYTES) in error_of(response, 413)["message"]


@pytest.mark.parametrize("value", [0, "", "\\", '\\",[{', "é,"])
def test_values_are_limited_and_the_text_in_them_is_not_counted(url, value):
    limit = MAX_BODY_BYTES // BYTES_PER_VALUE
    for body, status in [({"metadata": [value] * (limit - 1)}, 400), ({"metadata": [value] * limit}, 413)]:
        error = error_of(post(url, None, content=json.dumps(body), headers=JSON), status)
        assert ("JSON values" if status == 413 else "messages") in error["message"]


def test_wrong_routes_have_openais_shape(url):
    assert "/v1/chat/completions" in error_of(httpx.post(f"{url}/v1/embeddings"), 404)["message"]
    error_of(httpx.get(f"{url}/v1/chat/completions"), 405)


@pytest.mark.parametrize(
    "kind", ["text/plain", "application/x-www-form-urlencoded", "text/plain; application/json", ""]
)
def test_a_page_cannot_post_without_asking(url, kind):
    error_of(post(url, HELLO, headers={"content-type": kind}), 415)


def test_a_page_that_asks_is_not_allowed(url):
    headers = {"origin": "http://page.test", "access-control-request-method": "POST"}
    response = httpx.options(f"{url}/v1/chat/completions", headers=headers)
    assert response.is_error
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("host", ["page.test", "localhost.page.test:80", "127.0.0.1.page.test", "[bad"])
def test_another_host_name_is_refused(url, host):
    error_of(post(url, HELLO, headers={"host": host}), 403)
    error_of(httpx.get(f"{url}/metrics", headers={"host": host}), 403)


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "127.0.0.1", "[::1]:8000"])
def test_loopback_names_are_accepted(url, host):
    assert httpx.get(f"{url}/v1/models", headers={"host": host}).is_success


def test_the_key_guards_all_but_health(engine):
    with running(create_app(engine, api_key="secret")) as url:
        for value in (b"", b"Bearer", b"Bearer secre", b"Bearer secrets", b"Basic secret", b"Bearer s\xe9cret"):
            assert error_of(post(url, HELLO, headers={"authorization": value}), 401)["code"] == "invalid_api_key"
        for path in ("/v1/models", "/v1/models/default", "/v1/responses/resp_1", "/metrics"):
            error_of(httpx.get(url + path), 401)
        for path in ("/v1/responses", "/v1/messages", "/v1/messages/count_tokens"):
            assert httpx.post(url + path, json=HELLO, headers={"x-api-key": "secre"}).status_code == 401
        assert httpx.get(f"{url}/health").is_success
        assert post(url, HELLO, headers={"authorization": "Bearer secret", "host": "service.test"}).is_success


def test_keys_share_no_message_and_a_salt_shares_part_of_one(engine, monkeypatch):
    def num_cached(key, ending, **fields):
        body = HELLO | {"messages": [{"role": "user", "content": f"My code is 1234567{ending}"}], "max_tokens": 1}
        reply = post(url, body | fields, headers={"authorization": f"Bearer {key}"})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    monkeypatch.setattr(engine, "agenerate", spy := Mock(wraps=engine.agenerate))
    with running(create_app(engine, api_key=["first", "second"])) as url:
        assert post(url, HELLO, headers={"authorization": "Bearer first"}).is_success  # caches the template's own start
        for fields in ({}, {"cache_salt": "ours"}):
            unknown = num_cached("first", "8", **fields)
            assert num_cached("second", "8", **fields) == unknown < num_cached("first", "8", **fields)
        assert num_cached("first", "9", cache_salt="ours") > num_cached("first", "9") == unknown

        scope = spy.call_args.kwargs["cache_scope"]
        assert "first" not in scope
        error_of(post(url, HELLO, headers={"authorization": f"Bearer {scope}"}), 401)
        error_of(post(url, HELLO | {"cache_scope": scope}, headers={"authorization": "Bearer second"}), 400)


@pytest.mark.parametrize("key", ["", [], ["secret", " "], [None], 1234])
def test_an_empty_key_is_not_taken_for_none(engine, key):
    with pytest.raises(ValueError, match="api_key"):
        create_app(engine, api_key=key)


@pytest.mark.parametrize(
    ("options", "status"),
    [({}, 403), ({"allowed_hosts": ["*"]}, 403), ({"api_key": "secret"}, 200), ({"allow_unauthenticated": True}, 200)],
)
def test_beyond_loopback_a_mounted_app_needs_a_key_or_the_flag(engine, options, status):
    service = FastAPI()
    service.mount("/llm", create_app(engine, **options))
    client = TestClient(service, "http://service.test")  # it opens no socket, and says that it arrived there
    headers = {"host": "localhost", "authorization": "Bearer secret"}
    assert client.get("/llm/v1/models", headers=headers).status_code == status
    assert client.post("/llm/v1/chat/completions", json=HELLO, headers=headers).status_code == status


def test_the_app_mounts_in_another_service(engine):
    service = FastAPI()
    service.get("/own")(lambda: "mine")
    service.mount("/llm", create_app(engine, name="small", allowed_hosts=["Service.test"]))
    with running(service) as url:
        assert httpx.get(f"{url}/own").json() == "mine"
        assert post(f"{url}/llm", HELLO, headers={"host": "service.test"}).json()["model"] == "small"
        assert post(f"{url}/llm", HELLO | {"stream": True}).text.endswith("data: [DONE]\n\n")
        error_of(post(f"{url}/llm", HELLO | {"n": 0}), 400)
    assert not engine.is_closed


def test_prompts_reach_neither_logs_nor_metrics(url, caplog):
    with caplog.at_level(logging.DEBUG, logger="cgen"):
        assert post(url, HELLO | {"messages": tiny.ask("xylophone"), "user": "xylophone"}).is_success
        error_of(post(url, HELLO | {"model": "xylophone"}), 404)
    assert "xylophone" not in caplog.text + httpx.get(f"{url}/metrics").text
