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
# Switches stop just short of 0 and 1. A baseline often lies on a kink, as 0 does for a ReLU, and
# the gradient there says nothing of the way to the input.
_INSIDE = 2**-8
_UNSEEN = 0.01  # the share of the values' mass that players without gradients may move


def estimator(players: int, budget: int, seed: int, device: torch.device) -> Solver:
    """The solver that spends at most `budget` model rows on each row, most with a backward pass."""
    solvers.check_budget(players, budget, LEAST_BUDGET)
    solvers.check_entries(players, budget)
    pairs = setups.prepared(_design, players, (budget - OTHER_ROWS) // 2, seed, device)

    def shares(game: Game) -> Tensor:
        mean, square = _moments(game, pairs)
        ends = torch.tensor([[False], [True]]).expand(2, players)
        none, everyone = game.values(ends).double().unbind(1)
        _require_gradients(game, square == 0, mean, everyone)
        # The variance between pairs. Its floor decides only where no gradient varies.
        doubts = (square - mean**2).maximum(1e-5 * square)
        found = solvers.with_gap_shared(mean, doubts, everyone - none)
        return solvers.adding_up(game, found, none, everyone)

    return solvers.in_parts(draws.shuffling(shares), players)


def _design(players: int, count: int, seed: int, device: torch.device) -> Tensor:
    """(count, players): one side of each pair, holding from none to half of the players."""
    chances = (np.arange(count) + 0.5) / (2 * count)
    drawn = draws.design_generator(seed, players).random((count, players))
    return torch.from_numpy(drawn < chances[:, None]).to(device)


def _moments(game: Game, pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Each (rows, players): the mean over pairs of a pair's mean gradient, and of its square."""
    problem, player_of = game.problem, game.player_of()[:, None]
    total = torch.zeros_like(player_of[:, 0], dtype=torch.float64)
    squares = torch.zeros_like(total)
    height = max(1, problem.batch_rows // len(pairs))
    settings = torch.where(pairs, 1 - _INSIDE, _INSIDE).to(problem.inputs.dtype)
    for some_pairs in settings.split(problem.batch_rows):
        for top in range(0, len(total), height):
            rows = slice(top, top + height)
            index = player_of[rows].expand(-1, len(some_pairs), -1)
            switches = some_pairs.expand(len(index), -1, -1).gather(2, index)
            both = _on_both_sides(problem.take(rows), switches).double()
            total[rows] += both.sum(1)
            squares[rows] += both.square_().sum(1)
    mean, square = total / (2 * len(pairs)), squares / (4 * len(pairs))
    return mean.gather(1, game.features), square.gather(1, game.features)


def _on_both_sides(problem: Problem, switches: Tensor) -> Tensor:
    """The gradient at `switches` (rows, pairs, features), plus that at their complements."""
    rows, count = switches.shape[:2]
    copies = problem.take(torch.arange(rows, device=switches.device).repeat_interleave(count))
    inputs, baseline = copies.inputs.detach(), copies.baseline.detach()
    on = copies.by_number(switches.flatten(0, 1))

    def gradient(mixed: Tensor) -> Tensor:
        with torch.enable_grad():
            # The copy is for models that work in place on their input.
            output = copies.model(mixed.requires_grad_().clone())
            return torch.autograd.grad(output.sum(), mixed)[0]

    both = gradient(baseline.lerp(inputs, on)) + gradient(inputs.lerp(baseline, on))
    return copies.by_feature(both.mul_(inputs - baseline)).reshape(switches.shape)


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
