import pytest

import cgen
import tiny
from cgen.quantize import quantize


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory, smollm2_tokenizer):
    """A random bf16 Llama with SmolLM2's tokenizer. Its path has a space."""
    return tiny.save(tmp_path_factory.mktemp("tiny") / "a model", smollm2_tokenizer)


@pytest.fixture(scope="session")
def tiny_fp8(tiny_folder):
    return quantize(tiny_folder, tiny_folder.parent / "fp8")


@pytest.fixture(scope="session")
def engine():
    with cgen.Engine(tiny.SMALL) as engine:
        yield engine


@pytest.fixture(scope="session")
def plain_engine():
    with cgen.Engine(tiny.SMALL, speculate=False, prefix_cache=False) as engine:
        yield engine


@pytest.fixture
def disk_cache(tmp_path, monkeypatch):
    """An empty cache on disk, which other tests have turned off."""
    monkeypatch.setenv("CGEN_CACHE_DIR", str(tmp_path / "my cache"))
    monkeypatch.delenv("CGEN_CACHE_BYTES")
    return tmp_path / "my cache"
