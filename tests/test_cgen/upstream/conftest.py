import pytest

import cgen
from bench.harness.http_server import running
from cgen.checkpoint import Checkpoint
from upstream_server import MODEL, UpstreamServer


@pytest.fixture(scope="session")
def upstream_and_url(smollm2_tokenizer):
    server = UpstreamServer(smollm2_tokenizer)
    with running(server.app) as url:
        yield server, url


@pytest.fixture
def upstream(upstream_and_url):
    upstream_and_url[0].reset()
    return upstream_and_url[0]


@pytest.fixture
def upstream_url(upstream_and_url, upstream):
    return upstream_and_url[1]


@pytest.fixture(scope="session")
def checkpoint():
    return Checkpoint(MODEL)


@pytest.fixture(autouse=True)
def quick(monkeypatch, checkpoint):
    """No pauses between tries, and the tokenizer is read once."""
    monkeypatch.setattr("cgen.upstream.relay.PAUSES", (0, 0, 0, 0))
    monkeypatch.setattr("cgen.engine.Checkpoint", lambda model, _: {MODEL: checkpoint}[model])
    monkeypatch.delenv("CGEN_UPSTREAM_API_KEY", raising=False)


@pytest.fixture(scope="session")
def shared_engine(upstream_and_url):
    upstream_and_url[0].reset()
    with cgen.Engine(MODEL, upstream=upstream_and_url[1], dialect="hermes") as engine:
        yield engine


@pytest.fixture
def relayed(shared_engine, upstream):
    return shared_engine
