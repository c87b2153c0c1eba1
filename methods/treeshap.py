"""Shapley values read off the structure of a tree model."""

import bench
from bench.shapley import trees


@bench.method("treeshap", takes="features", procedure=trees.PROCEDURE)
def treeshap(
    problem: bench.Problem, *, paths: bool = False, stock: bool = False
) -> bench.Attribution:
    """Exact Shapley values of XGBoost, LightGBM, CatBoost and scikit-learn's trees.

    paths: in place of the reference, a removed feature follows the training data's paths.
    stock: use SHAP's TreeExplainer.
    """
    return trees.explain(problem, paths=paths, stock=stock)
