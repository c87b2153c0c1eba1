"""XGBoost, LightGBM and CatBoost, as estimators and as native boosters, behind one face.

None of the libraries is imported here but for a model of its own.
"""

import copy
import json
from functools import partial, update_wrapper
from types import SimpleNamespace
from typing import Any

import numpy as np

from bench.subjects.rows import Names

LIBRARIES = ("xgboost", "lightgbm", "catboost")
# What makes each library's `predict` give the raw margin.
RAW: dict[str, dict[str, Any]] = {
    "xgboost": {"output_margin": True},
    "lightgbm": {"raw_score": True},
    "catboost": {"prediction_type": "RawFormulaVal"},
}


def library_of(model: Any) -> str | None:
    """The booster library that the model's class comes from, or derives from."""
    if not hasattr(type(model), "predict"):
        return None
    homes = (kind.__module__.partition(".")[0] for kind in type(model).__mro__)
    return next((home for home in homes if home in LIBRARIES), None)


def is_native(model: Any) -> bool:
    """Whether it is a library's own booster, without scikit-learn's interface."""
    if library_of(model) == "catboost":
        return type(model).__name__ == "CatBoost"
    return library_of(model) is not None and not hasattr(model, "get_params")


def is_fitted(model: Any) -> bool:
    if library_of(model) == "catboost":
        return bool(model.is_fitted())
    return is_native(model) or bool(model.__sklearn_is_fitted__())


def booster_of(model: Any) -> Any:
    if is_native(model) or library_of(model) == "catboost":
        return model
    return model.get_booster() if library_of(model) == "xgboost" else model.booster_


def columns_of(model: Any) -> tuple[Names | None, int]:
    """The names that it was fitted on, and how many columns."""
    booster = booster_of(model)
    if library_of(model) == "xgboost":
        names = booster.feature_names
        return None if names is None else tuple(names), booster.num_features()
    if library_of(model) == "catboost":
        return tuple(booster.feature_names_), len(booster.feature_names_)
    names = tuple(booster.feature_name())
    made_up = all(name == f"Column_{place}" for place, name in enumerate(names))
    return None if made_up else names, len(names)


def native_classes(booster: Any) -> list[Any] | None:
    """A native booster's classes. XGBoost and LightGBM know them only by number."""
    if library_of(booster) == "catboost":
        return np.asarray(booster.classes_).tolist() or None
    if library_of(booster) == "lightgbm":
        about = booster.dump_model(num_iteration=1)
        objective = about.get("objective", "")
        count = 2 if objective.startswith("binary") else about["num_class"]
        return list(range(count)) if objective.startswith(("binary", "multiclass")) else None
    learner = _learner(booster)
    objective, sizes = learner["objective"]["name"], learner["learner_model_param"]
    if objective.startswith("binary:logi") and int(sizes["num_target"]) == 1:
        return [0, 1]
    return list(range(int(sizes["num_class"]))) if objective.startswith("multi:") else None


def has_no_probabilities(model: Any) -> bool:
    """Whether its `predict_proba` returns raw scores."""
    if library_of(model) == "lightgbm":
        return callable(model.objective)
    return library_of(model) == "xgboost" and model.objective == "binary:logitraw"


def margin_factor(model: Any) -> float:
    """LightGBM's raw score leaves out its `sigmoid`, and a forest's division by its rounds."""
    if library_of(model) != "lightgbm":
        return 1.0
    booster = booster_of(model)
    about = booster.dump_model(num_iteration=1)
    rounds = booster.best_iteration if booster.best_iteration > 0 else booster.current_iteration()
    sigmoid = float(about.get("objective", "").partition("sigmoid:")[2] or 1)
    return sigmoid / (rounds if about["average_output"] else 1)


def on_threads(model: Any, threads: int) -> Any:
    """A stand-in that predicts on so many threads. The user's own is left as it is."""
    library, native = library_of(model), is_native(model)
    if library == "xgboost":
        private = copy.deepcopy(model)
        booster_of(private).set_param({"nthread": threads, "n_jobs": threads})
        if native:
            return _NativeXGBoost(private, in_place=True)
        private.n_jobs = threads
        return private
    # These two take their threads with each call, and a pipeline passes none.
    option = {"num_threads" if library == "lightgbm" else "thread_count": threads}
    if native:
        return SimpleNamespace(predict=partial(model.predict, **option))
    private = copy.copy(model)
    for name in ("predict", "predict_proba", "predict_log_proba", "decision_function"):
        if hasattr(model, name):
            method = getattr(model, name)
            setattr(private, name, update_wrapper(partial(method, **option), method))
    return private


def taking_rows(model: Any) -> Any:
    """The model itself, unless it is XGBoost's own booster, which takes a DMatrix."""
    is_booster = library_of(model) == "xgboost" and is_native(model)
    return _NativeXGBoost(model, in_place=False) if is_booster else model


def _learner(booster: Any) -> dict[str, Any]:
    learner: dict[str, Any] = json.loads(booster.save_config())["learner"]
    return learner


class _NativeXGBoost:
    """`predict` on rows, with all the trees. `in_place` is quicker than through a DMatrix."""

    def __init__(self, booster: Any, *, in_place: bool) -> None:
        learner = _learner(booster)
        self.booster = booster
        self.in_place = in_place and learner["gradient_booster"]["name"] != "gblinear"
        self.objective = learner["objective"]["name"]

    def predict(self, rows: Any, output_margin: bool = False) -> Any:
        import xgboost
        from scipy.special import expit, softmax

        # These two objectives answer with a label and with the margin.
        if self.objective == "multi:softmax" and not output_margin:
            return softmax(self.predict(rows, True), axis=1)
        if self.objective == "binary:logitraw" and not output_margin:
            return expit(self.predict(rows, True))
        if self.in_place:
            kind = "margin" if output_margin else "value"
            return self.booster.inplace_predict(rows, predict_type=kind)
        matrix = xgboost.DMatrix(rows, nthread=1, enable_categorical=True)
        return self.booster.predict(matrix, output_margin=output_margin, validate_features=False)
