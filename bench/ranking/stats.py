"""Intervals and paired tests over units."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit

ALPHA = 0.05
RELATIVE_NOISE = 1e-6  # a difference this small beside the score is rounding, however steady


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


def unpaired(old: ArrayLike, new: ArrayLike, tests: int = 1) -> tuple[float, float]:
    """Like `interval`, for the change of mean between two independent samples (Welch's)."""
    samples = np.asarray(old, dtype=float), np.asarray(new, dtype=float)
    change = float(samples[1].mean() - samples[0].mean())
    sizes = np.array([len(sample) for sample in samples])
    if sizes.min() < 2:
        return change, math.nan
    variances = np.array([sample.var(ddof=1) for sample in samples]) / sizes
    if not variances.any():
        return change, 0.0
    shares = variances / variances.sum()
    freedom = 1 / float((shares**2 / (sizes - 1)).sum())
    return change, critical(freedom, tests) * math.sqrt(variances.sum())


def beats(scores: NDArray[np.float64], rounding: float = 0.0) -> NDArray[np.bool_]:
    """[i, j]: whether method i's scores are significantly higher than method j's.

    scores: (units, methods). Two-sided paired t-tests, with Holm's correction over all pairs.
    rounding: a difference up to this size never counts.
    """
    units, methods = scores.shape
    found = np.zeros((methods, methods), dtype=bool)
    if units < 2:
        return found
    means = scores.mean(0)
    # Taking out what a unit gives every method leaves the differences, and keeps them precise.
    spread = scores - means
    spread -= np.median(spread, axis=1, keepdims=True)
    products = spread.T @ spread
    squares = (products.diagonal()[:, None] + products.diagonal() - 2 * products).clip(min=0)
    gap = means[:, None] - means
    real = gap > rounding + RELATIVE_NOISE * np.abs(means)
    with np.errstate(divide="ignore", invalid="ignore"):
        t = np.where(real, gap / np.sqrt(squares / (units * (units - 1))), 0.0)
    # All tests share their degrees of freedom, so each of Holm's steps is a threshold on t.
    undecided = methods * (methods - 1) // 2
    while undecided:
        new = (t > critical(units - 1, undecided)) & ~found
        if not new.any():
            break
        found |= new
        undecided -= int(new.sum())
    return found
