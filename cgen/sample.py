"""Masked logits to a token. The draw depends only on the seed and the place, never on how passes were cut."""

import numpy as np

from cgen.errors import ModelError
from cgen.request import Request
from cgen.sequence import Pick, Sequence

# A call that failed its check would come out the same again, so each further attempt is hotter.
RESAMPLE_TEMPERATURES = (0.0, 0.7, 1.0, 1.4, 2.0)


def sample(logits: np.ndarray, sequence: Sequence) -> Pick:
    """`logits` is fp32 [vocabulary], -inf where the grammar forbids a token."""
    request = sequence.request
    scores = _penalize(logits, sequence)
    token = int(scores.argmax())
    if not np.isfinite(scores[token]):
        raise ModelError("the model's logits are not finite; its weights are damaged or overflow their type")
    if temperature := max(request.temperature, RESAMPLE_TEMPERATURES[sequence.attempt]):
        with np.errstate(over="ignore"):
            weights = np.exp((scores - scores[token]) / max(temperature, 1e-30))
        kept = np.flatnonzero(weights) if sequence.attempt else _likeliest(weights, request)
        totals = weights[kept].cumsum(dtype=np.float64)
        draw = np.random.default_rng([sequence.seed % 2**64, len(sequence.picks), sequence.num_resamples]).random()
        token = int(kept[totals.searchsorted(draw * totals[-1], side="right")])
    if not (request.logprobs or request.top_logprobs):
        return Pick(token, "sampled")
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    count = min(request.top_logprobs, len(logprobs) - 1)
    best = sorted(np.argpartition(-logprobs, count)[:count].tolist(), key=lambda other: -logprobs[other])
    alternatives = tuple((other, float(logprobs[other])) for other in best if logprobs[other] > -np.inf)
    return Pick(token, "sampled", float(logprobs[token]), alternatives)


def _penalize(logits: np.ndarray, sequence: Sequence) -> np.ndarray:
    request = sequence.request
    has_counts = request.presence_penalty or request.frequency_penalty
    if not (has_counts or request.logit_bias or request.repetition_penalty != 1):
        return logits
    scores = logits.copy()
    if (penalty := request.repetition_penalty) != 1:
        seen = np.array(sequence.tokens)
        scores[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if has_counts:
        written, counts = np.unique(np.array(sequence.tokens[sequence.num_prompt :], int), return_counts=True)
        scores[written] -= request.presence_penalty + request.frequency_penalty * counts
    if request.logit_bias:
        scores[list(request.logit_bias)] += list(request.logit_bias.values())
    return scores


def _likeliest(weights: np.ndarray, request: Request) -> np.ndarray:
    """The tokens that pass top_k, top_p and min_p, in transformers' order of filters. The best has weight 1."""
    kept = np.flatnonzero(weights)
    if 0 < request.top_k < len(kept):
        kept = kept[np.argpartition(-weights[kept], request.top_k)[: request.top_k]]
    if request.top_p < 1:
        total = weights[kept].sum(dtype=np.float64)
        # Tokens this light cannot add up to the tail that top_p drops, so they need no sorting.
        kept = kept[weights[kept] >= min(1, (1 - request.top_p) * total / len(kept))]
        kept = kept[np.argsort(-weights[kept], kind="stable")]
        kept = kept[: weights[kept].cumsum(dtype=np.float64).searchsorted(request.top_p * total) + 1]
    return kept[weights[kept] >= request.min_p] if request.min_p else kept
