"""Which kinds of FP8 a checkpoint declares, and how a weight becomes FP8.

The config gives the kinds, and a layer's own tensors say which one it has, if any. Targets and ignore lists are not
read: they use the names of the program that wrote them, which multimodal and renamed checkpoints do not store.

compressed-tensors could parse and quantize, but its import would slow every start and its quantizer takes several times
as long. The tests hold both jobs to its results.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cgen.checkpoint.files import Checkpoint
from cgen.errors import ModelError
from cgen_kernels.types import FP8, FP8_MAX, GROUP_SIZE

HEAD = "lm_head"
MODELOPT_FILE = "hf_quant_config.json"
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_BLOCK = [GROUP_SIZE, GROUP_SIZE]
_FP8_NUMBERS: dict[str, tuple[Any, ...]] = {
    "type": ("float",),
    "num_bits": (8,),
    "symmetric": (True, None),
    "scale_dtype": (*map(str, FLOATS), None),
}
_ROWS_AT_ONCE = 128  # few enough that the fp32 copy stays in the cache
Spread = Callable[..., Iterator[Any]]  # `map`, or that of a pool of threads


class Kind(NamedTuple):
    """One way to quantize a linear layer."""

    strategy: str  # what one weight scale covers: "tensor", "channel" or "block"
    is_static: bool = False  # whether the scale of the inputs is stored
    max_input: float = math.inf  # these two are as in `Matrix`
    has_binary_scales: bool = False

    def __str__(self) -> str:
        if self.strategy == "block":
            words = f"{GROUP_SIZE} x {GROUP_SIZE} weight blocks and dynamic activations in groups of {GROUP_SIZE}"
        else:
            words = f"per-{self.strategy} weights and {'static' if self.is_static else 'dynamic per-token'} activations"
        bound = f" up to {self.max_input:g}" * (self.max_input < math.inf)
        return words + bound + ", with power-of-two scales" * self.has_binary_scales

    def fits(self, scale_shape: Sequence[int], weight_shape: Sequence[int]) -> bool:
        if self.strategy == "block":
            return list(scale_shape) == [-(-size // GROUP_SIZE) for size in weight_shape]
        count = weight_shape[0] if self.strategy == "channel" else 1
        return math.prod(scale_shape) == max(scale_shape, default=1) == count

    def expand(self, scale: Tensor, num_channels: int) -> Tensor:
        """A stored weight scale as the kernels' `pack` takes it."""
        if self.strategy == "block":
            return scale.float().repeat_interleave(GROUP_SIZE, dim=0)[:num_channels]
        return scale.float().flatten().expand(num_channels).contiguous()


def quantize_weight(weight: Tensor, spread: Spread = map) -> tuple[Tensor, Tensor]:
    """[channels, inputs] to FP8 codes and scales [channels, 1]. Checkpoints store a scale in the weight's own type."""
    codes, scales = torch.empty_like(weight, dtype=FP8), weight.new_empty(len(weight), 1)

    def fill(rows: Tensor, row_codes: Tensor, row_scales: Tensor) -> None:
        wide = rows.to(torch.float32, copy=True)
        row_scales.copy_((wide.abs().amax(dim=1, keepdim=True) / FP8_MAX).clamp(min=torch.finfo(weight.dtype).tiny))
        row_codes.copy_(wide.div_(row_scales.float()).clamp_(-FP8_MAX, FP8_MAX))

    list(spread(fill, *(each.split(_ROWS_AT_ONCE) for each in (weight, codes, scales))))
    return codes, scales


def describe(checkpoint: Checkpoint) -> str:
    """One line on how the model's linear layers run, from its config alone."""
    if kinds := stored_scheme(checkpoint):
        return f"{'; '.join(map(str, kinds))}, as stored"
    return f"{Kind('channel')}, quantized from {checkpoint.config.dtype or torch.float32} as it loads"


def stored_scheme(checkpoint: Checkpoint) -> tuple[Kind, ...] | None:
    """The kinds that the checkpoint's FP8 layers may have; None if it is not quantized at all."""
    config = checkpoint.config
    settings = getattr(config, "quantization_config", None) or getattr(config, "compression_config", None) or {}
    beside = checkpoint.read_json(MODELOPT_FILE)
    if not (settings or beside):
        return None
    try:
        settings = ({"quant_method": "modelopt"} | beside if beside else {}) | settings
        _require("", settings, quant_method=tuple(_READERS))
        return tuple(dict.fromkeys(_READERS[settings["quant_method"]](settings)))
    except (ValueError, TypeError, AttributeError) as error:
        raise ModelError(
            f"{checkpoint.name}: unsupported quantization: {error}. cgen reads FP8 with per-channel, per-tensor or "
            f"{GROUP_SIZE} x {GROUP_SIZE} scales; give it the unquantized model, which it quantizes as it loads"
        ) from error


def _read_compressed_tensors(settings: dict[str, Any]) -> list[Kind]:
    _refuse("", settings, "transform_config", "moe_sparsity_config")
    # Pruned weights that are stored whole need nothing from us.
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("sparsity_config is set")
    if not settings.get("config_groups"):
        raise ValueError("config_groups is empty")
    return [
        _read_group(name, group, group.get("format") or settings.get("format"))
        for name, group in settings["config_groups"].items()
    ]


def _read_group(name: str, group: dict[str, Any], layout: str | None) -> Kind:
    _refuse(f"{name} has ", group, "output_activations")
    for part in ("weights", "input_activations"):
        if not group.get(part):
            raise ValueError(f"{name} has no {part}")
        _require(f"{name} has {part} with ", group[part], **_FP8_NUMBERS)
    _require("", {"format": layout}, format=("float-quantized", "naive-quantized"))
    weights, inputs = group["weights"], group["input_activations"]
    in_weights = f"{name} has weights with "
    in_inputs = f"{name} has per-{weights.get('strategy')} weights and input_activations with "
    _require(in_weights, weights, strategy=("tensor", "channel", "block"), dynamic=(False, None))
    if weights["strategy"] == "block":
        _require(in_weights, weights, block_structure=(_BLOCK, "x".join(map(str, _BLOCK))))
        _require(in_inputs, inputs, strategy=("group",), group_size=(GROUP_SIZE,), dynamic=(True,))
        return Kind("block")
    _require(in_inputs, inputs, dynamic=(True, False, None))
    _require(in_inputs, inputs, strategy=("token",) if inputs.get("dynamic") else ("tensor",))
    return Kind(weights["strategy"], not inputs.get("dynamic"))


def _read_fp8(settings: dict[str, Any]) -> list[Kind]:
    _require("", settings, fmt=("e4m3", "float8_e4m3fn", None), expert_dtype=("fp8", None))
    _require("", settings, scale_fmt=("float", "ue8m0", None))
    _require("", settings, weight_block_size=(_BLOCK, None), activation_scheme=("dynamic", "static", None))
    _refuse("", settings, "modules_to_convert", "act_per_tensor")
    is_binary = settings.get("scale_fmt") == "ue8m0"
    if settings.get("weight_block_size"):
        _require("blocks with ", settings, activation_scheme=("dynamic", None))
        return [Kind("block", has_binary_scales=is_binary)]
    return [Kind("tensor", settings.get("activation_scheme") == "static", has_binary_scales=is_binary)]


def _read_fbgemm(settings: dict[str, Any]) -> list[Kind]:
    bound = settings.get("activation_scale_ub", 1200.0)  # the default of transformers, which wrote these
    if not bound > 0:
        raise ValueError(f"activation_scale_ub is {bound!r}")
    return [Kind("channel", max_input=float(bound))]


def _read_modelopt(settings: dict[str, Any]) -> list[Kind]:
    kinds = {"FP8": Kind("tensor", True), "FP8_PER_CHANNEL_PER_TOKEN": Kind("channel")}
    settings = settings | settings.get("quantization", {})
    _require("", settings, quant_algo=tuple(kinds))
    return [kinds[settings["quant_algo"]]]


_READERS = {
    "compressed-tensors": _read_compressed_tensors,
    "fp8": _read_fp8,
    "fbgemm_fp8": _read_fbgemm,
    "modelopt": _read_modelopt,
}


def _require(place: str, settings: dict[str, Any], **allowed: tuple[Any, ...]) -> None:
    """Each key must have one of its values. None stands for a key that may be left out."""
    for key, values in allowed.items():
        if (found := settings.get(key)) not in values:
            raise ValueError(f"{place}{key} {found!r}" if place else f"{key} is {found!r}")


def _refuse(place: str, settings: dict[str, Any], *keys: str) -> None:
    for key in keys:
        if settings.get(key):
            raise ValueError(f"{place}{key}" if place else f"{key} is set")
