"""LIME (Ribeiro et al. 2016) as Captum defines it, but without the Lasso that zeroes small effects.

Captum draws and weighs one coalition at a time in Python, which is nearly all of its cost. The
default does the same regression on whole batches; `stock=true` gives Captum the same coalitions.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import bench
from bench.core import coalitions, seeding
from bench.core.coalitions import Game, Solver
from bench.shapley import solvers

_TOLERANCE = 1e-8
_MOST_STEPS = 30  # enough for that tolerance at the worst condition number
_TINY = torch.finfo(torch.float64).tiny


@bench.method("lime")
def lime(problem: bench.Problem, *, budget: bench.Count = 512, stock: bool = False) -> Tensor:
    """A linear fit to the model on random coalitions, weighted by their likeness to the input.

    budget: model rows for each explained row.
    stock: run Captum's own loop, which gives the same values.
    """

    def solver_for(players: int) -> Solver:
        solvers.check_design(players, budget, least=2 * players + 2)
        design = _draw(players, budget, problem.generator)
        fit = _through_captum(design) if stock else _batched(design)
        return solvers.in_parts(solvers.shuffling(fit, problem.generator), budget)

    return coalitions.solve(problem, solver_for)


def _draw(players: int, budget: int, generator: torch.Generator) -> Tensor:
    """(budget, players + 1): fair coin flips, then ones for the intercept."""
    rng = seeding.numpy_generator(generator)
    design = np.ones((budget, players + 1))
    while True:
        design[:, :-1] = rng.integers(2, size=(budget, players), dtype=bool)
        if solvers.full_rank(design):
            return torch.from_numpy(design)


def _batched(design: Tensor) -> Solver:
    present = design[:, :-1].to(torch.uint8)
    lower = torch.linalg.cholesky(design.T @ design)
    basis = torch.linalg.solve_triangular(lower, design.T, upper=False)  # orthonormal rows

    def fit(game: Game) -> Tensor:
        worth = game.values(present).cpu().double()
        found = _weighted_fit(basis, worth - worth[:, :1], _likeness(game, design))
        return torch.linalg.solve_triangular(lower, found, upper=False, left=False)[:, :-1]

    return fit


def _weighted_fit(basis: Tensor, worth: Tensor, weights: Tensor) -> Tensor:
    """(rows, terms): each row's weighted least squares, by conjugate gradients.

    The weights lie between e⁻² and 1, so in an orthonormal basis the condition number is at most
    7.4. A few steps then do what factorising each row's own system would.
    """
    direction = residual = (worth * weights) @ basis.T
    found, size = torch.zeros_like(residual), residual.square().sum(1, keepdim=True)
    enough = size * _TOLERANCE**2
    for _ in range(_MOST_STEPS):
        if not (size > enough).any():
            break
        image = (direction @ basis).mul_(weights) @ basis.T
        rate = size / (direction * image).sum(1, keepdim=True).clamp_(min=_TINY)
        found += rate * direction
        residual = residual - rate * image
        size, before = residual.square().sum(1, keepdim=True), size
        direction = residual + size / before.clamp_(min=_TINY) * direction
    return found


def _likeness(game: Game, design: Tensor) -> Tensor:
    """(rows, coalitions): Captum's exp(−d² / 2), for the cosine distance d to the input."""
    problem, features = game.problem, game.features.cpu()
    x, baseline = (
        rows.detach().flatten(1).cpu().double().expand(len(features), -1)
        for rows in (problem.inputs, problem.baseline)
    )

    def total(present: Tensor, absent: Tensor) -> Tensor:
        """Over all features, the sum of one or the other."""
        gains = (present - absent).gather(1, features)
        return torch.cat([gains, absent.sum(1, keepdim=True)], 1) @ design.T

    lengths = total(x * x, baseline * baseline).clamp_(min=1e-16).sqrt_()
    lengths *= x.norm(dim=1, keepdim=True).clamp_(min=1e-8)
    cosine = total(x * x, x * baseline).div_(lengths).clamp_(-1, 1)
    return cosine.sub_(1).square_().mul_(-0.5).exp_()


def _through_captum(design: Tensor) -> Solver:
    from captum._utils.models.linear_model import SkLearnLinearRegression
    from captum.attr import Lime

    def fit_row(game: Game) -> Tensor:
        problem = game.problem

        def draws(*_: Any, **__: Any) -> Iterator[Tensor]:
            yield from design[:, None, :-1].to(game.features)

        explainer = Lime(problem.model, SkLearnLinearRegression(), perturb_func=draws)
        return explainer.attribute(
            problem.inputs,
            problem.baseline,
            feature_mask=game.player_of().view(problem.inputs.shape),
            n_samples=len(design),
            perturbations_per_eval=problem.batch_rows,
            return_input_shape=False,
        )

    return solvers.row_by_row(fit_row)
