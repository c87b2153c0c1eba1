"""Single cells, read as the number, date or category that they stand for."""

import datetime
import math
import re
import warnings
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from ..rows import EXACT

# How files, and pandas' astype(str), spell a missing cell.
MISSING = ("?", "", "nan", "NaN", "NA", "N/A", "n/a", "None", "null", "NULL", "<NA>")

_INTEGER = re.compile(r"[+-]?\d+")
_REAL = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)", re.IGNORECASE)
_TRUTHS = {"true": True, "false": False}


class BadCell(ValueError):
    """A cell cannot be given to the model. The message says why, as "which ..." would go on."""


class AmbiguousDate(BadCell):
    """The day and the month could be either way round."""


def is_missing(cell: Any) -> bool:
    if isinstance(cell, str):
        return False
    return cell is None or cell is pd.NA or pd.isna(cell) is True


def spells_missing(cell: Any) -> bool:
    return isinstance(cell, str) and cell.strip() in MISSING


def plain(cell: Any) -> Any:
    """Python's own type for a NumPy scalar."""
    if isinstance(cell, np.datetime64):
        return pd.Timestamp(cell)
    if isinstance(cell, np.timedelta64):
        return pd.Timedelta(cell)
    return cell.item() if isinstance(cell, np.generic) else cell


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


def is_fraction(cell: Any) -> bool:
    try:
        return as_number(cell) % 1 > 0
    except BadCell:
        return False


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


def text_key(text: str) -> str:
    """What two spellings of one category share: " 2.0" and "2", but not "02" or "2.10"."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text.strip())


def value_key(cell: Any) -> Hashable:
    """What cells of different types share if they mean the same: "02", 2 and 2.0."""
    if isinstance(cell, datetime.date):
        return pd.Timestamp(cell)
    try:
        number = as_number(cell)
    except BadCell:
        return str(cell).strip()  # an interval, for one, comes back from a file as its text
    if isinstance(number, float) and not number.is_integer() and abs(number) < EXACT:
        return float(np.float32(number))  # a category may have been fitted in single precision
    return number


@dataclass(frozen=True)
class Dates:
    """Reads text as dates. `spelling` is a strptime format that a whole column has settled."""

    spelling: str | None = None
    zone: datetime.tzinfo | None = None

    @classmethod
    def like(cls, cells: Sequence[Any], zone: datetime.tzinfo | None = None) -> "Dates":
        """One "13/02/2024" among the cells settles that "01/02/2024" is in February."""
        texts = [c.strip() for c in cells if isinstance(c, str) and not spells_missing(c)]
        fitting = _spellings(texts) if texts else []
        return cls(fitting[0] if len(fitting) == 1 else None, zone)

    def __call__(self, cell: Any) -> Any:
        if spells_missing(cell):
            return math.nan
        if not isinstance(cell, str | datetime.date):
            raise BadCell("is not a date, as the model needs there")
        date = self._read(cell.strip()) if isinstance(cell, str) else pd.Timestamp(cell)
        if self.zone is None:
            return date
        return date.tz_convert(self.zone) if date.tz else date.tz_localize(self.zone)

    def _read(self, text: str) -> pd.Timestamp:
        if self.spelling:
            with suppress(ValueError):
                return pd.to_datetime(text, format=self.spelling)
        readings = {pd.to_datetime(text, format=spelling) for spelling in _spellings([text])}
        if len(readings) > 1:
            raise AmbiguousDate("may have the day or the month first; write dates as 2024-12-31")
        if not readings:
            raise BadCell("is not a date, as the model needs there; write it as 2024-12-31")
        return readings.pop()


def _spellings(texts: Sequence[str]) -> list[str]:
    """The formats that read all of `texts`."""
    if _reads("ISO8601", texts):
        return ["ISO8601"]
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(texts[0], dayfirst=first) for first in (False, True)}
    # pandas guesses no format with a short year.
    for mark in "/.-":
        guesses |= {mark.join(("%d", "%m", "%y")), mark.join(("%m", "%d", "%y"))}
    guesses |= {"%d-%b-%y", "%d %b %y"}
    # Nobody writes the year, then the day, then the month.
    usual = [guess for guess in guesses if guess and not re.match(r"%Y.?%d", guess)]
    return sorted(guess for guess in usual if _reads(guess, texts))


def _reads(spelling: str, texts: Sequence[str]) -> bool:
    return bool(pd.to_datetime(texts, format=spelling, errors="coerce", utc=True).notna().all())
