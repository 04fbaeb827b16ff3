"""A checkpoint's tensors as the kernels take them."""

from types import ModuleType

import torch
from torch import Tensor

from cgen.errors import ModelError
from cgen.model.checkpoint import Checkpoint
from cgen.model.scheme import FLOATS, HEAD, quantize_weight, stored_scheme
from cgen_kernels.types import FP8, Matrix, Norm


class Weights:
    """Reads one layer at a time, so that no more than that is ever held in another form."""

    def __init__(self, checkpoint: Checkpoint, kernels: ModuleType, device: torch.device, quantize: bool) -> None:
        self.checkpoint, self.kernels, self.device = checkpoint, kernels, device
        self._is_stored_fp8 = stored_scheme(checkpoint)
        self._quantize = quantize and not self._is_stored_fp8
        self._unread = set(checkpoint.tensors)

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self._floats(f"{name}.weight", (width,)).to(torch.float32, copy=True), eps)

    def table(self, name: str, num_rows: int, width: int) -> Matrix:
        return self.kernels.pack(self._floats(f"{name}.weight", (num_rows, width)))

    def linear(self, channels: dict[str, int], num_inputs: int, *, gated: bool = False) -> Matrix:
        """The named layers, each with its number of channels, stacked into one matrix."""
        weights, scales = zip(
            *(self._weight(name, (count, num_inputs)) for name, count in channels.items()), strict=True
        )
        if len({weight.dtype for weight in weights}) > 1:
            raise ModelError(
                f"{self.checkpoint.name}: unsupported quantization: only some of {', '.join(channels)} are FP8"
            )
        bias = None
        if any(f"{name}.bias" in self._unread for name in channels):
            bias = torch.cat([self._floats(f"{name}.bias", (count,)) for name, count in channels.items()]).float()
        scale = None if scales[0] is None else torch.cat(scales).flatten().float()
        return self.kernels.pack(torch.cat(weights) if len(weights) > 1 else weights[0], scale, bias, gated=gated)

    def check_all_read(self, unused: tuple[str, ...]) -> None:
        """A tensor that nothing read would have changed the model's results. `unused` are endings of harmless ones."""
        if extra := sorted(name for name in self._unread if not name.endswith(unused)):
            raise ModelError(
                f"{self.checkpoint.name}: the tensor {extra[0]} has no place in the model that config.json describes"
            )

    def _weight(self, name: str, shape: tuple[int, int]) -> tuple[Tensor, Tensor | None]:
        if self._is_stored_fp8 and self._is_stored_fp8(name):
            return self._read(f"{name}.weight", shape, (FP8,)), self._floats(f"{name}.weight_scale", (shape[0], 1))
        weight = self._floats(f"{name}.weight", shape)
        return quantize_weight(weight) if self._quantize and name != HEAD else (weight, None)

    def _floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._read(name, shape, FLOATS)

    def _read(self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> Tensor:
        tensor = self.checkpoint.read(name, shape)
        if tensor.dtype not in dtypes:
            raise ModelError(f"{self.checkpoint.name}: {name} is {tensor.dtype}, and config.json implies {dtypes[0]}")
        self._unread.discard(name)
        return tensor.to(self.device)
