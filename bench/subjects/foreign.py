"""Models that do not map a tensor to a tensor, made to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from bench.errors import UsageError

from .exported import first_tensor
from .rows import Names, as_tensor, order_of

Form = Literal["tensor", "array", "DataFrame"]
_PREDICTIONS = ("predict_proba", "decision_function", "predict")


def as_outputs(result: Any, rows: Tensor) -> Tensor:
    """A model's answer as (rows, outputs), of the rows' type and on their device."""
    result = first_tensor(result)
    if isinstance(result, tuple | dict) or (
        isinstance(result, list) and result and np.ndim(result[0]) > 1
    ):
        raise UsageError(
            f"the model returned a {type(result).__name__} of {len(result)} things; "
            "wrap it in a function that returns the one to explain"
        )
    values = result if isinstance(result, Tensor) else as_tensor(result, "the model's output")
    # A model that ends in squeeze() loses the first axis of a single row.
    if len(rows) > 1 and values.shape[:1] != rows.shape[:1]:
        raise UsageError(
            f"the model returned shape {tuple(values.shape)} for {len(rows)} rows; "
            "it must take a batch of rows and return one result for each"
        )
    return values.reshape(len(rows), -1).to(rows)


class Tidied(nn.Module):
    """A module, or one of its methods, with its answer as (rows, outputs)."""

    def __init__(self, model: nn.Module, method: str = "__call__") -> None:
        super().__init__()
        self.model = model
        self.method = method

    def forward(self, rows: Tensor) -> Tensor:
        return as_outputs(getattr(self.model, self.method)(rows), rows)


@dataclass(frozen=True)
class Function:
    """Calls `function` on rows in the form that it takes, and returns (rows, outputs).

    dtype: what it takes, if not the rows' own.
    order, names: the columns that it takes, by position in the rows, and what it calls them.
    """

    function: Callable[[Any], Any]
    form: Form
    dtype: torch.dtype | None = None
    order: list[int] | None = None
    names: Names | None = None

    def __call__(self, rows: Tensor) -> Tensor:
        given: Any = rows.to(self.dtype or rows.dtype)
        if self.form != "tensor":
            given = given.numpy(force=True)
            given = given.copy() if self.order is None else given[:, self.order]
        if self.form == "DataFrame":
            import pandas as pd

            given = pd.DataFrame(given, columns=list(self.names or ()), copy=False)
        return as_outputs(self.function(given), rows)


def estimator_of(model: Any) -> Any:
    """The scikit-learn-style estimator that `model` is, or is a method of; otherwise None."""
    owner = getattr(model, "__self__", model)
    plain = isinstance(owner, nn.Module | type)
    return owner if not plain and any(hasattr(owner, name) for name in _PREDICTIONS) else None


def fitted_names(model: Any) -> Names | None:
    """The columns that an estimator was fitted on, if they had names."""
    fitted = getattr(estimator_of(model), "feature_names_in_", None)
    return None if fitted is None else tuple(map(str, fitted))


def classes_of(model: Any) -> list[Any] | None:
    """An estimator's class labels, in the order of its outputs."""
    classes = getattr(estimator_of(model), "classes_", None)
    return None if classes is None or np.ndim(classes[0]) else np.asarray(classes).tolist()


def from_estimator(model: Any, names: Names | None) -> list[Function]:
    """The ways to call an estimator, best first. It gets its columns in the fitted order."""
    estimator = estimator_of(model)
    if model is estimator:
        model = next(getattr(model, name) for name in _PREDICTIONS if hasattr(model, name))
    fitted, order = fitted_names(estimator), None
    if fitted and names:
        order = order_of(fitted, names, "the data", "the model")
    dtypes = (torch.float64, torch.float32)
    if fitted:
        return [Function(model, "DataFrame", dtype, order, fitted) for dtype in dtypes]
    plain = [Function(model, "array", dtype) for dtype in dtypes]
    return [*plain, Function(model, "DataFrame", names=names)] if names else plain
