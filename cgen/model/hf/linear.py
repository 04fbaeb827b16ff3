"""Matrices on cgen's kernels, in the forms that transformers' code expects."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from cgen.errors import ModelError
from cgen_kernels.backend import Backend
from cgen_kernels.types import Matrix

_CASTS = (Tensor.to, Tensor.type, Tensor.type_as, Tensor.float)


def multiply(kernels: Backend, x: Tensor, matrix: Matrix) -> Tensor:
    """`kernels.linear` for fp32 [..., inputs]."""
    return kernels.linear(x.reshape(-1, matrix.num_inputs), matrix).view(*x.shape[:-1], matrix.num_outputs)


class PackedWeight(Tensor):
    """Stands in for a module's fp32 `weight`, so that the module keeps its own code, such as an embedding's scaling.

    `linear` and `embedding` run on the kernels. Any other reader of the numbers gets them unpacked.
    """

    kernels: Backend
    matrix: Matrix

    def __new__(cls, kernels: Backend, matrix: Matrix) -> "PackedWeight":
        shape = matrix.num_outputs, matrix.num_inputs
        weight: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=matrix.data.device)
        weight.kernels, weight.matrix = kernels, dataclasses.replace(matrix, bias=None)
        return weight

    @functools.cached_property
    def unpacked(self) -> Tensor:
        identity = torch.eye(self.matrix.num_inputs, device=self.device)
        return multiply(self.kernels, identity, dataclasses.replace(self.matrix, input_scale=None)).T.contiguous()

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(args) > 1 and isinstance(weight := args[1], cls):
            if func is functional.linear:
                bias = args[2] if len(args) > 2 else kwargs.get("bias")
                product = multiply(weight.kernels, args[0], weight.matrix)
                return product if bias is None else product + bias
            if func is functional.embedding and kwargs.get("max_norm") is None:
                return weight.kernels.embed(args[0].flatten().int(), weight.matrix).view(*args[0].shape, -1)
        with torch._C.DisableTorchFunctionSubclass():
            if func in _CASTS and isinstance(args[0], cls):
                probe = torch.empty(0, device=args[0].device)
                if func(probe, *args[1:], **kwargs) is probe:
                    return args[0]
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise ModelError(
                "the model's code changes its weights as it runs, which cgen's packed weights cannot follow"
            )
        args, kwargs = tree_map_only(cls, lambda weight: weight.unpacked, (args, kwargs or {}))
        return func(*args, **kwargs)


class Linear(nn.Module):
    """The matrix holds the bias. `weight` and `bias` are there for parents that read them."""

    def __init__(self, kernels: Backend, matrix: Matrix, bias: Tensor | None = None) -> None:
        super().__init__()
        self.kernels, self.matrix = kernels, matrix
        self.in_features, self.out_features = matrix.num_inputs, matrix.num_outputs
        self.weight, self.bias = PackedWeight(kernels, matrix), bias

    def forward(self, x: Tensor) -> Tensor:
        return multiply(self.kernels, x, self.matrix)


class Head(Linear):
    """The last layer. It stays inside the model's forward pass, so whatever that does to the logits is still done."""

    _wanted: tuple[Tensor, Tensor | None] | None = None

    @contextlib.contextmanager
    def narrowed(self, rows: Tensor, masks: Tensor | None) -> Iterator[None]:
        """Compute only these rows, and the tokens that their masks allow. Models pass no argument on to their head."""
        self._wanted = rows, masks
        try:
            yield
        finally:
            self._wanted = None

    def forward(self, x: Tensor) -> Tensor:
        if not self._wanted:
            return super().forward(x)
        rows, masks = self._wanted
        if not len(rows):
            return x.new_empty(1, 0, self.out_features)
        return self.kernels.head(x[0].index_select(0, rows), self.matrix, None, masks)[None]
