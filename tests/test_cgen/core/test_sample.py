from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from cgen.core.request import Request
from cgen.core.sample import Draw, Outcome, sample

LOGITS = np.array([2.0, 1.7, -np.inf, 1.0, 0.3, -0.5, 0.1, -3.0], np.float32)


def draw(seed, tokens=(), num_prompt=0, **options):
    request = Request.parse(options, {})
    return sample(Outcome(LOGITS), Draw.of(request, 0, (seed % 2**64, 0, 0)), request, list(tokens), num_prompt).token


@pytest.mark.parametrize(
    ("options", "processors"),
    [
        ({}, []),
        ({"top_k": 3}, [transformers.TopKLogitsWarper(3)]),
        ({"top_p": 0.8}, [transformers.TopPLogitsWarper(0.8)]),
        ({"top_p": 0}, [transformers.TopPLogitsWarper(0.0)]),
        ({"min_p": 0.15}, [transformers.MinPLogitsWarper(0.15)]),
        ({"top_k": 4, "top_p": 0.8}, [transformers.TopKLogitsWarper(4), transformers.TopPLogitsWarper(0.8)]),
        ({"repetition_penalty": 2}, [transformers.RepetitionPenaltyLogitsProcessor(2.0)]),
    ],
)
def test_draws_follow_transformers_distribution(options, processors):
    scores = torch.from_numpy(LOGITS)[None] / 0.8
    expected = transformers.LogitsProcessorList(processors)(torch.tensor([[0, 5]]), scores).softmax(-1)[0]
    counts = Counter(draw(seed, [0, 5], temperature=0.8, **options) for seed in range(3000))
    assert all(expected[token] > 0 for token in counts)
    assert [counts[token] / 3000 for token in range(8)] == pytest.approx(expected.tolist(), abs=0.03)


def test_openai_penalties_count_the_output_alone():
    assert draw(0, [0], num_prompt=1, presence_penalty=1) == 0
    assert draw(0, [0], presence_penalty=0.4) == 1
    assert draw(0, [0, 0], presence_penalty=0.2) == 0
    assert draw(0, [0, 0], frequency_penalty=0.2) == 1


def test_a_bias_cannot_lift_the_mask_and_a_tiny_temperature_is_greedy():
    assert draw(0, logit_bias={2: 100, "7": 50}) == 7
    assert draw(-1, temperature=1e-300) == 0
