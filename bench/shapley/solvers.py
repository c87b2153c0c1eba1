"""What estimators on coalitions share: parts, shuffles, and limits on their designs."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.core.coalitions import Game, Solver
from bench.core.seeding import permutations
from bench.errors import Skip

TABLE_VALUES = 2**18  # how many numbers a solver holds at a time, unless one row needs more
MOST_PLAYERS = 4096  # every fit is cubic in the players
MOST_ENTRIES = 2**26  # budget × players


def in_parts(solver: Solver, cost: int) -> Solver:
    """The same solver, a few rows at a time, where it holds `cost` numbers for each row."""
    step = max(1, TABLE_VALUES // cost)

    def solve_parts(game: Game) -> Tensor:
        shares = game.problem.inputs.new_empty(game.features.shape)
        for start in range(0, len(shares), step):
            shares[start : start + step] = solver(game.take(slice(start, start + step)))
        return shares

    return solve_parts


def row_by_row(solver: Solver) -> Solver:
    return in_parts(solver, TABLE_VALUES)


def shuffling(solver: Solver, generator: torch.Generator) -> Solver:
    """The same solver, with each row's players in a random order of its own.

    A player's error depends on its place in a design. Where rows share one, this keeps their errors
    from lining up.
    """

    def solve_shuffled(game: Game) -> Tensor:
        order = permutations(generator, *game.features.shape)
        shares = solver(game.reordered(order)).cpu()
        return torch.empty_like(shares).scatter_(1, order, shares)

    return solve_shuffled


def full_rank(design: NDArray[np.float64]) -> bool:
    """Whether a regression on these columns has one solution."""
    return bool(np.linalg.matrix_rank(design.T @ design, hermitian=True) == design.shape[1])


def in_words(players: int) -> str:
    return f"{players:,} features that differ from the baseline"


def check_design(players: int, budget: int, least: int | None = None) -> None:
    """Raise Skip unless a fit to `budget` coalitions of so many players is possible.

    least: by default a complementary pair for each player and (none, all), or else every coalition.
    """
    if players > MOST_PLAYERS:
        raise Skip(f"{in_words(players)} are too many; the limit is {MOST_PLAYERS:,}")
    least = least or min(2 * players + 2, 2**players)
    if budget < least:
        raise Skip(
            f"a budget of {budget:,} is too small for {in_words(players)}; the least is {least:,}"
        )
    if budget * players > MOST_ENTRIES:
        raise Skip(
            f"a budget of {budget:,} is too large for {in_words(players)}; "
            f"the most is {MOST_ENTRIES // players:,}"
        )
