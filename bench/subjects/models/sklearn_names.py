"""Every private name of scikit-learn that we use, so that a new release breaks one file."""

from typing import Any

import numpy as np

ENCODER = "_BaseEncoder"
"""The class that the one-hot, ordinal and target encoders share."""

ENSEMBLES = ("_BaseHeterogeneousEnsemble", "_MultiOutputEstimator")
"""The classes of voting and stacking, and of one estimator for each output."""

ANY_CELLS = (
    "impute._base",
    "preprocessing._encoders",
    "preprocessing._function_transformer",
    "preprocessing._target_encoder",
)
"""Modules whose estimators take more than numbers."""


def category_encoder(model: Any) -> Any:
    """Of trees with native categories, which have no public record of them. Otherwise None."""
    return getattr(model, "_preprocessor", None)


def with_category_codes(tree: Any, table: Any) -> Any:
    """The table as a single tree with native categories reads it."""
    return tree._preprocess_X(table, reset=False)


def boosting_start(model: Any) -> np.ndarray:
    """The margins that gradient boosting adds its trees to."""
    return np.asarray(model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[0])


def histogram_start(model: Any) -> np.ndarray:
    """The same for histogram boosting."""
    return np.reshape(model._baseline_prediction, -1)


def histogram_stages(model: Any) -> list[list[Any]]:
    """For each round of histogram boosting, a tree for each margin."""
    return list(model._predictors)


def columns_of_part(transformer: Any, name: str) -> list[int]:
    """The positions of the columns that a ColumnTransformer gives to one of its parts."""
    return list(transformer._transformer_to_input_indices[name])


def one_hot_widths(encoder: Any) -> list[int]:
    """How many columns it makes of each."""
    return list(encoder._n_features_outs)
