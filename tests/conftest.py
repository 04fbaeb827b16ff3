"""Real tokenizers, loaded once. Tests share them, so none may change them."""

import pytest

from bench.data import packages


@pytest.fixture(scope="session")
def smollm2_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def llama3_tokenizer():
    return packages.llama3_tokenizer()
