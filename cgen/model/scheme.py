"""Which linear layers are FP8, and how a weight becomes so."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cgen.errors import ModelError
from cgen.model.checkpoint import Checkpoint
from cgen_kernels.types import FP8, FP8_MAX

HEAD = "lm_head"
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
_SUPPORTED = {
    "weights": _FP8 | {"strategy": "channel", "dynamic": False},
    "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
}
_ROWS_AT_ONCE = 128  # few enough that the fp32 copy stays in the cache


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[channels, inputs] to FP8 codes and scales [channels, 1]. Checkpoints store a scale in the weight's own type."""
    codes, scales = torch.empty_like(weight, dtype=FP8), weight.new_empty(len(weight), 1)
    for rows, row_codes, row_scales in zip(
        *(each.split(_ROWS_AT_ONCE) for each in (weight, codes, scales)), strict=True
    ):
        wide = rows.to(torch.float32, copy=True)
        row_scales.copy_((wide.abs().amax(dim=1, keepdim=True) / FP8_MAX).clamp(min=torch.finfo(weight.dtype).tiny))
        row_codes.copy_(wide.div_(row_scales.float()).clamp_(-FP8_MAX, FP8_MAX))
    return codes, scales


def stored_scheme(checkpoint: Checkpoint) -> Callable[[str], bool] | None:
    """Whether the checkpoint stores a linear layer, given by name, in FP8; None if it is not quantized at all."""
    settings = getattr(checkpoint.config, "quantization_config", None) or getattr(
        checkpoint.config, "compression_config", None
    )
    if not settings:
        return None
    try:
        return _read_scheme(settings)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(
            f"{checkpoint.name}: unsupported quantization: {' '.join(str(error).split())}. cgen reads "
            "compressed-tensors FP8-Dynamic; give it the unquantized model, which it quantizes as it loads"
        ) from error


def _read_scheme(settings: dict[str, Any]) -> Callable[[str], bool]:
    if (method := settings.get("quant_method")) != "compressed-tensors":
        raise ValueError(f"quant_method is {method!r}")
    for name in ("transform_config", "sparsity_config", "kv_cache_scheme", "moe_sparsity_config"):
        if settings.get(name):
            raise ValueError(f"{name} is set")

    # The library takes seconds to import, and unquantized models do not need it.
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils.match import is_match

    config = QuantizationConfig.model_validate(settings)
    for name, group in config.config_groups.items():
        if group.output_activations:
            raise ValueError(f"{name} has output_activations")
        for part, wanted in _SUPPORTED.items():
            if (arguments := getattr(group, part)) is None:
                raise ValueError(f"{name} has no {part}")
            for key, value in wanted.items():
                if (found := getattr(arguments, key)) != value:
                    raise ValueError(f"{name} has {part} with {key} {getattr(found, 'value', found)!r}")
        if (layout := group.format or config.format) not in ("float-quantized", "naive-quantized"):
            raise ValueError(f"format is {layout!r}")
    targets = [target for group in config.config_groups.values() for target in group.targets]
    linear = torch.nn.Linear(1, 1, device="meta")
    return lambda name: bool(is_match(name, linear, targets, config.ignore or ()))
