"""The numba backend."""

from cgen_kernels.cpu.attention import attend, new_cache
from cgen_kernels.cpu.matmul import head, linear
from cgen_kernels.cpu.pack import embed, pack
from cgen_kernels.cpu.stack import can_fuse, fuse
from cgen_kernels.cpu.target import IS_SUPPORTED, NAME
from cgen_kernels.cpu.team import use_threads

__all__ = [
    "IS_SUPPORTED",
    "NAME",
    "attend",
    "can_fuse",
    "embed",
    "fuse",
    "head",
    "linear",
    "new_cache",
    "pack",
    "use_threads",
]
