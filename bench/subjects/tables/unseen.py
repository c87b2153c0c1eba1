"""Columns in which the model knows none of the data's categories.

Many models ignore an unseen category. One new value is ordinary. A whole column of them means that
it is written otherwise than in training, such as "M" for "male", and its attribution would be 0.
"""

from typing import Any

import pandas as pd

from bench.errors import UsageError

from ..rows import listing
from .choosing import distinct

_REPEATS = 5  # rows for each value; with fewer, the column may hold names or ids, all of them new


def looks_categorical(cells: pd.Series) -> bool:
    return 2 <= cells.nunique() <= cells.count() / _REPEATS


def all_unseen(name: Any, cells: pd.Series, fitted: list[Any] | None = None) -> UsageError:
    own = f" (its own are {listing(fitted)})" if fitted else ""
    return UsageError(
        f"the model takes every value in column {name!r} ({listing(distinct(cells))}) for an "
        f"unknown category{own}; write them as in training or, if all are really new, give a "
        "function that calls the model"
    )
