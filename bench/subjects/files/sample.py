"""A random sample of a stream of rows, and the mean of them all, in one pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.core import seeding
from bench.errors import UsageError
from bench.subjects import population
from bench.subjects.rows import is_pandas, is_sparse, joined, take

from .source import Source, as_floats

Size = Callable[[int], int]
"""The numbers in a row -> how many rows to sample."""

_SPARE_ROWS = 20_000  # that are held beyond a large sample, before it is cut back

# What pandas calls a column of Python objects that are all numbers or missing.
_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")


@dataclass(frozen=True)
class WithPopulation:
    """A `Size` under which a table also keeps a larger sample, as `Sample.larger`."""

    size: Size

    def __call__(self, width: int) -> int:
        return self.size(width)


@dataclass(frozen=True)
class Sample:
    """Some of the data's rows, and what is known of them all.

    rows: of the chunks' kind, in random order, so that any first part of them is a sample too.
    positions: (rows,), where each is in the data, from 0.
    mean: a row's shape, in float64, without missing cells; NaN for a column that is not numbers.
        None where `rows` are all of the data.
    total: how many rows the data has.
    notes: what reading it left out or assumed.
    larger: more of the data, with these rows among them, for a table's reference.
    """

    rows: Any
    positions: Tensor
    mean: Tensor | None
    total: int
    notes: tuple[str, ...] = ()
    larger: "Sample | None" = None

    @classmethod
    def of(cls, rows: Any) -> "Sample":
        """All of the data, in its own order."""
        return cls(rows, torch.arange(rows.shape[0]), None, rows.shape[0])

    def __len__(self) -> int:
        return int(self.rows.shape[0])

    def first(self, count: int) -> tuple[Any, Tensor]:
        """So many rows, and their positions."""
        return take(self.rows, slice(count)), self.positions[:count]

    def in_order(self) -> "Sample":
        positions, order = self.positions.sort()
        return replace(self, rows=take(self.rows, order), positions=positions)


def draw(source: Source, size_for: Size) -> Sample:
    """Keep the `size_for(features)` rows with the smallest lots.

    A row's lot depends on its position alone, so the same rows come from any kind of file.
    """
    generator = seeding.generator("own rows")
    parts: list[tuple[Tensor, Tensor, Any]] = []
    total, bar = 0, 1.0
    for chunk in source.chunks():
        count, *row = chunk.shape
        if not total:
            size = wanted = size_for(math.prod(row))
            if isinstance(size_for, WithPopulation) and len(row) == 1:
                size = max(wanted, population.size_to_read(row[0]))
            mean = _Mean(row)
        mean.add(chunk)
        lots = torch.rand(count, generator=generator, dtype=torch.float64)
        (lucky,) = (lots < bar).nonzero(as_tuple=True)
        if len(lucky):
            parts.append((lots[lucky], lucky + total, take(chunk, lucky)))
        total += count
        if sum(len(part[0]) for part in parts) > size + min(size, _SPARE_ROWS):
            parts = [_smallest(parts, size)]
            bar = float(parts[0][0][-1])
    if not total:
        raise UsageError("there are no rows")
    _, positions, rows = _smallest(parts, size)
    drawn = Sample(rows, positions, mean.value(), total, tuple(source.notes))
    if len(drawn) <= wanted:
        return drawn
    rows, positions = drawn.first(wanted)
    return replace(drawn, rows=rows, positions=positions.clone(), larger=drawn)


def _smallest(parts: list[tuple[Tensor, Tensor, Any]], size: int) -> tuple[Tensor, Tensor, Any]:
    lots, positions, rows = (joined(pieces) for pieces in zip(*parts, strict=True))
    best = lots.argsort()[:size]
    return lots[best], positions[best], take(rows, best)


class _Mean:
    """A running mean. It sums around a value of each column, so that a constant stays exact."""

    def __init__(self, row: list[int]) -> None:
        self.row = row
        self.origin, self.offset, self.count = np.zeros((3, math.prod(row)))

    def add(self, chunk: Any) -> None:
        if is_sparse(chunk):
            gaps, width = np.isnan(chunk.data), len(self.count)
            self.offset += np.bincount(chunk.indices[~gaps], chunk.data[~gaps], width)
            self.count += chunk.shape[0] - np.bincount(chunk.indices[gaps], minlength=width)
            return
        values, columns = _numbers(chunk)
        others = np.ones(len(self.count), bool)
        others[columns] = False
        self.offset[others] = np.nan
        if not self.count[columns].all():
            some = np.nan_to_num(np.fmax.reduce(values))
            self.origin[columns] = np.where(self.count[columns], self.origin[columns], some)
        centred = values - self.origin[columns]
        sums, count = centred.sum(0), len(values)
        if np.isnan(sums).any():
            sums, count = np.nansum(centred, 0), count - np.isnan(centred).sum(0)
        self.offset[columns] += sums
        self.count[columns] += count

    def value(self) -> Tensor:
        offset, count = torch.from_numpy(self.offset), torch.from_numpy(self.count)
        return (torch.from_numpy(self.origin) + offset / count).reshape(self.row)


def _numbers(chunk: Any) -> tuple[np.ndarray, list[int] | slice]:
    """The flat columns that hold numbers, as (rows, columns), and where they are."""
    if isinstance(chunk, Tensor):
        chunk = chunk.double().numpy()
    if not is_pandas(chunk):
        chunk = chunk.reshape(len(chunk), -1)
        if chunk.dtype.kind in "biuf":
            return chunk.astype(np.float64, copy=False), slice(None)
    import pandas as pd

    frame = pd.DataFrame(chunk)
    columns = [
        at
        for at, dtype in enumerate(frame.dtypes)
        if dtype.kind in "biuf"
        or (dtype == np.object_ and pd.api.types.infer_dtype(frame.iloc[:, at]) in _NUMBERS)
    ]
    return as_floats(frame.iloc[:, columns]), columns
