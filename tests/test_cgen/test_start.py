"""A second start, from what the first left on disk."""

import json
import logging
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest
import torch
from safetensors.torch import load_file, save_file

import cgen
import families
import tiny
from bench.gpu.random_llama import tokenizer
from cgen import store
from cgen.checkpoint import Checkpoint, progress
from cgen.cli import main
from cgen.core.limits import Limits
from cgen.model import load_runner
from cgen.model.stock.runner import State
from tiny import FAN, WEATHER, ask

pytestmark = pytest.mark.usefixtures("disk_cache")
SYSTEM = [{"role": "system", "content": "You run the front desk."}]
OPTIONS = {"max_tokens": 6, "temperature": 0, "logprobs": True}


def save(folder, family):
    """With a tokenizer of 300 tokens, which loads at once."""
    small = tokenizer(300)
    small.chat_template = "{% for each in messages %}[{{ each.role }}]\n{{ each.content }}\n{% endfor %}[assistant]\n"
    return families.save(folder, family, small, max_position_embeddings=2048)


@pytest.fixture(scope="module")
def small_folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("small") / "a model", "llama")


def finish_writing():
    for thread in threading.enumerate():
        if thread.name == "cgen disk":
            thread.join()


def start(folder, *requests, **settings):
    """Each request's cached tokens and its reply, from one new engine."""
    with cgen.Engine(folder, threads=1, **settings) as engine:
        replies = [engine.generate(**{"tools": [FAN]} | OPTIONS | request) for request in requests]
    finish_writing()
    said = [repr(reply.logprobs) for reply in replies]
    return [reply.usage.cached_tokens for reply in replies], said


def prefixes():
    return sorted(file.path.read_bytes() for file in store.files() if file.kind == "prefixes")


def test_a_new_process_needs_no_transformers_and_says_the_same(tiny_folder, monkeypatch):
    script = f"""if True:
        import cgen, json, sys
        reply = cgen.Engine(sys.argv[1], threads=1).generate("Fan on.", [{FAN}], **{OPTIONS})
        print(json.dumps([reply.usage.cached_tokens, repr(reply.logprobs), list(sys.modules)]))
    """
    start(tiny_folder, {"messages": ask("Another question.")})
    result = subprocess.run([sys.executable, "-c", script, tiny_folder], capture_output=True, text=True, check=True)
    num_cached, logprobs, modules = json.loads(result.stdout)
    assert {"transformers", "huggingface_hub.hf_api"}.isdisjoint(modules)
    monkeypatch.setenv("CGEN_CACHE_BYTES", "0")
    with cgen.Engine(tiny_folder, threads=1) as engine:
        assert logprobs == repr(engine.generate("Fan on.", [FAN], **OPTIONS).logprobs)
        assert num_cached == engine.render("Fan on.", [FAN]).pieces.num_public > 100


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text", "nemotron_h", "gpt_oss", "jamba"])
def test_stored_weights_give_the_same_bits_and_are_not_read_again(family, tmp_path, monkeypatch):
    def load():
        runner = load_runner(Checkpoint(str(folder)), "cpu", True, Limits(threads=1, max_context=256))
        if runner.can_rewind:
            return runner.route, runner.row_cost, tiny.logits(runner, [5, 6, 7]).tolist()
        with torch.inference_mode():
            return runner.route, runner.habits, runner.advance(State(), [5, 6, 7], 3).tolist()

    folder = save(tmp_path / "model", family)
    with monkeypatch.context() as patch:
        patch.setenv("CGEN_CACHE_BYTES", "0")
        plain = load()
    first = load()
    for name in ("cgen.checkpoint.Checkpoint.read", "cgen.model.select.build.probing", "cgen.model.load.foresee"):
        monkeypatch.setattr(name, None)
    assert load() == first and first[::2] == plain[::2]


def test_changed_files_are_read_again(small_folder, tmp_path, monkeypatch):
    folder, request = shutil.copytree(small_folder, tmp_path / "model"), {"messages": ask("Hi")}
    _, before = start(folder, request)
    path = folder / "model.safetensors"
    status, tensors = path.stat(), load_file(path)
    save_file({name: tensor * 2 for name, tensor in tensors.items()}, tmp_path / "new", {"format": "pt"})
    shutil.copyfile(tmp_path / "new", path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # as a copy that keeps times would
    num_cached, after = start(folder, request)
    assert num_cached == [0] and after != before
    (folder / "chat_template.jinja").write_text("New: {{ messages[-1].content }}")
    with cgen.Engine(folder, threads=1) as engine:
        assert engine.render("Hi").text == "New: Hi"


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_5_text"])
def test_only_whole_tool_lists_reach_the_disk(family, tmp_path):
    folder = save(tmp_path / "model", family)
    first, second = ({"messages": ask(text * 20), "cache_salt": text} for text in "ab")
    (num_cached,), said = start(folder, first)
    stored = prefixes()
    assert num_cached == 0 and len(stored) == 1
    others = {"messages": ask("a" * 20), "tools": [FAN, WEATHER]}, {"messages": SYSTEM + ask("a" * 20)}
    assert start(folder, others[0])[0] == [0]
    (num_cached,), again = start(folder, first)
    assert num_cached > 100 and again == said

    main(["cache", "clear"])
    start(folder, others[1], second)  # the blocks have held other text before
    assert stored[0] in prefixes() and max(map(len, prefixes())) == len(stored[0])


def test_a_system_message_goes_to_disk_only_if_asked_and_only_for_its_owner(small_folder):
    request = {"messages": SYSTEM + ask("Hi"), "cache_scope": "a", "cache_salt": "s"}
    _, said = start(small_folder, request)
    assert not prefixes()
    start(small_folder, request, disk_prefixes="system")
    others = [request | change for change in ({"cache_scope": "b"}, {"cache_salt": "t"}, {"cache_salt": None})]
    num_cached, again = start(small_folder, *others, request, disk_prefixes="system")
    assert max(num_cached[:3]) < 32 and num_cached[3] > 100 and again[3] == said[0]
    assert start(small_folder, request)[0] == [0]


@pytest.mark.parametrize("settings", [{"disk_prefixes": "none"}, {"prefix_cache": False}])
def test_prefixes_can_be_kept_off_the_disk(small_folder, settings):
    start(small_folder, {"messages": ask("Hi")}, **settings)
    assert not prefixes()


def test_blocks_keep_their_contents_until_a_slow_disk_has_them(small_folder, monkeypatch):
    def put(entry, value, original=store.Entry.put):
        if threading.current_thread().name == "cgen disk":
            threading.Event().wait(0.3)
        return original(entry, value)

    monkeypatch.setattr(store.Entry, "put", put)
    requests = {"messages": ask("Hi")}, {"messages": ask("x" * 900), "tools": None}
    _, said = start(small_folder, *requests, max_batch=1, max_context=1024, prefix_cache_tokens=1)
    (num_cached,), again = start(small_folder, requests[0])
    assert num_cached > 100 and again[0] == said[0]


def test_the_command_lists_and_clears(small_folder, capsys, monkeypatch):
    start(small_folder, {"messages": ask("Hi")})
    store.Entry("settings", "someone/else", 1, 1).put(1)
    assert main(["cache"]) == 0
    assert f"  {small_folder}\n" in capsys.readouterr().out
    monkeypatch.chdir(small_folder.parent)
    assert main(["cache", "clear", "a model"]) == 0
    assert [file.model for file in store.files()] == ["someone/else"]
    assert main(["cache", "clear", "a model"]) == 1 and "holds nothing of a model" in capsys.readouterr().err
    assert main(["cache", "clear"]) == 0 and not store.files()


def test_a_log_shows_slow_work_and_compiling_but_nothing_else(small_folder, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "cgen.progress")
    start(small_folder)  # this one may compile
    caplog.clear()
    start(small_folder)
    assert not caplog.messages
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    with progress.Progress(total=4, desc="Loading") as bar, progress.announcing_compiles():
        bar.update(3)
        bar.refresh()
        assert [numba.njit(lambda: 1)() for _ in range(2)] == [1, 1]
    assert caplog.messages[-2].startswith("Loading:  75% 3/4") and caplog.messages[-1] == progress.COMPILING


def test_quick_work_draws_no_bar(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_is_terminal", lambda: True)
    monkeypatch.setattr(progress, "BAR_SECONDS", 600)
    with progress.Progress(total=0) as bar:
        bar.refresh()  # as the hub's client does
    assert not capsys.readouterr().err.strip()


def test_two_engines_share_their_weights_and_run_side_by_side(small_folder):
    def said(engine):
        return [repr(engine.generate(f"Question {number}", **OPTIONS).logprobs) for number in range(8)]

    with cgen.Engine(small_folder) as first, cgen.Engine(small_folder) as second, ThreadPoolExecutor(2) as threads:
        assert list(threads.map(said, [first, second])) == [said(first)] * 2
        (file,) = (file for file in store.files() if file.kind == "weights")
        if sys.platform == "linux":
            assert Path("/proc/self/maps").read_text().count(f"{file.path}\n") == 2
