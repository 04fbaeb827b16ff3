"""The FP8 formats that people publish: what loads, and what is refused. test_parity.py has the gates."""

import contextlib
import json
import re

import pytest
import torch
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file
from transformers import LlamaConfig
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import cgen
import families
import tiny
import variants
from cgen.checkpoint import Checkpoint
from cgen.checkpoint.fp8 import FLOATS, Kind, describe, quantize_weight, stored_scheme
from cgen.checkpoint.weights import Weights
from cgen.core.limits import Limits
from cgen.model import load_runner
from cgen.model.hf.assemble import assemble
from cgen_kernels import cpu
from cgen_kernels.types import FP8

QUERY = "model.layers.0.self_attn.q_proj"
EXPERTS = "model.layers.0.mlp.experts"
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
ROUNDING = 3e-4  # where the kernels multiply integers, they round the smallest FP8 numbers


def compressed(preset, weights=(), inputs=(), **settings):
    group = variants.group(preset).model_dump(mode="json")
    group["weights"].update(weights)
    group["input_activations"] = group["input_activations"] and group["input_activations"] | dict(inputs)
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"g": group}} | settings


def declaring(settings, folder):
    """A checkpoint that has only its config."""
    LlamaConfig(quantization_config=settings).save_pretrained(folder)
    return Checkpoint(str(folder))


def weights_of(folder):
    return Weights(Checkpoint(str(folder)), cpu, torch.device("cpu"), True)


_TERSE = {key: {"num_bits": 8, "type": "float", "strategy": "tensor"} for key in ("weights", "input_activations")}
PUBLISHED = {
    "deepseek_v3_and_qwen3": (BLOCKS | {"fmt": "e4m3"}, "128 x 128"),
    "qwen3_5": (BLOCKS | {"weight_per_tensor": False, "act_per_tensor": False}, "128 x 128"),
    "minimax_m2": (BLOCKS | {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["gate", "lm_head"]}, "128 x 128"),
    "ministral_3": (STATIC | {"weight_block_size": None, "dequantize": False}, "per-tensor weights and static"),
    "deepseek_v3_2": (BLOCKS | {"fmt": "e4m3", "scale_fmt": "ue8m0"}, "128 x 128 .* with power-of-two"),
    "llama_405b": ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, "per-channel .* activations up to"),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "per-tensor weights and static"),
    "autofp8": (STATIC | {"ignored_layers": ["lm_head"], "kv_cache_scheme": "static"}, "per-tensor weights and static"),
    "early_compressed_tensors": (
        compressed("FP8", format="naive-quantized", config_groups={"g": _TERSE}, sparsity_config={"format": "dense"}),
        "per-tensor weights and static",
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_is_described(name, tmp_path):
    settings, words = PUBLISHED[name]
    assert re.fullmatch(f"{words} .*, as stored", describe(declaring(settings, tmp_path)))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "mxfp4"}, "quant_method is 'mxfp4'"),
        ({"quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4"}}, "quant_algo is 'NVFP4'"),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 0}, "activation_scale_ub is 0"),
        (BLOCKS | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (BLOCKS | {"scale_fmt": "e4m3"}, "scale_fmt is 'e4m3'"),
        (BLOCKS | {"expert_dtype": "fp4"}, "expert_dtype is 'fp4'"),
        (BLOCKS | {"weight_block_size": [1, 32]}, r"weight_block_size is \[1, 32\]"),
        (BLOCKS | {"activation_scheme": "static"}, "blocks with activation_scheme 'static'"),
        (BLOCKS | {"act_per_tensor": True}, "act_per_tensor"),
        (compressed("W8A8"), "type 'int'"),
        (compressed("NVFP4"), "num_bits 4"),
        (compressed("MXFP8"), "scale_dtype"),
        (compressed("FP8", format="dense"), "format is 'dense'"),
        (compressed("FP8", config_groups={}), "config_groups"),
        (compressed("FP8", inputs={"dynamic": True}), "input_activations with strategy 'tensor'"),
        (compressed("FP8", inputs={"symmetric": False}), "symmetric False"),
        (compressed("FP8_BLOCK", weights={"block_structure": [64, 64]}), r"block_structure \[64, 64\]"),
        (compressed("FP8_BLOCK", inputs={"group_size": 64}), "group_size 64"),
        (compressed("FP8_BLOCK", inputs={"strategy": "token"}), "strategy 'token'"),
    ],
)
def test_other_arithmetic_is_refused_by_name(settings, cause, tmp_path):
    with pytest.raises(cgen.ModelError, match=cause):
        stored_scheme(declaring(settings, tmp_path))


def test_of_all_the_library_s_presets_just_the_fp8_ones_are_read(tmp_path):
    read = {}
    for preset in PRESET_SCHEMES:
        settings = compressed("FP8", config_groups={"g": variants.group(preset).model_dump(mode="json")})
        with contextlib.suppress(cgen.ModelError):
            (read[preset],) = stored_scheme(declaring(settings, tmp_path))
    assert read == {"FP8": Kind("tensor", True), "FP8_DYNAMIC": Kind("channel"), "FP8_BLOCK": Kind("block")}


@pytest.mark.parametrize("dtype", FLOATS)
def test_weights_get_the_scales_and_codes_that_the_library_gives(dtype):
    weight, settings = (
        torch.randn(300, 200, generator=torch.manual_seed(0)).to(dtype),
        variants.group("FP8_DYNAMIC").weights,
    )
    expected, _ = calculate_qparams(*weight.aminmax(dim=1, keepdim=True), settings)
    codes, scales = quantize_weight(weight)
    assert torch.equal(scales, expected)
    assert torch.equal(codes.float(), quantize(weight.float(), expected.float(), None, settings, dtype=FP8).float())


def by_hand(source, folder, settings, layers=r"_proj\.weight$"):
    """FP8 from the format's definition, with scales that differ widely, so that a misplaced one shows."""

    def convert(tensors):
        for key in [key for key in tensors if re.search(layers, key)]:
            name, weight = key.removesuffix(".weight"), tensors[key].float()
            shape = [-(-size // 128) for size in weight.shape] if settings.get("weight_block_size") else []
            scale = tensors[f"{name}.weight_scale_inv"] = weight.abs().max() / 448 * (1 + 3 * torch.rand(shape))
            tensors[key] = (weight / spread(scale, weight)).to(FP8)
            if settings["activation_scheme"] == "static":
                tensors[f"{name}.activation_scale"] = 0.05 + torch.rand(()) / 10
        return tensors

    torch.manual_seed(0)
    return variants.rewritten(source, folder, convert, quantization_config=settings)


def spread(scale, weight):
    rows, columns = (torch.arange(size) // 128 for size in weight.shape)
    return scale[rows][:, columns] if scale.ndim else scale


def product(x, tensors, name):
    """A layer as compressed-tensors computes it: both sides rounded, widened again, and multiplied as floats."""
    weight, scale = tensors[f"{name}.weight"].float(), tensors.get(f"{name}.activation_scale")
    if scale is None:
        scale = torch.cat([part.abs().amax(1, True).expand_as(part) / 448 for part in x.split(128, 1)], 1)
    rounded = (x / scale).clamp(-448, 448).to(FP8).float() * scale
    return rounded @ (weight * spread(tensors[f"{name}.weight_scale_inv"], weight)).T


def error(result, expected):
    return float((result - expected).norm() / expected.norm())


@pytest.fixture(scope="module")
def mixture(tmp_path_factory, smollm2_tokenizer):
    """Its experts' matrices end in partial blocks both ways."""
    sizes = {"hidden_size": 160, "moe_intermediate_size": 200, "num_hidden_layers": 1, "initializer_range": 0.05}
    return families.save(tmp_path_factory.mktemp("mixture"), "qwen3_moe", smollm2_tokenizer, **sizes)


@pytest.mark.parametrize("settings", [BLOCKS, STATIC], ids=["blocks", "static"])
def test_experts_take_their_own_scales(settings, mixture, tmp_path):
    folder = by_hand(mixture, tmp_path / "fp8", settings)
    tensors, x = load_file(folder / "model.safetensors"), torch.randn(9, 160)
    experts = assemble(weights_of(folder)).get_submodule(EXPERTS)
    for index in range(4):
        gate, up = (product(x, tensors, f"{EXPERTS}.{index}.{part}_proj") for part in ("gate", "up"))
        # From the kernels' own results, since the least difference there could flip an FP8 rounding.
        first, *second = (cpu.linear(x, matrix) for matrix in experts.experts[index].expand)
        inner = torch.nn.functional.silu(first) * second[0] if second else first
        assert error(inner, torch.nn.functional.silu(gate) * up) < ROUNDING
        expected = product(inner, tensors, f"{EXPERTS}.{index}.down_proj")
        assert error(experts(x, torch.full((9, 1), index), torch.ones(9, 1)), expected) < 1e-3


@pytest.mark.parametrize("settings", [BLOCKS, STATIC], ids=["blocks", "static"])
def test_a_stack_of_experts_has_scales_for_each(settings, mixture, tmp_path):
    source, name = by_hand(mixture, tmp_path / "apart", settings), f"{EXPERTS}.down_proj"
    tensors, x = load_file(source / "model.safetensors"), torch.randn(9, 200)
    layers = [f"{EXPERTS}.{index}.down_proj" for index in range(4)]
    endings = {"": "weight", "_scale_inv": "weight_scale_inv", "_activation_scale": "activation_scale"}
    stacks = {
        name + ending: torch.stack([tensors[f"{layer}.{part}"] for layer in layers])
        for ending, part in endings.items()
        if f"{layers[0]}.{part}" in tensors
    }
    weights = weights_of(variants.rewritten(source, tmp_path / "stacked", lambda _: stacks))
    for layer, weight, (scale, fixed) in zip(layers, weights.read(name), weights.stacked_scales(name, 4), strict=True):
        assert (
            error(cpu.linear(x, weights.pack(weight, scale, input_scale=fixed)), product(x, tensors, layer)) < ROUNDING
        )
    weights.check_all_read(unused=())


def test_transformers_reads_the_same_blocks_from_the_fp8_spelling(tmp_path, smollm2_tokenizer):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1, "vocab_size": 64}
    folder = by_hand(tiny.save(tmp_path / "floats", smollm2_tokenizer, **sizes), tmp_path / "fp8", BLOCKS)
    name, tensors = "model.layers.0.mlp.up_proj", load_file(folder / "model.safetensors")
    theirs = Fp8Dequantize(None)._dequantize_one(tensors[f"{name}.weight"], tensors[f"{name}.weight_scale_inv"])
    ours = cpu.linear(torch.eye(256), weights_of(folder).linear({name: 384}, 256)).T
    assert error(ours, theirs) < ROUNDING


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu], ids=str)
def test_power_of_two_scales_hold_for_weights_and_inputs(dtype, mixture, tmp_path):
    def rescale(tensors):
        return tensors | {key: value.log2().ceil().exp2().to(dtype) for key, value in tensors.items() if "_inv" in key}

    source = by_hand(mixture, tmp_path / "any", BLOCKS | {"scale_fmt": "ue8m0"})
    folder, x = variants.rewritten(source, tmp_path / "fp8", rescale), torch.randn(9, 160)
    tensors = {key: value.float() for key, value in load_file(folder / "model.safetensors").items()}
    scales = torch.cat([part.abs().amax(1, True).expand_as(part) / 448 for part in x.split(128, 1)], 1)
    expected = product(x, tensors | {f"{QUERY}.activation_scale": scales.log2().ceil().exp2()}, QUERY)
    assert error(cpu.linear(x, weights_of(folder).linear({QUERY: 64}, 160)), expected) < 1e-3


def test_fbgemm_bounds_the_scale_of_a_row(tiny_fp8, tmp_path):
    folder = variants.rewritten(tiny_fp8, tmp_path / "fp8", quantization_config={"quant_method": "fbgemm_fp8"})
    tensors, x = load_file(folder / "model.safetensors"), torch.randn(2, 64) * torch.tensor([[1], [2000]])
    scales = x.abs().amax(1, True).clamp(max=1200) / 448
    weight = tensors[f"{QUERY}.weight"].float() * tensors[f"{QUERY}.weight_scale"].float()
    expected = (x / scales).clamp(-448, 448).to(FP8).float() * scales @ weight.T
    assert max(map(error, cpu.linear(x, weights_of(folder).linear({QUERY: 64}, 64)), expected)) < 1e-3


def test_modelopt_is_declared_in_a_file_of_its_own(tiny_folder, tmp_path):
    def rename(tensors):
        names = (key.replace("_scale_inv", "_scale").replace("activation_", "input_") for key in tensors)
        cache_scales = {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())}
        return dict(zip(names, tensors.values(), strict=True)) | cache_scales

    source = by_hand(tiny_folder, tmp_path / "fp8", STATIC)
    folder = variants.rewritten(source, tmp_path / "modelopt", rename, quantization_config=None)
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    (folder / "hf_quant_config.json").write_text(
        json.dumps({"producer": {"name": "modelopt"}, "quantization": settings})
    )
    assert describe(Checkpoint(str(folder))) == "per-tensor weights and static activations, as stored"
    runners = (load_runner(Checkpoint(str(each)), "cpu", True, Limits(threads=1)) for each in (source, folder))
    assert torch.equal(*(tiny.logits(runner, [5, 6, 7]) for runner in runners))


def test_an_ignore_list_in_other_names_than_the_stored_ones(tmp_path, smollm2_tokenizer):
    source = families.save(tmp_path / "floats", "mistral3", smollm2_tokenizer)
    skipped = ["model.vision_tower", "model.multi_modal_projector", "model.language_model.layers.1", "lm_head"]
    folder = by_hand(source, tmp_path / "fp8", STATIC | {"modules_to_not_convert": skipped}, r"^lang.*\.0\..*_proj\.")
    matrices = {name: each.matrix for name, each in assemble(weights_of(folder)).named_modules() if "_proj" in name}
    assert len(matrices) == 14
    assert all((matrix.input_scale is not None) == (".0." in name) for name, matrix in matrices.items())


def test_the_scales_of_an_fp8_cache_change_nothing(tiny_fp8, tmp_path):
    scales = {f"model.layers.{layer}.self_attn.{part}_scale": torch.ones(1) / 9 for layer in (0, 1) for part in "kv"}
    settings = compressed("FP8_DYNAMIC", kv_cache_scheme=_TERSE["weights"])
    folder = variants.rewritten(tiny_fp8, tmp_path / "kv", lambda old: old | scales, quantization_config=settings)
    assert len({cgen.Engine(each).generate(tiny.ask("Hi"), max_tokens=5).text for each in (folder, tiny_fp8)}) == 1


@pytest.mark.parametrize(
    ("ending", "tensor", "cause"),
    [
        ("weight_scale_inv", None, "q_proj.weight_scale is missing"),
        ("weight_scale_inv", torch.ones(2, 1), r"shape \[2, 1\]"),
        ("weight_scale_inv", torch.ones((), dtype=torch.uint8), "weight_scale_inv is torch.uint8"),
        ("activation_scale", None, "no input_scale"),
        ("activation_scale", torch.zeros(()), "one positive number"),
        ("activation_scale", torch.ones(64), "one positive number"),
        ("weight", torch.ones(64, 64), "weight is torch.float32"),
        ("weight", torch.ones(64, 64).to(torch.float8_e5m2), "weight is torch.float8_e5m2"),
    ],
)
def test_a_layer_that_contradicts_the_config_is_named(ending, tensor, cause, tiny_folder, tmp_path):
    def damage(tensors):
        return {key: value for key, value in (tensors | {f"{QUERY}.{ending}": tensor}).items() if value is not None}

    folder = variants.rewritten(by_hand(tiny_folder, tmp_path / "whole", STATIC), tmp_path / "damaged", damage)
    with pytest.raises(cgen.ModelError, match=cause):
        weights_of(folder).linear({QUERY: 64}, 64)
