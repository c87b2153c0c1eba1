"""Estimators and boosters from the files that their libraries save."""

import importlib
import json
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from bench.errors import UsageError, describe

from . import onnx
from .estimators import is_estimator

_PICKLES = (".joblib", ".pkl")
SUFFIXES = (*_PICKLES, ".json", ".ubj", ".txt", ".cbm", ".onnx")
# A key that only this library's JSON has. Either may come after the trees.
_JSON_KEYS = {"xgboost": "learner", "catboost": "features_info"}


def load(path: Path) -> Any:
    """The model in a file with one of the SUFFIXES. A pickle will be run, so must be trusted."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    if suffix in _PICKLES:
        return _unpickled(path)
    if suffix == ".onnx":
        return onnx.load(path)
    library = _library_of(path, suffix)
    try:
        module = importlib.import_module(library)
    except ImportError as error:
        raise UsageError(f"{path} needs {library}: pip install {library} ({error})") from error
    try:
        with warnings.catch_warnings(action="ignore"):
            if library == "lightgbm":
                return module.Booster(model_str=path.read_text(encoding="utf-8"))
            return _xgboost(module, path) if library == "xgboost" else _catboost(module, path)
    except Exception as error:
        cause = describe(error).partition(" Stack trace:")[0]
        raise UsageError(f"{library} cannot load {path}: {cause}") from error


def _unpickled(path: Path) -> Any:
    import joblib
    from sklearn.exceptions import InconsistentVersionWarning

    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("always", InconsistentVersionWarning)
            model = joblib.load(path)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{path} needs the module {error.name}; install it, or if it is your own, put it on "
            "PYTHONPATH"
        ) from error
    except Exception as error:
        if isinstance(error, AttributeError) and "__main__" in str(error):
            raise UsageError(
                f"{path} needs code from the script that saved it ({error}); load it in a file "
                "that defines that code, and give FILE.py:NAME"
            ) from error
        raise UsageError(
            f"cannot load {path}, as saved by joblib.dump or pickle.dump: {describe(error)}"
        ) from error
    if not callable(model) and not is_estimator(model):
        raise UsageError(
            f"{path} holds a {type(model).__name__}, not a model; save the model alone"
        )
    return model


def _library_of(path: Path, suffix: str) -> str:
    """Told from the content, as LightGBM ends the process on some files that are not its own."""
    content = path.read_bytes()
    if suffix == ".json":
        try:
            saved = json.loads(content)
        except ValueError as error:
            raise UsageError(f"{path} is not JSON: {error}") from None
        for library, key in _JSON_KEYS.items():
            if isinstance(saved, dict) and key in saved:
                return library
        raise UsageError(f"{path} is not a model that XGBoost's or CatBoost's save_model wrote")
    if suffix == ".txt":
        if not content.startswith(b"tree") or b"end of trees" not in content:
            raise UsageError(f"{path} is not a whole model that LightGBM's save_model wrote")
        return "lightgbm"
    if suffix == ".ubj" and not content.startswith(b"{"):
        raise UsageError(f"{path} is not a model that XGBoost's save_model wrote")
    return "xgboost" if suffix == ".ubj" else "catboost"


def _xgboost(xgboost: ModuleType, path: Path) -> Any:
    """An estimator if one saved the file: that stops at its best iteration, and a booster not."""
    content = bytearray(path.read_bytes())
    booster = xgboost.Booster(model_file=content)
    if (about := booster.attr("scikit_learn")) is None:
        return booster
    kinds = {"classifier": xgboost.XGBClassifier, "regressor": xgboost.XGBRegressor}
    estimator = kinds.get(json.loads(about).get("_estimator_type"), xgboost.XGBRanker)()
    estimator.load_model(content)
    return estimator


def _catboost(catboost: ModuleType, path: Path) -> Any:
    form = path.suffix.lower().removeprefix(".")
    model = catboost.CatBoost().load_model(str(path), format=form)
    kind = catboost.CatBoostClassifier if len(model.classes_) else catboost.CatBoostRegressor
    return kind().load_model(str(path), format=form)
