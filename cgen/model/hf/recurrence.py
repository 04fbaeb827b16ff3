"""The recurrent layers of transformers, from their settings and small tensors to what the kernels take."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from cgen_kernels.types import KEY_STEP, NUM_TAPS, STATE_STEP, Norm, Recurrence, Rule

STATE_LAYERS = ("linear_attention", "mamba", "conv", "mlp", "moe")  # the types of layer that keep no keys
# The linear layers whose results, side by side, are the kernels' input.
PROJECTIONS = {
    Rule.CONVOLUTION: ("in_proj",),
    Rule.DELTA: ("in_proj_z", "in_proj_qkv", "in_proj_b", "in_proj_a"),
    Rule.MAMBA: ("in_proj",),
}
INTERLEAVED = "in_proj_qkvz", "in_proj_ba"  # in place of those, Qwen3-Next has these, which list them head by head
_OTHER_MODULES = {Rule.CONVOLUTION: {"conv"}, Rule.DELTA: {"conv1d", "norm"}, Rule.MAMBA: {"conv1d", "norm"}}
# Each spelling of the taps, the heads, the key heads, and the widths of keys and of values.
_SIZES = (
    ("conv_L_cache", "linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel"),
    ("linear_num_value_heads", "mamba_n_heads", "mamba_num_heads"),
    ("linear_num_key_heads", "mamba_n_groups", "n_groups"),
    ("linear_key_head_dim", "mamba_d_state", "ssm_state_size"),
    ("linear_value_head_dim", "mamba_d_head", "mamba_head_dim"),
)
_CONVOLUTION_BIAS = ("conv_bias", "mamba_conv_bias", "use_conv_bias")
NORM_EPS = ("rms_norm_eps", "norm_eps", "layer_norm_epsilon")


def setting(config: Any, *names: str, default: Any = None) -> Any:
    """The first of these that the config's class declares. A model ignores any other key of its config.json."""
    value = next((getattr(config, name) for name in names if hasattr(type(config), name)), None)
    return default if value is None else value


def rule_of(module: torch.nn.Module) -> Rule | None:
    """By the names of its parts. Only a trial shows whether it uses them as the kernels do."""
    names = {name for name, _ in module.named_children()} - {"act"}
    if names.issuperset(INTERLEAVED):
        names = names.difference(INTERLEAVED).union(PROJECTIONS[Rule.DELTA])
    return next((rule for rule in Rule if names == {*PROJECTIONS[rule], *_OTHER_MODULES[rule], "out_proj"}), None)


def projection_sizes(recurrence: Recurrence) -> dict[str, int]:
    parts = recurrence.num_outputs, recurrence.num_channels, recurrence.num_heads, recurrence.num_heads
    sizes = parts if recurrence.rule is Rule.DELTA else [recurrence.num_inputs]
    return dict(zip(PROJECTIONS[recurrence.rule], sizes, strict=True))


def recurrence_misfit(config: Any, rule: Rule) -> str | None:
    """What the kernels would compute wrongly, if anything."""
    num_taps, *sizes = (setting(config, *names, default=0) for names in _SIZES)
    if not 0 < num_taps <= NUM_TAPS or not (rule is Rule.CONVOLUTION or all(sizes)):
        return f"the kernels take only convolutions over up to {NUM_TAPS} tokens, in layers whose settings cgen knows"
    if (activation := setting(config, "mamba_hidden_act", "hidden_act", default="silu")) not in ("silu", "swish"):
        return f"the kernels' recurrent layers do not know the activation {activation!r}"
    layer = blank_recurrence(config, rule)
    if layer.num_channels % STATE_STEP or layer.value_dim % STATE_STEP or layer.key_dim % KEY_STEP:
        return "the widths of its recurrent layers do not suit the kernels"
    return None


def blank_recurrence(config: Any, rule: Rule) -> Recurrence:
    return read_recurrence(config, rule, 0, lambda _, shape: torch.zeros(shape))


def read_recurrence(config: Any, rule: Rule, layer: int, read: Callable[[str, tuple[int, ...]], Tensor]) -> Recurrence:
    """`read` gives a tensor by its name within the layer's module and its shape."""
    num_taps, *sizes = (setting(config, *names, default=0) for names in _SIZES)
    num_heads, num_key_heads, key_dim, value_dim = sizes
    name, width = "conv" if rule is Rule.CONVOLUTION else "conv1d", num_heads * value_dim or config.hidden_size
    num_channels = width + 2 * num_key_heads * key_dim
    taps = read(f"{name}.weight", (num_channels, 1, num_taps))[:, 0].T.float()
    taps = pad(taps, (0, 0, NUM_TAPS - num_taps, 1)).contiguous()
    if setting(config, *_CONVOLUTION_BIAS):
        taps[-1] = read(f"{name}.bias", (num_channels,))
    if rule is Rule.CONVOLUTION:
        return Recurrence(layer, rule, taps)
    rates = taps.new_zeros(3, num_heads)
    rates[0], rates[1] = -read("A_log", (num_heads,)).float().exp(), read("dt_bias", (num_heads,))
    if rule is Rule.DELTA:
        gains, norm_size = read("norm.weight", (value_dim,)).repeat(num_heads), value_dim
    else:
        gains, norm_size, rates[2] = read("norm.weight", (width,)), width // num_key_heads, read("D", (num_heads,))
    norm = Norm(gains.to(torch.float32, copy=True), setting(config, *NORM_EPS))
    low, high = setting(config, "time_step_limit", default=(0, torch.inf))
    return Recurrence(
        layer, rule, taps, num_heads, num_key_heads, key_dim, value_dim, rates, norm, norm_size, (low, high)
    )
