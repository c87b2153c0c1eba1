"""LightGBM, from the text form of its model, which ends at the best round as its predictions do."""

from typing import Any

import numpy as np

from bench.errors import Skip
from bench.subjects.models import boosters

from .. import links
from ..forest import Forest, Tree, category_columns, coded, dense

# The bits of a split's `decision_type`.
_CATEGORICAL, _DEFAULT_LEFT, _ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 2, 4, 8
_ZERO = float(np.float32(1e-35))  # LightGBM takes anything this small for zero


def read(model: Any) -> Forest:
    booster = getattr(model, "booster_", model)
    text = booster.model_to_string().partition("\nend of trees")[0]
    header, *stored = (_fields(block) for block in text.split("\nTree="))
    if any(tree.get("is_linear") == "1" for tree in stored):
        raise Skip("needs a number in each leaf, and these LightGBM trees have linear_tree=True")
    margins = int(header["num_tree_per_iteration"])
    scale = boosters.margin_factor(booster)
    trees = [_tree(tree, index % margins, scale) for index, tree in enumerate(stored)]
    zero_is_missing = np.zeros(int(header["max_feature_idx"]) + 1, bool)
    for tree in stored:
        kinds, columns = (_array(tree, key, int) for key in ("decision_type", "split_feature"))
        zero_is_missing[columns[kinds & (_ZERO_IS_MISSING | _CATEGORICAL) == _ZERO_IS_MISSING]] = 1
    known = booster.pandas_categorical

    def numbers(table: Any, columns: np.ndarray) -> np.ndarray:
        if places := category_columns(table):
            categories = known or [table.dtypes.iloc[place].categories for place in places]
            table = coded(table, dict(zip(places, categories, strict=True)))
        # It reads an array of anything but floats as float32.
        rounded = isinstance(table, np.ndarray) and table.dtype != np.float64
        found = dense(table, columns, np.float32 if rounded else np.float64)
        return np.where(zero_is_missing[columns] & (np.abs(found) <= _ZERO), np.nan, found)

    return Forest(trees, np.zeros(margins), _link(header.get("objective", "custom")), numbers)


def _fields(block: str) -> dict[str, str]:
    pairs = (line.partition("=") for line in block.split("\n"))
    return {key: value for key, _, value in pairs}


def _array(stored: dict[str, str], key: str, dtype: type = float) -> np.ndarray:
    return np.array(stored.get(key, "").split(), dtype)


def _tree(stored: dict[str, str], margin: int, scale: float) -> Tree:
    """LightGBM numbers splits and leaves apart. Here the leaves follow the splits."""
    kinds, thresholds = _array(stored, "decision_type", int), _array(stored, "threshold")
    splits = len(kinds)

    def by_node(of_splits: np.ndarray, of_leaves: Any) -> np.ndarray:
        nodes = np.empty(2 * splits + 1, of_splits.dtype)
        nodes[:splits], nodes[splits:] = of_splits, of_leaves
        return nodes

    def children(key: str) -> np.ndarray:
        child = _array(stored, key, int)
        return by_node(np.where(child < 0, splits - 1 - child, child), -1)

    # A column that had no missing values in training reads NaN as zero.
    has_missing = kinds & (_ZERO_IS_MISSING | _NAN_IS_MISSING) > 0
    missing_left = np.where(has_missing, kinds & _DEFAULT_LEFT > 0, thresholds >= 0)
    bounds = _array(stored, "cat_boundaries", int)
    words = _array(stored, "cat_threshold", np.uint32)
    sets = {}
    for node in np.flatnonzero(kinds & _CATEGORICAL).tolist():
        number = int(thresholds[node])
        sets[node], missing_left[node] = words[bounds[number] : bounds[number + 1]], False
    return Tree(
        left=children("left_child"),
        right=children("right_child"),
        column=by_node(_array(stored, "split_feature", int), 0),
        threshold=by_node(thresholds, 0),
        missing_left=by_node(missing_left, False),
        cover=by_node(
            _array(stored, "internal_count"), _array(stored, "leaf_count") if splits else 0
        ),
        value=scale * by_node(np.zeros(splits), _array(stored, "leaf_value"))[:, None],
        margin=margin,
        sets=sets,
    )


def _link(objective: str) -> links.Link:
    """From a line such as "binary sigmoid:1"."""
    name, *settings = objective.split()
    if name in ("binary", "multiclassova", "cross_entropy"):
        return links.SIGMOID
    if name == "multiclass":
        return links.SOFTMAX
    if name in ("poisson", "gamma", "tweedie"):
        return links.EXPONENTIAL
    if name == "cross_entropy_lambda":
        return links.Elementwise(lambda margins: np.logaddexp(0, margins))
    if "sqrt" in settings:
        return links.Elementwise(lambda margins: margins * np.abs(margins))
    return links.IDENTITY
