"""FP8 checkpoints of each variant, written by compressed-tensors and respelled as other writers do."""

import contextlib
import re

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from torch.nn.functional import max_pool2d
from transformers import AutoModelForCausalLM

import tiny


def group(preset, *targets, weights=None):
    """A preset of compressed-tensors, if wanted with the weights of another."""
    scheme = preset_name_to_scheme(preset, list(targets or ["Linear"]))
    scheme.weights = preset_name_to_scheme(weights or preset, []).weights
    return scheme


def write(source, folder, tokens, *groups, ignore=()):
    """Static scales are calibrated on `tokens`."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    ranges = {}
    with contextlib.ExitStack() as hooks:
        for module in filter(lambda each: isinstance(each, torch.nn.Linear), model.modules()):
            hooks.enter_context(module.register_forward_pre_hook(lambda m, x: ranges.update({m: x[0].aminmax()})))
        model(tokens, logits_to_keep=1)
    named = {f"group_{index}": each for index, each in enumerate(groups)}
    apply_quantization_config(model.bfloat16(), QuantizationConfig(config_groups=named, ignore=["lm_head", *ignore]))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            covered = {"tensor": module.weight.shape, "channel": (1, module.in_features), "block": (128, 128)}
            peaks = max_pool2d(module.weight.abs()[None], covered[scheme.weights.strategy], ceil_mode=True)[0]
            module.weight_scale.copy_(calculate_qparams(-peaks, peaks, scheme.weights)[0].view_as(module.weight_scale))
            if hasattr(module, "input_scale"):
                module.input_scale.copy_(calculate_qparams(*ranges[module], scheme.input_activations)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


def rewritten(source, folder, edit_tensors=dict, **settings):
    """A copy with the tensors that `edit_tensors` gives, and with `settings` in its config."""
    tiny.edited(source, folder, lambda config: config.update(settings))
    save_file(edit_tensors(load_file(source / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder


def respelled(source, folder, weight_scale="weight_scale_inv", input_scale="activation_scale", **settings):
    """The same numbers under `quant_method: "fp8"`, where scales are fp32 and a single one has no dimensions."""
    names = {"weight_scale": weight_scale, "input_scale": input_scale}

    def rename(tensors):
        for key in [key for key in tensors if key.endswith("_scale")]:
            scale = tensors.pop(key).float()
            tensors[re.sub(r"\w+$", lambda last: names[last[0]], key)] = scale if scale.ndim == 2 else scale[0]
        return tensors

    return rewritten(source, folder, rename, quantization_config={"quant_method": "fp8"} | settings)
