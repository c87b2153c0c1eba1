"""One column of a table as float64, and back in the type that the model takes."""

import datetime
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..rows import EXACT
from .cells import (
    BadCell,
    Dates,
    as_number,
    is_missing,
    plain,
    spells_missing,
    text_key,
    value_key,
)


@dataclass(frozen=True)
class Quantity:
    """A column whose numbers are its values.

    whole: the type that the model gets while that changes no value, int or bool.
    """

    whole: type | None = None

    def encode(self, cell: Any) -> float:
        number = as_number(cell)
        if isinstance(number, int) and abs(number) > EXACT:
            raise BadCell("would be rounded; put such a row in the data or the background")
        return number

    def given(self, numbers: np.ndarray) -> np.ndarray:
        if self.whole is None:
            return numbers
        with np.errstate(invalid="ignore"):
            whole: np.ndarray = numbers.astype(self.whole)
        return whole if (whole == numbers).all() else numbers

    def cell(self, number: float) -> Any:
        return plain(self.given(np.array([number]))[0])


class Categories:
    """The values that a model was fitted on, to be found by any of their spellings."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = list(values)
        self._exact = {value: place for place, value in enumerate(values)}
        self._by_text: dict[Hashable, list[int]] = defaultdict(list)
        self._by_value: dict[Hashable, list[int]] = defaultdict(list)
        for place, value in enumerate(values):
            self._by_value[value_key(value)].append(place)
            if isinstance(value, str):
                self._by_text[text_key(value)].append(place)

    def find(self, cell: Any) -> int | None:
        if cell in self._exact:
            return self._exact[cell]
        found = self._by_value.get(value_key(cell), [])
        if isinstance(cell, str):
            # Between texts, "02" is not "2".
            other_types = [place for place in found if not isinstance(self.values[place], str)]
            found = self._by_text.get(text_key(cell)) or other_types
        elif isinstance(cell, datetime.date):
            found = found or self._by_date.get(value_key(cell), [])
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


class Coded:
    """A column whose numbers are places in `values`, a list that only grows.

    fitted: the model's own categories, if it tells them. They come first, so that their places are
        a booster's codes.
    read: brings any other cell to the type of the values.
    dtype: what the model gets. By default pandas infers it from the values.
    missing: what the model gets for a missing cell, if not NaN.
    strict: whether values other than the fitted ones are refused.
    """

    def __init__(
        self,
        fitted: Sequence[Any] | None = None,
        read: Callable[[Any], Any] = plain,
        dtype: Any = None,
        missing: Any = math.nan,
        strict: bool = False,
    ) -> None:
        self.fitted = None if fitted is None else Categories(fitted)
        self.read, self.dtype, self.missing, self.strict = read, dtype, missing, strict
        self.values: list[Any] = []
        self._places: dict[Hashable, int] = {}
        self._codes: dict[Hashable, float] = {}
        self._pool: Any = None
        own = getattr(dtype, "categories", None)
        for value in fitted or (() if own is None else own):
            self._place(value)
        self._missing_place = -1 if isinstance(missing, float) else self._place(missing)

    def encode(self, cell: Any) -> float:
        if is_missing(cell):
            return math.nan
        try:
            known = self._codes.get(cell)
        except TypeError:
            raise BadCell("is not one value; give each value a column") from None
        if known is None:
            known = self._codes[cell] = self._new_code(plain(cell))
        return known

    def _new_code(self, cell: Any) -> float:
        if self.fitted is not None:
            if (place := self.fitted.find(cell)) is not None:
                return place
            if spells_missing(cell):
                return math.nan
        value = self.read(cell)
        if is_missing(value):
            return math.nan
        place = None if self.fitted is None else self.fitted.find(value)
        return self._place(value) if place is None else place

    def _place(self, value: Any) -> int:
        if value not in self._places:
            self._places[value] = len(self.values)
            self.values.append(value)
            self._pool = None
        return self._places[value]

    def unseen(self, numbers: np.ndarray) -> np.ndarray:
        """Which of the codes are of values that the model is known not to have been fitted on."""
        known = math.inf if self.fitted is None else len(self.fitted.values)
        return (numbers >= known) & (numbers != self._missing_place)

    def places(self, numbers: np.ndarray) -> np.ndarray:
        """The codes as integers, with -1 where the model gets NaN."""
        filled = np.where(np.isnan(numbers), self._missing_place, numbers)
        places = filled.clip(-1, len(self.values) - 1).astype(np.intp)
        if (places != filled).any() or (numbers < 0).any():
            raise BadCell("is no category's code; take the baseline from real rows")
        if self.strict and self.unseen(numbers).any():
            raise BadCell("is not among the model's categories")
        return places

    def given(self, numbers: np.ndarray) -> Any:
        places = self.places(numbers)
        if self._pool is None:
            self._pool = self._typed()
        if isinstance(self._pool, pd.CategoricalDtype):
            return pd.Categorical.from_codes(places, dtype=self._pool, validate=False)
        return pd.api.extensions.take(self._pool, places, allow_fill=True)

    def _typed(self) -> Any:
        """The values as an array to take from, or as a pandas category's type."""
        if isinstance(self.dtype, pd.CategoricalDtype):
            values = self.fitted.values if self.fitted and self.strict else self.values
            return pd.CategoricalDtype(values, self.dtype.ordered)
        series = pd.Series(self.values, dtype=self.dtype)
        return series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array

    def cell(self, number: float) -> Any:
        return self.values[int(number)] if number in range(len(self.values)) else float(number)


Column = Quantity | Coded
