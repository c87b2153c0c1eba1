"""Intervals and paired tests over units."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri, stdtrit

ALPHA = 0.05
RELATIVE_NOISE = 1e-6  # a difference this small beside the score is rounding, however steady
ENOUGH_ROWS = 20  # a run in rounds does not end on fewer, unless its data or its limit does
EARLY_SHARE = 0.1  # of ALPHA, for the looks at fewer rows than that
SKEWNESS = 4.0  # that differences between two methods' rows may have


def critical(freedom: float, tests: int = 1) -> float:
    """The t beyond which one of so many two-sided tests is significant."""
    return float(stdtrit(freedom, 1 - ALPHA / tests / 2))


def interval(values: ArrayLike, tests: int = 1) -> tuple[float, float]:
    """The mean, and the half-width of its 95% Student interval (NaN for a single value).

    With several `tests`, it is widened so that all their intervals hold together.
    """
    sample = np.asarray(values, dtype=float)
    if len(sample) < 2:
        return float(sample.mean()), math.nan
    error = sample.std(ddof=1) / math.sqrt(len(sample))
    return float(sample.mean()), float(critical(len(sample) - 1, tests) * error)


def unpaired(
    old: ArrayLike, new: ArrayLike, tests: int = 1, rows: ArrayLike | None = None
) -> tuple[float, float]:
    """Like `interval`, for the change of mean between two independent samples (Welch's).

    rows: how many each sample covers, where its units are means of unequal numbers of rows.
    """
    samples = np.asarray(old, dtype=float), np.asarray(new, dtype=float)
    change = float(samples[1].mean() - samples[0].mean())
    sizes = np.array([len(sample) for sample in samples])
    if sizes.min() < 2:
        return change, math.nan
    variances = np.array([sample.var(ddof=1) for sample in samples]) / sizes
    if not variances.any():
        return change, 0.0
    if rows is None:
        shares = variances / variances.sum()
        freedom = 1 / float((shares**2 / (sizes - 1)).sum())
    else:
        # A row's variance is the larger of the two samples', as a few rows may all score the same.
        counts, freedom = np.asarray(rows), sizes.min() - 1
        variances = (variances * counts).max() / counts
    return change, critical(freedom, tests) * math.sqrt(variances.sum())


@dataclass(frozen=True)
class Design:
    """How the units came about, which sets how strong the evidence must be.

    of_rows: they are rows of one model, whose scores can be far from normal.
    most_rows: where the run looked at them after each round, how many it could have taken.
    """

    of_rows: bool = False
    most_rows: int | None = None

    def share(self, units: NDArray[np.int_]) -> NDArray[np.float64]:
        """The part of ALPHA that a look at so many units may spend. The rows double each round."""
        if self.most_rows is None:
            return np.ones(units.shape)
        enough = min(ENOUGH_ROWS, self.most_rows)
        looks = 1 + math.ceil(math.log2(self.most_rows / enough))
        return np.where(units < enough, EARLY_SHARE, (1 - EARLY_SHARE) / looks)

    def critical(self, units: NDArray[np.int_], tests: int) -> NDArray[np.float64]:
        """The t that a difference must pass. It is NaN for a single unit.

        On rows, it is at least a lone test's, plus Cornish and Fisher's term for SKEWNESS. The
        sample's own skewness will not do: t misleads just when the long tail has not been seen.
        """
        level = ALPHA / 2 * self.share(units)
        plain: NDArray[np.float64] = -stdtrit(units - 1, level / tests)
        if not self.of_rows:
            return plain
        for_skew = SKEWNESS * (2 * ndtri(level) ** 2 + 1) / (6 * np.sqrt(units))
        return np.maximum(plain, for_skew - stdtrit(units - 1, level))


@dataclass(frozen=True)
class Pairs:
    """Each [i, j] compares method i with method j, on the units that both have.

    gap: i's mean less j's.
    half: the half-width of its interval, which is NaN on a single unit.
    beats: i is significantly higher.
    """

    units: NDArray[np.int_]
    gap: NDArray[np.float64]
    half: NDArray[np.float64]
    beats: NDArray[np.bool_]


def paired(scores: NDArray[np.float64], rounding: float = 0.0, design: Design = Design()) -> Pairs:
    """Two-sided paired t-tests, with Holm's correction over all pairs.

    A method that never loses a unit also counts as far as a sign test allows, since a few large
    wins would otherwise drown the rest.

    scores: (units, methods), with NaN where a method lacks the unit.
    rounding: a difference up to this size never counts.
    """
    methods, known = scores.shape[1], ~np.isnan(scores)
    scores = np.where(known, scores, 0.0)
    units = (known.T.astype(float) @ known).astype(int).clip(min=1)
    noise = rounding + RELATIVE_NOISE * np.abs(scores.sum(0) / units.diagonal())
    gap, error, wins = np.zeros((3, methods, methods))
    for one in range(methods):
        both = known & known[:, [one]]
        differences = (scores[:, [one]] - scores) * both
        gap[one] = differences.sum(0) / units[one]
        error[one] = (((differences - gap[one]) * both) ** 2).sum(0)
        wins[one] = (differences > noise).sum(0)
    error = np.sqrt(error / (units * (units - 1)).clip(min=1))
    sign_test = np.where(wins.T == 0, 0.5**wins, 1.0) / (ALPHA / 2 * design.share(units))

    counts, real = np.arange(1, len(scores) + 1), gap > noise
    beats = np.zeros_like(real)
    while True:
        undecided = max(1, methods * (methods - 1) // 2 - int(beats.sum()))
        half = design.critical(counts, undecided)[units - 1] * error
        new = real & ((gap > half) | (sign_test * undecided < 1)) & ~beats
        if not new.any():
            return Pairs(units, gap, half, beats)
        beats |= new
