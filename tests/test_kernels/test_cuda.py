"""The tests that need Triton's interpreter, which `conftest.py` runs in processes of their own."""

from importlib.util import find_spec

import pytest


@pytest.mark.skipif(find_spec("triton") is None, reason="triton is not installed")
@pytest.mark.parametrize("interpreted", ["interpreter values", "sample engine"])
def test_in_the_interpreter(interpreted, interpreter_runs):
    run = interpreter_runs[interpreted].result()
    assert run.returncode == 0, run.stdout + run.stderr
