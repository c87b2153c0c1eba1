"""Telling a feature that the model never reads from one that it reads a little.

A row's output can depend, in its last digits, on its place in a batch. So a change in output is
not yet a sign that the changed feature was read.
"""

from dataclasses import replace

import torch
from torch import Tensor

from bench.core import coalitions
from bench.core.coalitions import Game, Solver
from bench.core.problem import Problem

from . import budgets, draws, solvers

ROUNDING = 1e-5  # of the outputs' range
LEAST_UNCHANGED = 0.25  # rounding leaves at least this share of outputs exactly as they were
LEAST_COALITIONS = 4
AT_STAKE = 1e-3  # of the sum of a row's squared values


def tolerance(outputs: Tensor) -> Tensor:
    """(...): the largest change that rounding may make to outputs (..., n) like these."""
    wide = outputs.double()
    # Single precision is often handed on as double.
    single = (wide.float() == wide).all(-1)
    precision = torch.where(single, torch.finfo(torch.float32).eps, torch.finfo(wide.dtype).eps)
    return ROUNDING * (wide.amax(-1) - wide.amin(-1)) + 4 * precision * wide.abs().amax(-1)


def matters(changes: Tensor, tried: Tensor, tolerance: Tensor) -> Tensor:
    """(...): whether the `changes` (..., trials) in output are beyond rounding, where `tried`."""
    unchanged = ((changes == 0) & tried).sum(-1)
    return (changes.abs().amax(-1) > tolerance) | (unchanged < LEAST_UNCHANGED * tried.sum(-1))


def zeroed(problem: Problem, values: Tensor) -> Tensor:
    """The `values` of a default budget, with 0 for each player that never moves its row's output.

    The other players share what a fit had given to those. A row without any stays as it is.
    """

    def solver_for(players: int) -> Solver:
        usual = budgets.default_rows(problem, players)

        def shares(game: Game) -> Tensor:
            found = values[game.rows].gather(1, game.features).double()
            # Enumeration and orders give an unread player nothing but rounding.
            tiny = found.abs() <= ROUNDING * found.abs().amax(1, keepdim=True)
            suspects = (found != 0) & (tiny | budgets.fitted_rows(game.problem)[:, None])
            rows = suspects.any(1).nonzero()[:, 0]
            if not len(rows):
                return found
            unread = torch.zeros_like(suspects)
            unread[rows] = _unread(game.take(rows), found[rows], suspects[rows], usual)
            kept = found * ~unread
            mended = solvers.with_gap_shared(kept, kept.abs(), found.sum(1)).masked_fill(unread, 0)
            return torch.where(unread.any(1, keepdim=True), mended, found)

        return solvers.in_parts(shares, usual * players // 32 + 1)  # its masks are of booleans

    return coalitions.solve(problem, solver_for)


def _unread(game: Game, found: Tensor, suspects: Tensor, usual: int) -> Tensor:
    """(rows, players): those of the `suspects` that make no difference in any coalition tried.

    found: the estimated values. usual: how many coalitions they took for each reference row.
    """
    # One order on one row of the reference clears most players.
    problem, nobody = game.problem, torch.zeros_like(suspects)
    on_first = replace(problem, baseline=problem.reference[:, 0], averaged=False)
    changes, worth = _walk(replace(game, problem=on_first), nobody, ~nobody)
    limits = tolerance(worth)
    suspects = suspects & (changes.abs() <= limits[:, None])
    # One on the whole reference clears those, such as categories, that equal its first row.
    if problem.reference.shape[1] > 1 and len(rows := suspects.any(1).nonzero()[:, 0]):
        changes, _ = _walk(game.take(rows), ~suspects[rows], suspects[rows])
        suspects[rows] &= changes.abs() <= limits[rows, None]

    rng = draws.design_generator(draws.seed_of(problem), game.size)
    # A few coalitions settle a row, unless its suspects hold so much that a miss would show.
    for count, least_share in ((max(LEAST_COALITIONS, usual // 8), 0), (usual, AT_STAKE)):
        levels = torch.linspace(0, 1, count, dtype=torch.float64)[:, None]
        tried = (torch.from_numpy(rng.random((count, game.size))) < levels).to(suspects.device)
        at_stake = (found * suspects).square().sum(1) > least_share * found.square().sum(1)
        rows = at_stake.nonzero()[:, 0]
        while len(rows):
            cleared = _cleared(game.take(rows), suspects[rows], tried, limits[rows])
            suspects[rows] &= ~cleared
            rows = rows[cleared.any(1) & suspects[rows].any(1)]
    return suspects


def _cleared(game: Game, suspects: Tensor, tried: Tensor, limits: Tensor) -> Tensor:
    """(rows, players): some suspects that matter in the `tried` coalitions, if any of them does.

    They join a coalition together, and one at a time only where that makes the most difference.
    """
    # In every second coalition only some of them join, since together they may cancel.
    all_join = torch.arange(len(tried), device=tried.device)[:, None] % 2 == 0
    others, joining = tried & ~suspects[:, None], (tried | all_join) & suspects[:, None]
    without = game.values(others).double()
    changes = game.values(others | joining) - without
    limits = limits.maximum(tolerance(without))
    rows = matters(changes, joining.any(2), limits).nonzero()[:, 0]
    cleared = torch.zeros_like(suspects)
    if len(rows):
        most = changes[rows].abs().argmax(1)
        steps = _walk(game.take(rows), others[rows, most], joining[rows, most])[0].abs()
        # Where every step is as small as rounding, the largest one is the cause.
        largest = (steps == steps.amax(1, keepdim=True)) & (steps > 0)
        cleared[rows] = (steps > limits[rows, None]) | largest
    return cleared


def _walk(game: Game, start: Tensor, joining: Tensor) -> tuple[Tensor, Tensor]:
    """What each of the `joining` players adds in turn to `start`, and the worth on the way.

    Both are (rows, players). The worth is (rows, steps), and a shorter walk repeats its last.
    """
    places = joining.cumsum(1) * joining
    steps = torch.arange(int(places.max()) + 1, device=places.device)[:, None].int()
    joins_at = torch.where(start | joining, places, len(steps)).int()

    def draw(rows: slice, some: slice) -> Tensor:
        # 1 from the step at which a player joins. Integer arithmetic is quicker than a comparison.
        return (steps[some] + 1 - joins_at[rows, None]).clamp_(0, 1)

    worth = game.drawn_values(len(steps), draw).double()
    return worth.diff(prepend=worth[:, :1]).gather(1, places), worth
