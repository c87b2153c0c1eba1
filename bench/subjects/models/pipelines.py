"""What a fitted estimator does with each column, found by following it through the steps."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

import pandas as pd

from bench.subjects.tables.cells import BadCell, Dates
from bench.subjects.tables.matching import Inputs
from bench.subjects.tables.stored import NUMBERED_CATEGORIES, NUMBERS, Use, uses_of

from . import boosters, sklearn_names
from .fitted import chosen_by, inputs_of, is_a, members_of, takes_floats, unwrapped

_WATCHED_ROWS = 256


@dataclass(frozen=True)
class _Source:
    """The model's column that a step's column comes from.

    exact: no unknown code lies between. kept: whatever lies between left the sample's cells alone.
    """

    column: int
    exact: bool = True
    kept: bool = True


_Sources = list[_Source | None]


def uses_by_column(model: Any, cells: Mapping[int, pd.Series], inputs: Inputs) -> dict[int, Use]:
    """What the model does with each column. `cells` are the user's, by the model's places."""
    places = {name: place for place, name in enumerate(inputs.names or ())}
    # A first step of the user's own keeps no names, and passes the data's on.
    own = {column.name: place for place, column in cells.items() if isinstance(column.name, str)}
    walk = _Walk(cells, places or own)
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
            return self._through_steps(step, sources)
        if is_a(step, "FeatureUnion"):
            members = [part for _, part in step.transformer_list]
        else:
            members = members_of(step)
        for member in members:
            self.through(member, sources)
        if members or not any(sources):
            return []
        return self._through_one(step, self._aligned(step, sources))

    def _through_steps(self, pipeline: Any, entering: _Sources) -> _Sources:
        sources = entering
        for count, (_, part) in enumerate(pipeline.steps, 1):
            sources = self.through(part, sources)
            if count < len(pipeline.steps) and not all(s.kept for s in sources if s):
                sources = self._watched(pipeline.steps[:count], entering) or sources
        return sources

    def _watched(self, steps: list[tuple[str, Any]], sources: _Sources) -> _Sources | None:
        """Run unknown code on the sample, to see which columns come out as they went in."""
        known = [source for source in sources if source and source.kept]
        if len(known) < len(sources):
            return None
        names = {place: name for name, place in self.places.items()}
        labels = [names.get(source.column, self.cells[source.column].name) for source in known]
        given = pd.concat([self.cells[source.column] for source in known], axis=1, keys=labels)
        given = given[:_WATCHED_ROWS].reset_index(drop=True)
        for prepared in (pd.DataFrame.copy, _with_dates):
            # Whatever the steps raise, the trials that follow will meet and report.
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                returned = prepared(given)
                for _, step in steps:
                    if hasattr(step, "transform"):
                        returned = step.transform(returned)
                found: dict[Any, _Source] = {}
                for label, source in zip(labels, known, strict=True):
                    if label in returned.columns:
                        filled = given[label].dropna()
                        kept = filled.equals(returned[label].iloc[filled.index])
                        found[label] = _Source(source.column, exact=False, kept=kept)
                return [found.get(label) for label in returned.columns]
        return None

    def _through_one(self, step: Any, sources: _Sources) -> _Sources:
        if is_a(step, "ColumnTransformer") and hasattr(step, "transformers_"):
            return self._through_parts(step, sources)
        if is_a(step, "SimpleImputer") and hasattr(step, "statistics_"):
            return self._through_imputer(step, sources)
        if is_a(step, "FunctionTransformer") and step.func is None:
            return sources
        if boosters.library_of(step) and boosters.is_fitted(step):
            cells = [self.cells[s.column] if s and s.kept else None for s in sources]
            self._note(sources, uses_of(step, cells))
        elif is_a(step, sklearn_names.ENCODER) and hasattr(step, "categories_"):
            fitted = (tuple(pd.Series(known, dtype=known.dtype)) for known in step.categories_)
            self._note(sources, [Use(categories=values) for values in fitted])
        elif is_a(step, "CategoricalNB"):
            self._note(sources, [NUMBERED_CATEGORIES] * len(sources))
        elif takes_floats(step):
            self._note(sources, [NUMBERS] * len(sources))
            self.through(sklearn_names.category_encoder(step), sources)
        else:
            return [source and replace(source, exact=False, kept=False) for source in sources]
        return []

    def _aligned(self, step: Any, sources: _Sources) -> _Sources:
        """Unknown code may add or move columns. Then only their names tell which is which."""
        inputs = inputs_of(step)
        if inputs.names and self.places and not all(s.exact for s in sources if s):
            by_column = {source.column: source for source in sources if source}
            return [by_column.get(self.places.get(name, -1)) for name in inputs.names]
        if inputs.width is None or inputs.width == len(sources):
            return sources
        return [None] * inputs.width

    def _through_parts(self, step: Any, sources: _Sources) -> _Sources:
        returned: _Sources = []
        for name, part, columns in step.transformers_:
            span = step.output_indices_[name]
            if width := span.stop - span.start:
                passed = self.through(part, [sources[at] for at in chosen_by(step, columns)])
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
            if source.kept and not source.exact:
                # The unknown code may still make something of a value that the sample lacks.
                use = replace(use, numbers=False, strict=False)
            elif not source.kept:
                # Fractions that end up as categories were quantities, binned on the way.
                cells = self.cells[source.column]
                binned = cells.dtype.kind == "f" and (cells % 1 > 0).any()
                use = Use(code=not binned and (use.code or use.categories is not None))
            self.uses[source.column] = _both(self.uses.get(source.column, Use()), use)


def _with_dates(frame: pd.DataFrame) -> pd.DataFrame:
    dated = frame.copy()
    for label, cells in frame.items():
        if cells.dtype.kind == "O":
            with suppress(BadCell):
                dated[label] = cells.map(Dates.like(cells.tolist()), na_action="ignore")
    return dated


def _both(first: Use, second: Use) -> Use:
    merged = {f.name: getattr(first, f.name) or getattr(second, f.name) for f in fields(Use)}
    if first.categories and second.categories:
        merged["categories"] = tuple(dict.fromkeys(first.categories + second.categories))
    return Use(**merged)
