"""Where a model goes, and which threads load it."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numba
import pytest
import torch

import cgen
import families
from bench.gpu.random_llama import tokenizer
from cgen.checkpoint import Checkpoint, weights
from cgen.core.limits import Limits
from cgen.model import load_runner
from cgen.model.budget import place
from cgen.model.select import trial
from cgen_kernels import cpu


@pytest.fixture
def card(monkeypatch):
    """What torch and triton say about a card that would do."""
    triton = pytest.importorskip("triton")
    card = SimpleNamespace(capability=90, free=2**36, target=lambda: "cuda")
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_name": "Tesla T4"}
    for name, answer in (answers | {"memory_reserved": 0, "memory_allocated": 0}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (card.free, 2**36))
    monkeypatch.setattr("cgen_kernels.cuda.card.capability", lambda device: card.capability)
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=lambda: card.target()))
    monkeypatch.setattr(triton.runtime, "driver", driver)
    return card


def no_compiler():
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"capability": 75}, "Tesla T4 is too old"),
        ({"free": 2**30 + 1000}, "too little memory on cuda:0"),
        ({"target": no_compiler}, "triton cannot start .Failed to find C compiler"),
        ({}, "needs triton"),
    ],
)
def test_auto_takes_the_cpu_when_the_card_will_not_do(fault, cause, card, tiny_folder, monkeypatch, caplog):
    assert place(Checkpoint(str(tiny_folder)), "auto", True, Limits()).device.type == "cuda"
    vars(card).update(fault)
    if not fault:
        monkeypatch.delattr("cgen_kernels.cuda")
        monkeypatch.setitem(sys.modules, "cgen_kernels.cuda", None)
    with pytest.raises(cgen.ModelError, match=cause) as refusal:
        load_runner(Checkpoint(str(tiny_folder)), "cuda", True, Limits())
    assert place(Checkpoint(str(tiny_folder)), "auto", True, Limits()).device.type == "cpu"
    assert f"Using the CPU: {refusal.value}" in caplog.text


def test_loading_keeps_to_its_threads_and_leaves_the_application_s(tmp_path, monkeypatch):
    seen, quantizers = set(), set()

    def watch(owner, name):
        def watched(*arguments, original=getattr(owner, name), **options):  # noqa: B008
            seen.add((name, torch.get_num_threads(), numba.get_num_threads()))
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, watched)

    def amax(tensor, *arguments, **options):
        quantizers.add((threading.get_ident(), torch.get_num_threads()))
        return torch.amax(tensor, *arguments, **options)

    def counts():
        with ThreadPoolExecutor(1) as new:
            return torch.get_num_threads(), new.submit(torch.get_num_threads).result()

    folder, before = families.save(tmp_path, "gemma4_text", tokenizer(300)), counts()
    for owner, name in [(weights, "quantize_weight"), (cpu, "pack"), (trial, "check_attention")]:
        watch(owner, name)
    monkeypatch.setattr(torch.Tensor, "amax", amax)
    load_runner(Checkpoint(str(folder)), "cpu", True, Limits(threads=1))
    assert seen == {(name, 1, 1) for name in ("quantize_weight", "pack", "check_attention")}
    assert [count for _, count in quantizers] == [1]
    assert counts() == before
