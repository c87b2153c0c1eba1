"""XGBoost, from the JSON form of its model."""

from itertools import pairwise
from typing import Any

import numpy as np
from pydantic_core import from_json
from scipy import sparse, special

from bench.errors import Skip

from .. import links
from ..forest import Forest, Tree, bits, category_columns, coded, dense

_LOGISTIC = ("binary:logistic", "reg:logistic")
_EXPONENTIAL = ("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft")


def read(model: Any) -> Forest:
    wrapped = hasattr(model, "get_booster")
    booster = model.get_booster() if wrapped else model
    learner = from_json(booster.save_raw("json"))["learner"]
    boosting = learner["gradient_booster"]
    if boosting["name"] == "gblinear":
        raise Skip("needs trees, and this XGBoost model is linear")
    stored = boosting.get("gbtree", boosting)["model"]
    count = len(stored["trees"])
    weights = boosting.get("weight_drop") or stored.get("weight_drop") or [1.0] * count
    # After early stopping, the estimator predicts without the rounds that followed the best one.
    if wrapped and (best := learner["attributes"].get("best_iteration")) is not None:
        count = stored["iteration_indptr"][int(best) + 1]
    trees = [_tree(stored["trees"][i], stored["tree_info"][i], weights[i]) for i in range(count)]
    missing = np.float32(model.missing if wrapped and model.missing is not None else np.nan)
    encodings = stored.get("cats", {}).get("enc", [])

    def numbers(table: Any, columns: np.ndarray) -> np.ndarray:
        if sparse.issparse(table):
            entries = table.tocsr()[:, columns].tocoo()
            found = np.full(entries.shape, np.nan, np.float32)  # what is not stored is missing
            found[entries.row, entries.col] = entries.data
        else:
            found = dense(_recoded(table, encodings), columns, np.float32)
        return np.where(found == missing, np.nan, found)

    return Forest(trees, *_intercept_and_link(learner), numbers)


def _tree(stored: dict[str, Any], margin: int, weight: float) -> Tree:
    left, right = np.array(stored["left_children"]), np.array(stored["right_children"])
    conditions = np.array(stored["split_conditions"], np.float32).astype(np.float64)
    missing_left = np.array(stored["default_left"], bool)
    width = int(stored["tree_param"]["size_leaf_vector"])
    if width <= 1:
        value = conditions[:, None]
    elif "leaf_weights" in stored:  # a leaf's right child is then its row among them
        value = np.array(stored["leaf_weights"]).reshape(-1, width)[np.where(left < 0, right, 0)]
    else:
        value = np.array(stored["base_weights"]).reshape(-1, width)

    sets = {}
    keys = "categories_nodes", "categories_segments", "categories_sizes"
    for node, start, size in zip(*(stored[key] for key in keys), strict=True):
        if left[node] >= 0:
            # XGBoost sends the listed categories right, so the branches change places.
            sets[node] = bits(stored["categories"][start : start + size])
            left[node], right[node] = right[node], left[node]
            missing_left[node] = not missing_left[node]
    column = np.array(stored["split_indices"])
    threshold = np.nextafter(conditions, -np.inf)  # its test is <, and ours is ≤
    cover = np.array(stored.get("sum_hessian") or np.zeros(len(left)))
    return Tree(left, right, column, threshold, missing_left, cover, weight * value, margin, sets)


def _intercept_and_link(learner: dict[str, Any]) -> tuple[np.ndarray, links.Link]:
    settings, objective = learner["learner_model_param"], learner["objective"]["name"]
    margins = max(int(settings["num_class"]), int(settings.get("num_target", 1)))
    score = np.array(from_json(settings["base_score"]), np.float32).astype(np.float64)
    score = np.broadcast_to(score, margins)
    if objective in _LOGISTIC:
        return special.logit(score), links.SIGMOID
    if objective in _EXPONENTIAL:
        return np.log(score), links.EXPONENTIAL
    if objective == "binary:logitraw":
        return score, links.SIGMOID
    return score, links.SOFTMAX if objective.startswith("multi:") else links.IDENTITY


def _recoded(table: Any, encodings: list[dict[str, Any]]) -> Any:
    """Categories as their codes in training, where the model recorded them (XGBoost 3.1 on)."""
    categories = {}
    for column in category_columns(table):
        own = list(table.dtypes.iloc[column].categories)
        known = _names(encodings[column]) if encodings else []
        # XGBoost cuts names that are not ASCII at the wrong bytes. It then predicts only on
        # categories that are listed as in training, whose codes are right as they are.
        categories[column] = known if set(own) <= set(known) else own
    return coded(table, categories) if categories else table


def _names(encoding: dict[str, Any]) -> list[Any]:
    if "offsets" not in encoding:
        return encoding["values"]
    text = bytes(byte % 256 for byte in encoding["values"])
    return [
        text[start:end].decode(errors="replace") for start, end in pairwise(encoding["offsets"])
    ]
