"""The numba backend."""

from cgen_kernels.cpu.attention import attend, cache_size, clear_tail, new_cache
from cgen_kernels.cpu.matmul import head, linear
from cgen_kernels.cpu.norm import add_normed
from cgen_kernels.cpu.pack import embed, pack
from cgen_kernels.cpu.recurrence import recur
from cgen_kernels.cpu.stack import fuse
from cgen_kernels.cpu.target import INSTRUCTIONS, IS_SUPPORTED
from cgen_kernels.cpu.team import use_threads

NAME, IS_GPU, HAS_THREADS = f"numba, {INSTRUCTIONS}", False, True

__all__ = [
    "HAS_THREADS",
    "INSTRUCTIONS",
    "IS_GPU",
    "IS_SUPPORTED",
    "NAME",
    "add_normed",
    "attend",
    "cache_size",
    "clear_tail",
    "embed",
    "fuse",
    "head",
    "linear",
    "new_cache",
    "pack",
    "recur",
    "use_threads",
]
