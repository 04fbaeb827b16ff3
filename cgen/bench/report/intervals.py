"""Estimates with 95% confidence intervals. Each is None when there is no sample."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

NUM_RESAMPLES = 5000


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    count: int

    @property
    def num_true(self) -> int:
        """Of a share."""
        return round(self.value * self.count)

    def __format__(self, spec: str) -> str:
        """`f"{estimate:.0%}"` gives "75% (41% to 93%)". One observation says nothing about spread."""
        value = format(self.value, spec)
        return f"{value} ({self.low:{spec}} to {self.high:{spec}})" if self.count > 1 else value


def share(outcomes: Sequence[bool]) -> Estimate | None:
    """With Wilson's interval, which stays honest at 0% and 100%."""
    if not outcomes:
        return None
    interval = stats.binomtest(sum(outcomes), len(outcomes)).proportion_ci(method="wilson")
    return Estimate(sum(outcomes) / len(outcomes), float(interval.low), float(interval.high), len(outcomes))


def paired_difference(first: Sequence[bool], second: Sequence[bool]) -> Estimate | None:
    """The first share less the second, on the same requests, with Bonett and Price's interval."""
    if not first:
        return None
    differences = [int(a) - int(b) for a, b in zip(first, second, strict=True)]
    padded = len(differences) + 2
    wins, losses = (differences.count(1) + 1) / padded, (differences.count(-1) + 1) / padded
    margin = float(stats.norm.ppf(0.975)) * math.sqrt((wins + losses - (wins - losses) ** 2) / padded)
    low, high = max(-1, wins - losses - margin), min(1, wins - losses + margin)
    return Estimate(sum(differences) / len(differences), low, high, len(differences))


def percentile(values: Sequence[float], percent: float) -> Estimate | None:
    return _bootstrap(lambda sample, axis: np.percentile(sample, percent, axis=axis), values)


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate | None:
    """The ratio of two sums whose terms come in pairs."""
    return _bootstrap(lambda above, below, axis: above.sum(axis) / below.sum(axis), numerators, denominators)


def _bootstrap(statistic: Callable[..., np.ndarray], *samples: Sequence[float]) -> Estimate | None:
    if not (count := len(samples[0])):
        return None
    arrays = [np.asarray(sample, float) for sample in samples]
    value = float(statistic(*arrays, axis=-1))
    if count == 1:
        return Estimate(value, value, value, count)
    rng = np.random.default_rng(0)  # the same results always give the same report
    result = stats.bootstrap(arrays, statistic, paired=True, n_resamples=NUM_RESAMPLES, method="percentile", rng=rng)
    return Estimate(value, float(result.confidence_interval.low), float(result.confidence_interval.high), count)
