"""Real tokenizers, which tests share and must not change, and the runs of Triton's interpreter."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bench.data import packages


@pytest.fixture(scope="session", autouse=True)
def no_disk_cache(tmp_path_factory):
    """No test may touch the user's cache, or find what another has left. Child processes inherit this."""
    os.environ.update(CGEN_CACHE_DIR=str(tmp_path_factory.mktemp("cache")), CGEN_CACHE_BYTES="0")


@pytest.fixture(scope="session")
def smollm2_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def llama3_tokenizer():
    return packages.llama3_tokenizer()


@pytest.fixture(scope="session", autouse=True)
def interpreter_runs(request):
    """The interpreter cannot be turned off again, so it gets its own processes, on a core that others leave."""
    script = "import os, sys; os.nice(19); sys.path.insert(0, 'tests'); import triton_interpreter, pytest; "
    script += "sys.exit(pytest.main())"

    def run(names):
        files = [f"tests/test_kernels/test_cuda_{name}.py" for name in names.split()]
        return subprocess.run(
            [sys.executable, "-c", script, "-q", "--tb=short", "--noconftest", "-p", "no:cacheprovider", *files],
            cwd=Path(__file__).parents[1],
            env=environment,
            capture_output=True,
            text=True,
        )

    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # the tiles are too small to share
    wanted = [
        item.callspec.params["interpreted"] for item in request.session.items if "interpreted" in item.fixturenames
    ]
    with ThreadPoolExecutor(1) as pool:
        yield {names: pool.submit(run, names) for names in wanted}
