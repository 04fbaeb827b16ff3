import json

import pytest
import torch

from bench import hybrids
from bench.data.shapes import SHAPES, RandomCheckpoint, bytes_per_pass, llama_like
from bench.gpu import random_llama, step
from bench.gpu.__main__ import EFFORTS, measure_shape
from cgen.core.limits import Limits
from cgen.model import load_runner


@pytest.mark.parametrize(
    ("name", "billions", "gigabytes"),
    [("Qwen3.5-0.8B", 0.75, 1.0), ("LFM2-1.2B", 1.17, 1.3), ("Qwen3.5-9B", 8.95, 8.95), ("Qwen3-30B-A3B", 30.5, 3.4)],
)
def test_a_shape_has_its_models_size_and_a_llama_the_same_bytes(name, billions, gigabytes, tmp_path):
    checkpoint = RandomCheckpoint(tmp_path, SHAPES[name])
    assert sum(each.size for each in checkpoint.tensors.values()) / 1e9 == pytest.approx(billions, rel=0.01)
    assert bytes_per_pass(checkpoint, 0) / 1e9 == pytest.approx(gigabytes, rel=0.01)
    if name in hybrids.parse([]).shapes:
        llama = RandomCheckpoint(tmp_path / "llama", llama_like(checkpoint))
        assert bytes_per_pass(llama, 0) / 1e9 == pytest.approx(gigabytes, rel=0.01)


def test_the_benchmarks_run_at_a_tiny_size(tmp_path):
    hybrids.main(
        [
            "--shapes",
            "tiny",
            "--rounds",
            "1",
            "--threads",
            "1",
            "--buffer-mb",
            "1",
            "--replies",
            "99",
            "--out",
            str(tmp_path),
        ]
    )
    (row,) = json.loads((tmp_path / "hybrids.json").read_text())["rows"]
    assert row["Prompt, tokens/s"] > 0 < row["Replayed calls, % of a Llama"]
    assert measure_shape("tiny", torch.device("cpu"), EFFORTS["tiny"], 1e9)["path"] == "fused"


def test_clients_share_the_passes_of_a_replay(tmp_path, monkeypatch):
    runner = load_runner(RandomCheckpoint(tmp_path, SHAPES["tiny"]), "cpu", True, Limits(threads=1))
    sizes, read = [], runner.read
    monkeypatch.setattr(runner, "read", lambda batch: sizes.append(len(batch.keys)) or read(batch))
    rates = step.replay(runner, random_llama.vocabulary(300), [{"passes": [[40, 5, 2, 3], [43, 1, 1, 4]]}], 3)
    assert sizes == [3] * 2 * step.CALLS_EACH
    assert rates.tokens_per_second == pytest.approx(7 * rates.calls_per_second)
