"""Which generation of card a tensor is on."""

from functools import cache

import torch
import triton

AMPERE, ADA, HOPPER, BLACKWELL = 80, 89, 90, 100
MAX_REGISTERS = 255  # of a thread; unless told that it may use them all, ptxas spills a few to fit more programs


@cache
def capability(device: torch.device) -> int:
    """The compute capability times ten. Triton's interpreter, which takes CPU tensors, counts as Hopper."""
    if device.type != "cuda":
        return HOPPER
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def refusal(device: torch.device) -> str | None:
    """Why the kernels cannot run on this card, if they cannot."""
    if torch.version.hip:
        return "the kernels are for NVIDIA's cards, and this torch is for AMD's"
    if capability(device) < AMPERE:
        return f"{torch.cuda.get_device_name(device)} is too old; the kernels need compute capability 8.0 or later"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # it builds a C module, which fails in many ways
        return f"triton cannot start ({error}); it needs a C compiler, Python's headers and a writable TRITON_CACHE_DIR"
    return None
