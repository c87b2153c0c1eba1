"""The categories that boosters store, and which column each list of them belongs to."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import pandas as pd

from bench.errors import UsageError
from bench.subjects.models import boosters

from .cells import BadCell, spells_missing
from .columns import Categories


@dataclass(frozen=True)
class Use:
    """What a model is known to do with a column.

    numbers: it takes numbers. code: it takes them for categories.
    categories: the values that it was fitted on. as_category: it needs a pandas category of them.
    strict: it must be given no others. hashed: it knows values only by the hash of their text.
    weighty: it depends on a hashed column enough that some known value must move its answer.
    missing: the text that an imputer takes for a missing cell. note: for the report.
    """

    numbers: bool = False
    code: bool = False
    categories: tuple[Any, ...] | None = None
    as_category: bool = False
    strict: bool = False
    hashed: bool = False
    weighty: bool = False
    missing: str | None = None
    note: str | None = None


NUMBERS = Use(numbers=True)
NUMBERED_CATEGORIES = Use(numbers=True, code=True)
# The user's cells for each of a booster's columns, where they reach it unchanged.
Cells = Sequence[pd.Series | None]


def uses_of(model: Any, cells: Cells) -> list[Use]:
    library = boosters.library_of(model)
    if library == "xgboost":
        return _xgboost(model, cells)
    if library == "lightgbm":
        return _lightgbm(boosters.booster_of(model), cells)
    uses = [NUMBERS] * len(cells)
    for place in model.get_text_feature_indices():
        uses[place] = Use(code=True)
    if places := model.get_cat_feature_indices():
        percents = model.get_feature_importance(type="PredictionValuesChange", thread_count=1)
        for place in places:
            uses[place] = Use(code=True, hashed=True, weighty=bool(percents[place] > 1))
    return uses


def _own_categories(cells: pd.Series | None) -> tuple[Any, ...] | None:
    is_category = cells is not None and isinstance(cells.dtype, pd.CategoricalDtype)
    return tuple(cells.cat.categories) if cells is not None and is_category else None


def _xgboost(model: Any, cells: Cells) -> list[Use]:
    booster = boosters.booster_of(model)
    uses = [NUMBERS] * len(cells)
    places = [place for place, kind in enumerate(booster.feature_types or ()) if kind == "c"]
    if not places:
        return uses
    forest = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    forest = forest.get("gbtree", forest)["model"]
    stored = forest.get("cats", {}).get("enc")
    # A DataFrame's columns become categories by their type, and an array's by `feature_types`.
    told = not boosters.is_native(model) and model.feature_types is not None
    for place in places:
        column, note = cells[place], None
        if column is None:
            uses[place] = Use(code=True)
            continue
        if stored and stored[place]["values"]:
            categories = _xgboost_categories(stored[place], column)
        elif _own_categories(column) is None and (told or stored or not booster.feature_names):
            uses[place] = NUMBERED_CATEGORIES
            continue
        else:
            categories = _unstored(column, _highest_code(forest, place))
            note = (
                f"the model does not store the categories of {column.name!r}, so those of the "
                "data are taken to be the training data's, in the same order"
            )
        uses[place] = Use(categories=categories, as_category=True, strict=True, note=note)
    return uses


def _xgboost_categories(stored: dict[str, Any], column: pd.Series) -> tuple[Any, ...]:
    if "offsets" not in stored:
        return tuple(stored["values"])
    text, offsets = bytes(byte % 256 for byte in stored["values"]), stored["offsets"]
    if not text.isascii():
        # XGBoost 3.2 counts characters but cuts bytes, which garbles the names and loses the
        # last. The data's own are the right ones if they would have been stored the same.
        distinct = sorted(map(str, column.dropna().unique()))
        for names in (list(map(str, _own_categories(column) or ())), distinct):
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


def _lightgbm(booster: Any, cells: Cells) -> list[Use]:
    about = booster.dump_model(num_iteration=1)
    # A feature that was constant in training has no entry.
    ranges = [about["feature_infos"].get(name) for name in about["feature_names"]]
    uses = [NUMBERED_CATEGORIES if seen and seen["values"] else NUMBERS for seen in ranges]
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
        uses[place] = Use(categories=tuple(values), as_category=True)
    return uses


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
