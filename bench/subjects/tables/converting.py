"""Users' rows as a float64 tensor, and the tensor as what their model is passed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bench.errors import UsageError

from ..rows import EXACT, as_tensor, is_sparse
from .cells import BadCell, plain
from .columns import Coded, Column, Quantity
from .matching import Layout

# "codes" is an array in which a category is the booster's own code for it.
Form = Literal["frame", "array", "codes", "csr_matrix", "csr_array"]
# Up to this many rows, going cell by cell is quicker than asking pandas for each column.
_FEW = 32
# The most cells of a sparse matrix that are made dense at once: 4 GB.
DENSE_LIMIT = 500_000_000


def as_rows(rows: Any, what: str) -> Any:
    """A DataFrame, a 2-D array or a CSR matrix, of the same cells."""
    if isinstance(rows, pd.Series):
        return pd.DataFrame(rows.to_numpy(object)[None], columns=rows.index, dtype=object)
    if hasattr(rows, "to_pandas"):  # Arrow and Polars
        rows = rows.to_pandas()
    elif isinstance(rows, Tensor):
        rows = (as_tensor(rows, what).double() if rows.is_floating_point() else rows).cpu().numpy()
    elif isinstance(rows, np.ma.MaskedArray):
        rows = np.where(np.ma.getmaskarray(rows), np.nan, rows.data)
    elif isinstance(rows, list | tuple):
        rows = np.array(rows, dtype=object)  # or one text would make text of every number
        if any(isinstance(cell, list | tuple) for cell in rows.flat):
            raise UsageError(f"cannot read {what} as a table: its rows differ in length")
    elif not isinstance(rows, pd.DataFrame) and not is_sparse(rows):
        rows = np.asarray(rows)
    if rows.ndim != 2 or 0 in rows.shape:
        raise UsageError(f"{what} must have shape (rows, features), not {tuple(rows.shape)}")
    return rows.tocsr() if is_sparse(rows) else rows


def labels_of(rows: Any) -> list[Any] | None:
    return rows.columns.tolist() if isinstance(rows, pd.DataFrame) else None


def bad_cell(what: str, row: int, column: Any, cell: Any, why: str) -> UsageError:
    shown = "no value" if isinstance(cell, float) and np.isnan(cell) else repr(plain(cell))[:80]
    return UsageError(
        f"row {row} of {what} (counting from 0) has {shown} in column {column!r}, which {why}"
    )


@dataclass(frozen=True)
class Converter:
    """Turns the user's rows into a tensor (`encode`), and that into the model's rows (`given`).

    single: whether the model needs float32.
    """

    layout: Layout
    columns: Sequence[Column] = field(repr=False)
    form: Form
    single: bool = False

    @cached_property
    def coded(self) -> dict[int, Coded]:
        return {at: column for at, column in enumerate(self.columns) if isinstance(column, Coded)}

    def name(self, column: int) -> Any:
        return self.layout.names[column] if self.layout.names else column

    def encode(self, rows: Any, what: str, positions: Sequence[int] | None = None) -> Tensor:
        rows = as_rows(rows, what)
        places = self.layout.places(labels_of(rows), rows.shape[1], what)
        if is_sparse(rows):
            if rows.shape[0] * rows.shape[1] > DENSE_LIMIT:
                raise UsageError(
                    f"{what} has {rows.shape[0]:,} rows of {rows.shape[1]:,} columns, and at most "
                    f"{DENSE_LIMIT:,} cells of a sparse matrix are taken at once; give fewer rows"
                )
            rows = rows.toarray()
        if isinstance(rows, np.ndarray) and not self.coded and _fits_float(rows):
            numbers = rows if places == range(rows.shape[1]) else rows[:, places]
            return torch.from_numpy(np.require(numbers, np.float64, ["C", "W"]))
        if isinstance(rows, pd.DataFrame) and len(rows) <= _FEW:
            rows = rows.to_numpy(object)
        numbers = np.empty((len(rows), len(places)))
        positions = range(len(rows)) if positions is None else positions
        for at, place in enumerate(places):
            cells = rows[:, place] if isinstance(rows, np.ndarray) else rows.iloc[:, place]
            try:
                numbers[:, at] = _encoded(self.columns[at], cells)
            except (BadCell, TypeError):
                self._name_bad_cell(at, cells, what, positions)
                raise
        return torch.from_numpy(numbers)

    def _name_bad_cell(self, at: int, cells: Any, what: str, positions: Sequence[int]) -> None:
        for row, cell in zip(positions, cells, strict=True):
            try:
                self.columns[at].encode(cell)
            except BadCell as error:
                raise bad_cell(what, int(row), self.name(at), cell, str(error)) from None

    def given(self, rows: Tensor) -> Any:
        """What the model is passed. It shares no memory with `rows`, and so may be written to."""
        numbers = rows.numpy(force=True)
        if self.form in ("csr_matrix", "csr_array"):
            import scipy.sparse

            matrix = getattr(scipy.sparse, self.form)
            if not self.coded:
                return matrix(numbers, dtype=self._float)
            return matrix(self._array(numbers), dtype=self._float)
        if self.form != "frame":
            return self._array(numbers)
        if self._all_floats:
            return pd.DataFrame(self._ordered(numbers), columns=self._index, copy=False)
        typed = {
            # Or pandas would look through the objects, to make its own type of text of them.
            at: pd.Series(cells, dtype=object, copy=False) if cells.dtype == object else cells
            for at, cells in enumerate(self._typed(numbers))
        }
        frame = pd.DataFrame(typed, copy=False)
        frame.columns = self._index
        return frame

    def given_cells(self, cells: Tensor, columns: Tensor) -> Any:
        """The sparse matrix with these cells (rows, k), less the zeros, in these rising columns."""
        import scipy.sparse

        values = cells.numpy(force=True)
        filled = values != 0
        starts = np.concatenate([[0], filled.sum(1).cumsum()], dtype=np.int32)
        parts = values[filled], columns.numpy(force=True)[filled].astype(np.int32), starts
        shape = len(values), len(self.columns)
        return getattr(scipy.sparse, self.form)(parts, shape=shape, dtype=self._float)

    def _array(self, numbers: np.ndarray) -> np.ndarray:
        if self._all_floats:
            return self._ordered(numbers)
        if self.form == "codes":
            codes = self._ordered(numbers)
            for own, at in enumerate(self.layout.order):
                if at in self.coded:
                    codes[:, own] = self._booster_codes(at, numbers[:, at])
            return codes
        typed = [np.asarray(cells) for cells in self._typed(numbers)]
        numeric = all(cells.dtype.kind in "biuf" for cells in typed)
        exact = not any(cells.dtype.kind in "iu" and not _fits_float(cells) for cells in typed)
        return np.stack(typed if numeric and exact else [c.astype(object) for c in typed], axis=1)

    def _booster_codes(self, at: int, numbers: np.ndarray) -> np.ndarray:
        cells = self._cells(at, numbers)
        if isinstance(cells, pd.Categorical):
            # To LightGBM, a category that it has not seen is a missing one.
            return np.where((cells.codes < 0) | self.coded[at].unseen(numbers), np.nan, cells.codes)
        return np.asarray(cells, dtype=np.float64)

    def _typed(self, numbers: np.ndarray) -> list[Any]:
        by_column = np.array(numbers.T, dtype=np.float64, order="C")
        return [self._cells(at, by_column[at]) for at in self.layout.order]

    def _cells(self, at: int, numbers: np.ndarray) -> Any:
        try:
            cells = self.columns[at].given(numbers)
        except BadCell as error:
            raise UsageError(f"a value in column {self.name(at)!r} {error}") from None
        return cells.astype(np.float32) if self.single and cells.dtype == np.float64 else cells

    def _ordered(self, numbers: np.ndarray) -> np.ndarray:
        if self._order is None:
            return numbers.astype(self._float, order="C")
        return numbers.take(self._order, axis=1).astype(self._float, copy=False)

    @property
    def _float(self) -> type:
        return np.float32 if self.single else np.float64

    @cached_property
    def _order(self) -> np.ndarray | None:
        order = np.array(self.layout.order)
        return None if (order == np.arange(len(order))).all() else order

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.layout.fitted)

    @cached_property
    def _all_floats(self) -> bool:
        return all(column == Quantity() for column in self.columns)


def _fits_float(cells: Any) -> bool:
    """Whether they are NumPy numbers that float64 holds exactly."""
    if not isinstance(cells.dtype, np.dtype):
        return False
    if cells.dtype.kind in "iu":
        return bool(cells.min() >= -EXACT and cells.max() <= EXACT)
    return cells.dtype.kind in "bf"


def _encoded(column: Column, cells: Any) -> Any:
    if isinstance(column, Quantity) and _fits_float(cells):
        return cells
    if len(cells) <= _FEW:
        return [column.encode(cell) for cell in cells]
    which, distinct = pd.factorize(cells)
    # A missing cell is -1 in `which`, and so takes the last.
    return np.array([*(column.encode(cell) for cell in distinct), np.nan], dtype=np.float64)[which]
