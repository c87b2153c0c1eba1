"""Which of an estimator's answers is explained: its probabilities, its margin or its prediction."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.errors import UsageError, unknown

from . import boosters
from .fitted import final_step, unwrapped
from .scales import add_up
from .threads import on_threads

OUTPUTS = ("probability", "margin")
# A forest's probability can be 0. Its logarithm is taken at this floor, about -20.7.
FLOOR = 1e-9
_METHODS = {"predict_proba": "probability", "decision_function": "margin", "predict": "prediction"}


def estimator_of(model: Any) -> Any:
    """The estimator or booster that `model` is, or is a method of; otherwise None."""
    owner = getattr(model, "__self__", model)
    if isinstance(owner, nn.Module | type):
        return None
    return owner if any(hasattr(owner, name) for name in _METHODS) else None


def is_estimator(model: Any) -> bool:
    """Whether it is a scikit-learn-style estimator, a native booster, or a method of either."""
    return estimator_of(model) is not None


def default_method(estimator: Any) -> str:
    return next(name for name in _METHODS if hasattr(estimator, name))


@dataclass
class Predictor:
    """Calls `method` of `owner`, or else `owner` itself, on as many threads as torch uses.

    logarithm: whether the answer is probabilities, of which the margin is wanted.
    separate: whether those are of labels that do not exclude each other.
    """

    owner: Any
    method: str | None = None
    output: str = "prediction"
    about: str = "the function's value"
    classes: list[Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    logarithm: bool = False
    separate: bool = False
    _ready: tuple[int, Callable[..., Any]] | None = field(default=None, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ready": None}

    def __call__(self, given: Any) -> Any:
        threads = torch.get_num_threads()
        with warnings.catch_warnings(action="ignore"):
            if self.method is None:
                return self.owner(given)
            if self._ready is None or self._ready[0] != threads:
                self._ready = threads, getattr(on_threads(self.owner, threads), self.method)
            return self._ready[1](given, **self.options)

    def finished(self, answer: Tensor) -> Tensor:
        """The answer (rows, outputs) on the scale asked for, with an output for each class."""
        if answer.shape[1] == 1 and self.classes is not None and len(self.classes) == 2:
            is_margin = self.output == "margin" and not self.logarithm
            answer = torch.cat([-answer if is_margin else 1 - answer, answer], dim=1)
        if not self.logarithm:
            return answer
        logs = answer.clamp(min=FLOOR).log()
        if self.separate:
            return logs - (1 - answer).clamp(min=FLOOR).log()
        return logs - logs.flip(1) if logs.shape[1] == 2 else logs - logs.mean(1, keepdim=True)


def predictor_of(model: Any, output: str | None) -> Predictor:
    """For a margin, see also `own_margin`."""
    if output is not None and output not in OUTPUTS:
        raise unknown("output", str(output), OUTPUTS)
    owner = estimator_of(model)
    if owner is None:
        if output is not None:
            raise _inapplicable(output, "a function; have it return what is to be explained")
        return Predictor(model)
    if boosters.is_native(owner):
        return _native(owner, output)
    method = default_method(owner) if model is owner else model.__name__
    kind, classes = _METHODS.get(method, "prediction"), _classes(owner)
    if kind == "margin" and classes is None:
        kind = "prediction"  # an outlier detector's score
    final = final_step(owner)
    library = boosters.library_of(final)
    if kind == "probability" and library == "lightgbm" and callable(final.objective):
        kind = "margin"  # with an objective of the user's, predict_proba returns raw scores
    subject = type(final).__name__ + ("" if model is owner else f".{method}")
    if output is not None and kind == "prediction":
        raise _inapplicable(output, f"{subject}, which gives neither probabilities nor log-odds")
    if output == "probability" and kind == "margin":
        raise _inapplicable(output, f"{subject}, which gives no probabilities")
    if kind == "margin" and _scores_pairs(owner):
        raise UsageError(
            'with decision_function_shape="ovo" the model scores pairs of classes, not classes; '
            'set it to "ovr", which needs no new fit'
        )
    if kind == "prediction" and method != "predict_log_proba":
        classes = None
    if output != "margin" or kind == "margin":
        return Predictor(owner, method, kind, method, classes)
    if library:
        raw = boosters.RAW[library]
        return Predictor(unwrapped(owner), "predict", "margin", "the raw margin", classes, raw)
    return Predictor(owner, method, "margin", f"the log-odds of {method}", classes, logarithm=True)


def own_margin(predictor: Predictor, answer: Callable[[Predictor], Tensor]) -> Predictor:
    """The predictor of log-odds, completed by what the probabilities of sample rows show.

    The decision function replaces their logarithm if it is the same thing, since it stays exact
    where they round to 0 or 1. `answer` runs a predictor on those rows.
    """
    if not predictor.logarithm:
        return predictor
    probabilities = answer(replace(predictor, output="probability", logarithm=False))
    predictor = replace(predictor, separate=not add_up(probabilities))
    if not hasattr(predictor.owner, "decision_function"):
        return predictor
    method = "decision_function"
    direct = replace(predictor, method=method, about=method, logarithm=False)
    scores = answer(direct)
    implied = scores.sigmoid() if predictor.separate or scores.shape[1] == 2 else scores.softmax(1)
    same = implied.shape == probabilities.shape and implied.allclose(probabilities, 1e-4, 1e-6)
    return direct if same else predictor


def _native(booster: Any, output: str | None) -> Predictor:
    library, classes = boosters.library_of(booster), boosters.native_classes(booster)
    if classes is None:
        if output is not None:
            raise _inapplicable(output, "this booster, whose objective has no classes")
        return Predictor(booster, "predict", about="predict")
    if output == "margin":
        raw = boosters.RAW[str(library)]
        return Predictor(booster, "predict", "margin", "the raw margin", classes, raw)
    options = {"prediction_type": "Probability"} if library == "catboost" else {}
    return Predictor(booster, "predict", "probability", "the probabilities", classes, options)


def _classes(estimator: Any) -> list[Any] | None:
    classes = getattr(estimator, "classes_", None)
    if classes is None or len(classes) == 0 or np.ndim(classes[0]):
        return None
    return list(np.asarray(classes).tolist())


def _scores_pairs(model: Any) -> bool:
    model = final_step(model)
    if getattr(model, "decision_function_shape", None) == "ovo":
        return len(model.classes_) > 2
    if hasattr(model, "estimators_features_"):  # bagging averages its members' scores
        return _scores_pairs(model.estimators_[0])
    inner = getattr(model, "final_estimator_", getattr(model, "estimator_", None))
    return hasattr(inner, "classes_") and _scores_pairs(inner)


def _inapplicable(output: str, subject: str) -> UsageError:
    return UsageError(f"output {output!r} does not apply to {subject}")
