"""Following the user's columns through a fitted estimator's pipelines and ensembles."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from . import boosters, sklearn_names
from .fitted import active_steps, inputs_of, is_a, members_of, takes_floats, unwrapped

_ONE_TO_ONE = {
    "Binarizer",
    "MaxAbsScaler",
    "MinMaxScaler",
    "OrdinalEncoder",
    "PowerTransformer",
    "QuantileTransformer",
    "RobustScaler",
    "StandardScaler",
}


class State(IntEnum):
    """What has happened to a column's cells on their way to a step."""

    GIVEN = 0  # nothing, but that an imputer may have filled the missing
    KEPT = 1  # unknown code has run, and left the sample's cells alone
    RECAST = 2  # it has given the same values another type
    CHANGED = 3  # it may have done anything
    DERIVED = 4  # a known step has made this column from the user's


@dataclass(frozen=True)
class Origin:
    """The user's column that a step's column comes from."""

    column: int
    state: State = State.GIVEN


# For each column of a step; None where it is not known.
Origins = list[Origin | None]


@dataclass
class Trace:
    """A record of which steps read which of the user's columns.

    columns: the user's columns, by the labels under which the model gets them.
    samples: gives some rows as a DataFrame with those labels, in each reading that may be right.
        Unknown code is run on them, to see which columns it leaves alone.
    readers: the library steps that are reached, each with the origins of its columns.
    unknown: the same for other code.
    mixers: the steps of either kind that are not known to work column by column.
    """

    columns: Mapping[Any, int]
    samples: Callable[[], Iterable[Any]] = tuple
    readers: list[tuple[Any, Origins]] = field(default_factory=list)
    unknown: list[tuple[Any, Origins]] = field(default_factory=list)
    mixers: list[Any] = field(default_factory=list)

    def through_all(self, steps: Sequence[Any], entering: Origins) -> Origins:
        origins = entering
        for count, step in enumerate(steps, 1):
            before = len(self.unknown)
            origins = self.through(step, origins)
            if len(self.unknown) > before and _moved(origins) and count < len(steps):
                origins = self._watched(steps[:count], entering) or origins
        return origins

    def through(self, step: Any, origins: Origins) -> Origins:
        """Record what `step` reads, and give the origins of the columns that it returns."""
        step = unwrapped(step)
        if isinstance(step, str):
            return [] if step == "drop" else origins
        if is_a(step, "Pipeline"):
            return self.through_all(active_steps(step), origins)
        kind = _transformer_kind(step)
        if kind == "FeatureUnion":
            return [new for _, part in step.transformer_list for new in self.through(part, origins)]
        if kind == "FunctionTransformer" and step.func is None:
            return origins
        if members := members_of(step):
            self.mixers.append(step)
            for member in members:
                self.through(member, origins)
            return []
        origins = self._aligned(step, origins)
        if kind == "ColumnTransformer":
            return self._through_parts(step, origins)
        if (made := _column_by_column(kind, step, origins)) is not None:
            self.readers.append((step, origins))
            return made
        self.mixers.append(step)
        if not takes_floats(step) and not boosters.library_of(step):
            self.unknown.append((step, origins))
            return _at_least(State.CHANGED, origins)
        self.readers.append((step, origins))
        inner = sklearn_names.category_encoder(step)
        for name, part, _ in getattr(inner, "transformers_", ()):
            if is_a(part, sklearn_names.ENCODER):
                self.through(part, _of_part(inner, name, origins))
        return []

    def _aligned(self, step: Any, origins: Origins) -> Origins:
        """One origin for each of the step's columns. Names tell, where columns may have moved."""
        inputs = inputs_of(step)
        fits = inputs.width in (None, len(origins))
        if inputs.names and (_moved(origins) or not fits):
            own = {o.column: o for o in origins if o and o.state < State.DERIVED}
            by_name = {str(label): own.get(column) for label, column in self.columns.items()}
            if inputs.underscores:
                by_name = {name.replace(" ", "_"): origin for name, origin in by_name.items()}
            return [by_name.get(name) for name in inputs.names]
        return origins if fits else [None] * (inputs.width or 0)

    def _through_parts(self, step: Any, origins: Origins) -> Origins:
        returned: Origins = []
        for name, part, _ in step.transformers_:
            span = step.output_indices_[name]
            if width := span.stop - span.start:
                made = self.through(part, _of_part(step, name, origins))
                returned += made if len(made) == width else [None] * width
        return returned

    def _watched(self, steps: Sequence[Any], entering: Origins) -> Origins | None:
        """Run the steps on the sample, to see which columns come out as they went in."""
        intact = [o.column for o in entering if o and o.state <= State.KEPT]
        labels = {column: label for label, column in self.columns.items()}
        for sample in self.samples() if len(intact) == len(entering) else ():
            given = sample[[labels[column] for column in intact]]
            # Whatever the steps raise, the first call of the whole model will raise and report.
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                returned = given.copy()
                for step in steps:
                    returned = step.transform(returned)
                return [
                    Origin(self.columns[label], _state(given[label], cells))
                    if label in given
                    else None
                    for label, cells in returned.items()
                ]
        return None


def _of_part(transformer: Any, name: str, origins: Origins) -> Origins:
    return [origins[at] for at in sklearn_names.columns_of_part(transformer, name)]


def _moved(origins: Origins) -> bool:
    """Whether all the columns have been through unknown code, which may have moved them."""
    states = {origin.state for origin in origins if origin} - {State.DERIVED}
    return bool(states) and State.GIVEN not in states


def _state(given: Any, returned: Any) -> State:
    before = given.dropna()
    after = returned.iloc[before.index]
    if before.equals(after):
        return State.KEPT
    return State.RECAST if before.tolist() == after.tolist() else State.CHANGED


def _at_least(state: State, origins: Origins) -> Origins:
    return [origin and Origin(origin.column, max(state, origin.state)) for origin in origins]


def _transformer_kind(step: Any) -> str | None:
    """The class of scikit-learn that wrote a fitted step's `transform`. A subclass may have not."""
    written = inspect.unwrap(getattr(step, "transform", len))
    if not str(getattr(written, "__module__", "")).startswith("sklearn."):
        return None
    kind: str = written.__qualname__.partition(".")[0]
    stateless = kind in ("FeatureUnion", "FunctionTransformer")
    return kind if stateless or hasattr(step, "n_features_in_") else None


def _column_by_column(kind: str | None, step: Any, origins: Origins) -> Origins | None:
    """What a step returns, if it makes each column from a single one."""
    derived = _at_least(State.DERIVED, origins)
    if kind in _ONE_TO_ONE:
        return derived
    if kind == "FunctionTransformer":
        return derived if isinstance(step.func, np.ufunc) and not step.func.signature else None
    if kind == "SelectorMixin":
        return [derived[at] for at in step.get_support(indices=True)]
    if kind == "MissingIndicator":
        return [derived[at] for at in step.features_]
    if kind == "SimpleImputer":
        # It drops the columns that were empty in training, and may add marks of missing cells.
        marks = [derived[at] for at in step.indicator_.features_] if step.add_indicator else []
        before = getattr(step, "feature_names_in_", [f"x{at}" for at in range(len(origins))])
        by_name, after = dict(zip(before, origins, strict=True)), step.get_feature_names_out()
        return [by_name[name] for name in after[: len(after) - len(marks)]] + marks
    if kind == "OneHotEncoder":
        widths: Any = sklearn_names.one_hot_widths(step)
    elif kind == "KBinsDiscretizer":
        widths = 1 if step.encode == "ordinal" else step.n_bins_
    elif kind in ("TargetEncoder", "SplineTransformer"):
        widths = len(step.get_feature_names_out()) // step.n_features_in_
    else:
        return None
    return [derived[at] for at in np.repeat(range(len(derived)), widths)]
