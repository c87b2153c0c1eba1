"""One column's cells in many rows: as numbers where they are any, and as a few named levels."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bench.core.case import Shown

_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean")


@dataclass(frozen=True)
class Levels:
    """Groups of rows, none of them empty. owners: (rows,), each row's place in `names`."""

    names: list[str]
    owners: np.ndarray

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.owners)

    def means(self, values: np.ndarray) -> np.ndarray:
        """(levels,), of `values` (rows,)."""
        return np.bincount(self.owners, values) / self.counts

    def extremes(self, values: np.ndarray, least: int) -> list[tuple[str, float]]:
        """Of the levels with at least so many rows, the two with the lowest and highest mean."""
        (usual,) = (self.counts >= least).nonzero()
        if len(usual) < 2:
            return []
        means = self.means(values)
        ends = usual[means[usual].argsort()[[0, -1]]]
        return [(self.names[level], float(means[level])) for level in ends]


@dataclass(frozen=True)
class Column:
    """cells: (rows,), as the user gave them. coded: they are categories, even if numbers."""

    name: str
    cells: np.ndarray
    coded: bool = False

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """With NaN for a missing cell. None for categories."""
        known = ~pd.isna(self.cells)
        if self.coded or pd.api.types.infer_dtype(self.cells[known]) not in _NUMBERS:
            return None
        numbers = np.full(len(self.cells), np.nan)
        numbers[known] = self.cells[known]
        return numbers

    @cached_property
    def distinct(self) -> int:
        """How many values it has. A missing cell is one more."""
        return int(pd.Series(self.cells).nunique(dropna=False))

    @cached_property
    def ranks(self) -> np.ndarray:
        """From 0 for the lowest number to 1 for the highest; NaN for any other cell."""
        if self.numbers is None or not np.isfinite(self.numbers).any():
            return np.full(len(self.cells), np.nan)
        ranks = pd.Series(self.numbers).rank().to_numpy()
        low, high = np.nanmin(ranks), np.nanmax(ranks)
        return np.asarray((ranks - low) / (high - low) if high > low else ranks * 0 + 0.5)

    def levels(self, most: int) -> Levels:
        """At most so many, and one for the missing cells.

        Numbers make ranges with about as many rows each. The rarest categories share a level.
        """
        known = ~pd.isna(self.cells)
        if self.numbers is None:
            names, places = _commonest(np.array(_texts(self.cells[known]), dtype=object), most)
        else:
            names, places = _ranges(self.numbers[known], self.cells[known], most)
        owners = np.full(len(known), len(names))
        owners[known] = places
        return Levels(names if known.all() else [*names, "missing"], owners)


def _texts(cells: Any) -> list[str]:
    return list(Shown.of_cells((), cells).cells or ())


def _commonest(texts: np.ndarray, most: int) -> tuple[list[str], np.ndarray]:
    names, places, counts = np.unique(texts, return_inverse=True, return_counts=True)
    if len(names) <= most:
        return names.tolist(), places
    kept = np.sort(np.argsort(-counts, kind="stable")[: most - 1])
    renumbered = np.full(len(names), most - 1)
    renumbered[kept] = np.arange(most - 1)
    return [*names[kept], f"any of {len(names) - len(kept):,} others"], renumbered[places]


def _ranges(numbers: np.ndarray, cells: np.ndarray, most: int) -> tuple[list[str], np.ndarray]:
    _, places, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    if len(counts) > most:  # by the middle of its rows, so that a common value stands alone
        bins = ((counts.cumsum() - counts / 2) * most // len(numbers)).astype(int)
        places = np.unique(bins, return_inverse=True)[1][places]
        if spread := np.subtract(*np.quantile(numbers, [0.9, 0.1])):  # an end needs few digits
            cells = numbers.round(max(0, 2 - math.floor(math.log10(spread)))) + 0.0
    names = []
    for place in range(places.max(initial=-1) + 1):
        (rows,) = (places == place).nonzero()
        ends = rows[[numbers[rows].argmin(), numbers[rows].argmax()]]
        names.append(" to ".join(dict.fromkeys(_texts(cells[ends]))))
    return names, places
