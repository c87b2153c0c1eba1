"""The kind of each column, from its cells and from what the model is known to do with it."""

import datetime
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..rows import EXACT
from .cells import (
    AmbiguousDate,
    BadCell,
    Dates,
    as_number,
    as_text,
    is_missing,
    plain,
    spells_missing,
)
from .columns import Coded, Column, Quantity
from .stored import Use


def distinct(cells: pd.Series) -> list[Any]:
    """The column's values, and those that its type lists, without the missing."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return list(cells.cat.categories)
    try:
        return [plain(cell) for cell in cells.dropna().unique()]
    except TypeError:  # lists, which `encode` refuses by name
        return []


def column_for(cells: pd.Series, use: Use, casts: bool) -> Column:
    """How a column is encoded. With `casts`, the model makes floats of integers anyway."""
    if use.categories is not None:
        return _of_categories(cells, use)
    kind = cells.dtype.kind
    if use.hashed:
        return hashed(as_text, "nan")
    if use.numbers or kind in "biuf":
        if _would_round(cells):
            return Coded(read=as_number, dtype="UInt64" if kind == "u" else "Int64")
        if use.code:
            return Coded(read=_as_float if kind == "f" else as_number)
        whole = {"b": bool, "i": int, "u": int}.get(kind)
        return Quantity(None if casts else whole)
    missing = math.nan if use.missing is None else use.missing
    if kind == "M":
        return Coded(read=Dates(zone=getattr(cells.dtype, "tz", None)), dtype=cells.dtype)
    values = distinct(cells)
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return Coded(read=_reader(values), dtype=cells.dtype)
    return Coded(read=_reader(values), dtype=cells.dtype, missing=missing)


def hashed(spelling: Callable[[Any], Any], missing: str) -> Coded:
    """A column of CatBoost's, which takes text and no NaN. It hashes a pandas category fastest."""
    return Coded(read=spelling, dtype=pd.CategoricalDtype(), missing=missing)


def _as_float(cell: Any) -> float:
    return float(as_number(cell))


def _would_round(cells: pd.Series) -> bool:
    if cells.dtype.kind in "iu":
        return bool(((cells > EXACT) | (cells < -EXACT)).any())
    if cells.dtype.kind in "bf":
        return False
    try:
        numbers = [as_number(cell) for cell in distinct(cells)]
    except BadCell:
        return False
    return any(isinstance(number, int) and abs(number) > EXACT for number in numbers)


def _reader(values: list[Any], cells: Sequence[Any] = ()) -> Callable[[Any], Any]:
    """What brings one of `cells` to the type that all of `values` have."""
    if values and all(isinstance(value, str) for value in values):
        return as_text
    if values and all(isinstance(value, int | float) for value in values):
        return as_number
    if values and all(isinstance(value, pd.Timestamp) for value in values):
        return Dates.like(cells, values[0].tz)
    return plain


def _of_categories(cells: pd.Series, use: Use) -> Coded:
    fitted = [plain(value) for value in use.categories or ()]
    known, own = [value for value in fitted if not is_missing(value)], distinct(cells)
    read = _reader(known, own)
    if known and all(type(value) is datetime.date for value in known):
        read = Dates.like(own)
    missing = use.missing if use.missing is not None else _missing_among(fitted, own)
    dtype: Any = None
    if use.as_category:
        dtype = pd.CategoricalDtype()
    elif read is as_text or read is plain or not isinstance(missing, float):
        dtype = np.dtype(object)
    return Coded(known, read, dtype, missing, use.strict)


def _missing_among(fitted: list[Any], own: list[Any]) -> Any:
    """What a missing cell was in training: NaN, None, or text that the data no longer has."""
    absent = [value for value in fitted if is_missing(value)]
    if absent:
        return None if all(value is None for value in absent) else math.nan
    markers = [value for value in fitted if spells_missing(value)]
    if len(markers) == 1 and not any(spells_missing(cell) for cell in own):
        return markers[0]
    return math.nan


def other_reading(cells: pd.Series, use: Use) -> Column | None:
    """The type that a file may have lost, for a column of which the model tells nothing."""
    if use.numbers or use.hashed or use.categories is not None:
        return None
    if cells.dtype.kind == "M":
        return Coded(read=as_text, dtype=np.dtype(object))
    values = distinct(cells) if cells.dtype.kind == "O" else []
    if not values:
        return None
    try:
        numbers = pd.Series([as_number(value) for value in values], name=cells.name)
        return column_for(numbers, use, casts=False)
    except BadCell:
        read = Dates.like(values)
    try:
        read(values[0])
    except AmbiguousDate:
        pass  # still a date, and `encode` says what is wrong with it
    except BadCell:
        return None
    return Coded(read=read)
