"""The way in for estimators and functions of tables. Only `adapt` loads pandas."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .matching import Unfit
from .outputs import estimator_of

if TYPE_CHECKING:
    from .model import TableModel

__all__ = ["Unfit", "adapt", "is_estimator"]


def is_estimator(model: Any) -> bool:
    """Whether it is a scikit-learn-style estimator, a native booster, or a method of either."""
    return estimator_of(model) is not None


def adapt(
    model: Any, rows: Any, output: str | None = None, positions: Sequence[int] | None = None
) -> "TableModel":
    """`model` as a function of float64 rows, once it is known to take all of `rows`.

    rows: a sample of the user's data, as a DataFrame, an array, a tensor or a sparse matrix.
    output: "probability" or "margin". By default, the first of `predict_proba`,
        `decision_function` and `predict` that the estimator has.
    positions: the rows' numbers in the user's data, for errors.
    """
    from .adapting import table_model

    return table_model(model, rows, output, positions)
