"""Reading fitted models into a `Forest`. No library is imported that the model did not bring."""

from collections.abc import Callable
from typing import Any

from ..forest import Forest
from . import catboost, lightgbm, scikit, xgboost

_READERS: dict[tuple[str, str], Callable[[Any], Forest]] = {
    ("xgboost", "Booster"): xgboost.read,
    ("xgboost", "XGBModel"): xgboost.read,
    ("lightgbm", "Booster"): lightgbm.read,
    ("lightgbm", "LGBMModel"): lightgbm.read,
    ("catboost", "CatBoost"): catboost.read,
    ("sklearn", "BaseDecisionTree"): scikit.read_average,
    ("sklearn", "ForestClassifier"): scikit.read_average,
    ("sklearn", "ForestRegressor"): scikit.read_average,
    ("sklearn", "BaggingClassifier"): scikit.read_average,
    ("sklearn", "BaggingRegressor"): scikit.read_average,
    ("sklearn", "AdaBoostClassifier"): scikit.read_adaboost,
    ("sklearn", "BaseGradientBoosting"): scikit.read_boosting,
    ("sklearn", "BaseHistGradientBoosting"): scikit.read_histogram_boosting,
}


def reader_for(estimator: Any) -> Callable[[Any], Forest] | None:
    for kind in type(estimator).__mro__:
        library = kind.__module__.partition(".")[0]
        if reader := _READERS.get((library, kind.__name__)):
            return reader
    return None
