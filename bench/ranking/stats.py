"""Intervals and paired tests over units."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit

ALPHA = 0.05
# Differences this small are rounding, however steady they are.
RELATIVE_NOISE, ABSOLUTE_NOISE = 1e-6, 1e-9


def interval(values: ArrayLike) -> tuple[float, float]:
    """The mean, and the half-width of its 95% Student interval (NaN for a single value)."""
    sample = np.asarray(values, dtype=float)
    if len(sample) < 2:
        return float(sample.mean()), math.nan
    error = sample.std(ddof=1) / math.sqrt(len(sample))
    return float(sample.mean()), float(stdtrit(len(sample) - 1, 1 - ALPHA / 2) * error)


def beats(scores: NDArray[np.float64]) -> NDArray[np.bool_]:
    """[i, j]: whether method i's scores are significantly higher than method j's.

    scores: (units, methods). Two-sided paired t-tests, with Holm's correction over all pairs.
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
    real = gap > ABSOLUTE_NOISE + RELATIVE_NOISE * np.abs(means)
    with np.errstate(divide="ignore", invalid="ignore"):
        t = np.where(real, gap / np.sqrt(squares / (units * (units - 1))), 0.0)
    # All tests share their degrees of freedom, so each of Holm's steps is a threshold on t.
    undecided = methods * (methods - 1) // 2
    while undecided:
        new = (t > stdtrit(units - 1, 1 - ALPHA / undecided / 2)) & ~found
        if not new.any():
            break
        found |= new
        undecided -= int(new.sum())
    return found
