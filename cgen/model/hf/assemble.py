"""A skeleton filled with a checkpoint's weights, its matrices on cgen's kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from cgen.checkpoint.fp8 import quantize_weight
from cgen.checkpoint.progress import Progress
from cgen.checkpoint.weights import Weights
from cgen.model.hf import internals
from cgen.model.hf.experts import Expert, Experts, InputWeightedMixture, has_silu_gate
from cgen.model.hf.linear import Head, Linear, PackedWeight
from cgen.model.hf.skeleton import LLAMA4_EXPERTS, Role, expert_fields, roles, skeleton
from cgen.model.hf.tensor_map import Sources
from cgen_kernels.types import FP8, Matrix

# `cgen quantize` sets this in config.json if it left as floats matrices that transformers cannot load as FP8.
FINISH_ON_LOAD = "cgen_finish_quantizing"


class Parts(NamedTuple):
    """All the numbers of a model, by the names that its skeleton gives them."""

    matrices: dict[str, tuple[Matrix, Tensor | None]]  # each with the bias of a linear layer
    experts: dict[str, list[Expert]]
    small: dict[str, Tensor]


def assemble(weights: Weights) -> Any:
    """The text model, with fp32 activations, on the weights' device."""
    model, kernels = skeleton(weights.checkpoint), weights.kernels
    parts = weights.remember("weights", "general", lambda: _Reader(weights, model).run())
    _compute_buffers(model, weights.device)
    head = model.get_output_embeddings()
    for name, role in roles(model).items():
        module = model.get_submodule(name)
        if role is Role.EXPERTS:
            _replace_experts(model, name, Experts(kernels, parts.experts[name], module))
        elif role in (Role.LINEAR, Role.HEAD):
            model.set_submodule(name, (Head if module is head else Linear)(kernels, *parts.matrices[name]))
        else:
            del module.weight
            module.weight = PackedWeight(kernels, parts.matrices[name][0])
    small = {key: parts.small[key.replace(".experts.stock.", ".experts.")] for key in model.state_dict()}
    model.load_state_dict(small, assign=True)
    return model.eval()


def _compute_buffers(model: Any, device: torch.device) -> None:
    """Those that no checkpoint holds, such as rope's frequencies."""
    for module in model.modules():
        for name in module._non_persistent_buffers_set:
            if (buffer := getattr(module, name, None)) is not None:
                setattr(module, name, torch.empty_like(buffer, device=device))
    internals.initialize_buffers(model)


def _replace_experts(model: Any, name: str, experts: Experts) -> None:
    for field in _packed_fields(experts.stock, Role.EXPERTS):
        delattr(experts.stock, field)
    model.set_submodule(name, experts)
    if type(experts.stock).__name__ == LLAMA4_EXPERTS:
        parent = name.rpartition(".")[0]
        model.set_submodule(parent, InputWeightedMixture(model.get_submodule(parent)))


def _packed_fields(module: Any, role: Role) -> list[str]:
    """The tensors of a module that go into matrices."""
    if role is not Role.EXPERTS:
        return ["weight", "bias"] if role in (Role.LINEAR, Role.HEAD) else ["weight"]
    endings = ("", "_bias") if getattr(module, "has_bias", False) else ("",)
    return [field + ending for field in expert_fields(module) for ending in endings]


class _Reader:
    """Leaves the skeleton as it is."""

    def __init__(self, weights: Weights, model: Any) -> None:
        self.weights, self.model = weights, model
        self.sources = Sources(weights.checkpoint, model)
        self.shared: dict[tuple[str, Role], Matrix] = {}

    def run(self) -> Parts:
        parts, packed = Parts({}, {}, {}), set()
        for name, role in Progress(roles(self.model).items(), desc="Loading the weights", unit="layer"):
            module = self.model.get_submodule(name)
            packed |= {f"{name}.{field}" for field in _packed_fields(module, role)}
            if role is Role.EXPERTS:
                parts.experts[name] = self._experts(name, module)
                continue
            has_bias = f"{name}.bias" in packed and module.bias is not None
            bias = self._floats(f"{name}.bias").to(torch.float32, copy=True) if has_bias else None
            parts.matrices[name] = self._matrix(name, module, role, bias), bias
        for key, like in self.model.state_dict().items():
            if key not in packed:
                parts.small[key] = self._small(key, like)
        self.weights.check_all_read(unused=tuple(self.sources.skipped))
        return parts

    def _floats(self, key: str) -> Tensor:
        return self.sources.tensor(key, self.weights.floats)

    def _small(self, key: str, like: Tensor) -> Tensor:
        read = self.weights.floats if like.is_floating_point() else self.weights.read
        return self.sources.tensor(key, read).to(like.dtype, copy=True)

    def _matrix(self, name: str, module: Any, role: Role, bias: Tensor | None) -> Matrix:
        if bias is not None:
            return self._read_matrix(name, module, role, bias)
        tie = self.sources.layer(name) or name, Role.TABLE if role is Role.HEAD else role
        if tie not in self.shared:
            self.shared[tie] = self._read_matrix(name, module, role, None)
        return self.shared[tie]

    def _read_matrix(self, name: str, module: Any, role: Role, bias: Tensor | None) -> Matrix:
        layer = None if isinstance(module, Conv1D) else self.sources.layer(name)
        is_fp8 = layer and self.weights.checkpoint.stored(f"{layer}.weight").is_fp8
        if layer and (role is Role.LINEAR or (is_fp8 and role is not Role.TABLE)):
            return self.weights.linear({layer: len(module.weight)}, module.weight.shape[1])
        weight = self._floats(f"{name}.weight")
        if isinstance(module, Conv1D):
            weight = weight.T.contiguous()
        if role is Role.LINEAR:
            return self._pack(name, weight, bias)
        return self.weights.kernels.pack(weight.float() if role is Role.EXACT else weight, None, bias)

    def _pack(
        self, name: str, weight: Tensor, bias: Tensor | None, scale: Tensor | None = None, **options: Any
    ) -> Matrix:
        if weight.dtype != FP8 and getattr(self.weights.checkpoint.outer_config, FINISH_ON_LOAD, False):
            weight, scale = quantize_weight(weight, self.weights.spread)
        return self.weights.pack(weight, scale, bias, name=name, **options)

    def _experts(self, name: str, stock: Any) -> list[Expert]:
        expand, project = expert_fields(stock)
        expands = self._expert_matrices(name, stock, expand, has_silu_gate(stock))
        projects = self._expert_matrices(name, stock, project, False)
        return [Expert(first, second) for first, (second,) in zip(expands, projects, strict=True)]

    def _expert_matrices(self, name: str, stock: nn.Module, field: str, gated: bool) -> list[tuple[Matrix, ...]]:
        key = f"{name}.{field}"
        biases = self._floats(f"{key}_bias") if getattr(stock, "has_bias", False) else None
        if experts := self.sources.expert_layers(key):
            return [self._stack(layers, *self.sources.expert_shape(key), gated) for layers in experts]
        stored = self.sources.names.get(key)
        stacked = self.weights.read(stored) if stored else self._floats(key)
        scales = self.weights.stacked_scales(stored or key, len(stacked))
        matrices: list[tuple[Matrix, ...]] = []
        for index, weight in enumerate(stacked):
            (scale, input_scale), bias = scales[index], None if biases is None else biases[index]
            if self.sources.is_transposed(key):
                weight, scale = weight.T.contiguous(), None if scale is None else scale.t()
            matrices.append((self._pack(stored or key, weight, bias, scale, gated=gated, input_scale=input_scale),))
        return matrices

    def _stack(self, layers: list[str], num_channels: int, num_inputs: int, gated: bool) -> tuple[Matrix, ...]:
        count = num_channels // len(layers)
        if self.weights.can_stack(layers):
            return (self.weights.linear(dict.fromkeys(layers, count), num_inputs, gated=gated),)
        return tuple(self.weights.linear({layer: count}, num_inputs) for layer in layers)
