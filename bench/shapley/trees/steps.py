"""A pipeline's steps, and which of the user's columns each column that they give is made from."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from bench.errors import Skip
from bench.subjects.models import sklearn_names
from bench.subjects.models.estimators import estimator_of
from bench.subjects.models.fitted import is_a, unwrapped

_SAME_COLUMNS = {
    "Binarizer",
    "MaxAbsScaler",
    "MinMaxScaler",
    "OrdinalEncoder",
    "PowerTransformer",
    "QuantileTransformer",
    "RobustScaler",
    "StandardScaler",
}


def unwrap(model: Any) -> tuple[list[Any], Any]:
    """The steps that prepare the rows, and the estimator that they end in."""
    model = unwrapped(estimator_of(model))
    if is_a(model, "BaseThresholdClassifier"):  # it changes only the predicted label
        return unwrap(model.estimator_)
    if not is_a(model, "Pipeline"):
        return [], model
    inner_steps, estimator = unwrap(model.steps[-1][1])
    return _active(model.steps[:-1]) + inner_steps, estimator


def transform(steps: Sequence[Any], table: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):  # as when the model itself is called
        for step in steps:
            table = step.transform(table)
    return table


def origins(steps: Sequence[Any], columns: list[int], names: Sequence[Any] = ()) -> list[int]:
    """For each column after the steps, the entry of `columns` that it is made from.

    names: of those columns, if the first step is passed a DataFrame.
    """
    for step in steps:
        columns, names = _through(step, columns, names), ()
    return columns


def _through(step: Any, columns: list[int], names: Sequence[Any]) -> list[int]:
    if step == "passthrough":
        return columns
    step = unwrapped(step)
    # The class that wrote `transform` counts, since a subclass with its own may do anything.
    written = inspect.unwrap(step.transform)
    ours = written.__module__.startswith("sklearn.")
    kind = written.__qualname__.partition(".")[0] if ours else None
    if kind in _SAME_COLUMNS or (kind == "FunctionTransformer" and _is_elementwise(step.func)):
        return columns
    if kind == "Pipeline":
        return origins(_active(step.steps), columns, names)
    if kind == "FeatureUnion":
        parts = [part for _, part in step.transformer_list if part != "drop"]
        return [c for part in parts for c in _through(part, columns, names)]
    if kind == "ColumnTransformer":
        return _side_by_side(step, columns, names)
    if kind == "SelectorMixin":
        return [columns[i] for i in step.get_support(indices=True)]
    if kind == "MissingIndicator":
        return [columns[i] for i in step.features_]
    if kind == "SimpleImputer":
        return _imputed(step, columns)
    if (widths := _widths(kind, step)) is not None:
        return np.repeat(columns, widths).tolist()
    name = type(step).__name__
    if kind == "FunctionTransformer":
        name += f"({getattr(step.func, '__name__', 'func')})"
    raise Skip(
        f"the pipeline's step {name} is not known to work column by column; use shapley-gp, "
        "or explain the last step on the transformed rows"
    )


def _side_by_side(step: Any, columns: list[int], names: Sequence[Any]) -> list[int]:
    if len(names) and hasattr(step, "feature_names_in_"):  # it then finds its columns by name
        by_name = dict(zip(names, columns, strict=True))
        columns = [by_name.get(name, -1) for name in step.feature_names_in_]
    made = []
    for name, part, _ in step.transformers_:
        chosen = [columns[i] for i in sklearn_names.columns_of_part(step, name)]
        if chosen and part != "drop":
            made += _through(part, chosen, ())
    return made


def _imputed(step: Any, columns: list[int]) -> list[int]:
    """The columns that were not empty in training, and then any marks of missing cells."""
    marks = [columns[i] for i in step.indicator_.features_] if step.add_indicator else []
    before = getattr(step, "feature_names_in_", [f"x{i}" for i in range(len(columns))])
    by_name, after = dict(zip(before, columns, strict=True)), step.get_feature_names_out()
    return [by_name[name] for name in after[: len(after) - len(marks)]] + marks


def _widths(kind: str | None, step: Any) -> Any:
    """How many columns an encoder makes of each; None for any other step."""
    if kind == "OneHotEncoder":
        return sklearn_names.one_hot_widths(step)
    if kind == "KBinsDiscretizer":
        return 1 if step.encode == "ordinal" else step.n_bins_
    if kind in ("TargetEncoder", "SplineTransformer"):
        return len(step.get_feature_names_out()) // step.n_features_in_
    return None


def _is_elementwise(function: Any) -> bool:
    return function is None or (isinstance(function, np.ufunc) and function.signature is None)


def _active(steps: Sequence[tuple[str, Any]]) -> list[Any]:
    return [step for _, step in steps if step is not None and step != "passthrough"]
