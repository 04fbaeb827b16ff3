"""The tests that need Triton's interpreter. It cannot be turned off again, so it gets processes of its own."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

SCRIPT = "import sys; sys.path.insert(0, 'tests'); import triton_interpreter, pytest; sys.exit(pytest.main())"


@pytest.mark.skipif(find_spec("triton") is None, reason="triton is not installed")
@pytest.mark.parametrize("names", ["interpreter values", "sample engine"])
def test_in_the_interpreter(names):
    files = [f"tests/test_kernels/test_cuda_{name}.py" for name in names.split()]
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT, "-q", "--tb=short", "--noconftest", "-p", "no:cacheprovider", *files],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OMP_NUM_THREADS": "1"},  # the tiles are too small to share
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
