"""Shapley values of a Gaussian process that learns, for each row, which players interact."""

import numpy as np
import torch
from torch import Tensor

from bench.core.coalitions import Game, Solver

from . import draws, gp, optimal_design, setups, solvers
from .design import draw_pairs
from .learning import learn
from .process import Array, kernel

LEAST_PAIRS = 15  # beyond the single players; fewer are too few to learn from
_ROUNDING = 1e-6  # of the output's range: what a linear fit may leave, and be taken as exact


def estimator(players: int, budget: int, seed: int, device: torch.device) -> Solver:
    """The solver that evaluates at most `budget` coalitions of each row, which are not all."""
    if budget // 2 < players + 1 + LEAST_PAIRS:
        return gp.estimator(players, budget, seed, device)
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
    """The pairs, with those after the single players in no order, and both sides of each."""
    rng = draws.design_generator(seed, players)
    if players <= optimal_design.MOST_PLAYERS and count <= optimal_design.MOST_PAIRS:
        pairs = optimal_design.choose_pairs(players, count, rng)
    else:
        drawn = draw_pairs(players, count, rng)
        rng.shuffle(drawn[players + 1 :])
        pairs = torch.from_numpy(drawn)
    return pairs, torch.cat([pairs, ~pairs]).view(torch.uint8).to(device)


def shapley_values(pairs: Tensor, side: Array, other: Array) -> Array:
    """(players,), from the game's values on the two sides of `pairs`."""
    players = pairs.shape[1]
    span = np.ptp([side, other])
    if not 0 < span < np.inf:
        return np.full(players, span)  # 0 for a constant game; NaN or infinity is passed on
    side, other = side / span, other / span
    signs, odd = pairs.numpy() * 2.0 - 1, (side - other) / 2
    linear = 2 * np.linalg.solve(signs.T @ signs, signs.T @ odd)
    if np.abs(odd - signs @ linear / 2).max() < _ROUNDING:
        return span * linear
    process, explicit = learn(signs, side, other, linear)
    found = process.shapley()
    if len(process.signs) < len(signs):
        # As in the plain method, a stratified mean estimates what the fit leaves unexplained.
        pulls = process.kernel_coefficients()
        parts = np.array_split(signs, len(signs) // 256 + 1)
        of_kernel = [kernel(part, process.signs, process.weights) @ pulls for part in parts]
        left = odd - np.concatenate(of_kernel) - explicit.columns @ process.coefficients
        found += left @ gp.stratified_weights(pairs).numpy()
    return span * found
