"""A checkpoint's tensors as the kernels take them."""

import dataclasses
import platform
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from cgen import store
from cgen.checkpoint.files import Checkpoint
from cgen.checkpoint.fp8 import FLOATS, HEAD, Kind, Spread, quantize_weight, stored_scheme
from cgen.errors import ModelError
from cgen_kernels.backend import Backend, is_cpu
from cgen_kernels.types import FP8, Matrix

T = TypeVar("T")
# What writers call the scales of a layer, and of a 3-D stack of experts. Every one of them multiplies.
_WEIGHT_SCALES = (".weight_scale", ".weight_scale_inv")
_INPUT_SCALES = (".input_scale", ".activation_scale", ".act_scale")
_STACK_WEIGHT_SCALES = (*_WEIGHT_SCALES, "_weight_scale", "_scale", "_scale_inv")
_STACK_INPUT_SCALES = (*_INPUT_SCALES, "_input_scale", "_activation_scale")
# Those for an FP8 KV cache, since ours is bf16, and a copy of a number in the config.
_UNUSED_SCALES = (".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".input_scale_ub")


class Weights:
    """Reads one layer at a time, so that no more than that is ever held in another form."""

    def __init__(
        self, checkpoint: Checkpoint, kernels: Backend, device: torch.device, quantize: bool, spread: Spread = map
    ) -> None:
        self.checkpoint, self.kernels, self.device, self.spread = checkpoint, kernels, device, spread
        self._kinds = checkpoint.remember("scheme", lambda: stored_scheme(checkpoint) or ())
        self._quantize = quantize and not self._kinds
        self._unread = {name for name in checkpoint.tensors if not (self._kinds and name.endswith(_UNUSED_SCALES))}
        self._is_closed = False
        self._stamp = store.stamp_of({stored.file for stored in checkpoint.tensors.values()})

    def entry(self, kind: store.Kind, *key: object) -> store.Entry:
        """The place on disk of something that these weights give on this kind of processor."""
        target = self.kernels.NAME, platform.machine(), torch.backends.cpu.get_cpu_capability(), self._quantize
        return self.checkpoint.entry(kind, (target, key), self._stamp, reducers={Tensor: _reduce_tensor})

    def remember(self, kind: store.Kind, key: object, build: Callable[[], T]) -> T:
        """Only the tuned CPU kernels can use what a file holds where it lies."""
        return self.entry(kind, key).remember(build) if is_cpu(self.kernels) else build()

    def close(self) -> None:
        """Make any further read fail, in any thread."""
        self._is_closed = True

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """Any tensor as it is stored, on the device. It then counts as read."""
        if self._is_closed:
            raise self._error("the load was interrupted")
        tensor = self.checkpoint.read(name, shape)
        self._unread.discard(name)
        return tensor.to(self.device)

    def floats(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """`read`, for a tensor that must not be quantized."""
        if (tensor := self.read(name, shape)).dtype not in FLOATS:
            raise self._error(f"{name} is {tensor.dtype}, and config.json implies {FLOATS[0]}")
        return tensor

    def table(self, name: str, num_rows: int, width: int) -> Matrix:
        return self.kernels.pack(self.floats(f"{name}.weight", (num_rows, width)))

    def can_stack(self, names: Iterable[str]) -> bool:
        """Whether these stored layers make one matrix without loss: they must round their inputs alike."""
        return len({self.rounding(name) for name in names}) <= 1

    def rounding(self, name: str) -> tuple[object, ...]:
        """All that decides how a layer's inputs are rounded."""
        weight, (input_scale,) = self.checkpoint.stored(f"{name}.weight"), self._input_scales(name)
        scale = self._find(name, _WEIGHT_SCALES)
        kind = self._kind(name, self.checkpoint.stored(scale).shape, weight.shape, input_scale) if scale else None
        return None if self._quantize else weight.dtype, bool(kind and kind.strategy == "block"), input_scale

    def linear(self, channels: dict[str, int], num_inputs: int, *, gated: bool = False) -> Matrix:
        """The named layers, each with its number of channels, stacked into one matrix."""
        if not self.can_stack(channels):
            raise self._error(f"unsupported quantization: {', '.join(channels)} are not all quantized alike")
        input_scale = self._input_scales(next(iter(channels)))[0]
        weights, scales = [], []
        for name, count in channels.items():
            stored = self.read(f"{name}.weight", (count, num_inputs)), self._scale(name)
            weight, scale = self._convert(name, *stored, input_scale, not name.endswith(HEAD))
            weights.append(weight)
            scales += [] if scale is None else [scale]
        bias = None
        if any(f"{name}.bias" in self.checkpoint.tensors for name in channels):
            bias = torch.cat([self.floats(f"{name}.bias", (count,)) for name, count in channels.items()]).float()
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        return self._pack(weight, torch.cat(scales) if scales else None, bias, gated, input_scale)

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
        bias = None if bias is None else bias.float()
        return self._pack(weight, scale, bias, gated, input_scale)

    def stacked_scales(self, name: str, count: int) -> list[tuple[Tensor | None, float | None]]:
        """The `scale` and `input_scale` to `pack` with each of the `count` experts in the 3-D tensor `name`."""
        if (scales := self._scale(name, _STACK_WEIGHT_SCALES)) is not None:
            scales = scales.flatten().expand(count) if scales.numel() == 1 else scales
            self.checkpoint.check_shape(f"the scale of {name}", scales.shape[:1], [count])
        each = [None] * count if scales is None else scales.unbind()
        return list(zip(each, self._input_scales(name, _STACK_INPUT_SCALES, count), strict=True))

    def check_all_read(self, unused: tuple[str, ...]) -> None:
        """A tensor that nothing read would have changed the model's results. `unused` are endings of harmless ones."""
        if extra := sorted(name for name in self._unread if not name.endswith(unused)):
            raise self._error(f"the tensor {extra[0]} has no place in the model that config.json describes")

    def _pack(
        self, weight: Tensor, scale: Tensor | None, bias: Tensor | None, gated: bool, input_scale: float | None
    ) -> Matrix:
        matrix = self.kernels.pack(weight, scale, bias, gated=gated, input_scale=input_scale)
        kind = self._kinds[0] if self._kinds else Kind("channel")  # a config sets these two for all of its kinds
        return dataclasses.replace(matrix, max_input=kind.max_input, has_binary_scales=kind.has_binary_scales)

    def _convert(
        self, name: str, weight: Tensor, scale: Tensor | None, input_scale: float | None, quantize: bool
    ) -> tuple[Tensor, Tensor | None]:
        if weight.dtype in FLOATS and scale is None and input_scale is None:
            if not (quantize and self._quantize):
                return weight, None
            codes, scale = quantize_weight(weight, self.spread)
            return codes, scale.flatten().float()
        if weight.dtype != FP8 or not self._kinds:
            implied = FP8 if self._kinds else FLOATS[0]
            raise self._error(f"{name}.weight is {weight.dtype}, and config.json implies {implied}")
        if scale is None:
            raise self._error(f"the tensor {name}{_WEIGHT_SCALES[0]} is missing; the checkpoint is incomplete")
        return weight, self._kind(name, scale.shape, weight.shape, input_scale).expand(scale, len(weight))

    def _kind(
        self, name: str, scale_shape: Sequence[int], weight_shape: Sequence[int], input_scale: float | None
    ) -> Kind:
        """Where several fit, as for a matrix of one block, they compute the same."""
        for kind in self._kinds:
            if kind.fits(scale_shape, weight_shape) and kind.is_static == (input_scale is not None):
                return kind
        raise self._error(
            f"{name} has the shape {list(weight_shape)}, a weight_scale tensor of shape {list(scale_shape)} and "
            f"{'no' if input_scale is None else 'an'} input_scale, and config.json implies "
            + ", or ".join(map(str, self._kinds))
        )

    def _scale(self, name: str, endings: tuple[str, ...] = _WEIGHT_SCALES) -> Tensor | None:
        if not (key := self._find(name, endings)):
            return None
        return self.read(key).float() if self.checkpoint.stored(key).dtype == "F8_E8M0" else self.floats(key)

    def _input_scales(
        self, name: str, endings: tuple[str, ...] = _INPUT_SCALES, count: int = 1
    ) -> Sequence[float | None]:
        if not (key := self._find(name, endings)):
            return [None] * count
        scales = self.floats(key).flatten().tolist()
        scales *= count if len(scales) == 1 else 1
        if len(scales) != count or not all(0 < scale < torch.inf for scale in scales):
            raise self._error(f"{key} must hold one positive number for each matrix; the checkpoint is damaged")
        return scales

    def _find(self, name: str, endings: tuple[str, ...]) -> str | None:
        """Without a scheme, a tensor of such a name is the model's own."""
        keys = (name + ending for ending in endings if self._kinds)
        return next((key for key in keys if key in self.checkpoint.tensors), None)

    def _error(self, message: str) -> ModelError:
        return ModelError(f"{self.checkpoint.name}: {message}")


def _reduce_tensor(tensor: Tensor) -> tuple[Any, ...]:
    """For pickle, which keeps the bytes of a numpy array out of its stream."""
    data = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
    return _tensor_at, (data, tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())


def _tensor_at(data: np.ndarray, dtype: torch.dtype, *layout: Any) -> Tensor:
    return torch.empty(0, dtype=dtype).set_(torch.from_numpy(data).untyped_storage(), *layout)
