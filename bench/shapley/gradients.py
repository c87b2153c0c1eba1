"""Shapley values from gradients at random coalitions.

Give each player a switch, which moves it from the baseline at 0 to the input at 1. The gradient
with respect to the switches is every player's marginal contribution at once, up to the player's own
curvature. Its mean over coalitions of evenly spread sizes estimates the Shapley values.
"""

import numpy as np
import torch
from torch import Tensor

from bench.core.coalitions import Game, Solver
from bench.core.problem import Problem
from bench.errors import Skip

from . import draws, setups, solvers

OTHER_ROWS = 3  # passes besides the pairs: both ends, and the test of players without gradients
LEAST_BUDGET = OTHER_ROWS + 2
_UNSEEN = 0.01  # the share of the values' mass that players without gradients may move
_BLOCK = 8  # pairs of similar sizes, over which each player's presence is balanced


def estimator(players: int, budget: int, seed: int, device: torch.device) -> Solver:
    """The solver that spends at most `budget` model rows on each row, most with a backward pass."""
    solvers.check_budget(players, budget, LEAST_BUDGET)
    solvers.check_entries(players, budget)
    (present,) = setups.prepared(_design, players, (budget - OTHER_ROWS) // 2, seed, device)

    def shares(game: Game) -> Tensor:
        slopes = _gradients(game, present)
        mean = slopes.mean(1, dtype=torch.float64)
        none, everyone = solvers.ends(game).unbind(1)
        doubts = (slopes - mean.to(slopes)[:, None]).square_().mean(1, dtype=torch.float64)
        _require_gradients(game, (mean == 0) & (doubts == 0), mean, everyone)
        # The second part decides only where no gradient varies, and keeps ignored players at 0.
        found = solvers.with_gap_shared(mean, doubts + 1e-12 * mean**2, everyone - none)
        return solvers.adding_up(game, found, none, everyone)

    return solvers.in_parts(draws.shuffling(shares), len(present) * players)


def _design(players: int, count: int, seed: int, device: torch.device) -> tuple[Tensor]:
    """(2 · count, players): complementary pairs, whose smaller sides hold 0 to half the players."""
    rng = draws.design_generator(seed, players)
    chances = (np.arange(count) + 0.5) / (2 * count)
    # A Latin hypercube within each block: a player's draws there are spread evenly over [0, 1).
    strata = [
        (rng.random((len(block), players)).argsort(0) + rng.random(players)) / len(block)
        for block in np.array_split(chances, -(-count // _BLOCK))
    ]
    side = torch.from_numpy(np.concatenate(strata) < chances[:, None])
    return (torch.cat([side, ~side]).to(device),)


def _gradients(game: Game, present: Tensor) -> Tensor:
    """(rows, coalitions, players): the gradient with respect to the switches."""
    problem, player_of = game.problem, game.player_of()
    rows, batch = len(game.rows), problem.batch_rows
    height = max(1, batch // len(present))
    slopes = problem.inputs.new_empty(rows, len(present), game.size)
    for top in range(0, rows, height):
        some = slice(top, top + height)
        part = problem.take(some)
        for left in range(0, len(present), batch):
            switches = present[left : left + batch].to(slopes.dtype)
            shape = len(part.inputs), len(switches), -1
            on_features = switches.expand(shape).gather(2, player_of[some, None].expand(shape))
            found = _at_switches(part, on_features)
            slopes[some, left : left + batch] = found.gather(
                2, game.features[some, None].expand(shape)
            )
    return slopes


def _at_switches(problem: Problem, switches: Tensor) -> Tensor:
    """The gradient with respect to `switches`, which are (rows, coalitions, features)."""
    rows, count = switches.shape[:2]
    copies = problem.take(torch.arange(rows, device=switches.device).repeat_interleave(count))
    inputs, baseline = problem.inputs.detach()[:, None], problem.baseline.detach()[:, None]
    on_numbers = copies.by_number(switches.flatten(0, 1)).unflatten(0, (rows, count))
    mixed = torch.lerp(baseline, inputs, on_numbers).flatten(0, 1).requires_grad_()
    with torch.enable_grad():
        # The copy is for models that work in place on their input.
        (gradient,) = torch.autograd.grad(copies.model(mixed.clone()).sum(), mixed)
    moved = gradient.unflatten(0, (rows, count)) * (inputs - baseline)
    return copies.by_feature(moved.flatten(0, 1)).reshape(switches.shape)


def _require_gradients(game: Game, flat: Tensor, mean: Tensor, everyone: Tensor) -> None:
    """Raise Skip if the players that showed no gradient (`flat`) do move the output."""
    if not flat.any():
        return
    moved = (everyone - game.values(~flat[:, None])[:, 0]).abs()
    rounding = 16 * torch.finfo(game.problem.inputs.dtype).eps * everyone.abs()
    unseen = moved > _UNSEEN * mean.abs().sum(1) + rounding
    if unseen.any():
        suspects = sorted(game.features[unseen][0][flat[unseen][0]].tolist())
        raise Skip(
            f"features {suspects[:5]} (from 0) gave no gradient, yet move the output, as a column "
            "that is rounded or cast to an integer does; use shapley-gp"
        )
