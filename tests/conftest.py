"""Real tokenizers, which tests share and must not change."""

import os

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
