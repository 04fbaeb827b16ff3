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

import llvmlite.binding as llvm
import numba
from numba.core.caching import FunctionCache
from numba.core.codegen import get_host_cpu_features
from numba.core.runtime import rtsys

_FEATURES = set(
    (get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES).split(",")
)
IS_ARM = platform.machine().lower() in ("arm64", "aarch64")


def _arm_has_bf16() -> bool:
    """LLVM names few of an Arm processor's features, but shows which instructions it would use."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    name = numba.config.CPU_NAME or llvm.get_host_cpu_name()
    machine = target.create_target_machine(name, ",".join(sorted(filter(None, _FEATURES))))
    narrowing = "define bfloat @f(float %x) { %y = fptrunc float %x to bfloat ret bfloat %y }"
    return "bfcvt" in machine.emit_assembly(llvm.parse_assembly(narrowing))


HAS_INTEGER_DOT = "+avx2" in _FEATURES
HAS_AVX512 = HAS_INTEGER_DOT and "+avx512bw" in _FEATURES
HAS_VNNI = ("+avx512vnni" if HAS_AVX512 else "+avxvnni") in _FEATURES
HAS_BF16_DOT = _arm_has_bf16() if IS_ARM else {"+avx512bf16", "+avx512vbmi"} <= _FEATURES
IS_SUPPORTED = IS_ARM or {"+f16c", "+fma"} <= _FEATURES
_VECTORS = "NEON" if IS_ARM else "AVX-512" if HAS_AVX512 else "AVX2" if HAS_INTEGER_DOT else "AVX"
INSTRUCTIONS = _VECTORS + " BF16" * HAS_BF16_DOT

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
