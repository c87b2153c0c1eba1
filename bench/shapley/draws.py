"""Random draws that depend on the seed and on a row itself, and never on the rows beside it.

Rows with as many players share one design. Each row then takes its players in an order of its own.
"""

import zlib

import numpy as np
import torch
from torch import Tensor

from bench.core.coalitions import Game, Solver
from bench.core.problem import Problem

_WORD = 2**32 - 1


def seed_of(problem: Problem) -> int:
    """The seed of the problem's generator, whatever has been drawn from it since."""
    return problem.generator.initial_seed()


def design_generator(seed: int, players: int) -> np.random.Generator:
    """The stream from which the design for so many players is drawn."""
    return np.random.default_rng([seed, players])


def row_generator(seed: int, row: Tensor) -> np.random.Generator:
    """The stream of one row alone."""
    return np.random.default_rng([seed, zlib.crc32(_leading_bits(row).cpu().numpy().tobytes())])


def row_keys(game: Game) -> Tensor:
    """(rows,): a 32-bit hash of the seed and the players' values in the row and its baseline."""
    problem = game.problem
    numbers = _leading_bits(problem.inputs) + 2**16 * _leading_bits(problem.baseline)
    players = problem.by_feature(numbers).flatten(1).gather(1, game.features)
    places = _mixed(torch.arange(game.size, device=players.device))
    return _mixed(_mixed(players + places).sum(1) + (seed_of(problem) & _WORD))


def orders(keys: Tensor, count: int) -> Tensor:
    """(rows, count): for each key, an order of so many things."""
    places = _mixed(torch.arange(1, count + 1, device=keys.device))
    return _mixed(keys[:, None] + places).argsort(dim=1, stable=True)


def shuffling(solver: Solver) -> Solver:
    """The same solver, with each row's players in a random order of its own.

    A player's error depends on its place in a design. Where rows share one, this keeps their errors
    from lining up.
    """

    def solve_shuffled(game: Game) -> Tensor:
        order = orders(row_keys(game), game.size)
        shares = solver(game.reordered(order))
        return torch.empty_like(shares).scatter_(1, order, shares)

    return solve_shuffled


def _leading_bits(values: Tensor) -> Tensor:
    """Each number's first 16 bits, so that a row which was rounded otherwise keeps its draws."""
    plain = values.detach().float().nan_to_num() + 0.0  # −0 becomes 0
    return plain.bfloat16().view(torch.int16).long()


def _mixed(values: Tensor) -> Tensor:
    """A hash of each integer's last 32 bits. No product overflows."""
    values = values & _WORD
    for _ in range(2):
        values = ((values >> 16) ^ values) * 0x45D9F3B & _WORD
    return (values >> 16) ^ values
