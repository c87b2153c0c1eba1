"""Users' rows as a stream of chunks, so that data of any length needs little memory."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.errors import UsageError, describe, unknown
from bench.subjects.names import spelt_as
from bench.subjects.rows import Label, Names, is_pandas, is_sparse, joined, listing, names_of

CHUNK_VALUES = 2**20
MAX_COLUMNS = 10_000
MAX_FEATURES = 1_000_000
INDEX_COLUMN = "Unnamed: 0"  # what pandas calls the index that it wrote, when it reads it back
_INDEX = re.compile(r"|Unnamed: 0(\.\d+)?|__index_level_\d+__")


@dataclass(frozen=True)
class Source:
    """Some data, which can be read any number of times.

    chunks: gives DataFrames, arrays, tensors or CSR matrices of shape (some rows, ...), all of the
        same types. Cells may be missing, but not infinite. A DataFrame's index holds its `Label`s.
    names: None where the columns have no real names.
    notes: what was left out or assumed.
    doubts: by a column's label in the chunks, a cell that does not stand there as it is written,
        and may be meant so: "02134" for 2134, or "NA" for a missing cell.
    lines: for a text file or sheet, gives the line on which each row starts, from 1.
    """

    chunks: Callable[[], Iterator[Any]]
    names: Names | None = None
    notes: list[str] = field(default_factory=list)
    doubts: Mapping[Any, str] = field(default_factory=dict)
    lines: Callable[[], Iterator[int]] | None = None

    @classmethod
    def of(cls, rows: Any, notes: Sequence[str] = ()) -> "Source":
        """Rows in memory, as one chunk."""
        return cls(lambda: iter([rows]), notes=list(notes))

    def whole(self, what: str = "rows") -> Any:
        """All the chunks as one."""
        if not (chunks := tuple(self.chunks())):
            raise UsageError(f"there are no {what}")
        return joined(chunks)


@dataclass(frozen=True)
class Selection:
    """What a `Reading` makes of a table's columns, by their positions.

    kept, names: the features.
    id: the column of ids, and its label.
    as_text: the features that are kept as written, with their names.
    """

    kept: list[int]
    names: Names | None
    id: tuple[int, Label] | None
    as_text: dict[int, str]
    notes: list[str]


@dataclass(frozen=True)
class Reading:
    """How to read a table. Columns without names go by their position, from 0.

    drop: the columns to leave out, besides a row index.
    id: the column that names the rows. It becomes a `Label`, as it is written.
    as_text: the columns to keep exactly as they are written. Only an empty cell is missing there.
    optional: the columns that are named here need not be there.
    keeps_index: the row index is a feature too.
    encoding: of a text file; UTF-8 by default.
    decimal: "." or ",", where the numbers of a text file or sheet do not show it.
    one_row: an array's file may hold the row itself, without an axis for rows.
    """

    drop: Sequence[str] = ()
    id: str | None = None
    as_text: Sequence[str] = ()
    optional: bool = False
    keeps_index: bool = False
    encoding: str | None = None
    decimal: str | None = None
    one_row: bool = False

    def select(self, names: Names | None, width: int) -> Selection:
        known = names or tuple(map(str, range(width)))
        known = (known[0] or INDEX_COLUMN, *known[1:])
        dropped = self._places(_split(self.drop, known), known)
        ids = self._places([] if self.id is None else [self.id], known)
        texts = self._places(_split(self.as_text, known), known)
        index = {at for at, name in enumerate(known) if _INDEX.fullmatch(name)} - dropped - ids
        if self.keeps_index:
            index = {at for at in index if not known[at].startswith(INDEX_COLUMN)}
        kept = sorted(set(range(width)) - dropped - ids - index)
        if not kept:
            raise UsageError("no columns are left to explain")
        if twice := [
            name for name, n in Counter(known[at] for at in [*kept, *ids]).items() if n > 1
        ]:
            raise UsageError(f"more than one column is named {listing(twice)}; rename them")
        notes = [f"column {at + 1} is taken for a row index, not a feature" for at in sorted(index)]
        if dropped := dropped - ids:
            notes.append(
                f"dropped the columns {listing([known[at] for at in sorted(dropped)], 20)}"
            )
        own = tuple(known[at] for at in kept)
        by_position = names is None or own == tuple(map(str, range(len(own))))
        return Selection(
            kept,
            None if by_position else own,
            next(((at, Label(known[at])) for at in ids), None),
            {at: known[at] for at in kept if at in texts},
            notes,
        )

    def _places(self, asked: list[str], known: Names) -> set[int]:
        if not asked:
            return set()
        asked = spelt_as(asked, known)
        if not self.optional and (missing := [name for name in asked if name not in known]):
            error = unknown("column", missing[0], known if len(known) <= 1000 else ())
            short = len(str(error)) < 200 and len(known) <= 1000
            raise error if short else UsageError(f"no column {missing[0]!r} in {listing(known)}")
        return {at for at, name in enumerate(known) if name in asked}

    def of_frame(self, frame: Any) -> Any:
        """A DataFrame's features, with its ids as a `Label`. No cell is copied or scanned."""
        return self.select_frame(frame)[0]

    def select_frame(self, frame: Any) -> tuple[Any, Selection]:
        """As `of_frame`, and what was selected. The ids may also be a level of the index."""
        names, width = names_of(frame), frame.shape[1]
        levels = [name for name in frame.index.names if isinstance(name, str)]
        level = None
        if self.id is not None and self.id not in (names or ()):
            level = next((name for name in spelt_as([self.id], levels) if name in levels), None)
        chosen = (self if level is None else replace(self, id=None)).select(names, width)
        for at, name in chosen.as_text.items():
            cells = frame.iloc[:, at]
            if cells.notna().any():
                require_text(name, getattr(cells.dtype, "categories", cells).dtype)
        features = frame if len(chosen.kept) == width else frame.iloc[:, chosen.kept]
        if level is not None:
            features = labelled(features, {Label(level): frame.index.get_level_values(level)})
        elif chosen.id is not None:
            features = labelled(features, {chosen.id[1]: frame.iloc[:, chosen.id[0]]})
        return features, chosen


def _split(asked: Sequence[str], known: Names) -> list[str]:
    return [part for name in asked for part in ([name] if name in known else name.split(","))]


def require_text(name: str, dtype: Any) -> None:
    """For data that has its own types, where the writing of a number is lost already."""
    if getattr(dtype, "kind", "f") not in "OSU":  # torch's types have no kind
        raise UsageError(
            f"column {name!r} is to be kept as text (--as-text), but the data holds it as {dtype} "
            "values; store it as text"
        )


def labelled(frame: Any, labels: Mapping[Label, Any]) -> Any:
    """The same rows, with further levels in their index."""
    import pandas as pd

    if not labels:
        return frame
    index = frame.index
    own = [at for at, name in enumerate(index.names) if name not in labels]
    levels = [*(index.get_level_values(at) for at in own), *labels.values()]
    frame = frame.copy(deep=False)
    frame.index = pd.MultiIndex.from_arrays(
        levels, names=[*(index.names[at] for at in own), *labels]
    )
    return frame


def require_narrow(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise UsageError(f"there are over {MAX_COLUMNS:,} columns; save the rows as .npy")


def from_object(data: Any, reading: Reading, what: str) -> Source:
    """An array (perhaps mapped from a file), tensor, DataFrame, sparse matrix or list of rows."""
    data = _sliceable(data, what)
    shape = tuple(data.shape)
    if len(shape) < 2 or 0 in shape:
        raise UsageError(f"{what} must have shape (rows, features, ...), not {shape}")
    if (features := math.prod(shape[1:])) > MAX_FEATURES:
        raise UsageError(f"a row has {features:,} features, and the limit is {MAX_FEATURES:,}")
    columns: slice | list[int]
    if is_pandas(data):
        data, chosen = reading.select_frame(data)
        table, columns = data.iloc, slice(None)
    else:
        chosen = _select_array(data, reading, what)
        table, columns = data, slice(None) if len(chosen.kept) == shape[1] else chosen.kept
    stored = data.nnz // shape[0] + 1 if is_sparse(data) else features
    step = max(1, CHUNK_VALUES // stored)

    def chunks() -> Iterator[Any]:
        parts = (table[at : at + step, columns] for at in range(0, shape[0], step))
        return finite((_usable(part, what) for part in parts), what, chosen.names)

    return Source(chunks, chosen.names, chosen.notes)


def _select_array(array: Any, reading: Reading, what: str) -> Selection:
    if len(array.shape) > 2:
        if (reading.drop or reading.id or reading.as_text) and not reading.optional:
            raise UsageError(
                f"only a table has columns to drop or name, and {what} has shape "
                f"{tuple(array.shape)}"
            )
        reading = Reading()
    chosen = reading.select(names_of(array), array.shape[1])
    if chosen.id is not None:
        raise UsageError(f"{what} cannot carry a column of ids; give a DataFrame or a table's file")
    for name in chosen.as_text.values():
        require_text(name, array[:1].dtype)
    return chosen


def _sliceable(data: Any, what: str) -> Any:
    if is_sparse(data):
        return data.tocsr()
    if isinstance(data, Tensor) and (data.is_complex() or data.layout != torch.strided):
        raise UsageError(f"{what} must be a dense tensor of real numbers")
    if hasattr(data, "to_pandas"):  # a table of Arrow's or Polars'
        return data.to_pandas()
    if hasattr(data, "shape"):
        return data
    try:
        array = np.asarray(data)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"cannot read {what} as rows: {describe(error)}") from None
    if array.ndim == 2 and array.dtype.kind in "OU":  # NumPy would make text of the numbers too
        import pandas as pd

        return pd.DataFrame(list(data))
    return array


def _usable(chunk: Any, what: str) -> Any:
    """The same values, in a form that torch and NumPy can work with."""
    if isinstance(chunk, Tensor):
        return (chunk.detach().clone() if chunk.is_inference() else chunk.detach()).cpu()
    if is_pandas(chunk):
        if any(dtype.kind == "c" for dtype in chunk.dtypes):
            raise UsageError(f"{what} holds complex numbers; give their parts as columns")
        return chunk
    if np.ma.is_masked(chunk):
        with_nan = np.float64 if chunk.dtype.kind in "biu" else chunk.dtype
        chunk = chunk.astype(with_nan).filled(np.nan)
    if not is_sparse(chunk):
        chunk = np.asarray(chunk)
        chunk = np.require(chunk, chunk.dtype.newbyteorder("="), ["C", "W"])
    if chunk.dtype.kind in "cV":
        raise UsageError(f"{what} must hold real numbers or text, not {chunk.dtype}")
    return chunk


def finite(chunks: Iterator[Any], what: str, names: Names | None) -> Iterator[Any]:
    """The same chunks, but an infinite value is refused."""
    start = 0
    for chunk in chunks:
        if (place := _first_infinite(chunk)) is not None:
            row, column = place
            label = chunk.columns[column] if is_pandas(chunk) else column
            raise UsageError(
                f"there is an infinite value in {what} in row {start + row}, column "
                f"{repr(names[column]) if names else label} (counting from 0); "
                "replace it, or leave the cell empty"
            )
        start += chunk.shape[0]
        yield chunk


def _first_infinite(chunk: Any) -> tuple[int, int] | None:
    """Its row and flat column."""
    if is_pandas(chunk):
        floats = [at for at, dtype in enumerate(chunk.dtypes) if dtype.kind == "f"]
        place = _first_infinite(as_floats(chunk.iloc[:, floats]))
        return None if place is None else (place[0], floats[place[1]])
    if is_sparse(chunk):
        if not np.isinf(chunk.data).any():
            return None
        entries = chunk.tocoo()
        at = np.isinf(entries.data).argmax()
        return int(entries.row[at]), int(entries.col[at])
    if isinstance(chunk, Tensor):
        infinite = chunk.isinf().numpy()
    elif chunk.dtype.kind == "f":
        infinite = np.isinf(chunk)
    else:
        return None
    return divmod(int(infinite.argmax()), infinite[0].size) if infinite.any() else None


def as_floats(frame: Any) -> np.ndarray:
    """A DataFrame of numbers as float64, with NaN for missing cells."""
    if all(isinstance(dtype, np.dtype) and dtype.kind != "O" for dtype in frame.dtypes):
        return frame.to_numpy(np.float64)  # needs no search for the missing
    columns = [cells.to_numpy(np.float64, na_value=np.nan) for _, cells in frame.items()]
    return np.column_stack(columns)
