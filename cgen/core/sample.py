"""Masked logits to a token. The draw depends only on the seed and the place, never on how passes were cut."""

from typing import Literal, NamedTuple, Self

import numpy as np

from cgen.core.request import Request
from cgen.errors import ModelError

# A call that failed its check would come out the same again, so each further attempt is hotter.
RESAMPLE_TEMPERATURES = (0.0, 0.7, 1.0, 1.4, 2.0)
_NEGLIGIBLE = 14  # logits this far below the best add too little to be worth an exponential
Origin = Literal["forced", "drafted", "sampled"]


class Pick(NamedTuple):
    """One token of the output. Log probabilities are those under the mask, so a forced token has 0."""

    token: int
    origin: Origin
    logprob: float = 0.0
    alternatives: tuple[tuple[int, float], ...] = ()
    probability: float = 1.0  # known even where no `logprob` was asked for


class Draw(NamedTuple):
    """How one token is to be drawn. It is known before the logits are, so a device can do it."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    key: tuple[int, int, int]
    needs_logits: bool  # on the host, for penalties or log probabilities
    is_peek: bool = False  # made without the mask, to see what the model means

    @classmethod
    def of(cls, request: Request, attempt: int, key: tuple[int, int, int]) -> Self:
        return cls(
            max(request.temperature, RESAMPLE_TEMPERATURES[attempt]),
            *((0, 1.0, 0.0) if attempt else (request.top_k, request.top_p, request.min_p)),
            key,
            _has_penalties(request) or _has_logprobs(request),
        )

    def generator(self) -> np.random.Generator:
        return np.random.default_rng(self.key)


class Outcome(NamedTuple):
    """What a pass gives for one choice."""

    logits: np.ndarray | None  # fp32 [vocabulary], -inf where the grammar forbids a token
    token: int | None = None  # if the device has drawn one; negative if the best logit is not finite
    probability: float = 1.0  # of that token


def sample(outcome: Outcome, draw: Draw, request: Request, tokens: list[int], num_prompt: int) -> Pick:
    """The pick that follows `tokens`."""
    logits, token, probability = outcome
    if token is None or _has_penalties(request):
        assert logits is not None
        token = _draw_token(_penalize(logits, request, tokens, num_prompt), draw)
    if token < 0:
        raise ModelError("the model's logits are not finite; its weights are damaged or overflow their type")
    if logits is not None:
        peak = logits.max()
        probability = float(np.exp(logits[token] - peak) / np.exp(logits[logits >= peak - _NEGLIGIBLE] - peak).sum())
    if not _has_logprobs(request):
        return Pick(token, "sampled", probability=probability)
    assert logits is not None
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    count = min(request.top_logprobs, len(logprobs) - 1)
    best = sorted(np.argpartition(-logprobs, count)[:count].tolist(), key=lambda other: -logprobs[other])
    alternatives = tuple((other, float(logprobs[other])) for other in best if logprobs[other] > -np.inf)
    return Pick(token, "sampled", float(logprobs[token]), alternatives, probability)


def _has_logprobs(request: Request) -> bool:
    return bool(request.logprobs or request.top_logprobs)


def _has_penalties(request: Request) -> bool:
    return any(
        (request.presence_penalty, request.frequency_penalty, request.logit_bias, request.repetition_penalty != 1)
    )


def _draw_token(scores: np.ndarray, draw: Draw) -> int:
    best = int(scores.argmax())
    if not np.isfinite(scores[best]):
        return -1
    if not draw.temperature:
        return best
    with np.errstate(over="ignore"):
        weights = np.exp((scores - scores[best]) / min(max(draw.temperature, 1e-30), 1e30))  # within fp32
    kept = _likeliest(weights, draw)
    totals = kept.cumsum(dtype=np.float64)
    rank = totals.searchsorted(draw.generator().random() * totals[-1], side="right")
    return int(np.flatnonzero(weights == kept[rank])[np.count_nonzero(kept[:rank] == kept[rank])])


def _penalize(logits: np.ndarray, request: Request, tokens: list[int], num_prompt: int) -> np.ndarray:
    if not _has_penalties(request):
        return logits
    scores = logits.copy()
    if (penalty := request.repetition_penalty) != 1:
        seen = np.array(tokens)
        scores[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if request.presence_penalty or request.frequency_penalty:
        written, counts = np.unique(np.array(tokens[num_prompt:], int), return_counts=True)
        scores[written] -= request.presence_penalty + request.frequency_penalty * counts
    if request.logit_bias:
        scores[list(request.logit_bias)] += list(request.logit_bias.values())
    return scores


def _likeliest(weights: np.ndarray, draw: Draw) -> np.ndarray:
    """The weights that pass top_k, top_p and min_p, in transformers' order of filters. The best is 1.

    Sorting the weights alone is ten times faster than sorting their tokens.
    """
    if 0 < draw.top_k < len(weights):
        weights = np.partition(weights, -draw.top_k)[-draw.top_k :]
    if draw.top_p == 1:
        return weights[weights >= np.float32(draw.min_p)]
    total = weights.sum(dtype=np.float64)
    # Tokens this light cannot add up to the tail that top_p drops, so they need no sorting.
    lightest = max(draw.min_p, min(1, (1 - draw.top_p) * total / len(weights)))
    kept = np.sort(weights[weights >= np.float32(lightest)])[::-1]
    return kept[: kept.cumsum(dtype=np.float64).searchsorted(draw.top_p * total) + 1]
