"""SHAP's KernelExplainer (Lundberg and Lee 2017), with the defaults that corrupt values avoided.

The explainer sees only which players are present, as ones against a background of zeros. So it
cannot round inputs to the baseline's type, or take a small difference from a large value for none.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import bench
from bench.core import coalitions
from bench.core.coalitions import Game, Solver
from bench.shapley import background, budgets, draws, interactions, solvers

from ._shared.rebinding import drawing_from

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
def kernelshap(problem: bench.Problem, *, budget: bench.Count | None = None) -> Tensor:
    """SHAP's KernelExplainer: weighted least squares on sampled coalitions, a row at a time.

    budget: model rows for each explained row. A coalition takes one for each row of the reference.
        By default there are 512 coalitions, or four for each feature.
    """
    from shap import KernelExplainer

    reference, state = background.size(problem), np.random.RandomState(0)

    class Explainer(KernelExplainer):
        explain = drawing_from(state, KernelExplainer.explain)

    def explain_row(game: Game, count: int) -> Tensor:
        state.seed(int(draws.row_keys(game)))
        return _explain_row(Explainer, game, count)

    def solver_for(players: int) -> Solver:
        rows = budgets.regression_rows(problem, players, budget=budget)
        solvers.check_design(players, rows, reference=reference)
        return solvers.row_by_row(lambda game: explain_row(game, rows // reference))

    return coalitions.solve(problem, solver_for)


def _explain_row(kind: Any, game: Game, count: int) -> Tensor:
    def worth(present: NDArray[np.float64]) -> NDArray[np.float64]:
        # Only the sampled coalitions come several at once; the sum is fixed by the other two.
        if len(present) > 1 and not solvers.full_rank(present[:, 1:] - present[:, :1]):
            raise _Unsolvable
        return game.values(torch.from_numpy(present))[0].cpu().double().numpy() * _MAGNIFIED

    explainer = kind(worth, np.zeros((1, game.size)))
    while True:
        try:
            found = explainer.shap_values(np.ones(game.size), nsamples=count - 2, l1_reg=0)
        except _Unsolvable:
            continue
        shares = torch.from_numpy(found[None] / _MAGNIFIED).to(game.rows.device)
        none, everyone = (float(end.item()) for end in (explainer.fnull, explainer.fx))
        ends = shares.new_tensor([[none], [everyone]]) / _MAGNIFIED
        return solvers.adding_up(game, shares, *ends)
