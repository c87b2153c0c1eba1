"""What a fitted estimator tells of its columns: their names, and what it does with each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import pandas as pd

from bench.errors import UsageError

from . import boosters
from .matching import Inputs
from .stored import NUMBERED_CATEGORIES, NUMBERS, Use, uses_of

# Modules of scikit-learn whose estimators take more than numbers.
_ANY_CELLS = ("compose", "dummy", "feature_extraction", "frozen", "impute._base", "pipeline")
_ANY_CELLS_IN_PREPROCESSING = ("_encoders", "_function_transformer", "_target_encoder")


def is_a(model: Any, name: str) -> bool:
    """isinstance for a class of scikit-learn, which takes a second to import."""
    return any(
        kind.__name__ == name and kind.__module__.startswith("sklearn.")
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


def _first_step(model: Any) -> Any:
    model = unwrapped(model)
    if is_a(model, "Pipeline"):
        steps = [step for _, step in model.steps if step not in (None, "passthrough")]
        return _first_step(steps[0])
    return model


def _members(model: Any) -> list[Any]:
    """The fitted estimators that an ensemble or a wrapper passes its rows to, as they are."""
    if is_a(model, "CalibratedClassifierCV"):
        return [fold.estimator for fold in getattr(model, "calibrated_classifiers_", ())]
    if is_a(model, "TransformedTargetRegressor") and hasattr(model, "regressor_"):
        return [model.regressor_]
    if is_a(model, "BaseThresholdClassifier") and hasattr(model, "estimator_"):
        return [model.estimator_]
    ensembles = ("_BaseHeterogeneousEnsemble", "_MultiOutputEstimator", "OneVsRestClassifier")
    if any(is_a(model, name) for name in ensembles):
        return list(getattr(model, "estimators_", ()))
    return []


def takes_floats(model: Any) -> bool:
    """Whether it is library code that makes floats of all its rows before anything else."""
    home = type(model).__module__
    if boosters.library_of(model):
        return home.startswith(("xgboost.", "lightgbm.", "catboost."))
    if not home.startswith("sklearn.") or not hasattr(model, "get_params"):
        return False
    home = home.removeprefix("sklearn.")
    if home.startswith(_ANY_CELLS) or home.endswith(_ANY_CELLS_IN_PREPROCESSING):
        return False
    wraps = model.get_params(deep=False).keys() & {"estimator", "estimators"}
    return all(getattr(model, name) is None for name in wraps)


def inputs_of(model: Any) -> Inputs:
    first = _first_step(model)
    if members := _members(first):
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
        for _, step, chosen in first.transformers_:
            if step != "drop":
                unused -= set(_chosen(first, chosen))
    return Inputs(tuple(map(str, fitted)), len(fitted), frozenset(unused))


def _chosen(transformer: Any, columns: Any) -> list[int]:
    """The places of the columns that a ColumnTransformer gives one of its parts."""
    places = pd.Series(range(transformer.n_features_in_))
    places.index = getattr(transformer, "feature_names_in_", places.index)
    if isinstance(columns, slice):
        named = isinstance(columns.start, str) or isinstance(columns.stop, str)
    else:
        columns = np.atleast_1d(columns).tolist()
        named = any(isinstance(column, str) for column in columns)
    return list(places.loc[columns] if named else places.iloc[columns])


@dataclass(frozen=True)
class _Source:
    """The model's column that a step's column comes from. exact: no unknown code lies between."""

    column: int
    exact: bool = True


_Sources = list[_Source | None]


def uses_by_column(model: Any, cells: Mapping[int, pd.Series], inputs: Inputs) -> dict[int, Use]:
    """What the model does with each column. `cells` are the user's, by the model's places."""
    walk = _Walk(cells, {name: place for place, name in enumerate(inputs.names or ())})
    width = inputs.width or len(cells)
    walk.through(model, [_Source(place) if place in cells else None for place in range(width)])
    return walk.uses


@dataclass
class _Walk:
    """Follows the columns through pipelines, to the first steps that read them."""

    cells: Mapping[int, pd.Series]
    places: Mapping[str, int]
    uses: dict[int, Use] = field(default_factory=dict)

    def through(self, step: Any, sources: _Sources) -> _Sources:
        """Note what `step` does with its columns, and say where those that it returns come from."""
        step = unwrapped(step)
        if step is None or isinstance(step, str):
            return [] if step == "drop" else sources
        if is_a(step, "Pipeline"):
            for _, part in step.steps:
                sources = self.through(part, sources)
            return sources
        if is_a(step, "FeatureUnion"):
            members = [part for _, part in step.transformer_list]
        else:
            members = _members(step)
        for member in members:
            self.through(member, sources)
        if members or not any(sources):
            return []
        return self._through_one(step, self._aligned(step, sources))

    def _through_one(self, step: Any, sources: _Sources) -> _Sources:
        if is_a(step, "ColumnTransformer") and hasattr(step, "transformers_"):
            return self._through_parts(step, sources)
        if is_a(step, "SimpleImputer") and hasattr(step, "statistics_"):
            return self._through_imputer(step, sources)
        if is_a(step, "FunctionTransformer") and step.func is None:
            return sources
        if boosters.library_of(step) and boosters.is_fitted(step):
            cells = [self.cells[s.column] if s and s.exact else None for s in sources]
            self._note(sources, uses_of(step, cells))
        elif is_a(step, "_BaseEncoder") and hasattr(step, "categories_"):
            fitted = (tuple(pd.Series(known, dtype=known.dtype)) for known in step.categories_)
            self._note(sources, [Use(categories=values) for values in fitted])
        elif is_a(step, "CategoricalNB"):
            self._note(sources, [NUMBERED_CATEGORIES] * len(sources))
        elif takes_floats(step):
            self._note(sources, [NUMBERS] * len(sources))
            if is_a(step, "BaseHistGradientBoosting"):
                # It has no public record of its categories.
                self.through(getattr(step, "_preprocessor", None), sources)
        else:
            return [source and replace(source, exact=False) for source in sources]
        return []

    def _aligned(self, step: Any, sources: _Sources) -> _Sources:
        """Unknown code may add or move columns. Then only their names tell which is which."""
        inputs = inputs_of(step)
        if inputs.names and self.places and not all(s.exact for s in sources if s):
            places = [self.places.get(name) for name in inputs.names]
            return [_Source(at, False) if at is not None else None for at in places]
        if inputs.width is None or inputs.width == len(sources):
            return sources
        return [None] * inputs.width

    def _through_parts(self, step: Any, sources: _Sources) -> _Sources:
        returned: _Sources = []
        for name, part, columns in step.transformers_:
            span = step.output_indices_[name]
            if width := span.stop - span.start:
                passed = self.through(part, [sources[at] for at in _chosen(step, columns)])
                returned += passed if len(passed) == width else [None] * width
        return returned

    def _through_imputer(self, step: Any, sources: _Sources) -> _Sources:
        marker = step.missing_values if isinstance(step.missing_values, str) else None
        numbers = step.strategy in ("mean", "median")
        self._note(sources, [Use(numbers=numbers, missing=marker)] * len(sources))
        # It drops columns that were empty, and may add indicators.
        names = getattr(step, "feature_names_in_", [f"x{at}" for at in range(len(sources))])
        by_name = dict(zip(names, sources, strict=True))
        return [by_name.get(name) for name in step.get_feature_names_out()]

    def _note(self, sources: _Sources, uses: Sequence[Use]) -> None:
        for source, use in zip(sources, uses, strict=True):
            if source is None:
                continue
            if not source.exact:
                # Fractions that end up as categories were quantities, binned on the way.
                cells = self.cells.get(source.column)
                binned = cells is not None and cells.dtype.kind == "f" and (cells % 1 > 0).any()
                use = Use(code=not binned and (use.code or use.categories is not None))
            self.uses[source.column] = _both(self.uses.get(source.column, Use()), use)


def _both(first: Use, second: Use) -> Use:
    merged = {f.name: getattr(first, f.name) or getattr(second, f.name) for f in fields(Use)}
    if first.categories and second.categories:
        merged["categories"] = tuple(dict.fromkeys(first.categories + second.categories))
    return Use(**merged)
