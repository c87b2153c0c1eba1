"""Shapley values read off the structure of a tree model."""

import bench
from bench.shapley import trees


def _passes(problem: bench.Problem, players: int, *, paths: bool, stock: bool) -> int:
    """It makes one pass. The rest is its own time, as measured against the boosters' passes."""
    if paths:
        return 20
    for_each_pair = 20 if stock else 3
    if trees.combines_categories(problem):
        for_each_pair = 200
    elif not stock and trees.are_deep(problem):
        for_each_pair = 30
    return 10 + for_each_pair * problem.reference.shape[1]


@bench.method(
    "treeshap",
    takes="features",
    procedure=trees.PROCEDURE,
    passes=_passes,
    suits=trees.suits,
    reads_reference=lambda *, paths, stock: not paths,
    takes_population=lambda problem, paths, stock: paths or (not stock and trees.suits(problem)),
    threaded=True,
    interactions=trees.interactions,
)
def treeshap(
    problem: bench.Problem, *, paths: bool = False, stock: bool = False
) -> bench.Attribution:
    """Exact Shapley values of XGBoost, LightGBM, CatBoost and scikit-learn's trees.

    They are against the whole background. Deep trees take a sample of it, and report their errors.

    paths: in place of the reference, a removed feature follows the training data's paths.
    stock: use SHAP's TreeExplainer.
    """
    return trees.explain(problem, paths=paths, stock=stock)
