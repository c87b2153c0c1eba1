"""The best use of a budget of model rows, without gradients: enumeration, a fit, or orders."""

import math
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from bench.core.coalitions import Solver
from bench.core.problem import Problem

from . import background, draws, enumeration, errors, gp, orders, solvers

Fit = Callable[[int, int, int, torch.device], Solver]
"""(players, model rows, seed, device) -> a solver for games on one baseline."""

COSTLY_KINDS = ("text", "image")  # where a pass costs far more than any fit
# A fit's bias is the same on every reference row, and no second draw shows it. On so many rows it
# is about as large as the noise of their mean.
BIAS_EQUALS_NOISE = 30
# A fit starts from each word alone, which says little of its effect in a long text. With fewer
# drawn pairs than one for so many words, an order and its reverse do better, and need no cubic fit.
WORDS_FOR_A_PAIR = 8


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
    if budget is None:
        return background.solve(problem, _by_default(problem, fit))
    estimator = partial(_estimator, problem, fit)
    return background.solve_within(problem, budget, lambda players: players + 1, estimator)


def estimate_with_errors(problem: Problem, fit: Fit) -> tuple[Tensor, Tensor]:
    """The default budget's values on a table that has a population, and their standard errors."""
    solver_for = cache(_by_default(problem, fit))
    values, spreads = problem.inputs.new_zeros(2, len(problem.inputs), problem.features)
    is_exact = _enumerates(problem) and not problem.is_sampled
    for rows in background.parts(problem):
        part = problem.take(rows)
        each = background.on_each(part, part.reference, solver_for)
        values[rows] = each.mean(1)
        if not is_exact:
            spreads[rows] = errors.of_mean(part, each, solver_for)
    if not problem.is_sampled:
        spreads[fitted_rows(problem)] *= math.sqrt(1 + background.size(problem) / BIAS_EQUALS_NOISE)
    return values, spreads


def rows_for_errors(problem: Problem, players: int) -> int:
    """The model rows that `estimate_with_errors` spends beyond `estimate`."""
    if _enumerates(problem):
        return 0
    return errors.redrawn_rows(problem) * min(default_rows(problem, players), 2**players)


def _enumerates(problem: Problem) -> bool:
    few = problem.features <= enumeration.MOST_PLAYERS
    return few and 2**problem.features <= default_rows(problem, problem.features)


def _by_default(problem: Problem, fit: Fit) -> background.SolverFor:
    return lambda players: _estimator(problem, fit, players, default_rows(problem, players))


def _estimator(problem: Problem, fit: Fit, players: int, each: int) -> Solver:
    """The best solver on `each` model rows for each row of the reference."""
    count, device = background.size(problem), problem.inputs.device
    if 2**players <= each:
        return enumeration.enumerator(players, device)
    if count > 1 and each < _least_for_a_fit(players, count):
        affordable = (each - 2) // (players - 1)
        if affordable == 1:
            return orders.sampler(players, 1)
        return orders.sampler(players, affordable - affordable % 2, paired=True)
    solvers.check_design(players, each)
    if problem.kind == "text" and each // 2 - players < players / WORDS_FOR_A_PAIR:
        return orders.sampler(players, 2, paired=True)
    return fit(players, each, draws.seed_of(problem), device)


def fits(problem: Problem, players: int) -> bool:
    """Whether the default budget goes to a fit, on a reference row that leaves so many players."""
    count, each = background.size(problem), default_rows(problem, players)
    return 2**players > each and (count == 1 or each >= _least_for_a_fit(players, count))


def fitted_rows(problem: Problem) -> Tensor:
    """(rows,): true where it `fits` on any row of the reference."""
    counts = torch.stack(list(background.player_counts(problem)))
    sizes = [players for players in counts.unique().tolist() if fits(problem, players)]
    return torch.isin(counts, counts.new_tensor(sizes)).any(0)


def _least_for_a_fit(players: int, count: int) -> float:
    """The model rows for each of `count` reference rows above which a fit beats pairs of orders.

    A fit has the smaller error on one baseline, but its bias is the same on all of them, while the
    errors of orders cancel. They break even near 2.5 pairs of orders on 12 rows, and 4 on 48.
    """
    return (2 * players + 2) * count**0.37
