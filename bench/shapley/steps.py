"""A pipeline's steps, and which of the user's columns each column that they give is made from."""

import warnings
from collections.abc import Sequence
from typing import Any

from bench.errors import Skip
from bench.subjects.models.estimators import estimator_of
from bench.subjects.models.fitted import active_steps, is_a, unwrapped
from bench.subjects.models.pipelines import Origin, Trace


def unwrap(model: Any) -> tuple[list[Any], Any]:
    """The steps that prepare the rows, and the estimator that they end in."""
    model = unwrapped(estimator_of(model))
    if is_a(model, "BaseThresholdClassifier"):  # it changes only the predicted label
        return unwrap(model.estimator_)
    if not is_a(model, "Pipeline"):
        return [], model
    *steps, last = active_steps(model)
    inner_steps, estimator = unwrap(last)
    return steps + inner_steps, estimator


def transform(steps: Sequence[Any], table: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):  # as when the model itself is called
        for step in steps:
            table = step.transform(table)
    return table


def origins(steps: Sequence[Any], columns: list[int], names: Sequence[Any] = ()) -> list[int]:
    """For each column after the steps, the entry of `columns` that it is made from.

    names: of those columns, if the first step is passed a DataFrame.
    """
    trace = Trace(dict(zip(names, columns, strict=False)))
    made = trace.through_all(steps, [Origin(column) for column in columns])
    if trace.mixers:
        step = trace.mixers[0]
        name = type(step).__name__
        if is_a(step, "FunctionTransformer"):
            name += f"({getattr(step.func, '__name__', 'func')})"
        raise Skip(
            f"the pipeline's step {name} is not known to work column by column; use shapley-gp, "
            "or explain the last step on the transformed rows"
        )
    # With a column missing here, the caller's count differs and it skips the model.
    return [origin.column for origin in made if origin]
