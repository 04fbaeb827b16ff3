"""Hub models as people meet them, against a hub on this machine."""

import errno
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

import families
from bench.gpu.random_llama import tokenizer
from cgen.checkpoint.files import Checkpoint
from cgen.core.limits import Limits
from cgen.errors import ModelError
from cgen.model import load_runner
from cgen.quantize import quantize

COMMIT = "0123456789" * 4
MODEL = "someone/tiny"


class Hub(BaseHTTPRequestHandler):
    """Like the real one, it lists a gated model's files, and gives out only its licence."""

    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        name = path.partition("/resolve/")[2].partition("/")[2]
        self.server.is_awake.wait()
        if MODEL not in path:
            self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/revision/" in path and path.rpartition("/")[2] not in ("main", "v1", COMMIT):
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": key, "size": len(data), "oid": digest(data)} for key, data in files.items()
            ]
            self.answer(200, json.dumps(tree).encode(), {})
        elif path.startswith("/api/"):
            info = {"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": key} for key in files]}
            self.answer(200, json.dumps(info).encode(), {})
        elif self.server.is_gated and name != "LICENSE":
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            self.answer(200, files[name], {"ETag": digest(files[name]), "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        is_dropped = self.path.endswith(self.server.dropped)
        self.wfile.write(body if self.command == "GET" and not is_dropped else b"")

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha256(data).hexdigest()[:40]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return families.save(tmp_path_factory.mktemp("my models") / "tiny [1] é", "llama", tokenizer(300))


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in folder.iterdir()} | {"LICENSE": b"Terms"}
        server.is_gated, server.dropped, server.is_awake = False, (), threading.Event()
        server.is_awake.set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "my cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server
        server.is_awake.set()
        server.shutdown()


def read(model=MODEL):
    checkpoint = Checkpoint(str(model))
    return len(checkpoint.load_tokenizer()), checkpoint.read("model.norm.weight").tolist()


def test_a_hub_model_and_its_folder_read_alike_from_paths_with_spaces(hub, folder):
    assert read() == read(folder)


def test_a_warm_cache_works_offline(hub, monkeypatch):
    expected = read()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read() == expected


def test_a_cache_without_the_licence_works_offline(hub, folder, monkeypatch):
    huggingface_hub.snapshot_download(MODEL, ignore_patterns=["LICENSE"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read() == read(folder)


@pytest.mark.parametrize("absent", ["*", "*.safetensors", "generation_config.json"])
def test_what_an_offline_cache_lacks_is_not_passed_over(hub, monkeypatch, absent):
    huggingface_hub.snapshot_download(MODEL, ignore_patterns=[absent])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="unset HF_HUB_OFFLINE"):
        read()


def test_a_hub_that_stalls_blocks_nothing(hub, monkeypatch, caplog):
    expected, threads = read(), set(threading.enumerate())
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    monkeypatch.setattr("cgen.checkpoint.hub.PATIENCE", 0.05)
    hub.is_awake.clear()
    assert read() == expected
    assert "using the cached" in caplog.text
    with pytest.raises(ModelError, match="timed out"):
        read("someone/else")
    hub.is_awake.set()
    for thread in set(threading.enumerate()) - threads:
        thread.join(5)


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors"])
def test_a_dropped_download_is_explained_and_can_be_repeated(hub, folder, monkeypatch, name):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's own retries
    hub.dropped = (name,)
    with pytest.raises(ModelError, match=r"the download failed.*try again"):
        read()
    hub.dropped = ()
    assert read() == read(folder)


def test_a_revision_is_fetched_or_refused(hub, folder, monkeypatch):
    assert Checkpoint(MODEL, "v1").folder.name == COMMIT
    with pytest.raises(ModelError, match="no revision 'v2'"):
        Checkpoint(MODEL, "v2")
    with pytest.raises(ModelError, match="only a hub model has revisions"):
        Checkpoint(str(folder), "v1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Checkpoint(MODEL, "v1").folder == Checkpoint(MODEL, COMMIT).folder


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"chat_template.jinja": b"chat", "additional_chat_templates/tool_use.jinja": b"tools"},
            {"default": "chat", "tool_use": "tools"},
        ),
        ({"chat_template.json": b'{"chat_template": "old"}'}, "old"),
        ({"chat_template.json": b'{"chat_template": "old"}', "chat_template.jinja": b"new"}, "new"),
    ],
)
def test_templates_survive_the_hub_and_quantizing(hub, tmp_path, files, expected):
    hub.files |= files | {"original/params.json": b"{}"}
    for model in (MODEL, str(quantize(MODEL, tmp_path / "fp8"))):
        assert Checkpoint(model).load_tokenizer().chat_template == expected
        assert not (Checkpoint(model).folder / "original").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"is_causal": False}, "both directions"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"intermediate_size": 128}, "has shape"),
        ({"num_hidden_layers": 1}, "no place"),
        ({}, "norm.weight is I16"),
    ],
)
def test_a_refusal_comes_before_the_weights_are_fetched(hub, change, cause):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | change).encode()
    hub.files["model.safetensors"] = hub.files["model.safetensors"].replace(
        b'norm.weight":{"dtype":"BF16"', b'norm.weight":{"dtype": "I16"'
    )
    checkpoint = Checkpoint(MODEL)
    with pytest.raises(ModelError, match=cause):
        load_runner(checkpoint, "cpu", True, Limits())
    assert not (checkpoint.folder / "model.safetensors").exists()


def test_a_sound_model_is_fetched_after_its_headers(hub):
    assert Checkpoint(MODEL).preview().tensors
    assert load_runner(Checkpoint(MODEL), "cpu", True, Limits(threads=1)).route.path == "fused"
    assert not Checkpoint(MODEL).preview()


def test_a_gated_model_says_how_to_get_access(hub):
    hub.is_gated = True
    for _ in range(2):  # the first try leaves the licence in the cache
        with pytest.raises(ModelError, match=f"gated; accept its terms at .*{MODEL} and run `hf auth login`"):
            read()


def test_an_unknown_model_says_so(hub):
    with pytest.raises(ModelError, match="no such folder or hub model"):
        read("someone/else")


def test_a_cache_that_cannot_be_written_says_what_to_set(hub, monkeypatch, folder):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "config.json" / "cache"))
    with pytest.raises(ModelError, match="HF_HOME"):
        read()


def test_a_warm_cache_that_cannot_be_written_works(hub, folder, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    huggingface_hub.snapshot_download(MODEL, ignore_patterns=["LICENSE"])
    for function in ("os.makedirs", "os.mkdir"):  # permissions would not stop root
        monkeypatch.setattr(function, refuse)
    assert read() == read(folder)
