"""Users' rows as a float64 tensor, and the tensor as what their model is passed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from types import NoneType
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bench.errors import UsageError
from bench.subjects.models.fitted import Inputs

from ..names import columns_in, find
from ..rows import EXACT, Label, Names, Unfit, as_tensor, is_sparse, listing
from .cells import BadCell, plain
from .columns import Coded, Column, Quantity

# "codes" is an array in which a category is the booster's own code for it.
Form = Literal["frame", "polars", "array", "codes", "csr_matrix", "csr_array"]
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


def header_of(rows: Any) -> list[Any] | None:
    return rows.columns.tolist() if isinstance(rows, pd.DataFrame) else None


def as_frame(rows: Any) -> pd.DataFrame:
    """An array's columns, each in a type of its own."""
    if isinstance(rows, pd.DataFrame):
        return rows
    native = rows.astype(rows.dtype.newbyteorder("="), copy=False)
    if rows.dtype != object:
        return pd.DataFrame(native, copy=False)
    return pd.DataFrame(native, dtype=object).apply(inferred)


def inferred(cells: pd.Series) -> pd.Series:
    """Numbers that are held as objects, in a type of their own."""
    if cells.dtype != object:
        return cells
    kind = pd.api.types.infer_dtype(cells)
    if kind == "integer" and cells.hasnans:
        return cells.astype("Int64")
    numeric = kind in ("integer", "floating", "mixed-integer-float")
    return pd.to_numeric(cells) if numeric else cells


def in_form(frame: pd.DataFrame, form: Form, schema: Mapping[str, Any]) -> Any:
    """schema: the types of the user's Polars columns, some of which pandas does not have."""
    if form != "polars":
        return frame if form == "frame" else frame.to_numpy(copy=True)
    import polars as pl

    table = pl.from_pandas(frame)
    for name, dtype in schema.items():
        if name in table.columns and table.schema[name] != dtype:
            cells = table[name].cast(dtype)
            if not dtype.is_numeric() or (cells == table[name]).all():
                table = table.with_columns(cells)
    return table


def bad_cell(what: str, row: int, column: Any, cell: Any, why: str) -> UsageError:
    shown = "no value" if isinstance(cell, float) and np.isnan(cell) else repr(plain(cell))[:80]
    return UsageError(
        f"row {row} of {what} (counting from 0) has {shown} in column {column!r}, which {why}"
    )


def are_names(labels: Sequence[Any] | None) -> bool:
    """Whether a table has names, and not the numbers that pandas gives a file without a header."""
    return labels is not None and not all(isinstance(label, Integral) for label in labels)


def described(labels: Sequence[Any] | None, width: int) -> str:
    return f"{width} columns ({listing(labels or ())})" if are_names(labels) else f"{width} columns"


def _match(inputs: Inputs, labels: Sequence[Any] | None, width: int) -> dict[int, int] | None:
    """For each column that the model uses, its place in the table. None if they go by position."""
    if inputs.names is not None and labels is not None:
        used = [place for place in range(len(inputs.names)) if place not in inputs.unused]
        wanted = [inputs.names[place] for place in used]
        has_all = None not in find(wanted, labels, inputs.underscores)
        if inputs.numbered:
            by_name = has_all and width == len(wanted)
        else:
            by_name = has_all or are_names(labels)
        if by_name:
            places = columns_in(wanted, labels, "the data", underscores=inputs.underscores)
            return dict(zip(used, places, strict=True))
    if inputs.width not in (None, width):
        raise Unfit(
            f"the model takes {inputs.width} columns, but the data has {described(labels, width)}"
        )
    return None


@dataclass(frozen=True)
class Layout:
    """Where the columns in use lie. All but `order` and `fitted` go in the data's order.

    width, positions, labels: the sample's width, their places in it, and its labels for them.
    names: what reports call them.
    order, fitted: the model's order of them, and its own labels in that order.
    by_name: whether they were matched to the model's by name, and not by position.
    """

    width: int
    positions: tuple[int, ...]
    labels: tuple[Any, ...] | None
    names: Names | None
    order: tuple[int, ...]
    fitted: tuple[Any, ...]
    by_name: bool

    def places(self, labels: list[Any] | None, width: int, what: str) -> Sequence[int]:
        """Where they lie in other rows."""
        if labels is not None:
            if tuple(labels) == self.labels:
                return range(width)
            if are_names(labels) and self.names is not None:
                return columns_in(self.names, labels, what)
            # Numbers as labels, such as 0, 1, 3 once column 2 is dropped.
            if self.labels and not are_names(self.labels):
                wanted = [str(label) for label in self.labels]
                if width in (len(wanted), self.width) and None not in find(wanted, labels):
                    return columns_in(wanted, labels, what)
        if width == len(self.positions):
            return range(width)
        if width == self.width:
            return self.positions
        raise Unfit(
            f"the model takes {len(self.positions)} columns, "
            f"but {what} has {described(labels, width)}"
        )

    def in_model_order(self, rows: Any, what: str) -> pd.DataFrame:
        """A copy of the user's own cells, under the model's labels."""
        places = self.places(header_of(rows), rows.shape[1], what)
        frame = as_frame(rows).iloc[:, [places[at] for at in self.order]].copy()
        frame.columns = pd.Index(self.fitted)
        if ours := [name for name in frame.index.names if isinstance(name, Label)]:
            frame = frame.reset_index(ours, drop=True)
        # Row numbers mean nothing to the model, and a sample's have gaps.
        numbered = frame.index.name is None and frame.index.dtype.kind in "iu"
        return frame.reset_index(drop=True) if numbered else frame


def layout_of(inputs: Inputs, labels: Sequence[Any] | None, width: int) -> Layout:
    places = _match(inputs, labels, width)
    if places is None or labels is None:
        everything = tuple(range(width))
        own = None if labels is None else tuple(labels)
        names = _names(own)
        if not are_names(labels) and inputs.names is not None and not inputs.numbered:
            names = inputs.names
        fitted = inputs.names or own or everything
        return Layout(width, everything, own, names, everything, fitted, by_name=False)
    positions = tuple(sorted(places.values()))
    column_at = {at: column for column, at in enumerate(positions)}
    own = tuple(labels[at] for at in positions)
    fitted = tuple((inputs.names or ())[place] for place in places)
    if inputs.underscores:  # other members of an ensemble know the names with their spaces
        fitted = tuple(labels[at] for at in places.values())
    order = tuple(column_at[at] for at in places.values())
    return Layout(width, positions, own, _names(own), order, fitted, by_name=True)


def _names(labels: tuple[Any, ...] | None) -> Names | None:
    if labels is None or labels == tuple(range(len(labels))):
        return None
    return tuple(map(str, labels))


@dataclass(frozen=True)
class Converter:
    """Turns the user's rows into a tensor (`encode`), and that into the model's rows (`given`).

    single: whether the model needs float32.
    schema: as for `in_form`.
    """

    layout: Layout
    columns: Sequence[Column] = field(repr=False)
    form: Form
    single: bool = False
    schema: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def coded(self) -> dict[int, Coded]:
        return {at: column for at, column in enumerate(self.columns) if isinstance(column, Coded)}

    def name(self, column: int) -> Any:
        return self.layout.names[column] if self.layout.names else column

    def encode(self, rows: Any, what: str, positions: Sequence[int] | None = None) -> Tensor:
        rows = as_rows(rows, what)
        places = self.layout.places(header_of(rows), rows.shape[1], what)
        if is_sparse(rows):
            if rows.shape[0] * rows.shape[1] > DENSE_LIMIT:
                raise UsageError(
                    f"{what} has {rows.shape[0]:,} rows of {rows.shape[1]:,} columns, and at most "
                    f"{DENSE_LIMIT:,} cells of a sparse matrix are taken at once; give fewer rows"
                )
            rows = rows.toarray()
        if isinstance(rows, pd.DataFrame) and not self.coded and _holds_floats(rows):
            rows = rows.to_numpy()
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
        if self.form in ("array", "codes"):
            return self._array(numbers)
        if self._all_floats:
            frame = pd.DataFrame(self._floats(numbers), columns=self._index, copy=False)
        else:
            frame = self._frame(self._typed(numbers))
        return in_form(frame, self.form, self.schema)

    def retyped(self, frame: pd.DataFrame) -> pd.DataFrame:
        """A frame in the model's order, with each cell in the model's type. No codes come in."""
        columns = (self.columns[at] for at in self.layout.order)
        pairs = zip(columns, frame.reset_index(drop=True).items(), strict=True)
        return self._frame([self._narrowed(column.retyped(own)) for column, (_, own) in pairs])

    def _frame(self, columns: list[Any]) -> pd.DataFrame:
        typed = {
            # Or pandas would look through the objects, to make its own type of text of them.
            at: pd.Series(cells, dtype=object, copy=False) if cells.dtype == object else cells
            for at, cells in enumerate(columns)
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
            return self._floats(numbers)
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
            return self._narrowed(self.columns[at].given(numbers))
        except BadCell as error:
            raise UsageError(f"a value in column {self.name(at)!r} {error}") from None

    def _narrowed(self, cells: Any) -> Any:
        return cells.astype(np.float32) if self.single and cells.dtype == np.float64 else cells

    def _floats(self, numbers: np.ndarray) -> Any:
        return self.columns[0].given(self._ordered(numbers))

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
        """Whether the columns are quantities of one type of float, to be given as one block."""
        first = self.columns[0]
        is_float = first in (Quantity(), Quantity(np.dtype(np.float32)))
        return is_float and all(column == first for column in self.columns)


def _fits_float(cells: Any) -> bool:
    """Whether they are NumPy numbers that float64 holds exactly."""
    if not isinstance(cells.dtype, np.dtype):
        return False
    if cells.dtype.kind in "iu":
        return bool(cells.min() >= -EXACT and cells.max() <= EXACT)
    return cells.dtype.kind in "bf"


def _holds_floats(frame: pd.DataFrame) -> bool:
    return all(isinstance(dtype, np.dtype) and dtype.kind == "f" for dtype in frame.dtypes)


def _encoded(column: Column, cells: Any) -> Any:
    if isinstance(column, Quantity) and _fits_float(cells):
        return cells
    # pandas would take None and NaN for one value.
    if len(cells) <= _FEW or NoneType in getattr(column, "verbatim", ()):
        return [column.encode(cell) for cell in cells]
    which, distinct = pd.factorize(cells)
    # A missing cell is -1 in `which`, and so takes the last.
    return np.array([*(column.encode(cell) for cell in distinct), np.nan], dtype=np.float64)[which]
