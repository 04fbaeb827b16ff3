"""A model's files: where they are, their FP8 scheme, and their tensors as the kernels take them."""

from cgen.checkpoint.files import Checkpoint

__all__ = ["Checkpoint"]
