"""cgen's arithmetic against transformers with compressed-tensors."""

import contextlib
from pydoc_data.topics import topics
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

import cgen
import tiny
import variants
from bench.gpu.random_llama import tokenizer
from cgen.checkpoint import Checkpoint
from cgen.checkpoint.weights import Weights
from cgen.core.limits import Limits
from cgen.model import load_runner
from cgen.quantize import quantize
from cgen_kernels import backend, cpu
from cgen_kernels.types import FP8
from variants import group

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
BLOCK_SPELLING = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
DOWN = "model.layers.1.mlp.down_proj"
# compressed-tensors needs whole groups of inputs, which in SmolLM2 only the down projections have.
MIXED = group("FP8"), group("FP8_DYNAMIC", "re:.*(gate|up)_proj", DOWN), group("FP8_BLOCK", "re:.*down_proj")
SPLIT = group("FP8", weights="FP8_DYNAMIC"), group("FP8_BLOCK", "re:.*(k|up)_proj")
# For a small random model: the groups, the ignore list, and how to respell the result as `quant_method: "fp8"`.
VARIANTS = {
    "static": ([group("FP8")], [], None),
    "static_as_fp8": ([group("FP8")], [], {"activation_scheme": "static", "weight_block_size": None}),
    "tensor_dynamic_as_fp8": ([group("FP8_DYNAMIC", weights="FP8")], [], {"weight_scale": "weight_scale"}),
    "blocks": ([group("FP8_BLOCK")], [], None),
    "blocks_as_fp8": ([group("FP8_BLOCK")], [DOWN], BLOCK_SPELLING | {"modules_to_not_convert": [DOWN, "lm_head"]}),
    "split_stacks": (SPLIT, ["re:.*0.self_attn.v_proj"], None),
}


def load(folder, quantize=True):
    return load_runner(Checkpoint(str(folder)), "cpu", quantize, Limits(max_context=1024))


@pytest.fixture(scope="module")
def prose(smollm2_tokenizer):
    """4 x 128 tokens of English, from Python's own manual."""
    texts = [" ".join(topics[name].split()) for name in ("objects", "naming", "exceptions", "import")]
    return torch.tensor([smollm2_tokenizer.encode(text)[:128] for text in texts])


@pytest.fixture(scope="module")
def random_folder(tmp_path_factory):
    """Its keys and values are 192 wide, so they end in half a block."""
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 6, "num_key_value_heads": 3}
    sizes |= {"head_dim": 64, "vocab_size": 512, "initializer_range": 0.04}
    return tiny.save(tmp_path_factory.mktemp("random"), tokenizer(300), "qwen3", **sizes)


@pytest.fixture(scope="module", params=["smollm2_dynamic", "smollm2_mixed", *VARIANTS])
def case(request, tmp_path_factory, random_folder, prose):
    """A checkpoint, its numbers in transformers with compressed-tensors, and tokens to compare them on."""
    place, spelling = tmp_path_factory.mktemp("parity"), None
    if request.param == "smollm2_dynamic":
        folder = quantize(tiny.SMALL, place / "fp8")
    elif request.param == "smollm2_mixed":
        folder = variants.write(tiny.SMALL, place / "fp8", prose[:1], *MIXED, ignore=["re:.*layers.2.self_attn"])
    else:
        (groups, ignore, spelling), prose = VARIANTS[request.param], prose % 512
        folder = variants.write(random_folder, place / "fp8", prose[:1], *groups, ignore=ignore)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    return variants.respelled(folder, place / "other", **spelling) if spelling else folder, reference, prose


def compare(runner, reference, prose):
    """Mean KL in nats, and the share of equal top tokens."""
    ours = torch.stack([tiny.logits(runner, row.tolist()) for row in prose]).double().log_softmax(-1)
    theirs = reference(prose).logits.double().log_softmax(-1)
    divergence = float((theirs.exp() * (theirs - ours)).sum(-1).mean())
    agreement = float((ours.argmax(-1) == theirs.argmax(-1)).float().mean())
    print(f"KL {divergence:.2g}, top-1 {agreement:.1%}")
    return divergence, agreement


def test_each_linear_on_the_references_own_input(case):
    folder, reference, prose = case
    weights, errors = Weights(Checkpoint(str(folder)), cpu, torch.device("cpu"), True), []
    with contextlib.ExitStack() as hooks:
        for name, module in reference.named_modules():
            if hasattr(module, "weight_scale"):
                matrix = weights.linear({name: module.out_features}, module.in_features)

                def record(_, inputs, output, matrix=matrix):
                    ours = cpu.linear(inputs[0].flatten(0, 1), matrix)
                    errors.append(float((ours - output.flatten(0, 1)).norm() / output.norm()))

                hooks.enter_context(module.register_forward_hook(record))
        reference(prose, logits_to_keep=1)
    print(f"worst of {len(errors)}: {max(errors):.2g}")
    assert len(errors) == sum(stored.is_fp8 for stored in weights.checkpoint.tensors.values())
    assert max(errors) < 1e-3


def test_weight_only_logits(case, monkeypatch):
    def pack_widened(weight, scale=None, bias=None, *, gated=False, input_scale=None):
        if weight.dtype == FP8:
            scale = scale[:, None] if scale.ndim == 1 else scale.repeat_interleave(128, dim=1)[:, : weight.shape[1]]
            weight = weight.float() * scale
        return cpu.pack(weight.float(), None, bias, gated=gated)

    folder, reference, prose = case
    monkeypatch.setattr(backend, "for_device", lambda _: SimpleNamespace(**vars(cpu) | {"pack": pack_widened}))
    monkeypatch.setattr("cgen.model.memory.cache_dtype", lambda *_: torch.float32)
    reference(prose[:1, :1])  # the first pass decompresses the model, which would switch quantization back on
    for module in reference.modules():
        monkeypatch.setattr(module, "quantization_enabled", False, raising=False)
    assert compare(load(folder), reference, prose)[0] < 1e-6


def test_w8a8_logits(case):
    folder, reference, prose = case
    divergence, agreement = compare(load(folder), reference, prose)
    assert divergence < 0.05
    assert agreement > 0.85


def test_quantizing_while_loading_gives_the_checkpoints_logits(tiny_folder, tiny_fp8):
    tokens = list(range(100, 150))
    assert torch.equal(tiny.logits(load(tiny_folder), tokens), tiny.logits(load(tiny_fp8), tokens))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_writes_transformers_greedy_tokens(family, tmp_path):
    model_type, settings = FAMILIES[family]
    folder = tiny.save(tmp_path, tokenizer(1000), model_type, torch.float32, **settings)
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    messages = tiny.ask("One, two, three. " * 24)
    with cgen.Engine(folder, quantize=False, dialect="hermes", chat_template="{{ messages[-1].content }}") as engine:
        prompt = torch.tensor([engine.render(messages).token_ids])
        reply = engine.generate(messages, constrain=False, max_tokens=24)
    expected = model.generate(prompt, max_new_tokens=24, do_sample=False)[0, prompt.shape[1] :]
    assert [token.id for token in reply.tokens] == expected.tolist()
    torch.testing.assert_close(
        tiny.logits(load(folder, False), prompt[0].tolist()), model(prompt).logits[0], atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_runs_unquantized(dtype, tmp_path):
    folder, tokens = tiny.save(tmp_path, tokenizer(1000), dtype=dtype), torch.arange(100, 164)[None]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    assert compare(load(folder, False), model, tokens)[0] < 1e-3
