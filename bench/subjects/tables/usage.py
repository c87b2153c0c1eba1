"""What a model is known to do with each column, from its steps and the categories they store."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import pandas as pd

from bench.errors import UsageError
from bench.subjects.models import boosters, sklearn_names
from bench.subjects.models.fitted import is_a
from bench.subjects.models.pipelines import Origin, State, Trace

from .cells import BadCell, Categories, Dates, distinct, spells_missing

_WATCHED_ROWS = 256


@dataclass(frozen=True)
class ColumnUsage:
    """What a model is known to do with a column.

    unknown_code: code that tells nothing reads it, such as a function or a step of the user's.
    numbers, text: the model takes only such cells.
    maybe_text: unknown code changes it, and text categories come of it.
    code: it takes the cells for categories, even if they are numbers.
    categories: the values that it was fitted on.
    as_category: it needs a pandas category of those values.
    strict: it must be given no other value.
    hashed: it knows values only by the hash of their text, as CatBoost does.
    importance: of a hashed column, in percent.
    markers: what its imputers take for a missing cell, if not NaN.
    note: for the report.
    """

    unknown_code: bool = False
    numbers: bool = False
    text: bool = False
    maybe_text: bool = False
    code: bool = False
    categories: tuple[Any, ...] | None = None
    as_category: bool = False
    strict: bool = False
    hashed: bool = False
    importance: float = 0.0
    markers: tuple[Any, ...] = ()
    note: str | None = None

    @property
    def takes_text(self) -> bool:
        known = (*self.markers, *(self.categories or ()))
        return self.text or any(isinstance(value, str) for value in known)

    def __or__(self, other: "ColumnUsage") -> "ColumnUsage":
        """The usage of a column that two steps read."""
        both = {f.name: getattr(self, f.name) or getattr(other, f.name) for f in fields(self)}
        if self.categories and other.categories:
            both["categories"] = tuple(dict.fromkeys(self.categories + other.categories))
        if both["unknown_code"]:  # which may make something of a value that the sample lacks
            both |= {"numbers": False, "strict": False}
        return ColumnUsage(**both)


UNKNOWN = ColumnUsage(unknown_code=True)
NUMBERS = ColumnUsage(numbers=True)
NUMBERED_CATEGORIES = ColumnUsage(numbers=True, code=True)
# The user's cells for each of a step's columns, where they reach it with the same values.
_Cells = Sequence[pd.Series | None]


def usages_of(estimator: Any, cells: list[pd.Series], labels: dict[Any, int]) -> list[ColumnUsage]:
    """One for each of the user's columns.

    labels: the model's own for those columns, in its order.
    """
    if estimator is None or not cells:
        return [UNKNOWN] * len(cells)
    if kinds := getattr(estimator, "column_kinds_", None):  # ONNX and statsmodels
        by_column = dict(zip(labels.values(), kinds, strict=True))
        told = {"text": ColumnUsage(text=True), "number": NUMBERS, None: UNKNOWN}
        return [told[by_column[at]] for at in range(len(cells))]

    trace = Trace(labels, partial(_samples, {label: cells[at] for label, at in labels.items()}))
    trace.through(estimator, [Origin(at) for at in labels.values()])
    unknown = (origin for _, origins in trace.unknown for origin in origins if origin)
    found = {origin.column: UNKNOWN for origin in unknown if origin.state < State.DERIVED}
    for step, origins in trace.readers:
        reaching = [cells[o.column] if o and o.state <= State.RECAST else None for o in origins]
        for origin, usage in zip(origins, _of_step(step, reaching), strict=True):
            if origin and origin.state < State.DERIVED:
                usage = _behind(origin.state, usage, cells[origin.column])
                known = found.get(origin.column)
                found[origin.column] = usage if known is None else known | usage
    return [found.get(at, UNKNOWN) for at in range(len(cells))]


def _samples(cells: dict[Any, pd.Series]) -> Iterator[pd.DataFrame]:
    """The first rows as they are, and then with any dates read as dates."""
    some = {label: one.iloc[:_WATCHED_ROWS].reset_index(drop=True) for label, one in cells.items()}
    yield pd.DataFrame(some)
    for label, column in some.items():
        if formats := Dates.like(distinct(column)).formats:
            some[label] = column.map(Dates(formats[:1]), na_action="ignore")
    yield pd.DataFrame(some)


def _behind(state: State, usage: ColumnUsage, cells: pd.Series) -> ColumnUsage:
    """What a step's usage says of the user's column, given what happened to it on the way."""
    if state == State.RECAST:
        return replace(usage, as_category=False)
    if state == State.CHANGED:
        # Fractions that end up as categories were quantities, binned on the way.
        binned = cells.dtype.kind == "f" and (cells % 1 > 0).any()
        code = not binned and (usage.code or usage.categories is not None)
        return ColumnUsage(code=code, maybe_text=usage.takes_text)
    return usage


def _of_step(step: Any, cells: _Cells) -> list[ColumnUsage]:
    if library := boosters.library_of(step):
        read = {"xgboost": _xgboost, "lightgbm": _lightgbm, "catboost": _catboost}[library]
        return read(step, cells)
    if is_a(step, sklearn_names.ENCODER):
        fitted = (tuple(pd.Series(known, dtype=known.dtype)) for known in step.categories_)
        return [ColumnUsage(categories=values) for values in fitted]
    if is_a(step, "SimpleImputer", "MissingIndicator"):
        marker, strategy = step.missing_values, getattr(step, "strategy", None)
        markers = (marker,) if isinstance(marker, str | None) else ()
        return [ColumnUsage(numbers=strategy in ("mean", "median"), markers=markers)] * len(cells)
    return [NUMBERED_CATEGORIES if is_a(step, "CategoricalNB") else NUMBERS] * len(cells)


def _catboost(model: Any, cells: _Cells) -> list[ColumnUsage]:
    usages = [NUMBERS] * len(cells)
    for place in model.get_text_feature_indices():
        usages[place] = ColumnUsage(text=True, code=True)
    if places := model.get_cat_feature_indices():
        percents = model.get_feature_importance(type="PredictionValuesChange", thread_count=1)
        for place in places:
            usages[place] = ColumnUsage(code=True, hashed=True, importance=float(percents[place]))
    return usages


def _own_categories(cells: pd.Series | None) -> tuple[Any, ...] | None:
    is_category = cells is not None and isinstance(cells.dtype, pd.CategoricalDtype)
    return tuple(cells.cat.categories) if cells is not None and is_category else None


def _xgboost(model: Any, cells: _Cells) -> list[ColumnUsage]:
    booster = boosters.booster_of(model)
    usages = [NUMBERS] * len(cells)
    places = [place for place, kind in enumerate(booster.feature_types or ()) if kind == "c"]
    if not places:
        return usages
    forest = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    forest = forest.get("gbtree", forest)["model"]
    stored = forest.get("cats", {}).get("enc")
    # A DataFrame's columns become categories by their type, and an array's by `feature_types`.
    told = not boosters.is_native(model) and model.feature_types is not None
    for place in places:
        column, note = cells[place], None
        if column is None:
            usages[place] = ColumnUsage(code=True)
            continue
        if stored and stored[place]["values"]:
            categories = _xgboost_categories(stored[place], column)
        elif _own_categories(column) is None and (told or stored or not booster.feature_names):
            usages[place] = NUMBERED_CATEGORIES
            continue
        else:
            categories = _unstored(column, _highest_code(forest, place))
            note = (
                f"the model does not store the categories of {column.name!r}, so those of the "
                "data are taken to be the training data's, in the same order"
            )
        usages[place] = ColumnUsage(categories=categories, as_category=True, strict=True, note=note)
    return usages


def _xgboost_categories(stored: dict[str, Any], column: pd.Series) -> tuple[Any, ...]:
    if "offsets" not in stored:
        return tuple(stored["values"])
    text, offsets = bytes(byte % 256 for byte in stored["values"]), stored["offsets"]
    if not text.isascii():
        # XGBoost 3.2 counts characters but cuts bytes, which garbles the names and loses the
        # last. The data's own are the right ones if they would have been stored the same.
        present = sorted(map(str, column.dropna().unique()))
        for names in (list(map(str, _own_categories(column) or ())), present):
            ends = [0, *accumulate(map(len, names))]
            if ends == offsets and "".join(names).encode().startswith(text):
                return tuple(names)
    with suppress(UnicodeDecodeError):
        names = [text[start:end].decode() for start, end in pairwise(offsets)]
        if text.isascii() or column.dropna().isin(names).all():
            return tuple(names)
    raise _needs_category(column, "has garbled the categories, which are not all ASCII,")


def _highest_code(forest: dict[str, Any], place: int) -> int:
    highest = 0
    for tree in forest["trees"]:
        parts = (tree[f"categories_{part}"] for part in ("nodes", "segments", "sizes"))
        for node, start, size in zip(*parts, strict=True):
            if tree["split_indices"][node] == place:
                highest = max([highest, *tree["categories"][start : start + size]])
    return highest


def _unstored(column: pd.Series, highest_code: int) -> tuple[Any, ...]:
    own = _own_categories(column)
    if own is None or len(own) <= highest_code:
        raise _needs_category(column, "has not stored the categories")
    return own


def _needs_category(column: pd.Series, cause: str) -> UsageError:
    return UsageError(
        f"XGBoost {cause} of column {column.name!r}; give it as a pandas category with all the "
        "training data's categories in their order, in a DataFrame or a Parquet file"
    )


def _lightgbm(model: Any, cells: _Cells) -> list[ColumnUsage]:
    booster = boosters.booster_of(model)
    about = booster.dump_model(num_iteration=1)
    # A feature that was constant in training has no entry.
    ranges = [about["feature_infos"].get(name) for name in about["feature_names"]]
    usages = [NUMBERED_CATEGORIES if seen and seen["values"] else NUMBERS for seen in ranges]
    lists = booster.pandas_categorical or []
    fits = [
        [_fit(known, seen, column) for seen, column in zip(ranges, cells, strict=True)]
        for known in map(Categories, lists)
    ]
    places = _in_order(fits)
    from_the_right = _in_order([row[::-1] for row in fits[::-1]])[::-1]
    for values, place, mirrored in zip(lists, places, from_the_right, strict=True):
        other = len(cells) - 1 - mirrored
        matters = values != list(range(len(values))) and (ranges[place] or ranges[other])
        if place != other and matters and (cells[place] is not None or cells[other] is not None):
            first, second = (about["feature_names"][at] for at in (place, other))
            raise UsageError(
                f"LightGBM does not store whether {first!r} or {second!r} was a pandas category; "
                "give the columns the types that they had in training"
            )
        usages[place] = ColumnUsage(categories=tuple(values), as_category=True)
    return usages


def _fit(known: Categories, seen: dict[str, Any] | None, column: pd.Series | None) -> float:
    """How well a list of categories suits a column. `seen`: the range of its codes in training."""
    fit = 0.0
    if seen:
        low, high = seen["min_value"], seen["max_value"]
        if low < -1 or high >= len(known.values) or low % 1 or high % 1:
            return -math.inf
        if seen["values"]:  # an ordered category counts as a number, and has none
            fit += 1
    if column is not None:
        distinct = [cell for cell in column.dropna().unique()[:200] if not spells_missing(cell)]
        found = 0
        for cell in distinct:
            with suppress(BadCell):
                found += known.find(cell) is not None
        fit += 2 * found / max(1, len(distinct))
        if found and _own_categories(column) is not None:
            fit += 4
    return fit


def _in_order(fits: list[list[float]]) -> list[int]:
    """A column for each list, from left to right, with the best total fit. Ties go left."""
    if not fits:
        return []
    # best[column]: the best total and its places, for the lists so far in the columns before it.
    best: list[tuple[float, list[int]]] = [(0.0, [])] * (len(fits[0]) + 1)
    for row in fits:
        before, best = best, [(-math.inf, [])]
        for column, fit in enumerate(row):
            total, places = before[column]
            better = total + fit > best[-1][0] + 1e-9
            best.append((total + fit, [*places, column]) if better else best[-1])
    return best[-1][1]
