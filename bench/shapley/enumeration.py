"""Exact Shapley values, by enumerating every coalition of a row's players."""

import math

import torch
from torch import Tensor

from bench.core.coalitions import Game, Solver
from bench.core.problem import Problem
from bench.errors import Skip

from . import background, setups, solvers

ENUMERATION = "shapley-enumeration"
MOST_PLAYERS = 24  # one row's table of values then takes 128 MB
_LISTED_PLAYERS = 16  # up to here the coalitions are listed once; beyond, a batch at a time


def exact(problem: Problem) -> Tensor:
    """Shapley values, from 2^players model rows for each row and each row of the reference."""
    return background.solve(problem, lambda players: enumerator(players, problem.inputs.device))


def model_rows(problem: Problem) -> Tensor:
    """(rows,): what `exact` spends on each row, in float64 since that may be beyond any integer."""
    return sum(
        (counts.double().exp2() * (counts > 0) for counts in background.player_counts(problem)),
        torch.zeros((), dtype=torch.float64),
    )


def check_players(players: int) -> None:
    if players > MOST_PLAYERS:
        raise Skip(
            f"{solvers.in_words(players)} are too many to enumerate; the limit is {MOST_PLAYERS}"
        )


def enumerator(players: int, device: torch.device) -> Solver:
    """The solver that gives exact values for games of so many players."""
    check_players(players)
    low, high, either, without, listed = setups.prepared(_tables, players, device)

    def draw(_: slice, some: slice) -> Tensor:
        if players <= _LISTED_PLAYERS:
            return listed[some]
        return _members(players, device, some.start, some.stop)

    def shares(game: Game) -> Tensor:
        table = game.drawn_values(2**players, draw).double()
        none, everyone = table[:, 0].clone(), table[:, -1].clone()
        table -= none[:, None]
        common = table @ without
        table = table.mul_(either).view(-1, len(high), len(low))
        found = torch.cat([table.sum(1) @ low, table.sum(2) @ high], 1) - common[:, None]
        return solvers.adding_up(game, found, none, everyone)

    return solvers.in_parts(shares, 2**players)


def _tables(players: int, device: torch.device) -> tuple[Tensor, ...]:
    # Coalition number c holds player i if bit i of c is set. Seen as a matrix of high bits by low
    # bits, the table gives each player's sum over its coalitions from its row and column sums.
    low, high = (_members(bits, device).double() for bits in (players // 2, players - players // 2))
    sizes = (high.sum(1, keepdim=True).int() + low.sum(1).int()).flatten()
    # The chance that exactly a given coalition of this size comes before a given other player.
    before = [1 / (players * math.comb(players - 1, size)) for size in range(players)]
    without = torch.tensor([*before, 0.0], dtype=torch.float64, device=device)
    either = (without + without.roll(1)).index_select(0, sizes)
    listed = _members(players if players <= _LISTED_PLAYERS else 0, device)
    return low, high, either, without.index_select(0, sizes), listed


def _members(players: int, device: torch.device, start: int = 0, stop: int | None = None) -> Tensor:
    """(coalitions, players), 0 or 1, for the coalitions with these numbers."""
    numbers = torch.arange(start, stop or 2**players, dtype=torch.int32, device=device)
    bits = torch.arange(players, dtype=torch.int32, device=device)
    return (numbers[:, None] >> bits).bitwise_and_(1)
