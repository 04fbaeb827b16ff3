"""What the processor that numba compiles for can do, and how kernels are compiled for it.

Every private name of numba that cgen uses is here.
"""

import contextlib
import hashlib
import pickle
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.codegen import get_host_cpu_features
from numba.core.runtime import rtsys

_FEATURES = set(
    (get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES).split(",")
)
HAS_AVX512 = "+avx512bw" in _FEATURES
HAS_BF16_DOT = {"+avx512bf16", "+avx512vbmi"} <= _FEATURES
IS_SUPPORTED = {"+f16c", "+fma"} <= _FEATURES or platform.machine().lower() in ("arm64", "aarch64")
INSTRUCTIONS = (
    "AVX-512 BF16" if HAS_BF16_DOT else "AVX-512" if HAS_AVX512 else "AVX2" if "+f16c" in _FEATURES else "NEON"
)

_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(__file__).parent.parent / "types.py"]
_STAMP = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()

# Code that runs inside a kernel.
routine = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


class _Cache(FunctionCache):
    """Compiled code on disk. It only saves time, so a damaged file or a full disk must not stop a kernel."""

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        # numba watches only the kernel's own file, and would run stale code after a change to one that it calls.
        self._cache_file._source_stamp = _STAMP

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # all that compiled code needs; numba's own method would set up the whole compiler
        try:
            return self._load_overload(signature, context)
        except Exception:  # unpickling can raise anything
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            super().save_overload(*arguments)


def kernel(function: Callable[..., None]) -> Any:
    """Compile a threaded entry point on first use, and keep the code on disk."""
    # Only explicit loops are threaded: numba's other rewrites add parallel regions and compile time.
    rewrites = ["comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"]
    parallel = dict.fromkeys(rewrites, False)
    compiled = numba.njit(parallel=numba.core.cpu.ParallelOptions(parallel), nogil=True, error_model="numpy")(function)
    compiled._cache = _Cache(function)
    return compiled
