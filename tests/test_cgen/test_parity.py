"""cgen's arithmetic against transformers with compressed-tensors."""

import contextlib
from pydoc_data.topics import topics
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

import cgen
import tiny
from cgen.limits import Limits
from cgen.model import Checkpoint, load_runner
from cgen.model.weights import Weights
from cgen.quantize import quantize
from cgen_kernels import cpu, ops

LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
FAMILIES = {
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "shard_size": "5MB"}),
    "biased_and_ragged": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "hidden_size": 40, "intermediate_size": 50},
    ),
    "qwen2": (
        "qwen2",
        {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": YARN}),
    "mistral": ("mistral", {"sliding_window": 20}),
}


def load(folder, quantize=True):
    return load_runner(Checkpoint(str(folder)), "cpu", quantize, Limits(max_context=1024))


@pytest.fixture(scope="module")
def fp8_folder(tmp_path_factory):
    return quantize(tiny.SMALL, tmp_path_factory.mktemp("parity") / "fp8")


@pytest.fixture(scope="module")
def reference(fp8_folder):
    return AutoModelForCausalLM.from_pretrained(fp8_folder, dtype=torch.float32).requires_grad_(False)


@pytest.fixture(scope="module")
def prose(smollm2_tokenizer):
    """4 x 128 tokens of English, from Python's own manual."""
    texts = [" ".join(topics[name].split()) for name in ("objects", "naming", "exceptions", "import")]
    return torch.tensor([smollm2_tokenizer.encode(text)[:128] for text in texts])


def compare(runner, reference, prose):
    """Mean KL in nats, and the share of equal top tokens."""
    ours = torch.stack([tiny.logits(runner, row.tolist()) for row in prose]).double().log_softmax(-1)
    theirs = reference(prose).logits.double().log_softmax(-1)
    divergence = float((theirs.exp() * (theirs - ours)).sum(-1).mean())
    agreement = float((ours.argmax(-1) == theirs.argmax(-1)).float().mean())
    print(f"KL {divergence:.2g}, top-1 {agreement:.1%}")
    return divergence, agreement


def test_each_linear_on_the_references_own_input(fp8_folder, reference, prose):
    weights, errors = Weights(Checkpoint(str(fp8_folder)), cpu, torch.device("cpu"), True), []
    with contextlib.ExitStack() as hooks:
        for name, module in reference.named_modules():
            if name.endswith("_proj"):
                matrix = weights.linear({name: module.out_features}, module.in_features)

                def record(_, inputs, output, matrix=matrix):
                    ours = cpu.linear(inputs[0].flatten(0, 1), matrix)
                    errors.append(float((ours - output.flatten(0, 1)).norm() / output.norm()))

                hooks.enter_context(module.register_forward_hook(record))
        reference(prose)
    print(f"worst of {len(errors)}: {max(errors):.2g}")
    assert len(errors) == 210
    assert max(errors) < 1e-3


def test_weight_only_logits(fp8_folder, reference, prose, monkeypatch):
    def pack_widened(weight, scale=None, bias=None, *, gated=False):
        return cpu.pack(weight.float() * (1 if scale is None else scale[:, None]), None, bias, gated=gated)

    monkeypatch.setattr(ops, "backend", lambda _: SimpleNamespace(**vars(cpu) | {"pack": pack_widened}))
    monkeypatch.setattr("cgen.model.memory.cache_dtype", lambda *_: torch.float32)
    reference(prose[:1, :1])  # the first pass decompresses the model, which would switch quantization back on
    for module in reference.modules():
        monkeypatch.setattr(module, "quantization_enabled", False, raising=False)
    assert compare(load(fp8_folder), reference, prose)[0] < 1e-6


def test_w8a8_logits(fp8_folder, reference, prose):
    divergence, agreement = compare(load(fp8_folder), reference, prose)
    assert divergence < 0.05
    assert agreement > 0.85


def test_quantizing_while_loading_gives_the_checkpoints_logits(tiny_folder, tiny_fp8):
    tokens = list(range(100, 150))
    assert torch.equal(tiny.logits(load(tiny_folder), tokens), tiny.logits(load(tiny_fp8), tokens))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_writes_transformers_greedy_tokens(family, tmp_path, smollm2_tokenizer):
    model_type, settings = FAMILIES[family]
    folder = tiny.save(tmp_path, smollm2_tokenizer, model_type, torch.float32, **settings)
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    messages = tiny.ask("One, two, three. " * 60)
    with cgen.Engine(folder, quantize=False) as engine:
        prompt = torch.tensor([engine.render(messages).token_ids])
        reply = engine.generate(messages, constrain=False, max_tokens=24)
    expected = model.generate(prompt, max_new_tokens=24, do_sample=False)[0, prompt.shape[1] :]
    assert [token.id for token in reply.tokens] == expected.tolist()
    torch.testing.assert_close(
        tiny.logits(load(folder, False), prompt[0].tolist()), model(prompt).logits[0], atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_runs_unquantized(dtype, tmp_path, smollm2_tokenizer):
    folder, tokens = tiny.save(tmp_path, smollm2_tokenizer, dtype=dtype), torch.arange(100, 164)[None]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    assert compare(load(folder, False), model, tokens)[0] < 1e-3
