"""Checkpoints that are refused, and the writing of new ones."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.mistral import tokenizer as mistral_tokenizer
from transformers.models.auto import tokenization_auto

import cgen
import cgen.quantize
import tiny
from cgen.checkpoint import Checkpoint
from cgen.quantize import quantize

QUERY = "model.layers.0.self_attn.q_proj"


def scheme(part=None, **changes):
    def edit(config):
        settings = config["quantization_config"]
        (group,) = settings["config_groups"].values()
        (settings if part is None else group if part == "group" else group[part]).update(changes)

    return edit


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (scheme(quant_method="awq"), "awq"),
        (scheme(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (scheme(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (scheme("group", input_activations=None), "no input_activations"),
        (scheme("group", output_activations={"num_bits": 8, "type": "float"}), "output_activations"),
        (scheme("weights", type="int"), "type 'int'"),
        (scheme("weights", symmetric=False), "symmetric"),
        (scheme("weights", strategy="block", block_structure=[64, 64]), "block_structure"),
        (scheme("input_activations", strategy="tensor", dynamic=False), "no input_scale"),
        (lambda config: config.pop("quantization_config"), "float8"),
        (lambda config: config.update(model_type="t5"), "needs an encoder"),
        (lambda config: config.update(is_causal=False), "both directions"),
        (lambda config: config.update(intermediate_size=128), "shape"),
        (lambda config: config.update(num_hidden_layers=3), "missing"),
        (lambda config: config.update(num_hidden_layers=1), "no place"),
        (lambda config: config.update(num_hidden_layers=10**5, intermediate_size=10**7), "too little memory"),
        (lambda config: config.update(model_type="mine", auto_map={"AutoConfig": "mine.Config"}), "custom code"),
    ],
)
def test_what_would_be_misread_is_refused_by_name(edit, cause, tiny_fp8, tmp_path):
    with pytest.raises(cgen.ModelError, match=cause):
        cgen.Engine(tiny.edited(tiny_fp8, tmp_path / "model", edit))


def test_projections_that_are_not_quantized_alike_take_the_packed_path(tiny_folder, tiny_fp8, tmp_path):
    folder = tiny.edited(tiny_fp8, tmp_path / "model", scheme(ignore=["lm_head", QUERY]))
    tensors = load_file(folder / "model.safetensors")
    tensors[f"{QUERY}.weight"] = load_file(tiny_folder / "model.safetensors")[f"{QUERY}.weight"]
    del tensors[f"{QUERY}.weight_scale"]
    save_file(tensors, folder / "mixed")
    (folder / "mixed").replace(folder / "model.safetensors")
    with cgen.Engine(folder) as engine:
        assert engine.path == "packed"
        assert engine.generate(tiny.ask("Hi"), [tiny.FAN], tool_choice="set_fan").tool_calls


def test_an_older_config_loads(tiny_fp8, tmp_path):
    def make_old(config):
        scheme("weights", observer="minmax", observer_kwargs={}, actorder=None)(config)
        scheme("group", format=None)(config)
        scheme(sparsity_config={}, global_compression_ratio=1.5)(config)

    folders = tiny_fp8, tiny.edited(tiny_fp8, tmp_path / "model", make_old)
    assert len({cgen.Engine(folder).generate(tiny.ask("Hi"), max_tokens=5).text for folder in folders}) == 1


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-100]), "model.safetensors"),
        ("model.safetensors", lambda path: path.rename(path.with_name("pytorch_model.bin")), "safetensors files only"),
        ("config.json", lambda path: path.write_text("{"), "config.json"),
        ("config.json", lambda path: path.unlink(), "config.json"),
        ("generation_config.json", lambda path: path.write_text("{"), "generation_config.json"),
        ("tokenizer.json", lambda path: path.unlink(), "tokenizer"),
        ("model.safetensors.index.json", lambda path: path.write_text('{"weight_map": {"a": "../b"}}'), "outside"),
    ],
)
def test_a_damaged_file_is_named(file, damage, cause, tiny_fp8, tmp_path):
    damage(shutil.copytree(tiny_fp8, tmp_path / "model") / file)
    with pytest.raises(cgen.ModelError, match=cause):
        cgen.Engine(tmp_path / "model")


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"temperature": 0.7}, {"temperature": 0.7}),
        ({"top_p": 0.9, "do_sample": None}, {"temperature": 1, "top_p": 0.9}),
        ({"do_sample": True}, {"temperature": 1}),
        ({"temperature": 0.7, "do_sample": False}, {"temperature": 0}),
        ({"repetition_penalty": 1.1}, {"temperature": 0, "repetition_penalty": 1.1}),
    ],
)
def test_a_model_samples_if_its_makers_say_how(stated, expected, tiny_folder, tmp_path):
    shutil.copy(tiny_folder / "config.json", tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps(stated))
    assert Checkpoint(str(tmp_path)).sampling_defaults() == expected


def test_a_tekken_file_does_not_displace_the_tokenizer(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    for module in (tokenization_auto, mistral_tokenizer):
        monkeypatch.setattr(module, "is_mistral_common_available", lambda: True)
    folder = tiny.edited(tiny_folder, tmp_path / "model", lambda config: config.update(model_type="mistral"))
    (folder / "tekken.json").write_text("{}")
    assert "<|im_start|>" in Checkpoint(str(folder)).load_tokenizer().chat_template


def test_weights_that_are_not_numbers_give_an_error_and_no_reply(tiny_fp8, tmp_path):
    tensors = load_file(tiny_fp8 / "model.safetensors")
    tensors[f"{QUERY}.weight_scale"] = tensors[f"{QUERY}.weight_scale"] * torch.nan
    save_file(tensors, shutil.copytree(tiny_fp8, tmp_path / "model") / "model.safetensors")
    with pytest.raises(cgen.ModelError, match="not finite"):
        cgen.Engine(tmp_path / "model").generate(tiny.ask("Hi"), max_tokens=3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "./no/such/folder"}, "no such folder"),
        ({"device": "tpu"}, "device"),
        ({"thread": 2}, "thread: unknown"),
        ({"max_batch": 0}, "max_batch"),
        ({"kv_memory": 10}, "too little memory"),
        ({"kv_memory": 10**15, "max_batch": 10**9}, "too little memory"),
    ],
)
def test_a_bad_setting_is_named(options, cause, tiny_fp8):
    with pytest.raises(cgen.ModelError, match=cause):
        cgen.Engine(**{"model": tiny_fp8} | options)


def test_a_sharded_checkpoint_loads_here_and_in_transformers(tiny_folder, tiny_fp8, tmp_path, monkeypatch):
    monkeypatch.setattr(cgen.quantize, "SHARD_SIZE", 1_000_000)
    folder = quantize(tiny_folder, tmp_path / "new" / "fp8")
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert len({cgen.Engine(each).generate(tiny.ask("Hi"), max_tokens=5).text for each in (folder, tiny_fp8)}) == 1
    assert AutoTokenizer.from_pretrained(folder).chat_template
    layer, original = (
        AutoModelForCausalLM.from_pretrained(each).get_submodule(QUERY) for each in (folder, tiny_folder)
    )
    assert layer.weight.dtype == torch.float8_e4m3fn
    torch.testing.assert_close(
        layer.weight.float() * layer.weight_scale, original.weight.float(), rtol=1 / 16, atol=1e-5
    )


def test_quantize_neither_overwrites_nor_leaves_half(tiny_folder, tiny_fp8, tmp_path, monkeypatch):
    with pytest.raises(cgen.ModelError, match="exists"):
        quantize(tiny_folder, tmp_path)
    with pytest.raises(cgen.ModelError, match="quantized already"):
        quantize(tiny_fp8, tmp_path / "out")

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(cgen.quantize, "save_file", interrupt)
    with pytest.raises(KeyboardInterrupt):
        quantize(tiny_folder, tmp_path / "out")
    assert not list(tmp_path.iterdir())
