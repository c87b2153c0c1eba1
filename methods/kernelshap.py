"""SHAP's KernelExplainer (Lundberg and Lee 2017), with the defaults that corrupt values avoided.

SHAP draws and fits for one row at a time in Python, which costs far more than a small model. The
default has it draw once, and does its regression on whole batches; `stock=true` runs its loop on
the same coalitions.

The explainer sees only which players are present, as ones against a background of zeros. So it
cannot round inputs to the baseline's type, or take a small difference from a large value for none.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import bench
from bench.core import coalitions
from bench.core.coalitions import Game, Solver
from bench.shapley import background, budgets, draws, enumeration, interactions, setups, solvers

from ._shared.rebinding import drawing_from

Worth = Callable[[NDArray[np.float64]], NDArray[np.float64]]

# The explainer sets values below 1e-10 to zero, whatever the scale of the output.
_MAGNIFIED = 2.0**128


class _Unsolvable(Exception):
    """The coalitions drawn cannot tell some of the players apart."""


@bench.method(
    "kernelshap",
    takes="features",
    passes=budgets.regression_rows,
    interactions=interactions.estimate,
)
def kernelshap(
    problem: bench.Problem, *, budget: bench.Count | None = None, stock: bool = False
) -> Tensor:
    """SHAP's KernelExplainer: weighted least squares on sampled coalitions.

    budget: model rows for each explained row. A coalition takes one for each row of the reference.
        By default there are 512 coalitions, or four for each feature.
    stock: run SHAP's own loop, which gives the same values.
    """
    reference, seed = background.size(problem), draws.seed_of(problem)
    device = problem.inputs.device

    def solver_for(players: int) -> Solver:
        rows = budgets.regression_rows(problem, players, budget=budget)
        solvers.check_design(players, rows, reference=reference)
        if players == 1:
            return enumeration.enumerator(players, device)
        count = rows // reference
        present, fit, draw = setups.prepared(_design, players, count, seed, device)
        solver = _through_shap(count, draw) if stock else _batched(present, fit)
        return solvers.in_parts(draws.shuffling(solver), len(present))

    return coalitions.solve(problem, solver_for)


def _run_shap(worth: Worth, players: int, count: int, draw: int) -> tuple[Any, Tensor]:
    """The explainer after a run on `count` coalitions from the seed `draw`, and its values."""
    from shap import KernelExplainer

    class Explainer(KernelExplainer):
        explain = drawing_from(np.random.RandomState(draw), KernelExplainer.explain)

    explainer = Explainer(worth, np.zeros((1, players)))
    found = explainer.shap_values(np.ones(players), nsamples=count - 2, l1_reg=0)
    return explainer, torch.from_numpy(found)


def _design(
    players: int, count: int, seed: int, device: torch.device
) -> tuple[Tensor, Tensor, int]:
    """SHAP's coalitions, its regression as a matrix, and the seed from which it draws them.

    The coalitions are (n, players), the empty and the full one first. The matrix is (n − 2,
    players − 1): the last player takes what the others leave of the change in output.
    """

    def no_worth(present: NDArray[np.float64]) -> NDArray[np.float64]:
        # Only the sampled coalitions come several at once; the sum is fixed by the other two.
        if len(present) > 1 and not solvers.full_rank(present[:, 1:] - present[:, :1]):
            raise _Unsolvable
        return np.zeros(len(present))

    rng = draws.design_generator(seed, players)
    while True:
        draw = int(rng.integers(2**32))
        try:
            explainer, _ = _run_shap(no_worth, players, count, draw)
            break
        except _Unsolvable:
            continue
    drawn = explainer.maskMatrix[: explainer.nsamplesAdded]
    contrasts = drawn[:, :-1] - drawn[:, -1:]
    weighted = contrasts.T * explainer.kernelWeights[: len(drawn)]
    fit = np.linalg.solve(weighted @ contrasts, weighted).T
    present = np.vstack([np.zeros(players), np.ones(players), drawn]).astype(np.uint8)
    return torch.from_numpy(present).to(device), torch.from_numpy(fit).to(device), draw


def _batched(present: Tensor, fit: Tensor) -> Solver:
    def solve(game: Game) -> Tensor:
        worth = game.values(present).double()
        none, everyone = worth[:, :1], worth[:, 1:2]
        change = everyone - none
        others = (worth[:, 2:] - none - change * present[2:, -1]) @ fit
        shares = torch.cat([others, change - others.sum(1, keepdim=True)], 1)
        return solvers.adding_up(game, shares, none[:, 0], everyone[:, 0])

    return solve


def _through_shap(count: int, draw: int) -> Solver:
    def solve_row(game: Game) -> Tensor:
        def worth(present: NDArray[np.float64]) -> NDArray[np.float64]:
            return game.values(torch.from_numpy(present))[0].cpu().double().numpy() * _MAGNIFIED

        explainer, found = _run_shap(worth, game.size, count, draw)
        shares = (found[None] / _MAGNIFIED).to(game.rows.device)
        none, everyone = (float(end.item()) for end in (explainer.fnull, explainer.fx))
        ends = shares.new_tensor([[none], [everyone]]) / _MAGNIFIED
        return solvers.adding_up(game, shares, *ends)

    return solvers.row_by_row(solve_row)
