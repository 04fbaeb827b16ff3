import numpy as np
import pytest

from cgen.bench.report import intervals


def test_a_perfect_share_keeps_its_doubt():
    estimate = intervals.share([True] * 20)
    assert estimate.low == pytest.approx(20 / (20 + 1.96**2), abs=1e-4)
    assert f"{estimate:.0%}" == "100% (84% to 100%)"


def test_paired_intervals_cover_the_truth():
    draws = np.random.default_rng(0).random((400, 100))
    estimates = [intervals.paired_difference(list(row < 0.6), list((row > 0.05) & (row < 0.55))) for row in draws]
    assert 0.92 < np.mean([estimate.low <= 0.1 <= estimate.high for estimate in estimates]) < 0.99


def test_a_ratio_keeps_its_pairs_together():
    estimate = intervals.ratio([3, 30, 300], [1, 10, 100])
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx((3, 3, 3))


def test_a_percentile_lies_in_its_interval():
    estimate = intervals.percentile(list(range(101)), 95)
    assert 85 < estimate.low < estimate.value == 95 < estimate.high


def test_too_few_observations_give_no_interval():
    assert intervals.share([]) is intervals.ratio([], []) is intervals.paired_difference([], []) is None
    assert f"{intervals.percentile([2], 50):.1f}" == "2.0"
