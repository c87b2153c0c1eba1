"""Users' rows, whether a tensor, an array or a DataFrame, as numbers with names."""

import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.core.problem import as_real, require_exact
from bench.errors import UsageError, describe

Names = tuple[str, ...]


def is_pandas(value: Any, kind: str = "DataFrame") -> bool:
    # Whoever holds one has imported pandas already.
    return "pandas" in sys.modules and isinstance(value, getattr(sys.modules["pandas"], kind))


def names_of(rows: Any) -> Names | None:
    """A table's column names; None if it has none, or only pandas' 0, 1, 2 and so on."""
    columns = list(getattr(rows, "columns", ()))
    return None if columns == list(range(len(columns))) else tuple(map(str, columns))


def listing(names: Sequence[Any], limit: int = 6) -> str:
    """Names for a message: all of a few, or both ends of many."""
    shown = [repr(name) for name in names]
    return ", ".join(shown if len(shown) <= limit else [*shown[:3], "...", *shown[-2:]])


def spelt_as(asked: Sequence[str], names: Sequence[str]) -> list[str]:
    """`asked` in the spelling of `names`, where just one differs only in case or outer spaces."""
    alike = defaultdict(list)
    for name in names:
        alike[name.strip().casefold()].append(name)
    matches = [alike[name.strip().casefold()] for name in asked]
    spelt = [
        found[0] if len(found) == 1 else name for name, found in zip(asked, matches, strict=True)
    ]
    # Two different names must not both come to mean one column.
    return spelt if len(set(spelt)) == len(set(asked)) else list(asked)


def order_of(wanted: Sequence[str], names: Sequence[str], whose: str, other: str) -> list[int]:
    """Where each of `wanted` (the columns of `other`) is in `names`, which may hold no more."""
    if list(wanted) == list(names):
        return list(range(len(names)))
    wanted = spelt_as(wanted, names)
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"{whose} has more than one column named {listing(twice)}")
    place, known = {name: index for index, name in enumerate(names)}, set(wanted)
    faults = []
    if missing := [name for name in wanted if name not in place]:
        faults.append(f"lacks the column {listing(missing)}, which {other} has")
    if extra := [name for name in names if name not in known]:
        faults.append(f"has the column {listing(extra)}, which {other} does not")
    if faults:
        raise UsageError(f"{whose} {', and '.join(faults)}")
    return [place[name] for name in wanted]


def as_tensor(rows: Any, what: str) -> Tensor:
    """Real numbers, sharing memory with `rows` where that can be done."""
    if isinstance(rows, Tensor):
        if rows.is_complex() or rows.layout != torch.strided:
            raise UsageError(f"{what} must be a dense tensor of real numbers")
        return as_real(rows.detach().clone() if rows.is_inference() else rows.detach())
    if hasattr(rows, "toarray"):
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
