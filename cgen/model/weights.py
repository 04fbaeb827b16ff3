"""A checkpoint's tensors as the kernels take them."""

from collections.abc import Iterable
from types import ModuleType

import torch
from torch import Tensor

from cgen.errors import ModelError
from cgen.model.checkpoint import Checkpoint
from cgen.model.scheme import FLOATS, HEAD, quantize_weight, stored_scheme
from cgen_kernels.types import FP8, Matrix, Norm

# Writers differ in what they call a layer's scales. Every one of them multiplies.
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")
INPUT_SCALES = ("input_scale", "activation_scale", "act_scale")
_CACHE_SCALES = (".q_scale", ".k_scale", ".v_scale", ".kv_scale")  # for an FP8 KV cache; ours is bf16


class Weights:
    """Reads one layer at a time, so that no more than that is ever held in another form."""

    def __init__(self, checkpoint: Checkpoint, kernels: ModuleType, device: torch.device, quantize: bool) -> None:
        self.checkpoint, self.kernels, self.device = checkpoint, kernels, device
        self._kinds = stored_scheme(checkpoint) or ()
        self._quantize = quantize and not self._kinds
        self._unread = {name for name in checkpoint.tensors if not (self._kinds and name.endswith(_CACHE_SCALES))}

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """Any tensor as it is stored, on the device. It then counts as read."""
        tensor = self.checkpoint.read(name, shape)
        self._unread.discard(name)
        return tensor.to(self.device)

    def floats(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """`read`, for a tensor that must not be quantized."""
        if (tensor := self.read(name, shape)).dtype not in FLOATS:
            raise self._error(f"{name} is {tensor.dtype}, and config.json implies {FLOATS[0]}")
        return tensor

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self.floats(f"{name}.weight", (width,)).to(torch.float32, copy=True), eps)

    def table(self, name: str, num_rows: int, width: int) -> Matrix:
        return self.kernels.pack(self.floats(f"{name}.weight", (num_rows, width)))

    def can_stack(self, names: Iterable[str]) -> bool:
        """Whether these stored layers make one matrix without loss: they must round their inputs alike."""
        return len({self._rounding(name) for name in names}) <= 1

    def linear(
        self, channels: dict[str, int], num_inputs: int, *, gated: bool = False, quantize: bool = True
    ) -> Matrix:
        """The named layers, each with its number of channels, stacked into one matrix.

        Without `quantize`, layers that are stored as floats stay so.
        """
        if not self.can_stack(channels):
            raise self._error(f"unsupported quantization: {', '.join(channels)} are not all quantized alike")
        input_scale = self._input_scale(next(iter(channels)))
        layers = (
            self._layer(name, (count, num_inputs), input_scale, quantize and name != HEAD)
            for name, count in channels.items()
        )
        weights, scales = zip(*layers, strict=True)
        bias = None
        if any(f"{name}.bias" in self.checkpoint.tensors for name in channels):
            bias = torch.cat([self.floats(f"{name}.bias", (count,)) for name, count in channels.items()]).float()
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        scale = None if scales[0] is None else torch.cat(scales)
        return self._pack(weight, scale, bias, gated, input_scale)

    def pack(
        self,
        weight: Tensor,
        scale: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        input_scale: float | None = None,
        name: str = "an expert",
    ) -> Matrix:
        """A `weight` [channels, inputs] that the caller cut from a tensor, with scales as stored. Errors say `name`."""
        weight, scale = self._convert(name, weight, scale, input_scale, True)
        return self._pack(weight, scale, None if bias is None else bias.float(), gated, input_scale)

    def check_all_read(self, unused: tuple[str, ...]) -> None:
        """A tensor that nothing read would have changed the model's results. `unused` are endings of harmless ones."""
        if extra := sorted(name for name in self._unread if not name.endswith(unused)):
            raise self._error(f"the tensor {extra[0]} has no place in the model that config.json describes")

    def _pack(
        self, weight: Tensor, scale: Tensor | None, bias: Tensor | None, gated: bool, input_scale: float | None
    ) -> Matrix:
        static = {} if input_scale is None else {"input_scale": input_scale}
        return self.kernels.pack(weight, scale, bias, gated=gated, **static)

    def _layer(
        self, name: str, shape: tuple[int, int], input_scale: float | None, quantize: bool
    ) -> tuple[Tensor, Tensor | None]:
        weight = self.read(f"{name}.weight", shape)
        scale_name = self._find(name, WEIGHT_SCALES) if weight.dtype == FP8 and self._kinds else None
        return self._convert(name, weight, self.floats(scale_name) if scale_name else None, input_scale, quantize)

    def _convert(
        self, name: str, weight: Tensor, scale: Tensor | None, input_scale: float | None, quantize: bool
    ) -> tuple[Tensor, Tensor | None]:
        if weight.dtype in FLOATS and scale is None and input_scale is None:
            if not (quantize and self._quantize):
                return weight, None
            codes, scale = quantize_weight(weight)
            return codes, scale.flatten().float()
        if weight.dtype != FP8 or not self._kinds:
            implied = FP8 if self._kinds else FLOATS[0]
            raise self._error(f"{name}.weight is {weight.dtype}, and config.json implies {implied}")
        if scale is None:
            raise self._error(f"the tensor {name}.{WEIGHT_SCALES[0]} is missing; the checkpoint is incomplete")
        for kind in self._kinds:
            expanded = kind.expand(scale, *weight.shape)
            if expanded is not None and kind.is_static == (input_scale is not None):
                return weight, expanded
        raise self._error(
            f"{name} has a weight_scale of shape {list(scale.shape)} and {'no' if input_scale is None else 'an'} "
            f"input_scale, and config.json implies {', or '.join(map(str, self._kinds))}"
        )

    def _rounding(self, name: str) -> tuple[object, ...]:
        """All that decides how a layer's inputs are rounded."""
        tensors = self.checkpoint.tensors
        if not (weight := tensors.get(f"{name}.weight")):
            raise self._error(f"the tensor {name}.weight is missing; the checkpoint is incomplete")
        has_groups = False
        if scale_name := self._find(name, WEIGHT_SCALES):
            scale = torch.empty(tensors[scale_name].shape)
            fits = (kind for kind in self._kinds if kind.expand(scale, *weight.shape) is not None)
            has_groups = any(kind.strategy == "block" for kind in list(fits)[:1])
        return None if self._quantize else weight.dtype, has_groups, self._input_scale(name)

    def _input_scale(self, name: str) -> float | None:
        if not any(kind.is_static for kind in self._kinds) or not (scale_name := self._find(name, INPUT_SCALES)):
            return None
        scale = self.floats(scale_name)
        if scale.numel() != 1 or not 0 < float(scale) < torch.inf:
            raise self._error(f"{scale_name} is not one positive number; the checkpoint is damaged")
        return float(scale)

    def _find(self, name: str, endings: tuple[str, ...]) -> str | None:
        return next((key for ending in endings if (key := f"{name}.{ending}") in self.checkpoint.tensors), None)

    def _error(self, message: str) -> ModelError:
        return ModelError(f"{self.checkpoint.name}: {message}")
