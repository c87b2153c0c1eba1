"""What a fitted estimator tells of its parts and of the columns that it takes."""

import re
from dataclasses import dataclass, replace
from typing import Any

from bench.errors import UsageError, describe
from bench.subjects.rows import Names

from . import boosters, sklearn_names

# Modules of scikit-learn whose estimators take more than numbers.
_ANY_CELLS = ("compose", "dummy", "feature_extraction", "frozen", "pipeline")


@dataclass(frozen=True)
class Inputs:
    """What a model tells of its columns.

    unused: the places of those that it drops unread.
    underscores: whether it has put "_" for each space in the names, as LightGBM does.
    """

    names: Names | None = None
    width: int | None = None
    unused: frozenset[int] = frozenset()
    underscores: bool = False

    @property
    def numbered(self) -> bool:
        """CatBoost numbers the columns of an array, and such names need not be the table's."""
        return self.names == tuple(map(str, range(self.width or 0)))


def is_a(model: Any, *names: str, of: str = "sklearn") -> bool:
    """isinstance for any of these classes of a package, which may take a second to import."""
    return any(
        kind.__name__ in names and kind.__module__.partition(".")[0] == of
        for kind in type(model).__mro__
    )


def unwrapped(model: Any) -> Any:
    """The estimator that a search or a frozen estimator hands every call to."""
    if is_a(model, "FrozenEstimator"):
        return unwrapped(model.estimator)
    if is_a(model, "BaseSearchCV") and hasattr(model, "best_estimator_"):
        return unwrapped(model.best_estimator_)
    return model


def final_step(model: Any) -> Any:
    model = unwrapped(model)
    return final_step(model.steps[-1][1]) if is_a(model, "Pipeline") else model


def active_steps(pipeline: Any) -> list[Any]:
    """The steps that a prediction runs. imbalanced-learn's samplers run only in a fit."""
    steps = (step for _, step in pipeline.steps if step not in (None, "passthrough"))
    return [step for step in steps if not hasattr(step, "fit_resample")]


def _first_step(model: Any) -> Any:
    model = unwrapped(model)
    steps = active_steps(model) if is_a(model, "Pipeline") else []
    return _first_step(steps[0]) if steps else model


def members_of(model: Any) -> list[Any]:
    """The fitted estimators that an ensemble or a wrapper passes its rows to, as they are."""
    if is_a(model, "CalibratedClassifierCV"):
        return [fold.estimator for fold in getattr(model, "calibrated_classifiers_", ())]
    if is_a(model, "TransformedTargetRegressor") and hasattr(model, "regressor_"):
        return [model.regressor_]
    if is_a(model, "BaseThresholdClassifier") and hasattr(model, "estimator_"):
        return [model.estimator_]
    if is_a(model, *sklearn_names.ENSEMBLES, "OneVsRestClassifier"):
        return list(getattr(model, "estimators_", ()))
    return []


def takes_floats(model: Any) -> bool:
    """Whether it is library code that makes floats of all its rows before anything else."""
    home = type(model).__module__
    if boosters.library_of(model):
        return home.partition(".")[0] in boosters.LIBRARIES
    if not home.startswith("sklearn.") or not hasattr(model, "get_params"):
        return False
    home = home.removeprefix("sklearn.")
    if home.startswith((*_ANY_CELLS, *sklearn_names.ANY_CELLS)):
        return False
    wraps = model.get_params(deep=False).keys() & {"estimator", "estimators"}
    return all(getattr(model, name) is None for name in wraps)


def inputs_of(model: Any) -> Inputs:
    first = _first_step(model)
    if members := members_of(first):
        # Another member may use what this one drops.
        return replace(inputs_of(members[0]), unused=frozenset())
    if boosters.library_of(first):
        if not boosters.is_fitted(first):
            raise UsageError(f"this {type(first).__name__} is not fitted; call its fit first")
        names, width = boosters.columns_of(first)
        return Inputs(names, width, underscores=boosters.library_of(first) == "lightgbm")
    fitted, width = getattr(first, "feature_names_in_", None), getattr(first, "n_features_in_", 0)
    if fitted is None:
        return Inputs(None, width or None)
    unused: set[int] = set()
    if is_a(first, "ColumnTransformer"):
        unused = set(range(len(fitted)))
        for name, step, _ in first.transformers_:
            if step != "drop":
                unused -= set(sklearn_names.columns_of_part(first, name))
    underscores = getattr(first, "underscores_", False)
    return Inputs(tuple(map(str, fitted)), len(fitted), frozenset(unused), underscores)


def refuse_if_final(error: Exception, *, named: bool) -> None:
    """Raise where a model's error says that no other form of the rows should be tried.

    named: the rows were a DataFrame.
    """
    if is_a(error, "NotFittedError"):
        raise UsageError("the model is not fitted; call its fit first") from error
    # As an array, columns in the wrong order would pass unchecked.
    if named and isinstance(error, ValueError) and re.search("(?i)feature.names", str(error)):
        raise UsageError(f"the model fails on the data: {describe(error)}") from error
