"""The whole loop on the Triton kernels and the padded step: on the GPU if there is one, or else in the interpreter."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from triton_device import DEVICE, ON_GPU, needs_gpu

# isort: split
import triton
from triton.runtime.interpreter import InterpretedFunction

import cgen
import cgen.model.hf.experts
import families
import tiny
from bench.gpu import random_llama
from bench.gpu.__main__ import main
from cgen.checkpoint import Checkpoint
from cgen.core.batch import Batch
from cgen.core.limits import Limits
from cgen.model.fused.graphs import PaddedRunner
from cgen.model.fused.runner import FusedRunner
from cgen.model.load import load_runner, padded_runner
from cgen.model.packed.runner import PackedRunner
from cgen_kernels import backend, cuda, reference
from cgen_kernels.cuda import check, matmul
from cgen_kernels.cuda.graphs import Graphs, own_warnings

TOOL = tiny.tool("f", a={"type": "boolean"}, n={"enum": [*range(1, 10)]})  # no call of it needs a second attempt
# It teaches the dialect in a few tokens; the interpreter would be slow to read cgen's own tool prompt.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{{ tool.function.description }}{% endfor %}"
    "{% for message in messages %}"
    "{{ message.content or '' }}{% for call in message.tool_calls or [] %}"
    '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}'
    "{% endfor %}{% endfor %}"
)
REQUEST = {"messages": tiny.ask("Go"), "tools": [TOOL], "tool_choice": "f", "temperature": 0.6, "top_p": 0.9}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    folder = tiny.save(tmp_path_factory.mktemp("tiny"), random_llama.tokenizer(300), num_hidden_layers=1, **sizes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "for_device", lambda device: cuda)
        if not ON_GPU:  # the interpreter takes a row at a time
            patch.setattr(check, "ROW_COUNTS", [2])
        options = {"dialect": "llama3_json", "chat_template": TEMPLATE, "max_batch": 2, "max_context": 256}
        yield lambda: cgen.Engine(folder, device=DEVICE.type, **options)


@pytest.fixture(scope="module")
def model():
    """A decoder, and a function that makes a cache for it."""
    torch.manual_seed(0)
    config = random_llama.config("8b" if ON_GPU else "tiny")
    decoder = random_llama.decoder(config, DEVICE)
    return decoder, lambda: random_llama.cache(decoder, 40)


def batch(*spans):
    """The positions `range(*span)` of each sequence, all with logits. The first sequence starts in block 0."""
    positions = np.concatenate([np.arange(*span, dtype=np.int32) for span in spans])
    starts = np.cumsum([0, *(end - start for start, end in spans)], dtype=np.int32)
    tables = np.arange(20 * len(spans), dtype=np.int32).reshape(-1, 20)[:, : max(end for _, end in spans) // 32 + 1]
    return Batch(positions % 100, positions, starts, tables[None].copy(), np.arange(len(positions), dtype=np.int32))


def test_a_tiny_model_gives_valid_calls_and_the_same_in_a_batch(load):
    requests = [REQUEST | {"seed": 1}, REQUEST | {"seed": 2, "frequency_penalty": 0.5, "logprobs": True}]
    with load() as engine:
        alone = engine.generate(**requests[0], logprobs=True)
        replies = engine.batch(requests)
    for reply in replies:
        assert reply.finish_reason == "tool_calls"
        tiny.assert_valid(reply, [TOOL])
    assert replies[0].text == alone.text
    assert all(-20 < entry.logprob <= 0 for entry in alone.logprobs + replies[1].logprobs)


def test_a_mixture_replays_its_passes_with_the_logits_of_plain_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "for_device", lambda device: cuda)
    if not ON_GPU:
        monkeypatch.setattr(check, "ROW_COUNTS", [2])
        monkeypatch.setattr(cgen.model.load, "_warm_up", lambda *arguments: None)
    folder = families.save(tmp_path, "qwen3_moe", random_llama.tokenizer(300), torch.bfloat16)
    runner = load_runner(Checkpoint(str(folder)), DEVICE.type, True, Limits(max_batch=2, max_context=640))
    assert {size.num_rows for size in runner._replays.sizes} == {1, 16, 32, 64}
    for spans in [[(0, 3), (0, 2)], [(3, 4)]]:
        replayed = runner.logits(batch(*spans), None).clone()
        with monkeypatch.context() as patch:
            patch.setattr(cgen.model.hf.experts, "MAX_SINGLE_CHOICES", 0)
            torch.testing.assert_close(replayed, PackedRunner.logits(runner, batch(*spans), None))


def test_a_hybrid_gives_the_logits_of_the_reference_in_padded_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "ROW_COUNTS", [2])
    monkeypatch.setattr(cgen.model.load, "_warm_up", lambda *arguments: None)
    sizes = {"intermediate_size": 32, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    folder, results = families.save(tmp_path, "qwen3_5_text", random_llama.tokenizer(300), torch.float32, **sizes), []
    for kernels in (cuda, reference):
        monkeypatch.setattr(backend, "for_device", lambda device, kernels=kernels: kernels)
        runner = load_runner(Checkpoint(str(folder)), DEVICE.type, False, Limits(max_batch=3, max_context=640))
        for step in (batch((0, 3), (0, 2)), batch((3, 4))):
            outcomes = runner.choose(runner.read(step), [None] * len(step.tokens), [tiny.GREEDY] * len(step.tokens))
            results.append(np.array([each.logits for each in outcomes]))
    np.testing.assert_allclose(np.vstack(results[:2]), np.vstack(results[2:]), atol=1e-3)


@needs_gpu
def test_code_that_waits_for_the_card_is_not_captured():
    graphs, x = Graphs(DEVICE), torch.ones(4, device=DEVICE)
    assert graphs.can_capture(x.sum)
    assert not any(map(graphs.can_capture, [x.tolist, x.nonzero, lambda: x.new_tensor([1]), lambda: bool(x[0])]))


def test_padding_changes_neither_the_logits_nor_the_cache(model):
    decoder, new_cache = model
    caches = new_cache(), new_cache()
    plain, padded = FusedRunner(decoder, cuda, caches[0]), PaddedRunner(decoder, cuda, caches[1], 2, 640)
    long = [[(0, 300)], [(300, 400)], [(400, 401), (0, 20)]] if ON_GPU else []
    for spans in [[(0, 3), (0, 2)], [(3, 4)], *long]:
        step = batch(*spans)
        choices = [None] * len(step.tokens), [tiny.GREEDY] * len(step.tokens)
        expected, actual = (runner.choose(runner.read(step), *choices) for runner in (plain, padded))
        assert np.array_equal([each.logits for each in actual], [each.logits for each in expected])
        assert [each.token for each in actual] == [each.logits.argmax() for each in expected]
        best = torch.tensor(np.array([each.logits for each in expected])).softmax(1).amax(1)
        assert [each.probability for each in actual] == pytest.approx(best.tolist(), rel=1e-4)
        assert torch.equal(*(cache.pages for cache in caches))


@pytest.mark.skipif(ON_GPU, reason="a capture fails by itself if the host waits")
def test_the_captured_step_reads_no_value_and_launches_every_kernel_variant(monkeypatch):
    """Tensors on the meta device have no values, so any look at one raises. The launches are only listed."""
    meta, config, variants = torch.device("meta"), random_llama.config("8b"), set()
    config.num_hidden_layers = 1

    def launch(kernel, *arguments, **options):
        constants = tuple((name, value) for name, value in options.items() if name.isupper())
        variants.add((kernel.__name__, constants, tuple(argument is None for argument in arguments)))

    monkeypatch.setattr(InterpretedFunction, "run", launch)
    monkeypatch.setattr(Graphs, "capture", lambda graphs, function: (function(), function)[1])
    decoder = random_llama.decoder(config, meta)
    runner = PaddedRunner(decoder, cuda, random_llama.cache(decoder, 40), 2, 640)
    at_load = set(variants)
    assert {"_matmul_kernel", "_attention_kernel", "_merge_kernel", "_sample_kernel"} <= {each[0] for each in at_load}
    for spans in [[(0, 600)], [(0, 100), (300, 301)], [(0, 1)] * 3, [(300, 302)] * 20]:  # none fits a graph
        runner.read(batch(*spans))
    assert variants == at_load


@needs_gpu
def test_requests_compile_nothing_and_reading_does_not_wait(model, monkeypatch):
    decoder, new_cache = model
    runner = padded_runner(decoder, cuda, new_cache(), 2, 640)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    for spans in [[(0, 1)], [(0, 500), (0, 3)], [(500, 505), (3, 4)]]:
        torch.cuda.set_sync_debug_mode("error")
        try:
            hidden = runner.read(batch(*spans))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert runner.choose(hidden[:1], [None], [tiny.GREEDY])[0].token >= 0
    assert not compiled


@needs_gpu
def test_an_engine_loads_while_another_generates(load):
    with load() as first, ThreadPoolExecutor() as pool:
        running = pool.submit(first.batch, [REQUEST | {"seed": 1}] * 200)
        with load() as second:
            assert {reply.text for reply in running.result()} == {second.generate(**REQUEST, seed=1).text}


def test_wrong_kernels_stop_the_load(load, monkeypatch):
    monkeypatch.setattr(matmul, "linear", lambda *arguments, **options: 1.1 * cuda.linear(*arguments, **options))
    with pytest.raises(cgen.ModelError, match=r"self-check.*a linear layer on 2 rows is 10.0% from"):
        load()


def test_waits_are_heard_from_the_capturing_thread_alone():
    with own_warnings("waits") as caught, ThreadPoolExecutor(1) as other:
        other.submit(warnings.warn, "waits elsewhere").result()
        for message in ("waits here", "something else"):
            warnings.warn(message, stacklevel=1)
    assert [str(each.message) for each in caught] == ["waits here"]


def test_running_out_of_memory_in_a_pass_is_explained(model, monkeypatch):
    decoder, new_cache = model
    runner = PaddedRunner(decoder, cuda, new_cache(), 1, 32)
    monkeypatch.setattr(cuda, "embed", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(cgen.ModelError, match=r"out of memory.*kv_memory"):
        runner.read(batch((0, 300)))


@pytest.mark.skipif(ON_GPU, reason="make gpu-bench runs it at full size")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="on a CPU, older torch._scaled_mm takes no scale per row")
def test_the_benchmark_runs_at_a_tiny_size(tmp_path):
    with pytest.raises(SystemExit):
        main(["--shape", "tiny"])  # it must not pass for a real result
    main(["--shape", "tiny", "--out", str(tmp_path / "gpu.json")])
    results = json.loads((tmp_path / "gpu.json").read_text())
    assert results["device"] and 0 < results["bandwidth_share"] < 1
    speeds = {name: value for name, value in results.items() if name.endswith("tokens_per_second")}
    assert len(speeds) == 4 and all(isinstance(speed, float) and speed > 0 for speed in speeds.values()), speeds
    assert [row["error"] < 1e-3 for row in results["matmuls"]] == [True] * 4
