"""Exact Shapley values, by enumerating every coalition of a row's players."""

import math

import torch
from torch import Tensor

from bench.core import coalitions
from bench.core.coalitions import Game, Solver
from bench.core.problem import Problem
from bench.errors import Skip

from . import solvers

ENUMERATION = "shapley-enumeration"
MOST_PLAYERS = 24  # one row's table of values then takes 128 MB
_LISTED_PLAYERS = 16  # up to here the coalitions are listed once; beyond, a batch at a time


def exact(problem: Problem) -> Tensor:
    """Shapley values in the inputs' shape, from 2^players model rows for each row."""
    return coalitions.solve(problem, enumerator)


def enumerator(players: int) -> Solver:
    """The solver that gives exact values for games of so many players."""
    if players > MOST_PLAYERS:
        raise Skip(
            f"{solvers.in_words(players)} are too many to enumerate; the limit is {MOST_PLAYERS}"
        )
    # Coalition number c holds player i if bit i of c is set. Seen as a matrix of high bits by low
    # bits, the table gives each player's sum over its coalitions from its row and column sums.
    low, high = (_members(bits).double() for bits in (players // 2, players - players // 2))
    sizes = (high.sum(1, keepdim=True).int() + low.sum(1).int()).flatten()
    # The chance that exactly a given coalition of this size comes before a given other player.
    before = [1 / (players * math.comb(players - 1, size)) for size in range(players)]
    without = torch.tensor([*before, 0.0], dtype=torch.float64)
    either = (without + without.roll(1)).index_select(0, sizes)
    without = without.index_select(0, sizes)
    listed = _members(players) if players <= _LISTED_PLAYERS else None

    def draw(_: slice, some: slice) -> Tensor:
        return _members(players, some.start, some.stop) if listed is None else listed[some]

    def shares(game: Game) -> Tensor:
        table = game.drawn_values(2**players, draw).cpu().double()
        table -= table[:, :1].clone()
        common = table @ without
        table = table.mul_(either).view(-1, len(high), len(low))
        return torch.cat([table.sum(1) @ low, table.sum(2) @ high], 1) - common[:, None]

    return solvers.in_parts(shares, 2**players)


def _members(players: int, start: int = 0, stop: int | None = None) -> Tensor:
    """(coalitions, players), 0 or 1, for the coalitions with these numbers."""
    numbers = torch.arange(start, stop or 2**players, dtype=torch.int32)
    return (numbers[:, None] >> torch.arange(players, dtype=torch.int32)).bitwise_and_(1)
