"""Import this before triton, in a process of its own, to run kernels on CPU tensors with a GPU's arithmetic.

Triton's interpreter misrounds casts to FP8 and bf16 and multiplies bf16 matrices as integers, and version 3.6 cannot
loop to a run-time bound under numpy 2.4. bf16 `+` and `*` stay wrong, so kernels convert to fp32 first.
"""

import os
import sys

assert "triton" not in sys.modules, "import triton_interpreter first: triton reads TRITON_INTERPRET as it loads"
os.environ["TRITON_INTERPRET"] = "1"

import numpy as np  # noqa: E402
import torch  # noqa: E402
import triton.language as tl  # noqa: E402
from triton.runtime import interpreter  # noqa: E402

TORCH_TYPES = {
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.bfloat16: torch.bfloat16,
    tl.float16: torch.float16,
    tl.float32: torch.float32,
}
patch_tensor = interpreter._patch_lang_tensor


def to_torch(data, dtype):
    return torch.from_numpy(np.array(data).reshape(-1).view(np.uint8)).view(TORCH_TYPES[dtype]).view(np.shape(data))


def convert_float(data, source, target, rounding_mode):
    converted = to_torch(data, source).to(TORCH_TYPES[target]).flatten()
    return converted.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(np.shape(data))


def dot(builder, left, right, accumulator, *precision):
    """In fp64, because an fp32 BLAS rounds an element differently in tiles of different shapes."""
    left, right = (to_torch(operand.data, operand.dtype.scalar).double() for operand in (left, right))
    total = (left @ right).numpy() + accumulator.data
    return interpreter.TensorHandle(total.astype(accumulator.data.dtype), accumulator.dtype.scalar)


def patch_tensor_with_index(tensor, scope):
    patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


interpreter._convert_float = convert_float
interpreter.InterpreterBuilder.create_dot = dot
interpreter._patch_lang_tensor = patch_tensor_with_index
