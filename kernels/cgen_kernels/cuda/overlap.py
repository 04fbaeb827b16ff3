"""Launches that overlap: from Hopper on, a kernel starts while the one before it still runs.

Until it has called `wait`, a kernel may write nothing, and read only what no kernel of ours writes: weights, and the
places of the rows. At least one of its programs must wait, so that its own end implies the end of all before it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from cgen_kernels.cuda import card

LINE = tl.constexpr(128)  # bytes


def launch_options(device: torch.device) -> dict[str, Any]:
    """For a kernel that takes `OVERLAP`."""
    overlap = card.capability(device) >= card.HOPPER and not triton.knobs.runtime.interpret
    # The compiler could fuse different operations in two variants of a kernel, which must give the same bits.
    return {"OVERLAP": overlap, "launch_pdl": overlap, "enable_fp_fusion": False}


@triton.jit
def start_next(OVERLAP: tl.constexpr) -> None:
    """The next kernel starts once every program has called this or ended."""
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def wait(OVERLAP: tl.constexpr) -> None:
    """Until the kernel before this one has ended."""
    if OVERLAP:
        gdc_wait()


@triton.jit
def prefetch(lines: tl.tensor, OVERLAP: tl.constexpr) -> None:
    """Start to bring these addresses into the L2 cache. This reads nothing, so it is safe at any time."""
    if OVERLAP:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, is_pure=False, pack=1)
