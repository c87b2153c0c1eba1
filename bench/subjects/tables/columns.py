"""One column of a table as float64, and back in the type that the model takes."""

import datetime
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import NoneType
from typing import Any

import numpy as np
import pandas as pd

from ..rows import EXACT
from .cells import (
    BLANKS,
    BadCell,
    Categories,
    Dates,
    as_float,
    as_number,
    as_text,
    distinct,
    is_missing,
    plain,
    spells_missing,
)
from .usage import ColumnUsage

Reader = Callable[[Any], Any]


@dataclass(frozen=True)
class Quantity:
    """A column whose numbers are its values.

    dtype: what the model gets while that changes no value; otherwise, and by default, float64.
    """

    dtype: Any = None

    def encode(self, cell: Any) -> float:
        number = as_number(cell)
        if isinstance(number, int) and abs(number) > EXACT:
            raise BadCell("would be rounded; put such a row in the data or the background")
        return number

    def given(self, numbers: np.ndarray) -> Any:
        if isinstance(self.dtype, np.dtype):
            with np.errstate(invalid="ignore", over="ignore"):
                typed = numbers.astype(self.dtype)
            same = np.array_equal(typed, numbers, equal_nan=self.dtype.kind == "f")
            return typed if same else numbers
        if self.dtype is not None:  # a type of pandas' own, which refuses to round
            with suppress(TypeError, ValueError):
                return pd.array(numbers, dtype=self.dtype)
        return numbers

    def retyped(self, cells: pd.Series) -> Any:
        return cells if cells.dtype.kind in "biuf" else np.array([as_float(c) for c in cells])

    def cell(self, number: float) -> Any:
        return plain(self.given(np.array([number]))[0])


class Coded:
    """A column whose numbers are places in `values`, a list that only grows.

    fitted: the model's own categories, if it tells them. They come first, so that their places are
        a booster's codes.
    read: brings a cell to the type of the values.
    verbatim: the types of cell that reach the model as they are, whatever its categories.
    dtype: what the model gets. By default pandas infers it from the values.
    missing: what the model gets for a missing cell.
    strict: whether values other than the fitted ones are refused.
    """

    def __init__(
        self,
        fitted: Sequence[Any] | None = None,
        read: Reader = plain,
        dtype: Any = None,
        missing: Any = math.nan,
        verbatim: frozenset[type] = frozenset(),
        strict: bool = False,
    ) -> None:
        self.fitted = None if fitted is None else Categories(fitted)
        self.read, self.dtype, self.missing = read, dtype, missing
        self.verbatim, self.strict = verbatim, strict
        listed = getattr(dtype, "categories", None)
        self._listed: list[Any] = [] if listed is None else list(listed)
        self.values: list[Any] = list(fitted or self._listed)
        self._places = {value: place for place, value in enumerate(self.values)}
        self._codes: dict[Hashable, float] = {}
        self._pool: tuple[int, Any] = (-1, None)

    def value(self, cell: Any) -> Any:
        """What the model is to get for a cell. NaN if it is missing."""
        cell = plain(cell)
        if type(cell) in self.verbatim and not _is_nan(cell):
            return cell
        if is_missing(cell):
            return math.nan
        if self.fitted is None:
            return self.read(cell)
        if (place := self.fitted.find(cell)) is None:
            if spells_missing(cell):
                return math.nan
            cell = self.read(cell)
            place = self.fitted.find(cell)
        return cell if place is None else self.fitted.values[place]

    def encode(self, cell: Any) -> float:
        if _is_nan(cell):
            return math.nan
        try:
            code = self._codes.get(cell)
        except TypeError:
            raise BadCell("is not one value; give each value a column") from None
        if code is None:
            value = self.value(cell)
            if _is_nan(value):
                return math.nan
            code = self._codes[cell] = self._place(value)
        return code

    def _place(self, value: Any) -> int:
        if value not in self._places:
            # Another thread may append in between, so the length alone does not give the place.
            start = len(self.values)
            self.values.append(value)
            self._places.setdefault(value, self.values.index(value, start))
        return self._places[value]

    def unseen(self, numbers: np.ndarray) -> np.ndarray:
        """Which of the codes are of values that the model is known not to have been fitted on."""
        return numbers >= (math.inf if self.fitted is None else len(self.fitted.values))

    def given(self, numbers: np.ndarray) -> Any:
        count, pool = self._pool
        # The missing value then ends the pool, at place -1. Otherwise NaN would change its type.
        is_category = isinstance(self.dtype, pd.CategoricalDtype)
        fills = is_category or not isinstance(self.missing, float)
        if count != len(self.values):
            values = self.values.copy()
            count, pool = len(values), self._array([*values, self.missing] if fills else values)
            self._pool = count, pool
        filled = np.where(np.isnan(numbers), -1, numbers)
        places = filled.clip(-1, count - 1).astype(np.intp)
        if (places != filled).any() or (numbers < 0).any():
            raise BadCell("is no category's code; take the baseline from real rows")
        if self.strict and self.unseen(numbers).any():
            raise BadCell("is not among the model's categories")
        if not is_category:
            return pd.api.extensions.take(pool, places, allow_fill=not fills)
        codes = pool.codes[places]
        # A category that other rows brought must not change the type of these.
        is_listed = self._listed and codes.max() < len(self._listed)
        dtype = self.dtype if is_listed else pool.dtype
        return pd.Categorical.from_codes(codes, dtype=dtype, validate=False)

    def retyped(self, cells: pd.Series) -> Any:
        values = map(self.value, cells)
        return self._array([self.missing if _is_nan(value) else value for value in values])

    def _array(self, values: list[Any]) -> Any:
        if isinstance(self.dtype, pd.CategoricalDtype):
            names = dict.fromkeys([*self._listed, *(v for v in values if not is_missing(v))])
            return pd.Categorical(values, list(names), self.dtype.ordered)
        try:
            series = pd.Series(values, dtype=self.dtype)
        except (TypeError, ValueError, OverflowError):  # a later value is not of the sample's type
            series = pd.Series(values)
        return series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array

    def cell(self, number: float) -> Any:
        return self.values[int(number)] if number in range(len(self.values)) else float(number)


Column = Quantity | Coded


def _is_nan(cell: Any) -> bool:
    """Whether it is missing, and not None, which can be a value of its own."""
    return cell is not None and is_missing(cell)


def column_for(cells: pd.Series, usage: ColumnUsage, *, verbatim: bool, casts: bool) -> Column:
    """How a column is encoded, and in which type the model gets it.

    verbatim: the model is seen to take these cells as they are.
    casts: it makes float64 of all its numbers anyway.
    """
    kind = cells.dtype.kind
    if usage.categories is not None:
        return _of_categories(cells, usage, verbatim)
    if is_spelt(cells, usage, verbatim):
        return hashed(catboost_text)
    if usage.text and not verbatim:
        return Coded(read=as_text, dtype=np.dtype(object))
    if usage.numbers or kind in "biuf":
        if _would_round(cells):
            return Coded(read=as_number, dtype=cells.dtype if kind in "iu" else "Int64")
        if usage.code:
            own = cells.dtype if usage.unknown_code else None
            return Coded(read=as_float if kind == "f" else as_number, dtype=own)
        if casts or kind not in "biuf" or cells.dtype == np.float64:
            return Quantity()
        return Quantity(cells.dtype)
    if kind == "M":
        return Coded(read=Dates(zone=getattr(cells.dtype, "tz", None)), dtype=cells.dtype)
    read = _reader(distinct(cells))
    if verbatim:
        return Coded(None, read, cells.dtype, *_missing_in(cells))
    return Coded(None, read, cells.dtype, usage.markers[0] if usage.markers else math.nan)


def is_spelt(cells: pd.Series, usage: ColumnUsage, verbatim: bool) -> bool:
    """Whether we write the column as text for CatBoost. Unknown code gets the cells' own type."""
    rejected = cells.dtype.kind == "f" and not verbatim
    return usage.hashed and usage.categories is None and (not usage.unknown_code or rejected)


def hashed(spelling: Reader, missing: Any = math.nan) -> Coded:
    """A column of CatBoost's, which hashes a pandas category fastest."""
    column = Coded(read=spelling, dtype=pd.CategoricalDtype(), missing=missing)
    column._place("nan")  # the codes start at 1, and stored runs hold their hash
    return column


def catboost_text(cell: Any) -> str:
    """The text that CatBoost itself hashes for a cell."""
    return as_text(int(cell) if isinstance(cell, bool) else cell)


def _would_round(cells: pd.Series) -> bool:
    if cells.dtype.kind in "iu":
        return bool(((cells > EXACT) | (cells < -EXACT)).any())
    with suppress(BadCell):
        numbers = [] if cells.dtype.kind in "bf" else map(as_number, distinct(cells))
        return any(isinstance(number, int) and abs(number) > EXACT for number in numbers)
    return False


def _reader(values: list[Any], cells: Sequence[Any] = ()) -> Reader:
    """What brings one of `cells` to the type that all of `values` have."""
    if values and all(isinstance(value, str) for value in values):
        return as_text
    if values and all(isinstance(value, int | float) for value in values):
        return as_number
    if values and all(isinstance(value, pd.Timestamp) for value in values):
        return Dates.like(cells, values[0].tz)
    return plain


def _missing_in(cells: pd.Series) -> tuple[Any, frozenset[type]]:
    """The cells' own missing value. Beside NaN, None is a value: scikit-learn tells them apart."""
    gaps = {type(gap): gap for gap in cells[cells.isna()]} if cells.dtype == object else {}
    if len(gaps) == 1:
        return gaps.popitem()[1], frozenset()
    return math.nan, frozenset(gaps.keys() & {NoneType})


def _of_categories(cells: pd.Series, usage: ColumnUsage, verbatim: bool) -> Coded:
    fitted = [plain(value) for value in usage.categories or ()]
    known, own = [value for value in fitted if not is_missing(value)], distinct(cells)
    read = _reader(known, own)
    if known and all(type(value) is datetime.date for value in known):
        read = Dates.like(own)
    missing = _missing_in_training(fitted, usage.markers, own)
    kept: frozenset[type] = frozenset()
    if verbatim:
        kept = frozenset(map(type, own))
        if cells.hasnans or isinstance(missing, str):
            missing, gaps = _missing_in(cells)
            kept |= gaps
            if gaps and None in fitted:
                known.append(None)
    is_text = read is as_text and isinstance(cells.dtype, pd.StringDtype)
    has_right_type = is_text and not usage.as_category and missing is not None
    dtype: Any = None
    if usage.unknown_code and (verbatim or has_right_type):
        dtype = cells.dtype
    elif usage.as_category:
        dtype = pd.CategoricalDtype(known)
    elif read is as_text or read is plain or not isinstance(missing, float):
        dtype = np.dtype(object)
    return Coded(known, read, dtype, missing, kept, usage.strict)


def _missing_in_training(fitted: list[Any], markers: tuple[Any, ...], own: list[Any]) -> Any:
    """What a missing cell was then: an imputer's marker, NaN, None, or text such as ""."""
    if markers:
        return markers[0]
    if gaps := [value for value in fitted if is_missing(value)]:
        return None if all(gap is None for gap in gaps) else math.nan
    blanks = [blank for blank in BLANKS if blank in fitted and blank not in own]
    return blanks[0] if len(blanks) == 1 else math.nan


def with_lost_type(cells: pd.Series, usage: ColumnUsage) -> Column | None:
    """The column in the type that a file may have lost, if the model tells nothing of it."""
    if not usage.unknown_code or usage.hashed or usage.categories is not None:
        return None
    if cells.dtype.kind == "M":
        return Coded(read=as_text, dtype=np.dtype(object))
    values = distinct(cells)
    # Text that starts with a date is taken for dates, so that `encode` names a cell that is none.
    if Dates.like(values[:1] if cells.dtype.kind == "O" else values).formats:
        return Coded(read=Dates.like(values))
    with suppress(BadCell):
        if cells.dtype.kind == "O" and (numbers := [as_number(value) for value in values]):
            return column_for(pd.Series(numbers), usage, verbatim=False, casts=False)
    return None
