import json
import shutil

import pytest
import torch
from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import families
from bench.gpu.random_llama import tokenizer
from cgen.checkpoint.files import Checkpoint
from cgen.checkpoint.weights import Weights
from cgen.errors import ModelError
from cgen.model import memory
from cgen.model.hf.assemble import FINISH_ON_LOAD, assemble
from cgen.model.hf.experts import Experts
from cgen.model.hf.linear import Linear, PackedWeight
from cgen.model.hf.skeleton import skeleton
from cgen.quantize import quantize
from cgen_kernels import backend
from tiny import edited

CPU = torch.device("cpu")
TOKENS = torch.randint(299, (1, 3 * families.WINDOW), generator=torch.Generator().manual_seed(0))
MIXTURES = ("qwen3_moe", "llama4_text", "gpt_oss", "granitemoehybrid")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root, words = tmp_path_factory.mktemp("families"), tokenizer(300)

    def folder(name, dtype=torch.float32):
        path = root / f"{name} {dtype}"
        return path if path.exists() else families.save(path, name, words, dtype)

    return folder


def load(folder, fp8=True):
    return assemble(Weights(Checkpoint(str(folder)), backend.for_device(CPU), CPU, fp8))


def with_tensors(source, folder, edit):
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def rounded(x):
    """Each row as compressed-tensors rounds it to FP8."""
    arguments = preset_name_to_scheme("FP8_DYNAMIC", ["Linear"]).input_activations
    return fake_quantize(x[None], *compute_dynamic_scales_and_zp(x[None], arguments, None), arguments)[0]


def error(found, expected):
    return (found - expected).norm() / expected.norm()


def text_side(reference, name):
    inner = getattr(reference, "language_model", reference)
    base = getattr(inner, "model", None)
    if hasattr(base, "language_model") and name != "lm_head":
        return base.language_model.get_submodule(name.removeprefix("model."))
    return inner.get_submodule(name)


@pytest.mark.parametrize("name", families.FAMILIES)
def test_fp32_logits_equal_those_of_transformers(saved, name):
    expected = families.reference(saved(name))(TOKENS).logits
    torch.testing.assert_close(load(saved(name), fp8=False)(TOKENS).logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", families.FAMILIES)
def test_each_linear_and_expert_agrees_with_compressed_tensors(saved, name):
    model, reference = load(saved(name)), families.reference(saved(name))
    pairs = []
    for path, module in model.named_modules():
        if isinstance(module, Linear) and path != "lm_head":
            stock = text_side(reference, path)
            pairs.append((module.matrix, stock.weight.T if name == "gpt2" else stock.weight, stock.bias))
        elif isinstance(module, Experts):
            stock = text_side(reference, path)
            for index, ((expand,), project) in enumerate(module.experts):
                for matrix, field in ((expand, "gate_up_proj"), (project, "down_proj")):
                    weight, biases = getattr(stock, field)[index], getattr(stock, f"{field}_bias", None)
                    weight = weight.T if getattr(stock, "is_transposed", True) else weight
                    pairs.append((matrix, weight, None if biases is None else biases[index]))
    torch.manual_seed(0)
    for matrix, weight, bias in pairs:
        x = torch.randn(8, matrix.num_inputs)
        expected = torch.nn.functional.linear(rounded(x), rounded(weight), bias)
        if matrix.gated:
            gate, up = expected.chunk(2, dim=1)
            expected = torch.nn.functional.silu(gate) * up
        assert error(backend.for_device(CPU).linear(x, matrix), expected) < 1e-3
    assert model.lm_head.matrix.scale is None
    left = [key for key, tensor in model.state_dict().items() if tensor.ndim > 1]
    assert len(pairs) >= 8
    assert all("conv" in key or "A_log" in key for key in left)


@pytest.mark.parametrize("name", families.FAMILIES)
def test_a_quantized_folder_loads_alike_in_cgen_and_in_transformers(saved, tmp_path, name):
    source = saved(name, torch.bfloat16)
    folder = quantize(source, tmp_path / "fp8")
    assert torch.equal(load(folder)(TOKENS).logits, load(source)(TOKENS).logits)

    stock, report = families.reference(folder, with_report=True, dtype=torch.bfloat16)
    assert not any(report.values())
    assert stock(TOKENS).logits.isfinite().all()  # the first pass decompresses the weights
    found = {key: tensor.float() for key, tensor in stock.state_dict().items()}
    for key, expected in families.reference(source).state_dict().items():
        if "llama4" in name and ".experts." in key:  # transformers holds these as a layer for each expert
            prefix, _, field = key.rpartition(".")
            parts = ("gate", "up") if field == "gate_up_proj" else ("down",)
            experts = [torch.cat([found[f"{prefix}.{e}.{part}_proj.weight"] for part in parts]).T for e in range(4)]
            found[key] = torch.stack(experts)
        assert (found[key] - expected).norm() <= 0.04 * expected.norm(), key

    stays_float = getattr(AutoConfig.from_pretrained(folder), FINISH_ON_LOAD, False)
    assert stays_float == (name in ("gpt2", "gpt_oss", "granitemoehybrid"))
    experts = [stored for key, stored in Checkpoint(str(folder)).tensors.items() if ".experts." in key]
    assert stays_float or all(stored.is_fp8 or stored.shape[1] == 1 for stored in experts)


def test_experts_stored_in_one_tensor_are_written_one_by_one(saved, tmp_path):
    def stack(tensors):
        tensors.clear()
        tensors |= families.reference(saved("qwen3_5_moe_text")).state_dict()

    source = with_tensors(saved("qwen3_5_moe_text"), tmp_path / "stacked", stack)
    folder = quantize(source, tmp_path / "fp8")
    assert Checkpoint(str(folder)).stored("model.layers.0.mlp.experts.3.up_proj.weight").is_fp8
    expected = load(saved("qwen3_5_moe_text"))(TOKENS).logits
    assert all(torch.equal(load(each)(TOKENS).logits, expected) for each in (source, folder))


@pytest.mark.parametrize("suffix", ["", ".weight"])
def test_fp8_experts_stored_in_one_tensor_load(saved, tmp_path, suffix):
    def stack(tensors):
        for prefix in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
            for field, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
                for ending in ("", "_scale"):
                    names = [[f"{prefix}.{e}.{part}_proj.weight{ending}" for part in parts] for e in range(4)]
                    experts = [torch.cat([tensors.pop(name) for name in expert]) for expert in names]
                    tensors[f"{prefix}.{field}{suffix}{ending}"] = torch.stack(experts)

    folder = quantize(saved("qwen3_moe"), tmp_path / "fp8")
    stacked = with_tensors(folder, tmp_path / "stacked", stack)
    assert torch.equal(load(stacked)(TOKENS).logits, load(folder)(TOKENS).logits)


@pytest.mark.parametrize("name", MIXTURES)
def test_a_pass_reads_only_the_experts_that_it_uses(saved, monkeypatch, name):
    model, kernels, read = load(saved(name)), backend.for_device(CPU), []
    linear = kernels.linear
    monkeypatch.setattr(kernels, "linear", lambda x, matrix: read.append(id(matrix)) or linear(x, matrix))
    model(TOKENS[:, :1])
    layers = [module.experts for module in model.modules() if isinstance(module, Experts)]
    for experts in layers:
        counts = sorted((read.count(id(expand)), read.count(id(project))) for (expand,), project in experts)
        assert counts == [(0, 0), (0, 0), (1, 1), (1, 1)]
    assert len(layers) == 2


@pytest.mark.parametrize("name", MIXTURES)
def test_a_rows_experts_do_not_depend_on_its_batch(saved, name):
    layer = next(module for module in load(saved(name)).modules() if isinstance(getattr(module, "experts", 0), Experts))

    def run(x):
        result = layer(x[None])
        return (result[0] if isinstance(result, tuple) else result).view_as(x)

    x = torch.randn(37, 64, generator=torch.Generator().manual_seed(0))
    assert torch.equal(run(x), torch.cat([run(row) for row in x.split(1)]))


def test_a_parent_that_reads_a_weight_gets_its_numbers(saved):
    layer = load(saved("glm4_moe")).model.layers[0].self_attn.q_proj
    stock = families.reference(saved("glm4_moe")).model.layers[0].self_attn.q_proj
    assert isinstance(layer.weight, PackedWeight)
    assert error(layer.weight.T * 1, rounded(stock.weight).T) < 1e-4  # as integers, the smallest are rounded
    assert torch.equal(layer.bias, stock.bias)
    with pytest.raises(ModelError, match="changes its weights"):
        layer.weight.div_(2)


def test_a_tied_head_shares_the_embeddings_memory(saved):
    model = load(saved("gemma3", torch.bfloat16))
    assert model.lm_head.matrix.data is model.get_input_embeddings().weight.matrix.data
    assert model.lm_head.matrix.data.itemsize == 2


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3", "gemma3", "gpt2"])
def test_the_size_is_known_without_the_weights(saved, tmp_path, name):
    folder = shutil.copytree(saved(name, torch.bfloat16), tmp_path / name, ignore=shutil.ignore_patterns("*tensors"))
    tensors = Checkpoint(str(saved(name, torch.bfloat16))).tensors
    text = {key: stored for key, stored in tensors.items() if "vision" not in key and "projector" not in key}
    tables = sum(stored.size for key, stored in text.items() if stored.shape[0] in (300, 2048))
    expected = sum(stored.size for stored in text.values()) + tables
    assert memory.weight_bytes(Checkpoint(str(folder)), is_fp8=True) == pytest.approx(expected, rel=0.05)


EXPERT = "model.layers.1.block_sparse_moe.experts"


@pytest.mark.parametrize(
    ("name", "key", "tensor", "cause"),
    [
        ("mixtral", f"{EXPERT}.2.w3.weight", None, f"{EXPERT}.2.w3.weight is missing"),
        ("mixtral", f"{EXPERT}.2.w2.weight", torch.ones(64, 95), r"w2.weight has shape \[64, 95\]"),
        ("mixtral", f"{EXPERT}.4.w2.weight", torch.ones(64, 96), "4.w2.weight has no place"),
        ("mixtral", f"{EXPERT}.0.w2.weight_scale", torch.ones(64, 1), "weight_scale has no place"),
        ("gemma3", "language_model.model.norm.weight", None, "model.norm.weight is missing"),
        ("gemma3", "language_model.model.layers.0.mlp.up_proj.bias", torch.ones(96), "up_proj.bias has no place"),
        ("gpt_oss", "model.layers.0.self_attn.sinks", torch.ones(5), r"sinks has shape \[5\]"),
        ("gpt_oss", "model.norm.weight", torch.ones(64, dtype=torch.int8), "norm.weight is torch.int8"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused(saved, tmp_path, name, key, tensor, cause):
    folder = with_tensors(
        saved(name),
        tmp_path / name,
        lambda tensors: tensors.pop(key) if tensor is None else tensors.update({key: tensor}),
    )
    with pytest.raises(ModelError, match=cause):
        load(folder)


def test_layers_that_predict_further_tokens_are_skipped(saved, tmp_path):
    extra = {"model.layers.2.eh_proj.weight": torch.ones(64, 128)}  # by default the config declares one
    folder = with_tensors(saved("deepseek_v3"), tmp_path / "more", lambda tensors: tensors.update(extra))
    assert torch.equal(load(folder)(TOKENS).logits, load(saved("deepseek_v3"))(TOKENS).logits)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "t5"}, "needs an encoder"),
        ({"model_type": "vit"}, "no causal language model"),
        ({"model_type": "bert"}, "both directions"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "both directions"),
    ],
)
def test_a_model_that_is_not_causal_is_refused(tmp_path, settings, cause):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ModelError, match=f"{settings['model_type']}.*{cause}"):
        skeleton(Checkpoint(str(tmp_path)))


def test_a_multimodal_checkpoint_gives_its_text_settings(saved, tmp_path):
    folder = edited(saved("gemma3", torch.bfloat16), tmp_path / "m", lambda config: config.update(eos_token_id=[7, 9]))
    checkpoint = Checkpoint(str(folder))
    assert (checkpoint.max_context, checkpoint.config.dtype) == (2048, torch.bfloat16)
    assert checkpoint.stop_ids(checkpoint.load_tokenizer(), []) >= {7, 9, 299}


def test_a_tokenizer_may_have_a_special_token_that_the_model_lacks(saved, tmp_path):
    folder, words = shutil.copytree(saved("gemma3_text"), tmp_path / "m"), tokenizer(300)
    words.add_tokens(["<image>"], special_tokens=True)
    words.save_pretrained(folder)
    checkpoint = Checkpoint(str(folder))
    assert checkpoint.stop_ids(checkpoint.load_tokenizer(), ["<image>"]) == {299}
    words.chat_template = "<image>"
    words.save_pretrained(folder)
    with pytest.raises(ModelError, match="301 tokens and the model 300"):
        checkpoint.load_tokenizer()
