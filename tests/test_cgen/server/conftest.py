import os

import openai
import pytest

import cgen
import tiny
from bench.data import packages
from bench.harness.http_server import running
from cgen.server import create_app
from scripted_backend import ScriptedBackend


@pytest.fixture(scope="package", autouse=True)
def no_proxy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", ",".join(["127.0.0.1", os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))]))
        yield


@pytest.fixture(scope="package")
def engine():
    with cgen.Engine(tiny.SMALL) as engine:
        yield engine


@pytest.fixture(scope="package")
def url(engine):
    with running(create_app(engine)) as url:
        yield url


@pytest.fixture(scope="package")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="package")
def scripted_server(smollm2_tokenizer):
    engine = ScriptedBackend(smollm2_tokenizer, packages.chat_template("qwen3"))
    with running(create_app(engine, api_key=["first", "second"], name=["scripted", "alias"])) as url:
        yield engine, url


@pytest.fixture
def script(scripted_server):
    scripted_server[0].will_write("Hello.")
    return scripted_server[0]


@pytest.fixture(scope="package")
def scripted_url(scripted_server):
    return scripted_server[1]


@pytest.fixture(scope="package")
def scripted_client(scripted_url):
    with openai.OpenAI(base_url=f"{scripted_url}/v1", api_key="first", max_retries=0) as client:
        yield client


@pytest.fixture
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr("cgen.server.choices.HEARTBEAT_SECONDS", 0.005)
