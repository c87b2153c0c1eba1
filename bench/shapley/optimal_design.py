"""For small budgets: the pairs that leave the Gaussian process least unsure of the Shapley values.

This is greedy A-optimal design. What a pair tells does not depend on the model's answer, so one
design serves every row with as many players. The sizes stay those of a random design: left free,
the choice falls on halves alone, which is far worse for a model that saturates.
"""

import numpy as np
import torch
from torch import Tensor

from . import gp
from .design import draw_pairs

# Beyond either, a random design is about as good.
MOST_PLAYERS = 48
MOST_PAIRS = 160

_CANDIDATES = 1024
_LINEAR_VARIANCE = 100.0  # stands for the flat prior on the linear terms
_JITTER = 1e-3  # breaks ties, which rounding would break differently on another machine


def choose_pairs(players: int, count: int, rng: np.random.Generator) -> Tensor:
    """(count, players): (none, all), every single player, and the most telling other pairs."""
    candidates = torch.from_numpy(draw_pairs(players, min(_CANDIDATES, 2 ** (players - 1)), rng))
    jitter = torch.from_numpy(rng.uniform(1, 1 + _JITTER, len(candidates)))
    posterior, chosen = _Posterior(candidates, count), list(range(players + 1))
    for place in chosen:
        posterior.observe(place)
    # The candidates are in order of size, so even steps through them keep each size's share.
    sizes, wanted = candidates.sum(1), count - len(chosen)
    steps = (rng.permutation(wanted) + 0.5) * (len(candidates) - len(chosen)) / wanted
    for size in sizes[len(chosen) + steps.astype(int)]:
        gains = torch.where(sizes == size, posterior.gains() * jitter, -1)
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        posterior.observe(chosen[-1])
    return candidates[chosen]


class _Posterior:
    """The process's covariances on the candidates, given at most `most` of them."""

    def __init__(self, candidates: Tensor, most: int) -> None:
        self._signs = candidates.double() * 2 - 1
        self._with_values = gp.kernel_shapley(candidates) + 2 * _LINEAR_VARIANCE * self._signs
        self._variances = self._prior(0)[0].repeat(len(candidates))
        # The first `_seen` rows F give the posterior covariance, as the prior's less FᵀF.
        self._factor, self._seen = self._signs.new_empty(most, len(candidates)), 0

    def gains(self) -> Tensor:
        """(candidates,): how much each would lower the summed variance of the Shapley values."""
        return self._with_values.square().sum(1) / self._variances

    def observe(self, place: int) -> None:
        earlier, spread = self._factor[: self._seen], self._variances[place].sqrt()
        new = (self._prior(place) - earlier[:, place] @ earlier) / spread
        self._with_values -= torch.outer(new, self._with_values[place] / spread)
        self._variances -= new.square()
        self._factor[self._seen] = new
        self._seen += 1

    def _prior(self, place: int) -> Tensor:
        """(candidates,): their covariance with one of them."""
        signs = self._signs[place]
        return gp.kernel(signs[None], self._signs)[0] + _LINEAR_VARIANCE * (self._signs @ signs)
