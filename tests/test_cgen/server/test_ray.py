"""Two replicas on a local Ray instance that stays on loopback."""

import os
import shlex
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import huggingface_hub
import openai
import psutil
import pytest

import tiny
from chatting import ENDLESS, HELLO, error_of, post, wait_until

MAX_BATCH = MAX_QUEUE = 2
pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")


@pytest.fixture(scope="module")
def ray_url(tmp_path_factory):
    import ray
    from ray import serve

    from cgen.ray_serve import from_config

    def keep_to_loopback():
        """Each Serve replica opens a gRPC port on every interface, and Ray has no setting for it."""
        from ray._common import tls_utils

        add_port = tls_utils.add_port_to_grpc_server
        tls_utils.add_port_to_grpc_server = lambda server, at: add_port(server, at.replace("[::]", "127.0.0.1"))

    # Unless it finds this file, Ray asks cloud metadata services where it runs, even with usage statistics off.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps a node on loopback
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)  # this process has already read it
        ray.init(
            "local",
            num_cpus=2,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=2**27,
            # Ray hands the interpreter's path to a shell unquoted, and hangs if it has a space.
            runtime_env={"worker_process_setup_hook": keep_to_loopback, "py_executable": shlex.quote(sys.executable)},
        )
        try:
            serve.start(http_options={"host": "127.0.0.1", "port": port})
            limits = {"threads": 1, "max_batch": MAX_BATCH, "max_queue": MAX_QUEUE, "kv_memory": 2**29}
            serve.run(from_config({"model": tiny.SMALL, "num_replicas": 2, "allow_unauthenticated": True, **limits}))
            yield f"http://127.0.0.1:{port}"
        finally:
            serve.shutdown()
            ray.shutdown()


def replicas():
    import ray

    names = [actor for actor in ray.util.list_named_actors(all_namespaces=True) if "#Replica#" in actor["name"]]
    return [ray.get_actor(**name) for name in names]


def health(url):
    return httpx.get(f"{url}/health").status_code


def test_a_key_or_the_flag_is_needed():
    from cgen.ray_serve import build_app

    with pytest.raises(ValueError, match="api_key"):
        build_app(tiny.SMALL)
    assert build_app(tiny.SMALL, api_key=["first", "second"])  # Ray's token is on by default


def test_ray_without_its_token_is_refused_unless_the_flag_is_given():
    """Ray reads its mode once, so that takes a new process. It starts no cluster."""
    program = "from cgen.ray_serve import build_app as b; b(api_key='k', allow_unauthenticated=True); print('built')"
    environment = os.environ | {"RAY_AUTH_MODE": "disabled"}
    result = subprocess.run(
        [sys.executable, "-c", f"{program}; b(api_key='k')"], env=environment, capture_output=True, text=True
    )
    assert result.stdout == "built\n" and "RAY_AUTH_MODE=token" in result.stderr


def test_ray_listens_on_loopback_only(ray_url):
    sockets = [entry for child in psutil.Process().children(recursive=True) for entry in child.net_connections()]
    addresses = {entry.laddr.ip for entry in sockets if entry.status == psutil.CONN_LISTEN}
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_errors_keep_their_status_and_message(ray_url):
    wait_until(lambda: health(ray_url) == 200)
    assert httpx.get(f"{ray_url}/metrics").is_success
    assert error_of(post(ray_url, HELLO | {"tool_choice": "required", "stream": True}), 400)["param"] == "tool_choice"
    error_of(post(ray_url, ENDLESS | {"timeout": 0.2}), 504)
    error_of(post(ray_url, HELLO, headers={"host": "page.test"}), 403)


def test_the_other_protocols_and_the_context_pass_the_gateway(ray_url):
    def ask(path, body):
        return httpx.post(f"{ray_url}/v1/{path}", json=body, timeout=120).json()

    usage = ask("messages", HELLO | {"max_tokens": 1})["usage"]
    num_prompt = usage["input_tokens"] + usage["cache_read_input_tokens"]
    assert ask("messages/count_tokens", HELLO) == {"input_tokens": num_prompt}
    body = {"input": "Say hello.", "max_output_tokens": 1}
    assert (
        ask("responses", body | {"previous_response_id": ask("responses", body)["id"]})["usage"]["input_tokens"]
        > num_prompt
    )
    assert httpx.get(f"{ray_url}/v1/models/default").json()["max_model_len"] == 8192
    assert ask("responses", {"input": "word " * 9000})["error"]["code"] == "context_length_exceeded"


def test_a_tool_list_returns_to_the_replica_that_cached_it(ray_url):
    for number in range(4):  # routing by chance would pass one time in sixteen
        messages = [{"role": "system", "content": f"{number} is the number of this office."}, *tiny.ask("Fan up.")]
        body = HELLO | {"messages": messages, "tools": [tiny.tool(f"fan_{number}")], "max_tokens": 1}
        post(ray_url, body)
        usage = post(ray_url, body).json()["usage"]
        assert usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] <= 32


def test_many_choices_all_arrive_and_count_the_prompt_once(ray_url):
    body = HELLO | {"messages": tiny.ask("Count on. " * 20), "n": 2, "logit_bias": ENDLESS["logit_bias"]}
    usage = post(ray_url, body).json()["usage"]
    assert usage["completion_tokens"] == 8
    assert 60 < usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] < 120
    for _ in range(8):  # Ray's router loses one of two calls with the same id only if they wait together
        assert len(post(ray_url, body | {"max_tokens": 1}, timeout=30).json()["choices"]) == 2


def test_overload_and_a_dead_engine(ray_url):
    def close_engine(_):
        import gc

        import cgen

        gc.unfreeze()  # Ray hides a replica's first objects from the collector
        next(each for each in gc.get_objects() if type(each) is cgen.Engine).close()

    client = openai.OpenAI(base_url=f"{ray_url}/v1", api_key="unused", max_retries=0, timeout=120)
    streams = [client.chat.completions.create(**ENDLESS, stream=True) for _ in range(2 * MAX_BATCH)]
    call = HELLO | {"tools": [tiny.FAN], "tool_choice": "set_fan", "max_tokens": 96}
    has_killed, deadline = False, time.monotonic() + 100

    def read(stream):
        try:
            with stream:
                for _ in stream:
                    assert time.monotonic() < deadline, "no stream was ended"
                    if has_killed and sum(reader.done() for reader in readers) >= MAX_BATCH:
                        return "alive"
        except openai.APIError as error:
            return error.code

    with ThreadPoolExecutor(8) as pool:
        readers = [pool.submit(read, stream) for stream in streams]
        waiting = [pool.submit(post, ray_url, call) for _ in range(MAX_QUEUE + 1)]
        wait_until(lambda: any(answer.done() for answer in waiting))
        replicas()[0].__ray_call__.remote(close_engine)
        has_killed = True
        assert sorted(reader.result() for reader in readers) == ["alive"] * MAX_BATCH + ["unavailable"] * MAX_BATCH
        answers = sorted((answer.result() for answer in waiting), key=lambda answer: answer.status_code)

    assert [answer.status_code for answer in answers] == [200, 200, 429]
    assert all(answer.json()["choices"][0]["finish_reason"] == "tool_calls" for answer in answers[:2])


def test_a_reply_not_yet_begun_survives_its_replica_and_health_shows_the_gap(ray_url):
    import ray

    with ThreadPoolExecutor() as pool:
        answers = [pool.submit(post, ray_url, ENDLESS | {"max_tokens": 120}) for _ in range(MAX_QUEUE)]

        def busy():
            counts = [actor.get_num_ongoing_requests.remote() for actor in replicas()]
            return any(ray.get(ray.wait(counts, num_returns=len(counts), timeout=0.1)[0]))  # a new one is silent

        wait_until(busy)
        for actor in replicas():
            ray.kill(actor)
        wait_until(lambda: health(ray_url) == 503)
        assert [answer.result().json()["usage"]["completion_tokens"] for answer in answers] == [120] * len(answers)
    wait_until(lambda: health(ray_url) == 200)
