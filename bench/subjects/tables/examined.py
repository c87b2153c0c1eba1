"""The rows that an estimator is adapted on, column by column."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from bench.subjects.models.pipelines import uses_by_column

from ..rows import is_sparse
from .converting import Converter
from .matching import Inputs, Layout
from .model import PASS_CELLS
from .stored import Use

# How many rows are used to find out how the model wants them.
TRIAL_ROWS = 64


@dataclass(frozen=True)
class Examined:
    """The user's rows, with the cells of each column in use and what the model does with them.

    A sparse matrix, which may be very wide, has neither.
    """

    rows: Any
    positions: Sequence[int]
    layout: Layout
    cells: list[pd.Series]
    uses: list[Use]

    def first(self, converter: Converter) -> Tensor:
        """A few rows encoded, to try the model on."""
        return next(self.parts(converter, TRIAL_ROWS))[0]

    def parts(
        self, converter: Converter, most: int = PASS_CELLS
    ) -> Iterator[tuple[Tensor, Sequence[int]]]:
        """The rows encoded, a pass at a time, with their positions."""
        step = max(2, min(most, PASS_CELLS // self.layout.width))
        by_row = getattr(self.rows, "iloc", self.rows)
        for start in range(0, len(self.positions), step):
            positions = self.positions[start : start + step]
            yield converter.encode(by_row[start : start + step], "the data", positions), positions


def examine(
    estimator: Any, inputs: Inputs, rows: Any, positions: Sequence[int], layout: Layout
) -> Examined:
    if is_sparse(rows):
        return Examined(rows, positions, layout, [], [])
    frame = rows if isinstance(rows, pd.DataFrame) else _as_frame(rows)
    cells = [frame.iloc[:, at] for at in layout.positions]
    cells = [_inferred(column) for column in cells]
    uses = [Use()] * len(cells)
    if estimator is not None:
        own = list(range(inputs.width or len(cells)))
        if len(own) != len(cells):
            own = [place for place in own if place not in inputs.unused]
        column_of = dict(zip(own, layout.order, strict=True))
        by_place = {place: cells[at] for place, at in column_of.items()}
        for place, use in uses_by_column(estimator, by_place, inputs).items():
            if place in column_of:
                uses[column_of[place]] = use
    return Examined(rows, positions, layout, cells, uses)


def _as_frame(rows: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(rows.astype(rows.dtype.newbyteorder("="), copy=False), copy=False)


def _inferred(cells: pd.Series) -> pd.Series:
    """Numbers that are held as objects, as in an array with text, in a type of their own."""
    if cells.dtype != object:
        return cells
    kind = pd.api.types.infer_dtype(cells)
    if kind == "integer" and cells.hasnans:
        return cells.astype("Int64")
    numeric = kind in ("integer", "floating", "mixed-integer-float")
    return pd.to_numeric(cells) if numeric else cells
