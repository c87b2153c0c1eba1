"""The whole background of a table, as the rows that `Problem.population` holds."""

from typing import Any

import torch
from torch import Tensor

from bench.core.seeding import generator

from .rows import is_pandas, take

MOST_ROWS = 100_000
MOST_VALUES = 10_000_000
LEAST_ROWS = 100


def size(width: int) -> int:
    """How many rows of this many columns a population may hold."""
    return max(LEAST_ROWS, min(MOST_ROWS, MOST_VALUES // width))


def size_to_read(width: int) -> int:
    """For a file, with room to spare: the columns that a model ignores must not set the size."""
    return size(max(1, width * 3 // 4))


def shuffled(order: Tensor) -> Tensor:
    """The same positions in a fixed random order, so that any first part is a random sample."""
    return order[torch.randperm(len(order), generator=generator("population"))]


def used_columns(rows: Any, names: tuple[str, ...] | None, places: tuple[int, ...] | None) -> Any:
    """The columns that the model reads, by their names or else by their places."""
    if is_pandas(rows) and names and set(names) < set(map(str, rows.columns)):
        wanted = set(names)
        return rows.iloc[:, [at for at, name in enumerate(rows.columns) if str(name) in wanted]]
    if places and rows.shape[1] > len(places):
        return take(rows, (slice(None), list(places)))
    return rows
