"""Users' rows, whether a tensor, an array, a DataFrame or a sparse matrix, handled alike."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.core.case import Shareable
from bench.core.problem import as_real, require_exact
from bench.errors import UsageError, describe

Names = tuple[str, ...]
EXACT = 2**53  # float64 holds every integer up to this one
BY_POSITION = Shareable("the model has no column names, so the columns are matched by position")


class Unfit(UsageError):
    """The model does not take rows of this width or shape."""


@dataclass(frozen=True)
class Label:
    """The name of a level of a DataFrame's index that goes into every output, as a column.

    It holds the rows' ids or, as `LINE`, their lines in a file that has empty rows.
    """

    name: str
    is_id: bool = True


LINE = Label("line", is_id=False)


def labels_of(rows: Any) -> dict[Label, np.ndarray]:
    if not is_pandas(rows):
        return {}
    levels = enumerate(rows.index.names)
    return {
        name: rows.index.get_level_values(at).to_numpy()
        for at, name in levels
        if isinstance(name, Label)
    }


def is_pandas(value: Any, kind: str = "DataFrame") -> bool:
    # Whoever holds one has imported pandas already.
    return "pandas" in sys.modules and isinstance(value, getattr(sys.modules["pandas"], kind))


def is_sparse(rows: Any) -> bool:
    return hasattr(rows, "tocsr")


def probe_size(width: int) -> int:
    """Rows to try a model on: not as many as columns, or a function of one row could pass."""
    return 3 if width == 2 else 2


def names_of(rows: Any) -> Names | None:
    """A table's column names; None if it has none, or only pandas' 0, 1, 2 and so on."""
    columns = list(getattr(rows, "columns", ()))
    return None if columns == list(range(len(columns))) else tuple(map(str, columns))


def listing(names: Sequence[Any], limit: int = 6) -> str:
    """Names for a message: all of a few, or both ends of many."""
    shown = [repr(name) for name in names]
    return ", ".join(shown if len(shown) <= limit else [*shown[:3], "...", *shown[-2:]])


def take(rows: Any, positions: Any) -> Any:
    """Rows of a DataFrame, array, tensor or CSR matrix, by a slice or a sequence of positions."""
    if isinstance(positions, Tensor):
        positions = positions.cpu().numpy()
    return rows.iloc[positions] if is_pandas(rows) else rows[positions]


def joined(pieces: tuple[Any, ...]) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    if isinstance(pieces[0], Tensor):
        return torch.cat(pieces)
    if is_pandas(pieces[0]):
        import pandas as pd

        return pd.concat(pieces)
    if is_sparse(pieces[0]):
        from scipy.sparse import vstack

        return vstack(pieces, format="csr")
    return np.concatenate(pieces)


def as_array(rows: Any) -> np.ndarray:
    """The cells as they are. A DataFrame gives float64 if it holds only numbers, else objects."""
    if isinstance(rows, Tensor):
        return (rows.float() if rows.dtype == torch.bfloat16 else rows).numpy(force=True)
    if is_pandas(rows):
        plain = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in rows.dtypes)
        return np.asarray(rows.to_numpy(np.float64 if plain else object))
    return np.asarray(rows.toarray() if is_sparse(rows) else rows)


def as_tensor(rows: Any, what: str) -> Tensor:
    """Real numbers, sharing memory with `rows` where that can be done."""
    if isinstance(rows, Tensor):
        if rows.is_complex() or rows.layout != torch.strided:
            raise UsageError(f"{what} must be a dense tensor of real numbers")
        rows = rows.cpu() if rows.device.type == "mps" else rows
        return as_real(rows.detach().clone() if rows.is_inference() else rows.detach())
    if is_sparse(rows):
        rows = rows.toarray()
    if is_pandas(rows):
        for name, dtype in rows.dtypes.items():
            if dtype.kind not in "biuf":
                raise UsageError(
                    f"column {name!r} of {what} holds {dtype} values, not numbers; "
                    "encode it or drop it"
                )
        whole = [dtype.kind in "iu" for dtype in rows.dtypes]
        single = all(dtype == np.float32 for dtype in rows.dtypes)
        rows = rows.to_numpy(np.float32 if single else np.float64, na_value=np.nan)
        require_exact(np.nanmax(np.abs(rows[:, whole]), initial=0))
    elif isinstance(rows, np.ma.MaskedArray):
        rows = np.ma.filled(rows.astype(np.float64), np.nan)
    try:
        array = np.asarray(rows)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"cannot read {what} as rows of numbers: {describe(error)}") from None
    if array.dtype.kind not in "biuf":
        raise UsageError(
            f"{what} must be a dense array, tensor or DataFrame of numbers, "
            f"not {type(rows).__name__} holding {array.dtype}"
        )
    if array.dtype.kind in "iu" and array.size:
        require_exact(max(-int(array.min()), int(array.max())))
    # torch takes only the native byte order, positive strides and memory that it may write.
    dtype = np.float32 if array.dtype.kind == "f" and array.itemsize <= 4 else np.float64
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))
