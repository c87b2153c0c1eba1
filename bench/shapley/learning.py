"""Learning a game's prior from its own values: the kernel's weights, and the terms beside it.

Weights are learnt on blocks of the pairs, since a step is cubic in their number. Every step is a
fixed one, with no line search or test of convergence that a model's rounding could tip.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from . import gp, terms
from .process import HEAVIEST, Array, Process, Terms

ROUNDS = 2  # each has steps on the weights, then a fit to all pairs and searches for products
STEPS = 2
SEARCHES = 2
VARIANCE_STEPS = 2  # after each search
BLOCK_PAIRS = 280  # beyond the single players
PRODUCTS = 0.04  # new ones in each search, as a share of the pairs beyond the single players


def learn(signs: Array, side: Array, other: Array, linear: Array) -> tuple[Process, Terms]:
    """The process on as many pairs as a fit takes, and its terms on all pairs.

    signs: (pairs, players), which start as `draw_pairs` does.
    side, other: (pairs,), the game's values at `signs` and at their complements.
    linear: (players,), the Shapley values of a linear fit.
    """
    learner = _Learner(signs, side, other, linear)
    for _ in range(ROUNDS):
        for _ in range(STEPS):
            learner.improve_weights()
        process, explicit = learner.fit()
    return process, explicit


class _Learner:
    """What is known so far of one game's prior."""

    def __init__(self, signs: Array, side: Array, other: Array, linear: Array) -> None:
        self.signs, self.odd, self.estimate = signs, (side - other) / 2, linear
        players = signs.shape[1]
        self.fitted = np.arange(min(len(signs), players + 1 + gp.FITTED_PAIRS))
        self.drawn = len(self.fitted) - players - 1
        self.blocks = _blocks(players, self.drawn)

        # What each player adds to nobody, and to everybody else. One that changes neither is taken
        # as ignored, unless the kernel sees more.
        first, last = side[1 : players + 1] - side[0], other[0] - other[1 : players + 1]
        self.reach = np.abs(first) + np.abs(last)
        self.weights = _first_weights(np.abs(linear) + np.abs(first - last))
        self.scale = np.mean((self.odd - signs @ linear / 2) ** 2) / np.sinh(self.weights.sum())

        # Waves along the best direction suit thresholds, and those along the estimate suit trees.
        direction = terms.best_direction(signs, side, other, linear)
        self.best_waves = terms.waves(signs, direction, self.weights)
        self.wave_variances = np.tile(self.best_waves.variances, 2)
        self.of_waves = slice(players, players + len(self.wave_variances))

        self.members, self.coefficients = np.empty((0, players), bool), np.empty(0)
        self.products = terms.products(signs, self.members, self.weights)

    def improve_weights(self) -> None:
        """One step on the next block, with the products held as they were last fitted."""
        block = next(self.blocks)
        rest = self.odd - self.products.columns @ self.coefficients
        process = Process(self.signs[block], rest[block], self.weights, self._smooth().on(block))
        process.learn_variances()
        self.weights, self.scale = process.better_weights(), process.scale
        self.wave_variances = process.terms.variances[self.of_waves]
        if len(block) == len(self.fitted):
            self.estimate = process.shapley() + self.coefficients @ self.products.shapley

    def fit(self) -> tuple[Process, Terms]:
        """Fit everything together, and add the products that the kernel turns out to carry."""
        fitted, smooth = self.fitted, self._smooth()
        explicit = (smooth + self.products).on(fitted)
        process = Process(self.signs[fitted], self.odd[fitted], self.weights, explicit)
        of_products = slice(len(smooth.variances), None)
        for _ in range(SEARCHES):
            strongest = np.argsort(-np.abs(self.coefficients))[: terms.SEARCHED]
            count = int(PRODUCTS * self.drawn)
            found = terms.strongest_products(process, self.members[strongest], count)
            more = terms.products(self.signs, found, self.weights)
            process.add(more.on(fitted))
            for _ in range(VARIANCE_STEPS):
                process.learn_variances()
            self.members = np.vstack([self.members, found])
            self.products = replace(
                self.products + more, variances=process.terms.variances[of_products]
            )
            self.coefficients = process.coefficients[of_products]
        self.wave_variances = process.terms.variances[self.of_waves]
        self.estimate = process.shapley()
        return process, smooth + self.products

    def _smooth(self) -> Terms:
        waves = self.best_waves + terms.waves(self.signs, self.estimate, self.weights)
        lines = terms.lines(self.signs, self.reach**2 / self.scale)
        return lines + replace(waves, variances=self.wave_variances)


def _first_weights(importance: Array) -> Array:
    """In proportion to each player's importance, and as much in all as the plain method has."""
    floored = importance + 0.03 * importance.mean() + 1e-12
    return np.minimum(HEAVIEST, 4 * floored / floored.sum())


def _blocks(players: int, drawn: int) -> Iterator[NDArray[np.intp]]:
    """Without end: the single players, with the next `BLOCK_PAIRS` of the drawn pairs."""
    singles, size = np.arange(players + 1), min(drawn, BLOCK_PAIRS)
    for start in itertools.count(0, size):
        others = np.arange(start, start + size) % drawn
        yield np.concatenate([singles, len(singles) + others])
