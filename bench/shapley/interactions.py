"""Shapley interaction values of any model, from its outputs: enumerated, or else sampled.

What a pair adds to a coalition S is v(S + i + j) − v(S + i) − v(S + j) + v(S). Its interaction is
the mean of that, where S holds each other player with one chance, drawn evenly from 0 to 1. In
SHAP's convention, entries (i, j) and (j, i) each get half.

A method declares one of these functions. Each returns (rows, features, features), with zeros on
the diagonal, against the problem's population or else its reference.
"""

import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.core import coalitions
from bench.core.coalitions import Game
from bench.core.problem import Problem
from bench.errors import Skip

from . import budgets, draws, enumeration, unread

MOST_MODEL_ROWS = 10**9  # in one call
USUAL_BUDGET = 2048
USUAL_SAMPLES = 32  # for each pair, at least
COSTLY_SAMPLES = 8
LEAST_SAMPLES = 2
FIRST_SHARE = 0.3  # of the budget, which all pairs share equally
STRETCH = 8
# An estimate's variance, as a share of its squares:
NOISY, ROUGH = 0.05, 0.3
FLOOR = 0.05  # of the pairs' mean variance; a pair may have shown none of its own by chance


def none(problem: Problem) -> Tensor:
    """For a sum of one term for each feature."""
    return problem.inputs.new_zeros(len(problem.inputs), problem.features, problem.features)


def exact(problem: Problem, **_: Any) -> Tensor:
    """From every coalition on every row of the reference."""
    players = int(coalitions.player_counts(problem).max())
    enumeration.check_players(players)
    return _by_row(problem, problem.reference.shape[1] * 2**players)


def estimate(problem: Problem, *, budget: int | None = None, **_: Any) -> Tensor:
    """With a row's `budget` of model rows for each two features. It enumerates where that fits."""
    halves = max(2, problem.features) / 2
    if budget is not None:
        return _by_row(problem, halves * budget)
    if problem.kind in budgets.COSTLY_KINDS:
        return _by_row(problem, halves * COSTLY_SAMPLES * problem.features)
    return _by_row(problem, halves * max(USUAL_BUDGET, USUAL_SAMPLES * problem.features), STRETCH)


def _by_row(problem: Problem, budget: float, stretch: int = 1) -> Tensor:
    """stretch: how many budgets a row may take while its estimate is noisy."""
    if problem.population is not None:
        problem = replace(problem, background=problem.population, population=None)
    count, others = len(problem.inputs), problem.reference.shape[1]
    whole = others * 2 ** min(problem.features, enumeration.MOST_PLAYERS + 1)
    if count * min(budget, whole) > MOST_MODEL_ROWS:
        raise Skip(
            f"the interactions of {count:,} rows would take {count * min(budget, whole):,.0f} "
            f"model rows, and the limit is {MOST_MODEL_ROWS:,}; give fewer rows, or group features"
        )
    result, noises = none(problem), []
    for at in range(count):
        row = problem.take(slice(at, at + 1))
        features = coalitions.players(row).nonzero()[:, 1]
        if (players := len(features)) < 2:
            continue
        game = Game(row, features.new_zeros(1), features[None])
        small = players <= enumeration.MOST_PLAYERS and others * 2**players <= budget
        found, noise = (_enumerated(game), 0.0) if small else _sampled(game, budget, stretch)
        noises.append(noise)
        first, second = (features[side] for side in np.triu_indices(players, 1))
        result[at, first, second] = result[at, second, first] = torch.tensor(found / 2).to(result)
    if noises and np.mean(noises) > ROUGH:
        warnings.warn(
            "the interactions are rough estimates, with much noise; group features, give the "
            "method a larger budget, or explain a classifier's margin in place of its probability",
            stacklevel=2,
        )
    return result


def _enumerated(game: Game) -> np.ndarray:
    """(pairs,), in the order of `np.triu_indices`."""
    players, bits = game.size, torch.arange(game.size, dtype=torch.int32)

    def draw(_: slice, some: slice) -> Tensor:
        """Player 0 has the highest bit, and so the table's first axis."""
        return torch.arange(some.start, some.stop, dtype=torch.int32)[:, None] >> bits.flip(0) & 1

    worths = game.drawn_values(2**players, draw)[0].cpu()
    table, rounding = worths.double().numpy(), float(unread.tolerance(worths))
    by_size = [1 / ((players - 1) * math.comb(players - 2, size)) for size in range(players - 1)]
    weights = np.array(by_size)[np.bitwise_count(np.arange(2 ** (players - 2)))]
    found = []
    for first in range(players):
        gains = np.diff(table.reshape(2**first, 2, -1), axis=1)
        for second in range(first, players - 1):  # among the players that are left
            effects = np.diff(gains.reshape(2**second, 2, -1), axis=1).ravel()
            found.append(effects @ weights if np.abs(effects).max() > rounding else 0.0)
    return np.array(found)


def _sampled(game: Game, budget: float, stretch: int) -> tuple[np.ndarray, float]:
    """(pairs,), and the share of their squares that is noise.

    After a first round on all pairs, rounds go to those with the most doubt.
    """
    problem = game.problem
    rng = draws.row_generator(draws.seed_of(problem), problem.inputs)
    pairs = np.column_stack(np.triu_indices(game.size, 1))
    counts, sums, squares, largest = np.zeros((4, len(pairs)))
    chosen = np.ones(len(pairs), bool)
    samples = max(LEAST_SAMPLES, int(FIRST_SHARE * budget / _cost(pairs)))
    rounding = spent = noise = 0.0
    while samples:
        effects, tolerance = _effects(game, pairs[chosen], samples, rng)
        spent, rounding = spent + samples * _cost(pairs[chosen]), max(rounding, tolerance)
        counts[chosen] += samples
        sums[chosen] += effects.sum(0)
        squares[chosen] += np.square(effects).sum(0)
        largest[chosen] = np.maximum(largest[chosen], np.abs(effects).max(0))
        if largest.max() <= rounding:
            break
        variances = (squares / counts - np.square(sums / counts)).clip(0)
        noise = (variances / (counts - 1)).sum() / max(np.square(sums / counts).sum(), 1e-300)
        # What one more sample takes off a pair's squared error.
        gains = (variances + FLOOR * variances.mean() / np.sqrt(counts)) / np.square(counts)
        chosen = gains >= gains.max() / 16
        left = budget * (stretch if noise > NOISY else 1) - spent
        samples = max(0, int(min(np.median(counts[chosen]), left / _cost(pairs[chosen]))))
    return np.where(largest > rounding, sums / counts, 0), noise


def _cost(pairs: np.ndarray) -> int:
    """The model rows of one sample for each of these pairs (pairs, 2)."""
    return 1 + len(np.unique(pairs)) + len(pairs)


def _effects(
    game: Game, pairs: np.ndarray, samples: int, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """(samples, pairs): what each pair adds to random coalitions; and how much rounding may add.

    A sample is one coalition on one row of the reference. It is evaluated as it is, with each
    player changed, and with each pair changed, so that a pair costs about one model row.
    """
    problem, device = game.problem, game.rows.device
    players, places = np.unique(pairs, return_inverse=True)
    nobody = game.size  # a column that is dropped
    singles = np.column_stack([[nobody, *players], np.full(1 + len(players), nobody)])
    changed = torch.from_numpy(np.concatenate([singles, pairs])).to(device)
    chances = (np.arange(samples) + rng.random(samples)) / samples
    present = rng.random((samples, game.size)) < chances[:, None]
    starts = torch.from_numpy(present).to(device)

    def draw(rows: slice, some: slice) -> Tensor:
        flips = starts.new_zeros(len(changed[some]), nobody + 1).scatter_(1, changed[some], True)
        return starts[rows, None] ^ flips[:, :nobody]

    reference = problem.reference[0]
    others = np.resize(rng.choice(len(reference), min(samples, len(reference)), False), samples)
    # Without its background, or each copy of the row would take a copy of that along.
    single = replace(game, problem=replace(problem, averaged=False, background=reference[:1]))
    copies = single.take(game.rows.new_zeros(samples))
    copies = replace(copies, problem=replace(copies.problem, baseline=reference[others]))
    worths = copies.drawn_values(len(changed), draw).cpu()

    table, (first, second) = worths.double().numpy(), 1 + places.reshape(-1, 2).T
    effects = table[:, len(singles) :] - table[:, first] - table[:, second] + table[:, :1]
    signs = np.where(present[:, pairs[:, 0]] == present[:, pairs[:, 1]], 1, -1)
    return effects * signs, float(unread.tolerance(worths.flatten()))
