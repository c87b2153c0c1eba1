"""SHAP's PartitionExplainer, which is SHAP's own choice for text and images.

It gives Owen values on a binary tree of the features. SHAP's loop takes one row at a time, and
costs far more than a small model, so the default does the same search on many rows at once. As in
`kernelshap`, SHAP sees only which players are present.
"""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import bench
from bench.core import coalitions
from bench.core.coalitions import Game, Solver
from bench.shapley import background, budgets, draws, owen, solvers
from bench.shapley.owen import Tree

from ._shared.rebinding import drawing_from

COALITIONS = 500  # SHAP's own default
COSTLY_COALITIONS = 128


def _coalitions(problem: bench.Problem, budget: int | None) -> int:
    if budget is not None:
        return budget // background.size(problem)
    return COSTLY_COALITIONS if problem.kind in budgets.COSTLY_KINDS else COALITIONS


def _passes(problem: bench.Problem, players: int, budget: int | None, stock: bool) -> int:
    whole_tree = players * (players - 1) + 2  # where it is balanced
    return min(_coalitions(problem, budget), whole_tree) * background.size(problem)


@bench.method("partitionshap", takes="features", passes=_passes)
def partitionshap(
    problem: bench.Problem, *, budget: bench.Count | None = None, stock: bool = False
) -> Tensor:
    """SHAP's PartitionExplainer: Owen values on a tree of neighbouring or correlated features.

    budget: model rows for each explained row. A coalition takes one for each row of the reference.
        By default there are at most 500 coalitions, or 128 on text and images.
    stock: run SHAP's own loop, which gives the same values.
    """
    count, reference = _coalitions(problem, budget), background.size(problem)
    places, columns = _places(problem), _columns(problem)
    explain = _through_shap if stock else owen.values

    @lru_cache(maxsize=64)
    def tree_of(*features: int) -> tuple[Tree, int]:
        """With the coalitions that it takes."""
        own = list(features)
        tree = _halving(places[own]) if columns is None else _by_correlation(columns[own])
        return tree, min(count - count % 2, owen.most_coalitions(tree))

    def solve(game: Game) -> Tensor:
        if game.size == 1:
            return game.values(torch.tensor([[False], [True]])).double().diff()
        trees, counts = zip(*(tree_of(*own) for own in game.features.tolist()), strict=True)
        solvers.check_entries(game.size, max(counts) * reference, reference)
        return explain(game, list(trees), max(counts))

    def solver_for(players: int) -> Solver:
        solvers.check_players(players, reference)
        solvers.check_budget(players, budget or count * reference, 4 * reference, reference)
        return solvers.in_parts(solve, count + count * players // 64)

    return coalitions.solve(problem, solver_for)


def _through_shap(game: Game, trees: list[Tree], count: int) -> Tensor:
    from shap import PartitionExplainer
    from shap.maskers import Partition

    state = np.random.RandomState(0)

    class Explainer(PartitionExplainer):
        owen = drawing_from(state, PartitionExplainer.owen)  # it breaks ties at random

    def explain_row(row: Game, tree: Tree) -> Tensor:
        def worth(present: NDArray[np.float64]) -> NDArray[np.float64]:
            return row.values(torch.from_numpy(present))[0].cpu().double().numpy()

        state.seed(int(draws.row_keys(row)))
        explainer = Explainer(worth, Partition(np.zeros((1, row.size)), clustering=tree))
        found = explainer(np.ones((1, row.size)), max_evals=count, silent=True)
        return torch.from_numpy(found.values)

    return torch.cat(
        [explain_row(game.take(slice(row, row + 1)), tree) for row, tree in enumerate(trees)]
    )


def _places(problem: bench.Problem) -> NDArray[np.float64]:
    """(features, axes): the centre of each feature in a row. Words lie in their order."""
    shape = problem.inputs.shape[1:] if problem.groups is None else problem.groups.shape[1:]
    if problem.kind == "text" or (problem.groups is not None and len(problem.groups) > 1):
        return np.arange(problem.features, dtype=np.float64)[:, None]
    places = np.indices(shape, dtype=np.float64).reshape(len(shape), -1)
    if problem.groups is None:
        return places.T
    groups, size = problem.groups.flatten().cpu().numpy() + 1, problem.features + 1
    sums = np.stack([np.bincount(groups, axis, size) for axis in places], 1)
    return (sums / np.bincount(groups, minlength=size).clip(min=1)[:, None])[1:]


def _columns(problem: bench.Problem) -> NDArray[np.float64] | None:
    """(features, rows): a table's background, where it has the rows to show correlations."""
    rows = problem.background
    if problem.kind != "table" or problem.background_per_row or len(rows) < 3:
        return None
    if problem.groups is not None and len(problem.groups) > 1:
        return None
    rows = torch.where(rows.isfinite(), rows, rows.nanmean(0)).nan_to_num(0, 0, 0)
    return problem.by_feature(rows.double()).T.cpu().numpy()


def _by_correlation(columns: NDArray[np.float64]) -> Tree:
    """As SHAP does on tables. A constant column is correlated with none."""
    from scipy.cluster.hierarchy import linkage
    from scipy.spatial.distance import pdist

    tree: Tree = linkage(np.nan_to_num(pdist(columns, "correlation"), nan=1).clip(0), "single")
    return tree


def _halving(places: NDArray[np.float64]) -> Tree:
    """Cuts each branch in two across its longest side, as SHAP does on images."""
    joins: list[tuple[int, int, int, int]] = []

    def branch(players: NDArray[np.intp]) -> int:
        if len(players) == 1:
            return int(players[0])
        along = places[players, np.ptp(places[players], axis=0).argmax()]
        steps = np.unique(along)
        before = along <= steps[(len(steps) - 1) // 2]
        if before.all():  # they all have one centre
            before = np.arange(len(players)) < len(players) // 2
        left, right = branch(players[before]), branch(players[~before])
        joins.append((left, right, len(players), len(players)))
        return len(places) + len(joins) - 1

    branch(np.arange(len(places)))
    return np.array(joins, dtype=np.float64)
