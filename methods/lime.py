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
from bench.core import coalitions
from bench.core.coalitions import Game, Solver
from bench.shapley import background, budgets, draws, setups, solvers

_TOLERANCE = 1e-8
_MOST_STEPS = 30  # enough for that tolerance at the worst condition number
_TINY = torch.finfo(torch.float64).tiny


@bench.method("lime", takes="features", passes=budgets.regression_rows)
def lime(
    problem: bench.Problem, *, budget: bench.Count | None = None, stock: bool = False
) -> Tensor:
    """A linear fit to the model on random coalitions, weighted by their likeness to the input.

    budget: model rows for each explained row. A coalition takes one for each row of the reference.
        By default there are 512 coalitions, or four for each feature.
    stock: run Captum's own loop, which gives the same values.
    """
    reference, seed = background.size(problem), draws.seed_of(problem)

    def solver_for(players: int) -> Solver:
        rows = budgets.regression_rows(problem, players, budget=budget)
        solvers.check_design(players, rows, least=2 * players + 2, reference=reference)
        count = rows // reference
        design, lower, basis = setups.prepared(_draw, players, count, seed, problem.inputs.device)
        fit = _through_captum(design) if stock else _batched(design, lower, basis)
        return solvers.in_parts(draws.shuffling(fit), count)

    return coalitions.solve(problem, solver_for)


def _draw(players: int, count: int, seed: int, device: torch.device) -> tuple[Tensor, ...]:
    """A design, the Cholesky factor of its Gram matrix, and an orthonormal basis of its columns.

    The design is (count, players + 1): fair coin flips, then ones for the intercept.
    """
    rng = draws.design_generator(seed, players)
    flips = np.ones((count, players + 1))
    while True:
        flips[:, :-1] = rng.integers(2, size=(count, players), dtype=bool)
        if solvers.full_rank(flips):
            break
    design = torch.from_numpy(flips).to(device)
    lower = torch.linalg.cholesky(design.T @ design)
    return design, lower, torch.linalg.solve_triangular(lower, design.T, upper=False)


def _batched(design: Tensor, lower: Tensor, basis: Tensor) -> Solver:
    present = design[:, :-1].to(torch.uint8)

    def fit(game: Game) -> Tensor:
        worth = game.values(present).double()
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


def _points(game: Game) -> tuple[Tensor, Tensor]:
    """Each (rows, features): the input and the baseline, in the space where likeness is measured.

    That is the row's own numbers if it is a point in space: quantities, each a feature, on one
    baseline. Otherwise it is the players' switches, as in LIME's own explainers of text and images.
    """
    problem = game.problem
    on = game.spread(torch.ones_like(game.features, dtype=torch.float64))
    if problem.codes or problem.groups is not None or background.size(problem) > 1:
        return on, torch.zeros_like(on)
    x, baseline = (
        rows.detach().flatten(1).double().expand_as(on)
        for rows in (problem.inputs, problem.reference)
    )
    whole = (x + baseline).sum(1, keepdim=True).isfinite()
    return x.where(whole, on), baseline.where(whole, 0)


def _likeness(game: Game, design: Tensor) -> Tensor:
    """(rows, coalitions): Captum's exp(−d² / 2), for the cosine distance d to the input."""
    x, baseline = _points(game)

    def total(present: Tensor, absent: Tensor) -> Tensor:
        """Over all features, the sum of one or the other."""
        gains = (present - absent).gather(1, game.features)
        return torch.cat([gains, absent.sum(1, keepdim=True)], 1) @ design.T

    lengths = total(x * x, baseline * baseline).clamp_(min=1e-16).sqrt_()
    lengths *= x.norm(dim=1, keepdim=True).clamp_(min=1e-8)
    cosine = total(x * x, x * baseline).div_(lengths).clamp_(-1, 1)
    return cosine.sub_(1).square_().mul_(-0.5).exp_()


class _LeastSquares:
    """As Captum's SkLearnLinearRegression, which draws on torch's global generator as it fits."""

    def fit(self, loader: Any) -> None:
        from sklearn.linear_model import LinearRegression

        present, worth, weights = (part.cpu().numpy() for part in loader.dataset.tensors)
        self.slopes = LinearRegression().fit(present, worth, weights).coef_

    def representation(self) -> Tensor:
        return torch.from_numpy(self.slopes)[None]


def _through_captum(design: Tensor) -> Solver:
    from captum.attr import Lime

    def fit_row(game: Game) -> Tensor:
        x, baseline = _points(game)

        def drawn(*_: Any, **__: Any) -> Iterator[Tensor]:
            yield from design[:, None, :-1].to(game.features)

        def worth(points: Tensor) -> Tensor:
            return coalitions.values(game.problem, points == x)[0]

        explainer = Lime(worth, _LeastSquares(), perturb_func=drawn)
        found = explainer.attribute(
            x,
            baseline,
            feature_mask=game.player_of(),
            n_samples=len(design),
            perturbations_per_eval=game.problem.batch_rows,
            return_input_shape=False,
        )
        return found.to(x.device)

    return solvers.row_by_row(fit_row)
