"""scikit-learn's trees, forests and boosting."""

from dataclasses import replace
from typing import Any

import numpy as np

from bench.errors import Skip
from bench.subjects.models import sklearn_names

from .. import links
from ..forest import Forest, Tree, bits, dense

_LISTED, _HASHED = 1, 2  # kinds of split on categories


def read_average(model: Any) -> Forest:
    """One tree, a forest, or bagged trees."""
    members = getattr(model, "estimators_", [model])
    classes = getattr(model, "classes_", None)
    if classes is not None and getattr(model, "n_outputs_", 1) > 1:
        raise Skip("needs one set of classes, and this model predicts several")
    trees = []
    for index, member in enumerate(members):
        stored = _stored(member, model).value
        if classes is None:
            value = stored[:, :, 0]
        else:
            # In a bag, a tree knows only the classes that its sample held, by their numbers.
            seen = slice(None) if member is model else member.classes_.astype(int)
            value = np.zeros((len(stored), len(classes)))
            value[:, seen] = stored[:, 0] / stored[:, 0].sum(1, keepdims=True)
        tree = _tree(member.tree_, value / len(members))
        if hasattr(model, "estimators_features_"):
            columns = model.estimators_features_[index]
            tree = replace(tree, column=columns[tree.column.clip(0)])
        trees.append(tree)

    def numbers(table: Any, columns: np.ndarray) -> np.ndarray:
        if getattr(model, "is_categorical_", None) is not None:
            table = sklearn_names.with_category_codes(model, table)
        return _rounded(table, columns)

    return Forest(trees, np.zeros(trees[0].value.shape[1]), links.IDENTITY, numbers)


def read_adaboost(model: Any) -> Forest:
    """Each tree gives its weight to one class, and takes it evenly from the others."""
    classes, trees = len(model.classes_), []
    weights = model.estimator_weights_ / model.estimator_weights_.sum()
    for member, weight in zip(model.estimators_, weights, strict=False):  # it may stop early
        chosen = _stored(member, model).value[:, 0].argmax(1)
        votes = np.where(chosen[:, None] == np.arange(classes), 1, -1 / (classes - 1))
        if classes == 2:
            votes = votes[:, 1:] - votes[:, :1]
        trees.append(_tree(member.tree_, weight * votes / (classes - 1)))
    link = _boosting_link(model)
    return Forest(trees, np.zeros(trees[0].value.shape[1]), link, _rounded)


def read_boosting(model: Any) -> Forest:
    if model.init_ != "zero" and not type(model.init_).__name__.startswith("Dummy"):
        raise Skip(f"needs trees alone, and this model starts from a {type(model.init_).__name__}")
    to_log_odds = 2 if model.loss == "exponential" else 1
    trees = [
        _tree(member.tree_, to_log_odds * model.learning_rate * member.tree_.value[:, 0], margin)
        for stage in model.estimators_
        for margin, member in enumerate(stage)
    ]
    intercept = sklearn_names.boosting_start(model)
    return Forest(trees, to_log_odds * intercept, _boosting_link(model), _rounded)


def read_histogram_boosting(model: Any) -> Forest:
    trees = [
        _histogram_tree(predictor, margin)
        for stage in sklearn_names.histogram_stages(model)
        for margin, predictor in enumerate(stage)
    ]
    origins = None
    if model.is_categorical_ is not None:  # its encoder moves the categories to the front
        origins = np.argsort(~model.is_categorical_, stable=True).tolist()
    encoder = sklearn_names.category_encoder(model)

    def numbers(table: Any, columns: np.ndarray) -> np.ndarray:
        return dense(table if encoder is None else encoder.transform(table), columns)

    intercept = sklearn_names.histogram_start(model)
    return Forest(trees, intercept, _boosting_link(model), numbers, origins)


def _stored(member: Any, model: Any) -> Any:
    if not hasattr(member, "tree_"):
        raise Skip(f"needs trees, and this {type(model).__name__} holds {type(member).__name__}")
    return member.tree_


def _tree(stored: Any, value: np.ndarray, margin: int = 0) -> Tree:
    return Tree(
        left=stored.children_left,
        right=stored.children_right,
        column=stored.feature,
        threshold=stored.threshold,
        missing_left=stored.missing_go_to_left,
        cover=stored.weighted_n_node_samples,
        value=value,
        margin=margin,
        sets=_category_sets(stored),
    )


def _category_sets(stored: Any) -> dict[int, np.ndarray]:
    """From scikit-learn 1.10 on, a split may list categories, or send them by a seeded hash."""
    nodes = stored.__getstate__()["nodes"]
    if "split_kind" not in nodes.dtype.names:
        return {}
    kinds, words = nodes["split_kind"], nodes["left_cat_bitset"]
    counts = stored.__reduce__()[1][-1]  # of each column's categories
    sets = {node: words[node] for node in np.flatnonzero(kinds == _LISTED).tolist()}
    for node in np.flatnonzero(kinds == _HASHED).tolist():
        codes = np.arange(counts[nodes["feature"][node]], dtype=np.uint32)
        sets[node] = bits(codes[_lowbias32(words[node, 0] ^ codes) % 2 == 1])
    return sets


def _lowbias32(keys: np.ndarray) -> np.ndarray:
    """Chris Wellons' hash of that name."""
    keys = (keys ^ keys >> 16) * np.uint32(0x7FEB352D)
    keys = (keys ^ keys >> 15) * np.uint32(0x846CA68B)
    return keys ^ keys >> 16


def _histogram_tree(predictor: Any, margin: int) -> Tree:
    nodes = predictor.nodes
    leaf = nodes["is_leaf"] > 0
    on_categories = np.flatnonzero(~leaf & (nodes["is_categorical"] > 0)).tolist()
    return Tree(
        left=np.where(leaf, -1, nodes["left"].astype(int)),
        right=nodes["right"],
        column=nodes["feature_idx"],
        threshold=nodes["num_threshold"],
        missing_left=nodes["missing_go_to_left"],
        cover=nodes["count"],
        value=nodes["value"][:, None],
        margin=margin,
        sets={n: predictor.raw_left_cat_bitsets[nodes["bitset_idx"][n]] for n in on_categories},
    )


def _boosting_link(model: Any) -> links.Link:
    if not hasattr(model, "classes_"):
        return links.EXPONENTIAL if model.loss in ("poisson", "gamma") else links.IDENTITY
    return links.SOFTMAX if len(model.classes_) > 2 else links.SIGMOID


def _rounded(table: Any, columns: np.ndarray) -> np.ndarray:
    return dense(table, columns, np.float32)
