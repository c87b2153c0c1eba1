"""Shapley values on a reference of several rows, as the mean of the values on each.

That gives every reference row coalitions of its own, whose errors cancel. Evaluating the same
coalitions on all of them, as SHAP does, has several times the error at the same cost.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from bench.core import coalitions
from bench.core.coalitions import Game, Solver
from bench.core.problem import Problem

from . import draws, solvers

SolverFor = Callable[[int], Solver]
"""The number of players -> a solver for games on one baseline."""

_HELD_VALUES = 2**20  # numbers in the copies of rows that are held at a time


def size(problem: Problem) -> int:
    """How many rows the reference has."""
    return problem.reference.shape[1]


def player_counts(problem: Problem) -> Iterator[Tensor]:
    """For each row of the reference: (rows,), how many players each row has against it."""
    for baseline in problem.reference.unbind(1):
        yield coalitions.player_counts(replace(problem, baseline=baseline, averaged=False))


def solve(problem: Problem, solver_for: SolverFor) -> Tensor:
    """Like `coalitions.solve`, on each row of the reference in turn."""
    if not problem.averaged:
        return coalitions.solve(problem, solver_for)
    solver_for = cache(solver_for)
    result = problem.inputs.new_empty(len(problem.inputs), problem.features)
    for rows in parts(problem):
        part = problem.take(rows)
        result[rows] = on_each(part, part.reference, solver_for).mean(1)
    return result.view(-1, *problem.feature_shape)


def parts(problem: Problem) -> Iterator[slice]:
    """As many rows at a time as `on_each` may copy for the whole reference."""
    step = max(1, _HELD_VALUES // (size(problem) * problem.width))
    for start in range(0, len(problem.inputs), step):
        yield slice(start, start + step)


def solve_within(
    problem: Problem,
    budget: int,
    least: Callable[[int], int],
    estimator: Callable[[int, int], Solver],
) -> Tensor:
    """The same on `budget` model rows for each row, shared equally between the reference's rows.

    least: players -> the model rows that `estimator` needs on one baseline. If not every reference
        row can have so many, each explained row takes a sample of them.
    estimator: (players, model rows) -> a solver for games on one baseline.
    """
    count, estimator = size(problem), cache(estimator)

    def on_all(part: Problem) -> Tensor:
        return solve(part, lambda players: estimator(players, budget // count))

    if count == 1 or budget >= count * least(problem.features):
        return on_all(problem)

    def solver_for(players: int) -> Solver:
        each = least(players)
        if budget >= count * each:
            return lambda game: on_all(game.problem).flatten(1).gather(1, game.features)
        ends = count + 1
        solvers.check_budget(players, budget, min(ends + 2 * each, count * each), count)
        sampled = (budget - ends) // each

        def on_sample(game: Game) -> Tensor:
            return _on_sample(game, sampled, lambda fewer: estimator(fewer, each))

        return solvers.in_parts(on_sample, sampled * problem.width)

    return coalitions.solve(problem, solver_for)


def _on_sample(game: Game, sampled: int, solver_for: SolverFor) -> Tensor:
    """Values from some of the reference's rows, made to start from the output on all of them."""
    problem, rows = game.problem, len(game.rows)
    chosen = draws.orders(draws.row_keys(game), size(problem))[:, :sampled]
    reference = problem.reference.expand(rows, *problem.reference.shape[1:])
    baselines = reference[torch.arange(rows, device=chosen.device)[:, None], chosen]
    found = on_each(problem, baselines, solver_for)
    found = found.gather(2, game.features[:, None].expand(-1, sampled, -1))
    none = coalitions.base_values(problem).double()
    everyone = problem.outputs(problem.inputs).double()
    shares = solvers.with_gap_shared(found.mean(1), found.var(1), everyone - none)
    return solvers.adding_up(game, shares, none, everyone)


def on_each(problem: Problem, baselines: Tensor, solver_for: SolverFor) -> Tensor:
    """(rows, n, features), for baselines of shape (1 or rows, n, ...)."""
    rows, count = len(problem.inputs), baselines.shape[1]
    flat = baselines.expand(rows, *baselines.shape[1:]).flatten(0, 1)
    # Without its background, or each copy of a row would take a copy of that along.
    single = replace(problem, averaged=False, background=flat[:1])
    copies = single.take(torch.arange(rows, device=flat.device).repeat_interleave(count))
    found = coalitions.solve(replace(copies, baseline=flat), solver_for)
    return found.view(rows, count, -1).double()
