"""XGBoost, LightGBM and CatBoost, as estimators and as native boosters, behind one face.

None of the libraries is imported here but for a model of its own.
"""

import json
from typing import Any

import numpy as np

from bench.subjects.rows import Names

_LIBRARIES = ("xgboost", "lightgbm", "catboost")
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
    return next((home for home in homes if home in _LIBRARIES), None)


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


def _learner(booster: Any) -> dict[str, Any]:
    learner: dict[str, Any] = json.loads(booster.save_config())["learner"]
    return learner


class NativeXGBoost:
    """`predict` on rows, where the booster's own wants a DMatrix. Both use all the trees."""

    def __init__(self, booster: Any) -> None:
        learner = _learner(booster)
        self.booster = booster
        self.linear = learner["gradient_booster"]["name"] == "gblinear"
        self.objective = learner["objective"]["name"]

    def predict(self, rows: Any, output_margin: bool = False) -> Any:
        from scipy.special import expit, softmax

        # These two objectives answer with a label and with the margin.
        if self.objective == "multi:softmax" and not output_margin:
            return softmax(self.predict(rows, True), axis=1)
        if self.objective == "binary:logitraw" and not output_margin:
            return expit(self.predict(rows, True))
        if self.linear:
            import xgboost

            matrix = xgboost.DMatrix(rows, nthread=1)
            return self.booster.predict(
                matrix, output_margin=output_margin, validate_features=False
            )
        kind = "margin" if output_margin else "value"
        return self.booster.inplace_predict(rows, predict_type=kind)
