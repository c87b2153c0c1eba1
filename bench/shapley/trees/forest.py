"""One form for every library's trees."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from bench.errors import Skip

from .links import Link

MOST_NODES = 50_000_000


@dataclass(frozen=True)
class Tree:
    """A binary tree, as arrays with one entry for each node. Node 0 is the root.

    left, right: the children; -1 at a leaf.
    column, threshold: a row goes left if its number in that column is at most the threshold.
    missing_left: whether NaN goes left.
    cover: how much of the training data came here.
    value: (nodes, width), what a leaf adds to the margins from number `margin` on.
    sets: for each node that splits on categories, the codes that go left, as bits in uint32 words.
    """

    left: np.ndarray
    right: np.ndarray
    column: np.ndarray
    threshold: np.ndarray
    missing_left: np.ndarray
    cover: np.ndarray
    value: np.ndarray
    margin: int = 0
    sets: Mapping[int, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Joint:
    """A column that is made from several others, as CatBoost's combinations of categories are.

    combine: the numbers in the columns `parts`, which broadcast together -> its own numbers.
    """

    parts: tuple[int, ...]
    combine: Callable[[Sequence[np.ndarray]], np.ndarray]


@dataclass(frozen=True)
class Forest:
    """A model whose output is link(intercept + the sum of its trees).

    intercept: (margins,).
    numbers: (what the estimator is passed, some columns) -> (rows, those columns), the numbers
        that the trees compare, rounded and coded as the library does it.
    origins: for each of those columns, the estimator's column that it is made from. None where
        they are the same columns.
    joints: further columns, by their number.
    """

    trees: list[Tree]
    intercept: np.ndarray
    link: Link
    numbers: Callable[[Any, np.ndarray], np.ndarray]
    origins: list[int] | None = None
    joints: Mapping[int, Joint] = field(default_factory=dict)


def check_size(nodes: int) -> None:
    if nodes > MOST_NODES:
        raise Skip(
            f"the trees have {nodes:,} nodes, and the limit is {MOST_NODES:,}; use shapley-gp"
        )


def dense(table: Any, columns: np.ndarray, dtype: type = np.float64) -> np.ndarray:
    """Some columns of a DataFrame, array or sparse matrix of numbers."""
    if hasattr(table, "iloc"):
        return table.iloc[:, columns].to_numpy(dtype, na_value=np.nan)
    if sparse.issparse(table):
        return table.tocsr()[:, columns].toarray().astype(dtype)
    return np.asarray(table)[:, columns].astype(dtype)


def coded(table: Any, categories: Mapping[int, Sequence[Any]]) -> Any:
    """A DataFrame with these columns as places among their categories, and NaN for any other."""
    table = table.copy(deep=False)
    for column, known in categories.items():
        codes = table.iloc[:, column].cat.set_categories(known).cat.codes.to_numpy()
        table.isetitem(column, np.where(codes < 0, np.nan, codes))
    return table


def category_columns(table: Any) -> list[int]:
    if not hasattr(table, "iloc"):
        return []
    return [column for column, dtype in enumerate(table.dtypes) if dtype.name == "category"]


def bits(codes: Any) -> np.ndarray:
    """A set of category codes, as `Tree.sets` holds it."""
    codes = np.asarray(codes, dtype=np.int64)
    present = np.zeros(32 * (codes.max(initial=0) // 32 + 1), dtype=bool)
    present[codes] = True
    return np.packbits(present, bitorder="little").view("<u4")
