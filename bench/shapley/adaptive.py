"""Shapley values of a Gaussian process that learns, for each row, which players interact.

Weights are learnt on blocks of the coalitions, since a step is cubic in their number. Every step is
a fixed one, with no line search or test of convergence that a model's rounding could tip.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.core.coalitions import Game, Solver

from . import draws, gp, setups, solvers, terms
from .design import draw_pairs
from .process import HEAVIEST, Array, Process, Terms, kernel

ROUNDS = 2  # each ends with a fit to all coalitions, and searches for products
STEPS = 2  # on the weights, in each round
BLOCK_PAIRS = 280  # beyond the single players
VARIANCE_STEPS = 2  # after each search
SEARCHES = 2  # for products, in each round
PRODUCTS = 0.04  # new ones in each search, as a share of the pairs beyond the single players
CAUTION = 1.0  # in degrees of freedom: the evidence for leaving a weight as it is
_ROUNDING = 1e-6  # of the output's range: what a linear fit may leave, and be taken as exact
REACH = 0.25  # the spread of a player's own term, for what it adds at the two ends


def estimator(players: int, budget: int, seed: int, device: torch.device) -> Solver:
    """The solver that evaluates at most `budget` coalitions of each row, which are not all."""
    pairs, present = setups.prepared(_design, players, budget // 2, seed, device)

    def shares(game: Game) -> Tensor:
        worth = game.values(present).double()
        # The fit is many small factorisations, for which a GPU is no quicker.
        side, other = np.split(worth[0].cpu().numpy(), 2)
        found = torch.from_numpy(shapley_values(pairs, side, other)[None]).to(worth)
        none, everyone = worth[:, 0], worth[:, len(pairs)]
        # The fit passes through both ends but for its nugget.
        found = solvers.with_gap_shared(found, found.abs(), everyone - none)
        return solvers.adding_up(game, found, none, everyone)

    return solvers.row_by_row(draws.shuffling(shares))


def _design(players: int, count: int, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """`draw_pairs` with the drawn ones in a random order, and both sides of each on the device."""
    rng = draws.design_generator(seed, players)
    pairs = draw_pairs(players, count, rng)
    rng.shuffle(pairs[players + 1 :])
    present = np.concatenate([pairs, ~pairs]).view(np.uint8)
    return torch.from_numpy(pairs), torch.from_numpy(present).to(device)


def shapley_values(pairs: Tensor, side: Array, other: Array) -> Array:
    """(players,), from the game's values on the two sides of `pairs`."""
    players = pairs.shape[1]
    span = np.ptp([side, other])
    if not 0 < span < np.inf:
        return np.full(players, span)  # zeros for a constant game, and no numbers for no numbers
    side, other = side / span, other / span
    signs, odd = pairs.numpy() * 2.0 - 1, (side - other) / 2
    linear = 2 * np.linalg.solve(signs.T @ signs, signs.T @ odd)
    if np.abs(odd - signs @ linear / 2).max() < _ROUNDING:
        return span * linear
    process, explicit = _learn(signs, side, other, linear)
    found = process.shapley()
    if len(process.signs) < len(signs):
        # As in the plain method, a stratified mean estimates what the fit leaves unexplained.
        pulls = process.kernel_coefficients()
        parts = np.array_split(signs, len(signs) // 256 + 1)
        of_kernel = [kernel(part, process.signs, process.weights) @ pulls for part in parts]
        left = odd - np.concatenate(of_kernel) - explicit.columns @ process.coefficients
        found += left @ gp.stratified_weights(pairs).numpy()
    return span * found


def _learn(signs: Array, side: Array, other: Array, linear: Array) -> tuple[Process, Terms]:
    """The process on as many pairs as a fit takes, and its terms on all pairs.

    linear: the Shapley values of a linear fit.
    """
    players, odd = signs.shape[1], (side - other) / 2
    fitted = np.arange(min(len(signs), players + 1 + gp.FITTED_PAIRS))
    drawn = len(fitted) - players - 1
    blocks = _blocks(players, drawn)
    # What each player adds to nobody, and to everybody else.
    first, last = side[1 : players + 1] - side[0], other[0] - other[1 : players + 1]
    weights = _first_weights(np.abs(linear) + np.abs(first - last))
    # A player that changes nothing at either end is taken as ignored, unless the kernel sees more.
    spreads = REACH * (np.abs(first) + np.abs(last))
    scale = np.mean((odd - signs @ linear / 2) ** 2) / np.sinh(weights.sum())
    direction = terms.best_direction(signs, side, other, linear)
    waves = terms.waves(signs, direction, terms.first_wave_variances(weights))
    of_waves, of_products = (
        slice(players, players + terms.WAVES),
        slice(players + terms.WAVES, None),
    )
    members, coefficients = np.empty((0, players), bool), np.empty(0)
    products = terms.products(signs, members, weights)
    for _ in range(ROUNDS):
        rest = odd - products.columns @ coefficients
        for block in itertools.islice(blocks, STEPS):
            smooth = terms.lines(signs, spreads**2 / scale) + waves
            process = Process(signs[block], rest[block], weights, smooth.on(block))
            process.learn_variances()
            weights, scale = process.better_weights(CAUTION), process.scale
            waves = replace(waves, variances=process.terms.variances[of_waves])

        smooth = terms.lines(signs, spreads**2 / scale) + waves
        process = Process(signs[fitted], odd[fitted], weights, (smooth + products).on(fitted))
        for _ in range(SEARCHES):
            parents = members[np.argsort(-np.abs(coefficients))[: terms.SEARCHED]]
            found = terms.strongest_products(process, parents, int(PRODUCTS * drawn))
            more = terms.products(signs, found, weights)
            process.add(more.on(fitted))
            for _ in range(VARIANCE_STEPS):
                process.learn_variances()
            products = replace(products + more, variances=process.terms.variances[of_products])
            members, coefficients = np.vstack([members, found]), process.coefficients[of_products]
        waves = replace(waves, variances=process.terms.variances[of_waves])
    return process, smooth + products


def _first_weights(importance: Array) -> Array:
    """In proportion to each player's importance, and as much in all as the plain method has."""
    floored = importance + 0.03 * importance.mean() + 1e-12
    return np.minimum(HEAVIEST, 4 * floored / floored.sum())


def _blocks(players: int, drawn: int) -> Iterator[NDArray[np.intp]]:
    """Without end: the single players, with the next `BLOCK_PAIRS` of the drawn pairs."""
    singles, size = np.arange(players + 1), min(drawn, BLOCK_PAIRS)
    for start in itertools.count(0, size):
        others = np.arange(start, start + size) % max(drawn, 1)
        yield np.concatenate([singles, len(singles) + others])
