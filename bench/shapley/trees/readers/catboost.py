"""CatBoost, from the JSON form of its model.

It compares a category, or a combination of categories and other splits, through statistics of the
target in training. Here each combination is a `Joint` column of codes, and a split on one of its
statistics is a set of those codes.
"""

from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from bench.errors import Skip

from .. import links
from ..forest import Forest, Joint, Tree, bits, check_size, dense

_LINKS: dict[str, links.Link] = {
    "MultiClass": links.SOFTMAX,
    **dict.fromkeys(("Poisson", "Tweedie"), links.EXPONENTIAL),
    **dict.fromkeys(
        ("Logloss", "CrossEntropy", "Focal", "MultiClassOneVsAll", "MultiLogloss"), links.SIGMOID
    ),
    "MultiCrossEntropy": links.SIGMOID,
}
_MULTIPLIER = np.uint64(0x4906BA494954CB65)  # of the hash that CatBoost gives a combination
_EMPTY = 2**64 - 1  # the key of an unused place in its tables


class Split(NamedTuple):
    column: int
    threshold: float = 0.0
    left_codes: np.ndarray | None = None


def read(model: Any) -> Forest:
    if model.get_text_feature_indices() or model.get_embedding_feature_indices():
        raise Skip("cannot read CatBoost's text and embedding features")
    check_size(2 * int(model.get_tree_leaf_counts().sum()))
    stored = _exported(model)
    features = Features(stored)
    scale, bias = stored["scale_and_bias"]
    trees = [_symmetric(tree, features, scale) for tree in stored.get("oblivious_trees", [])]
    trees += [_nested(tree, features, scale) for tree in stored.get("trees", [])]
    intercept = np.zeros(trees[0].value.shape[1]) + (bias or 0)
    loss = stored["model_info"].get("params", {}).get("loss_function", {}).get("type")
    link = _LINKS.get(loss, links.IDENTITY)
    return Forest(trees, intercept, link, features.numbers, joints=features.joints)


def _exported(model: Any, pool: Any = None) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        path = Path(folder) / "model.json"
        model.save_model(str(path), format="json", pool=pool)
        return from_json(path.read_bytes())


class Features:
    """The model's columns, and its splits on them."""

    def __init__(self, stored: dict[str, Any]) -> None:
        info = stored["features_info"]
        self.floats = info.get("float_features", [])
        self.categories = info.get("categorical_features", [])
        self.tables = stored.get("ctr_data", {})
        self.joints: dict[int, Joint] = {}
        self.columns: dict[str, int] = {}  # of the joints, by what they are made of
        self.splits: dict[int, Split] = {}
        self.hashes: dict[str, int] = {}
        self.statistics = info.get("ctrs", [])

    @cached_property
    def borders(self) -> list[tuple[dict[str, Any], float] | None]:
        """By split index: those on numbers and on single categories, then those on statistics."""
        plain = sum(len(feature.get("borders") or []) for feature in self.floats)
        plain += sum(len(feature.get("values", [])) for feature in self.categories)
        return [None] * plain + [(s, border) for s in self.statistics for border in s["borders"]]

    def split(self, stored: dict[str, Any]) -> Split:
        index = stored["split_index"]
        if index not in self.splits:
            if stored["split_type"] == "FloatFeature":
                border = float(np.float32(stored["border"]))
                self.splits[index] = Split(self._column(stored), border)
            elif on_statistic := self.borders[index]:
                self.splits[index] = self._on_statistic(*on_statistic)
            else:
                joint = Joint((self._column(stored),), lambda parts: _piece(stored, parts[0]))
                self.splits[index] = Split(self._register(f"equals {index}", joint), 0.5)
        return self.splits[index]

    def _on_statistic(self, statistic: dict[str, Any], border: float) -> Split:
        table, elements = self.tables[statistic["identifier"]], statistic["elements"]
        keys, counts = _counts(table)

        def combine(parts: Sequence[np.ndarray]) -> np.ndarray:
            """The combination's place among the keys; one past them if training never saw it."""
            key = np.zeros(1, np.uint64)
            for element, part in zip(elements, parts, strict=True):
                key = _MULTIPLIER * (key + _MULTIPLIER * _piece(element, part))
            places = np.searchsorted(keys, key).clip(max=len(keys) - 1)
            return np.where(keys[places] == key, places, len(keys))

        joint = Joint(tuple(map(self._column, elements)), combine)
        values = _statistic(statistic, counts, table["counter_denominator"])
        left = bits(np.flatnonzero(values <= np.float32(border)))
        return Split(self._register(statistic["identifier"], joint), left_codes=left)

    def _register(self, name: str, joint: Joint) -> int:
        following = len(self.floats) + len(self.categories) + len(self.joints)
        column = self.columns.setdefault(name, following)
        self.joints.setdefault(column, joint)
        return column

    def _column(self, element: dict[str, Any]) -> int:
        if "float_feature_index" in element:
            return self.floats[element["float_feature_index"]]["flat_feature_index"]
        return self.categories[element["cat_feature_index"]]["flat_feature_index"]

    def numbers(self, table: Any, columns: np.ndarray) -> np.ndarray:
        """A category is its hash, and a missing number lies below or above all others."""
        missing = {
            feature["flat_feature_index"]: np.inf
            if feature["nan_value_treatment"] == "AsTrue"
            else -np.inf
            for feature in self.floats
        }
        numeric = np.isin(columns, list(missing))
        found = np.empty((table.shape[0], len(columns)))
        floats = dense(table, columns[numeric], np.float32)
        fills = [missing[column] for column in columns[numeric]]
        found[:, numeric] = np.where(np.isnan(floats), fills, floats)
        for place in np.flatnonzero(~numeric):
            cells = getattr(table, "iloc", table)[:, columns[place]]
            names, codes = np.unique(np.asarray(cells).astype(str), return_inverse=True)
            if new := [name for name in names.tolist() if name not in self.hashes]:
                self.hashes |= _hashes(new)
            found[:, place] = np.array([self.hashes[name] for name in names.tolist()])[codes]
        return found


def _hashes(names: list[str]) -> dict[str, int]:
    """CatBoost tells the hashes of categories only when it exports a model together with them."""
    from catboost import Pool

    stored = _exported(_smallest_model(), Pool([[name] for name in names], cat_features=[0]))
    return {entry["value"]: entry["hash"] for entry in stored["features_info"]["cat_features_hash"]}


@cache
def _smallest_model() -> Any:
    from catboost import CatBoostRegressor

    model = CatBoostRegressor(iterations=1, silent=True, allow_writing_files=False, thread_count=1)
    return model.fit([["a"], ["b"]], [0, 1], cat_features=[0])


def _piece(element: dict[str, Any], numbers: np.ndarray) -> np.ndarray:
    """What one element adds to a combination's hash: a test's result, or a category's own hash."""
    if "border" in element:
        return (numbers > np.float32(element["border"])).astype(np.uint64)
    if "value" in element:
        return (numbers == element["value"] % 2**32).astype(np.uint64)
    return numbers.astype(np.uint32).astype(np.int32).astype(np.uint64)  # widened with its sign


def _counts(table: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """A table's keys, ascending, and each one's counts, with a last row of zeros for the unseen."""
    entries = np.array(table["hash_map"], object).reshape(-1, table["hash_stride"])
    keys = np.array([int(key) for key in entries[:, 0]], np.uint64)
    order = np.argsort(keys)[: np.count_nonzero(keys != _EMPTY)]
    counts = entries[order, 1:].astype(np.float32)
    return keys[order], np.pad(counts, ((0, 1), (0, 0)))


def _statistic(statistic: dict[str, Any], counts: np.ndarray, denominator: int) -> np.ndarray:
    """In float32, as CatBoost has it."""
    kind, level = statistic["ctr_type"], statistic["target_border_idx"]
    if kind == "Borders":
        part, whole = counts[:, level + 1 :].sum(1), counts.sum(1)
    elif kind == "Buckets":
        part, whole = counts[:, level], counts.sum(1)
    elif kind in ("Counter", "FeatureFreq"):
        part, whole = counts[:, 0], np.float32(denominator)
    else:  # the target's sum and count
        part, whole = counts.T
    share = (part + statistic["prior_numerator"]) / (whole + statistic["prior_denomerator"])
    return (share + statistic["shift"]) * statistic["scale"]


def _symmetric(stored: dict[str, Any], features: Features, scale: float) -> Tree:
    """Each level shares a split. The last split gives the highest bit of a leaf's number."""
    levels = [features.split(split) for split in reversed(stored["splits"] or [])]
    leaves = 2 ** len(levels)
    nodes = np.arange(2 * leaves - 1)
    level_of = np.log2(nodes + 1).astype(int)
    weights = np.array(stored["leaf_weights"] or np.zeros(leaves), float)
    values = scale * np.array(stored["leaf_values"], float).reshape(leaves, -1)
    return Tree(
        left=np.where(nodes < leaves - 1, 2 * nodes + 1, -1),
        right=2 * nodes + 2,
        column=np.array([split.column for split in levels] + [0])[level_of],
        threshold=np.array([split.threshold for split in levels] + [0.0])[level_of],
        missing_left=np.zeros(len(nodes), bool),
        cover=np.concatenate([weights.reshape(2**d, -1).sum(1) for d in range(len(levels) + 1)]),
        value=np.concatenate([np.zeros_like(values[1:]), values]),
        sets={
            node: split.left_codes
            for level, split in enumerate(levels)
            if split.left_codes is not None
            for node in range(2**level - 1, 2 ** (level + 1) - 1)
        },
    )


def _nested(root: dict[str, Any], features: Features, scale: float) -> Tree:
    """A tree that was grown by depth or by loss."""
    nodes, firsts = [root], []
    for node in nodes:  # grows as it goes, so children come after their parent
        firsts.append(len(nodes) if "split" in node else -1)
        if "split" in node:
            nodes += [node["left"], node["right"]]
    left = np.array(firsts)
    splits = [features.split(node["split"]) if "split" in node else Split(0) for node in nodes]
    cover = np.array([node.get("weight", 0) for node in nodes], float)
    for node in reversed(np.flatnonzero(left >= 0)):
        cover[node] = cover[left[node]] + cover[left[node] + 1]
    values = np.broadcast_arrays(*(np.atleast_1d(node.get("value", 0.0)) for node in nodes))
    return Tree(
        left=left,
        right=left + 1,
        column=np.array([split.column for split in splits]),
        threshold=np.array([split.threshold for split in splits], float),
        missing_left=np.zeros(len(nodes), bool),
        cover=cover,
        value=scale * np.array(values),
        sets={
            n: split.left_codes for n, split in enumerate(splits) if split.left_codes is not None
        },
    )
