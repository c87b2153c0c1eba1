"""SHAP's KernelExplainer (Lundberg and Lee 2017), with the defaults that corrupt values avoided.

The explainer sees only which players are present, as ones against a background of zeros. So it
cannot round inputs to the baseline's type, or take a small difference from a large value for none.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import bench
from bench.core import coalitions
from bench.core.coalitions import Game, Solver
from bench.shapley import solvers

# The explainer sets values below 1e-10 to zero, whatever the scale of the output.
_MAGNIFIED = 2.0**128


class _Unsolvable(Exception):
    """The coalitions drawn cannot tell some of the players apart."""


@bench.method("kernelshap")
def kernelshap(problem: bench.Problem, *, budget: bench.Count = 512) -> Tensor:
    """SHAP's KernelExplainer: weighted least squares on sampled coalitions, a row at a time.

    budget: model rows for each explained row.
    """

    def solver_for(players: int) -> Solver:
        solvers.check_design(players, budget)
        return solvers.row_by_row(lambda game: _explain_row(game, budget))

    return coalitions.solve(problem, solver_for)


def _explain_row(game: Game, budget: int) -> Tensor:
    from shap import KernelExplainer

    def worth(present: NDArray[np.float64]) -> NDArray[np.float64]:
        # Only the sampled coalitions come several at once; the sum is fixed by the other two.
        if len(present) > 1 and not solvers.full_rank(present[:, 1:] - present[:, :1]):
            raise _Unsolvable
        return game.values(torch.from_numpy(present))[0].cpu().double().numpy() * _MAGNIFIED

    explainer = KernelExplainer(worth, np.zeros((1, game.size)))
    while True:
        try:
            found = explainer.shap_values(np.ones(game.size), nsamples=budget - 2, l1_reg=0)
        except _Unsolvable:
            continue
        return torch.from_numpy(found[None] / _MAGNIFIED)
