import itertools

import numpy as np
import pytest
import scipy.stats

from bench.ranking import stats


def test_the_interval_is_students():
    sample = np.random.default_rng(0).normal(size=9)
    mean, half = stats.interval(sample)
    expected = scipy.stats.ttest_1samp(sample, 0).confidence_interval()
    assert (mean - half, mean + half) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("seed", range(20))
def test_beats_is_paired_t_or_sign_tests_with_holms_correction(seed):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(9, 6)) + 50 * rng.normal(size=(9, 1)) + 0.7 * np.arange(6)

    def p_value(one, other):
        wins = int((one > other).sum())
        sign = scipy.stats.binomtest(wins, len(one)).pvalue if wins in (0, len(one)) else 1
        return min(sign, scipy.stats.ttest_rel(one, other).pvalue)

    tests = sorted(
        (p_value(scores[:, i], scores[:, j]), i, j) for i, j in itertools.combinations(range(6), 2)
    )
    expected = np.zeros((6, 6), dtype=bool)
    for step, (p, i, j) in enumerate(tests):
        if p > 0.05 / (len(tests) - step):
            break
        expected[(i, j) if scores[:, i].mean() > scores[:, j].mean() else (j, i)] = True
    assert (stats.paired(scores).beats == expected).all()


def test_copies_of_one_noisy_method_are_seldom_told_apart():
    rng = np.random.default_rng(0)
    for copies in (2, 8):
        trials = rng.normal(size=(2000, 9, copies)) + rng.normal(size=(2000, 9, 1))
        assert 0.02 < np.mean([stats.paired(scores).beats.any() for scores in trials]) < 0.065


def test_a_steady_gap_counts_unless_it_is_rounding():
    base = np.linspace(0.3, 0.9, 9)[:, None]
    assert stats.paired(base + np.array([0.01, 0])).beats[0, 1]
    assert not stats.paired(base + np.array([1e-8, 0, 0])).beats.any()
