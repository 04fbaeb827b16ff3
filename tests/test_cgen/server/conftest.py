import os

import openai
import pytest

import cgen
import tiny
from bench.harness.http_server import running
from cgen.server import create_app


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
