"""Hub models as people meet them, against a hub on this machine."""

import errno
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import huggingface_hub
import numba
import pytest
import torch
from huggingface_hub import constants

import families
from bench.gpu.random_llama import tokenizer
from cgen.checkpoint.files import Checkpoint
from cgen.errors import ModelError
from cgen.model.load import find_kernels
from cgen_kernels import ops
from cgen_kernels.cpu import target
from cgen_kernels.cpu.quantize import inverse_rms

COMMIT = "0123456789" * 4
MODEL = "someone/tiny"


class Hub(BaseHTTPRequestHandler):
    """Like the real one, it lists a gated model's files, and gives out only its licence."""

    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        name = path.rpartition("/")[2]
        if MODEL not in path:
            self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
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
        self.wfile.write(body if self.command == "GET" else b"")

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
        server.is_gated = False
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


def test_a_home_with_no_place_for_the_compiled_kernels_says_what_to_set(monkeypatch):
    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", Mock(side_effect=PermissionError))
    monkeypatch.setattr(ops, "backend", lambda device: target.kernel(inverse_rms.py_func))
    with pytest.raises(ModelError, match="NUMBA_CACHE_DIR"):
        find_kernels(torch.device("cpu"))
