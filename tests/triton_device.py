"""Where the Triton kernels run: in the interpreter if it is on, or else on the GPU. With neither, importing skips."""

import sys

import pytest
import torch

pytest.importorskip("triton")
ON_GPU = "triton_interpreter" not in sys.modules
if ON_GPU and not torch.cuda.is_available():
    pytest.skip("no GPU: test_cuda.py runs these in the interpreter", allow_module_level=True)

DEVICE = torch.device("cuda" if ON_GPU else "cpu")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
