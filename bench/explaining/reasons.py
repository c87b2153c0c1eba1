"""Reason codes: each row's largest attributions, and whether the errors leave them in doubt."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, get_args

import numpy as np

from bench.errors import UsageError, unknown

Sign = Literal["positive", "negative"]
SURE = 2.0  # standard errors
_VALUES_AT_ONCE = 2**18


@dataclass(frozen=True)
class Reasons:
    """A line for each reason, by row and then by rank. Each array is (lines,)."""

    rows: np.ndarray
    ranks: np.ndarray
    features: np.ndarray
    sure: np.ndarray


@dataclass(frozen=True)
class Layout:
    """What the command writes: every attribution or, with `top`, each row's reasons."""

    top: int | None = None
    sign: Sign | None = None
    errors: bool = False

    def __post_init__(self) -> None:
        if self.top is not None:
            check(self.top, self.sign)
        elif self.sign:
            raise UsageError("--sign chooses among the top reasons; add --top K")


def check(top: Any, sign: Any) -> None:
    if isinstance(top, bool) or not isinstance(top, Integral) or int(top) < 1:
        raise UsageError(f"top must be a whole number, at least 1, not {top!r}")
    if sign is not None and sign not in get_args(Sign):
        raise unknown("sign", str(sign), get_args(Sign))


def largest(values: np.ndarray, errors: np.ndarray, top: int, sign: Sign | None) -> Reasons:
    """Up to `top` reasons for each row of `values` (rows, features). A zero is never one."""
    check(top, sign)
    top = min(top, values.shape[1])
    order = np.empty((len(values), top), np.intp)
    kept, sure = np.empty((2, len(values), top), bool)
    step = max(1, _VALUES_AT_ONCE // max(1, values.shape[1]))
    for start in range(0, len(values), step):
        part = slice(start, start + step)
        sizes = _sizes(values[part], sign)
        order[part] = np.argsort(-sizes, axis=1, kind="stable")[:, :top]
        kept[part] = np.take_along_axis(sizes, order[part], 1) > 0
        sure[part] = _sure(sizes, errors[part], order[part])
    rows, places = kept.nonzero()
    return Reasons(rows, places + 1, order[kept], sure[kept])


def _sizes(values: np.ndarray, sign: Sign | None) -> np.ndarray:
    if sign is None:
        return np.abs(values)
    return values if sign == "positive" else -values


def _sure(sizes: np.ndarray, errors: np.ndarray, order: np.ndarray) -> np.ndarray:
    """(rows, top): whether a reason is clear of 0, and too few others could pass it to push it out.

    The order among the top is not judged. An unknown error is NaN, which fails every comparison.
    """
    top, sure = order.shape[1], np.empty(order.shape, bool)
    for place in range(top):
        size = np.take_along_axis(sizes, order[:, [place]], 1)
        error = np.take_along_axis(errors, order[:, [place]], 1)
        beaten = (size - sizes > SURE * np.hypot(error, errors)).sum(1)
        sure[:, place] = (size > SURE * error)[:, 0] & (beaten >= sizes.shape[1] - top)
    return sure


def cells_of(table: Any, found: Reasons, *, as_text: bool) -> Any:
    """(lines,): each reason's own cell in `table`, an array or a DataFrame of (rows, features).

    as_text: turn each of a DataFrame's columns into text while its type is still known.
    """
    if isinstance(table, np.ndarray):
        return table[found.rows, found.features]
    import pandas as pd

    by_feature = found.features.argsort(kind="stable")
    features, starts = np.unique(found.features[by_feature], return_index=True)
    if not len(features):
        return np.empty(0, object)
    one_type = table.dtypes.nunique() == 1
    parts = []
    for feature, lines in zip(features, np.split(by_feature, starts[1:]), strict=True):
        column = table.iloc[:, feature].iloc[found.rows[lines]]
        if as_text:
            column = pd.Series(texts(column))
        parts.append(column if one_type or as_text else column.astype(object))
    return pd.concat(parts, ignore_index=True).iloc[by_feature.argsort()].reset_index(drop=True)


def texts(cells: Any) -> Any:
    """Cells as text. A missing one stays missing, and a whole number gets no ".0"."""
    import pandas as pd
    import pyarrow as pa

    cells = pd.Series(cells)
    if cells.dtype.kind in "iuf":
        return pd.array(pa.array(cells).cast(pa.string()), dtype="string[pyarrow]")
    return cells.astype("string[pyarrow]").array
