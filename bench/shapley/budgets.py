"""The best use of a budget of model rows, without gradients: enumeration, a fit, or orders."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from bench.core.coalitions import Solver
from bench.core.problem import Problem

from . import background, draws, enumeration, gp, orders, solvers

Fit = Callable[[int, int, int, torch.device], Solver]
"""(players, model rows, seed, device) -> a solver for games on one baseline."""

COSTLY_KINDS = ("text", "image")  # where a pass costs far more than any fit


def default_rows(problem: Problem, players: int) -> int:
    """What `estimate` spends by default for each row of the reference.

    The total grows as the root of the reference's size, with at least two orders on each row.
    """
    costly = problem.kind in COSTLY_KINDS
    alone = max(64, 2 * players + 32) if costly else _usual_coalitions(players)
    return max(int(alone / math.sqrt(background.size(problem))), 2 * players)


def regression_rows(problem: Problem, players: int, *, budget: int | None, **_: bool) -> int:
    """The budget of a method that evaluates each of its coalitions on the whole reference."""
    return budget or _usual_coalitions(players) * background.size(problem)


def _usual_coalitions(players: int) -> int:
    return max(512, 4 * players)


def estimate(problem: Problem, budget: int | None, fit: Fit = gp.estimator) -> Tensor:
    """Shapley values from at most `budget` model rows for each row; None takes the default."""
    count, seed, device = background.size(problem), draws.seed_of(problem), problem.inputs.device

    def estimator(players: int, each: int) -> Solver:
        if 2**players <= each:
            return enumeration.enumerator(players, device)
        if count > 1 and each < _least_for_a_fit(players, count):
            affordable = (each - 2) // (players - 1)
            if affordable == 1:
                return orders.sampler(players, 1)
            return orders.sampler(players, affordable - affordable % 2, paired=True)
        solvers.check_design(players, each)
        return fit(players, each, seed, device)

    if budget is None:
        return background.solve(
            problem, lambda players: estimator(players, default_rows(problem, players))
        )
    return background.solve_within(problem, budget, lambda players: players + 1, estimator)


def may_fit(problem: Problem, players: int) -> bool:
    """Whether the default budget goes to a fit, for a row with up to so many players."""
    count = background.size(problem)
    allowed = {fewer: default_rows(problem, fewer) for fewer in range(1, players + 1)}
    return any(
        2**fewer > each and (count == 1 or each >= _least_for_a_fit(fewer, count))
        for fewer, each in allowed.items()
    )


def _least_for_a_fit(players: int, count: int) -> float:
    """The model rows for each of `count` reference rows above which a fit beats pairs of orders.

    A fit has the smaller error on one baseline, but its bias is the same on all of them, while the
    errors of orders cancel. They break even near 2.5 pairs of orders on 12 rows, and 4 on 48.
    """
    return (2 * players + 2) * count**0.37
