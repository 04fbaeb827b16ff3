"""`serve` as a process."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import tiny
from bench.harness.http_server import read_metrics, serving
from cgen.server import serve
from chatting import ENDLESS, error_of, post, wait_until


@pytest.mark.parametrize("host", ["0.0.0.0", ""])
@pytest.mark.parametrize("key", [None, ""])
def test_an_open_address_needs_a_key_before_the_model_loads(host, key, tmp_path):
    with pytest.raises(ValueError, match="allow-unauthenticated"):
        serve(str(tmp_path / "no model"), host, 0, key, False)


def test_a_taken_port_is_reported_before_the_model_loads(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="cannot listen"):
        serve(str(tmp_path / "no model"), "127.0.0.1", taken.getsockname()[1])


def test_sigterm_finishes_or_fails_each_request():
    bodies = [ENDLESS, ENDLESS | {"stream": True}, ENDLESS | {"max_tokens": 12}]
    with serving(tiny.SMALL) as (url, process), ThreadPoolExecutor() as pool:
        answers = [pool.submit(post, url, body) for body in bodies[:2]]
        wait_until(lambda: read_metrics(url)["cgen_requests_running"] == 2)
        answers.append(pool.submit(post, url, bodies[2]))
        wait_until(lambda: read_metrics(url)["cgen_requests_running"] == 3 or answers[2].done())
        process.send_signal(signal.SIGTERM)
        whole, streamed, short = (answer.result() for answer in answers)
        assert process.wait(60) == -signal.SIGTERM

    error_of(whole, 503)
    assert '"code":"unavailable"' in streamed.text.split("\n\n")[-3]
    assert short.json()["usage"]["completion_tokens"] == 12
