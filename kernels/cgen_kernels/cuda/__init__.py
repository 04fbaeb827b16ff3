"""The Triton backend. No operation waits for the device or has a shape that depends on a tensor's values."""

from cgen_kernels.cuda.attention import attend
from cgen_kernels.cuda.card import refusal
from cgen_kernels.cuda.check import self_check
from cgen_kernels.cuda.matmul import head, linear, linear_each
from cgen_kernels.cuda.pack import bank, embed, pack, unpack
from cgen_kernels.cuda.quantize import add_normed
from cgen_kernels.cuda.recurrence import recur
from cgen_kernels.cuda.sample import sample
from cgen_kernels.reference import cache_size, fuse, new_cache, use_threads

NAME, IS_GPU, HAS_THREADS = "Triton", True, False

__all__ = [
    "HAS_THREADS",
    "IS_GPU",
    "NAME",
    "add_normed",
    "attend",
    "bank",
    "cache_size",
    "embed",
    "fuse",
    "head",
    "linear",
    "linear_each",
    "new_cache",
    "pack",
    "recur",
    "refusal",
    "sample",
    "self_check",
    "unpack",
    "use_threads",
]
