"""What estimators on coalitions share: parts, adding up, and limits on their designs."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.core.coalitions import Game, Solver
from bench.errors import Skip

TABLE_VALUES = 2**18  # how many numbers a solver holds at a time, unless one row needs more
MOST_PLAYERS = 4096  # every fit is cubic in the players
MOST_ENTRIES = 2**26  # coalitions × players
GAP = 1e-3  # how far values may be from adding up, as a share of the output


def in_parts(solver: Solver, cost: int) -> Solver:
    """The same solver, a few rows at a time, where it holds `cost` numbers for each row."""
    step = max(1, TABLE_VALUES // cost)

    def solve_parts(game: Game) -> Tensor:
        if len(game.rows) <= step:
            return solver(game)
        shares = game.problem.inputs.new_empty(game.features.shape)
        for start in range(0, len(shares), step):
            shares[start : start + step] = solver(game.take(slice(start, start + step)))
        return shares

    return solve_parts


def row_by_row(solver: Solver) -> Solver:
    return in_parts(solver, TABLE_VALUES)


def adding_up(game: Game, shares: Tensor, none: Tensor, everyone: Tensor) -> Tensor:
    """`shares` in the inputs' precision, or Skip if they do not then sum to everyone − none."""
    return rounded(shares, game.problem.inputs.dtype, none, everyone)


def rounded(shares: Tensor, dtype: torch.dtype, none: Tensor, everyone: Tensor) -> Tensor:
    """As `adding_up`, in a given precision."""
    result = shares.to(dtype)
    gap = (result.sum(1, dtype=torch.float64) - (everyone - none)).abs()
    # Both ends can be 0 by chance, so an output is taken to be at least of the order of 1.
    scale = torch.maximum(none.abs(), everyone.abs()).clamp(min=1)
    off = gap > max(GAP, 16 * torch.finfo(dtype).eps) * scale
    if off.any():
        raise Skip(
            f"removing features makes the output so large that values of up to "
            f"{float(shares[off].abs().max()):.2g} do not add up to a change of "
            f"{float((everyone - none)[off][0]):.3g}; use a baseline nearer the data, or float64"
        )
    return result


def with_gap_shared(shares: Tensor, doubts: Tensor, change: Tensor) -> Tensor:
    """`shares` made to sum to `change` (rows,). Each player takes a part as large as its doubt."""
    doubts = torch.where(doubts.sum(1, keepdim=True) > 0, doubts, 1.0)
    gap = change - shares.sum(1)
    return shares + doubts * (gap / doubts.sum(1))[:, None]


def full_rank(design: NDArray[np.float64]) -> bool:
    """Whether a regression on these columns has one solution."""
    return bool(np.linalg.matrix_rank(design.T @ design, hermitian=True) == design.shape[1])


def in_words(players: int, reference: int = 1) -> str:
    other = "the baseline" if reference == 1 else f"{reference:,} reference rows"
    return f"{players:,} features that differ from {other}"


def check_players(players: int, reference: int) -> None:
    if players > MOST_PLAYERS:
        raise Skip(f"{in_words(players, reference)} are too many; the limit is {MOST_PLAYERS:,}")


def check_budget(players: int, budget: int, least: int, reference: int = 1) -> None:
    """Raise Skip if `budget` is below `least`. Both are in model rows."""
    if budget < least:
        raise Skip(
            f"a budget of {budget:,} is too small for {in_words(players, reference)}; "
            f"the least is {least:,}"
        )


def check_design(players: int, budget: int, least: int | None = None, reference: int = 1) -> None:
    """Raise Skip unless a fit is possible, where each coalition takes `reference` model rows.

    least: in coalitions; by default a pair for each player and (none, all), or else all there are.
    """
    check_players(players, reference)
    least = least or min(2 * players + 2, 2**players)
    check_budget(players, budget, least * reference, reference)
    check_entries(players, budget, reference)


def check_entries(players: int, budget: int, reference: int = 1) -> None:
    """Raise Skip if a design of `budget` model rows is too large to hold."""
    if budget // reference * players > MOST_ENTRIES:
        raise Skip(
            f"a budget of {budget:,} is too large for {in_words(players, reference)}; "
            f"the most is {MOST_ENTRIES // players * reference:,}"
        )
