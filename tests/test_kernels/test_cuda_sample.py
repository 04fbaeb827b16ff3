"""The sampling kernel against transformers' filters: on the GPU if there is one, or else in the interpreter."""

import numpy as np
import pytest
import torch
import transformers

from triton_device import DEVICE, ON_GPU

# isort: split
from cgen_kernels import cuda
from cgen_kernels.cuda.sample import encode_settings

LOGITS = torch.tensor([1.7, 0.3, -torch.inf, 1.0, 2.0, -0.5, 0.1, -3.0, 0.8])
VOCABULARY = 128_256 if ON_GPU else 301


def sample(logits, keys, temperature=0.8, top_p=1.0, min_p=0.0, top_k=0):
    settings = np.array([encode_settings(temperature, top_p, min_p, top_k, key) for key in keys])
    return cuda.sample(logits.to(DEVICE).expand(len(keys), -1), torch.from_numpy(settings).to(DEVICE)).cpu()


@pytest.mark.parametrize(
    ("options", "filters"),
    [
        ({}, []),
        ({"top_k": 4, "top_p": 0.8}, [transformers.TopKLogitsWarper(4), transformers.TopPLogitsWarper(0.8)]),
        ({"min_p": 0.25}, [transformers.MinPLogitsWarper(0.25)]),
    ],
)
def test_draws_follow_transformers_distribution(options, filters):
    count = 20_000 if ON_GPU else 40
    expected = transformers.LogitsProcessorList(filters)(None, LOGITS[None] / 0.8).softmax(-1)[0]
    shares = sample(LOGITS, range(count), **options).bincount(minlength=len(LOGITS)) / count
    assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / count).sqrt()).all()
    assert shares[expected > 0.1].all()


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1e-300}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}], ids=str
)
def test_the_narrowest_settings_take_the_best_token(options):
    logits = torch.randn(2, VOCABULARY, generator=torch.Generator().manual_seed(0))
    assert sample(logits, range(2), **options).tolist() == logits.argmax(dim=1).tolist()


def test_a_draw_depends_only_on_its_row_and_key():
    logits = torch.randn(4, VOCABULARY, generator=torch.Generator().manual_seed(0))
    together = sample(logits, range(4), top_p=0.9)
    assert [sample(logits[row], [row], top_p=0.9).item() for row in range(4)] == together.tolist()


def test_extreme_settings_keep_to_the_mask():
    logits = torch.full((VOCABULARY,), -torch.inf).index_fill(0, torch.tensor([7, VOCABULARY - 1]), 1.0)
    assert set(sample(logits, range(8), temperature=1e300, top_k=2**40).tolist()) == {7, VOCABULARY - 1}
    assert sample(logits, [0], temperature=0).item() == 7


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_token(temperature):
    logits = torch.tensor([[0, torch.nan, 1], [0, torch.inf, 1], [-torch.inf] * 3])
    assert sample(logits, range(3), temperature).tolist() == [-1] * 3
