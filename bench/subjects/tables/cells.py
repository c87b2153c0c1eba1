"""Single cells, read as the number, date or category that they stand for."""

import datetime
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from ..rows import EXACT

# What a missing cell becomes when its column is made text. No real category is spelt so.
BLANKS = ("", "nan", "NaN", "<NA>")
# What else files write for one. Each may also be a real category.
_MARKERS = (*BLANKS, "?", "NA", "N/A", "n/a", "None", "null", "NULL", "#N/A", "#NA", "-nan", "-NaN")

_INTEGER = re.compile(r"[+-]?\d+")
_REAL = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)", re.IGNORECASE)
_TRUTHS = {"true": True, "false": False}

_ORDERS = ("dmY", "mdY", "Ymd", "dmy", "mdy", "ymd", "dbY", "dBY", "dby", "bdY", "BdY")
_DAYS = [mark.join(f"%{part}" for part in order) for mark, order in product("/.- ", _ORDERS)]
_TIMES = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
# Date formats besides ISO 8601, each with its punctuation.
_FORMATS = {
    day + time: re.sub("%.", "", day + time)
    for day, time in product([*_DAYS, "%b %d, %Y", "%B %d, %Y"], _TIMES)
}


class BadCell(ValueError):
    """A cell cannot be given to the model. The message says why, as "which ..." would go on."""


def is_missing(cell: Any) -> bool:
    if isinstance(cell, str):
        return False
    return cell is None or cell is pd.NA or pd.isna(cell) is True


def spells_missing(cell: Any) -> bool:
    return isinstance(cell, str) and cell.strip() in _MARKERS


def plain(cell: Any) -> Any:
    """Python's own type for a NumPy scalar."""
    if isinstance(cell, np.datetime64):
        return pd.Timestamp(cell)
    if isinstance(cell, np.timedelta64):
        return pd.Timedelta(cell)
    return cell.item() if isinstance(cell, np.generic) else cell


def distinct(cells: pd.Series) -> list[Any]:
    """The column's values, and those that its type lists, without the missing."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return list(cells.cat.categories)
    try:
        return [plain(cell) for cell in cells.dropna().unique()]
    except TypeError:  # lists, which `encode` refuses by name
        return []


def as_number(cell: Any) -> float:
    """An int, float or bool, without rounding. NaN for a missing cell."""
    if isinstance(cell, int | float):
        return cell
    if is_missing(cell) or spells_missing(cell):
        return math.nan
    if isinstance(cell, np.number | np.bool_ | Decimal):
        return as_number(str(cell) if isinstance(cell, Decimal) else plain(cell))
    if isinstance(cell, str):
        text = cell.strip()
        if _INTEGER.fullmatch(text):
            return int(text)
        if _REAL.fullmatch(text):
            return float(text)
        if text.lower() in _TRUTHS:
            return _TRUTHS[text.lower()]
    raise BadCell("is not a number, as the model needs there; encode the column as in training")


def as_float(cell: Any) -> float:
    return float(as_number(cell))


def as_truth(cell: Any) -> bool | float:
    number = as_number(cell)
    if math.isnan(number):
        return number
    if number not in (0, 1):
        raise BadCell("is neither true nor false, as the model needs there")
    return bool(number)


def as_text(cell: Any) -> str:
    """Text as it is, and anything else as a file would have it: 2.0 is "2"."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, pd.Timestamp) and cell == cell.normalize() and cell.tz is None:
        return cell.date().isoformat()
    return str(cell)


@dataclass(frozen=True)
class Dates:
    """Reads cells as dates. `formats` are those that fit a whole column."""

    formats: tuple[str, ...] = ()
    zone: datetime.tzinfo | None = None

    @classmethod
    def like(cls, cells: Iterable[Any], zone: datetime.tzinfo | None = None) -> "Dates":
        """One "13/02/2024" among the cells settles that "01/02/2024" is in February."""
        texts = [as_text(cell).strip() for cell in cells if not spells_missing(cell)]
        return cls(_formats_of(texts) if texts else (), zone)

    def __call__(self, cell: Any) -> Any:
        if spells_missing(cell):
            return math.nan
        is_date = isinstance(cell, datetime.date)
        date = pd.Timestamp(cell) if is_date else self._read(as_text(cell).strip())
        if self.zone is None:
            return date
        return date.tz_convert(self.zone) if date.tz else date.tz_localize(self.zone)

    def _read(self, text: str) -> pd.Timestamp:
        dates = _dates(text, self.formats) or _dates(text, _formats_of([text]))
        if len(dates) > 1:
            first, second = (date.date() for date in sorted(dates)[:2])
            raise BadCell(f"may be {first} or {second}; write dates as 2024-12-31")
        if not dates:
            raise BadCell("is not a date, as the model needs there; write it as 2024-12-31")
        return dates.pop()


def _dates(text: str, formats: Sequence[str]) -> set[pd.Timestamp]:
    return {pd.to_datetime(text, format=one, errors="coerce") for one in formats} - {pd.NaT}


def _formats_of(texts: Sequence[str]) -> tuple[str, ...]:
    """The date formats that read all of `texts`. Of numbers, only such as 20240131 are dates."""

    def reads(one: str) -> bool:
        if pd.isna(pd.to_datetime(texts[0], format=one, errors="coerce")):  # the quick test
            return False
        return bool(pd.to_datetime(texts, format=one, errors="coerce", utc=True).notna().all())

    if _REAL.fullmatch(texts[0]):
        return ("%Y%m%d",) if all(len(text) == 8 for text in texts) and reads("%Y%m%d") else ()
    if re.match(r"\d{4}", texts[0]) and reads("ISO8601"):
        return ("ISO8601",)
    punctuation = re.sub(r"\w", "", texts[0])
    return tuple(one for one, marks in _FORMATS.items() if marks == punctuation and reads(one))


class Categories:
    """The values that a model was fitted on, to be found from a cell of any type."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = list(values)
        self._exact = {value: place for place, value in enumerate(values)}
        self._by_value: dict[Hashable, list[int]] = defaultdict(list)
        for place, value in enumerate(values):
            self._by_value[_value_key(value)].append(place)

    def find(self, cell: Any) -> int | None:
        """The place of the value that equals the cell, or else of the only one that means it."""
        if cell in self._exact:
            return self._exact[cell]
        found = self._by_value.get(_value_key(cell), [])
        if isinstance(cell, str):
            texts = [place for place in found if isinstance(self.values[place], str)]
            alike = [place for place in texts if _text_key(self.values[place]) == _text_key(cell)]
            found = alike or [place for place in found if place not in texts]
        elif isinstance(cell, datetime.date):
            found = found or self._by_date.get(_value_key(cell), [])
        if len(found) > 1:
            first, second = (self.values[place] for place in found[:2])
            raise BadCell(f"may be the model's {first!r} or its {second!r}; spell it as one")
        return found[0] if found else None

    @cached_property
    def _by_date(self) -> dict[Hashable, list[int]]:
        read, places = Dates.like(self.values), defaultdict(list)
        for place, value in enumerate(self.values):
            with suppress(BadCell):
                places[read(value)].append(place)
        return places


def _text_key(text: str) -> str:
    """What two spellings of one category share: " 2.0" and "2", but not "02" or "2.10"."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text.strip())


def _value_key(cell: Any) -> Hashable:
    """What cells of different types share if they mean the same: "02", 2 and 2.0."""
    if isinstance(cell, datetime.date):
        return pd.Timestamp(cell)
    try:
        number = as_number(cell)
    except BadCell:
        return str(cell).strip()  # an interval, for one, comes back from a file as its text
    if isinstance(number, float) and math.isnan(number):
        return str(cell).strip()
    if isinstance(number, float) and not number.is_integer() and abs(number) < EXACT:
        return float(np.float32(number))  # a category may have been fitted in single precision
    return number
