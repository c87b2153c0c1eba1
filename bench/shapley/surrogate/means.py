"""Means of sampled orders, improved by what is known of their expectation, and still unbiased.

A weight that is fitted to the samples would bias their mean. So each sample gets weights that
were fitted to the other samples alone. Samples are (orders, features).
"""

import numpy as np
import torch
from torch import Tensor

from ..errors import widening


def draw(rows: int, features: int, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Random row numbers (count,), and each feature's place (count, features) in a random order."""
    places = rng.permuted(np.tile(np.arange(features), (count, 1)), axis=1)
    return torch.from_numpy(rng.integers(rows, size=count)), torch.from_numpy(places)


def _products_without(left: Tensor, right: Tensor) -> Tensor:
    """For each sample and feature, the sum of the others' products about their own means."""
    products = (left - left.mean(0)) * (right - right.mean(0))
    return products.sum(0) - products * len(left) / (len(left) - 1)


def _squares_without(samples: Tensor) -> Tensor:
    """Exactly 0 where all the others are alike, which the subtraction leaves as rounding."""
    squares = _products_without(samples, samples)
    return squares.where(squares > 1e-9 * squares.amax(0), 0)


def slopes_without(samples: Tensor, controls: Tensor, *, pooled: bool) -> Tensor:
    """For each sample, the slope of the others on their controls; if pooled, one for them all."""
    products, squares = _products_without(samples, controls), _squares_without(controls)
    if pooled:
        products, squares = products.sum(1, keepdim=True), squares.sum(1, keepdim=True)
    return torch.where(squares > 0, products / squares, 0)


def adding_up(samples: Tensor, total: Tensor, read: Tensor) -> Tensor:
    """Each sample made to sum to `total`, which is what its sum is expected to be.

    A feature takes a part of the gap as large as its variance. Where no other sample varies, the
    features that the model is known to `read` (features,) take equal parts.
    """
    doubts = _squares_without(samples)
    doubts = doubts.where(doubts.sum(1, keepdim=True) > 0, read.double())
    parts = (doubts / doubts.sum(1, keepdim=True)).nan_to_num()
    return samples + parts * (total - samples.sum(1, keepdim=True))


def variance(samples: Tensor) -> Tensor:
    """(features,): that of the mean, widened so that 1.96 deviations hold 95% on few samples."""
    return samples.var(0) / len(samples) * widening(len(samples) - 1) ** 2
