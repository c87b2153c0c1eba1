"""Which of an estimator's answers is explained: its probabilities, margin, labels or prediction."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from bench.errors import UsageError

from . import boosters, onnx, statsmodels
from .fitted import final_step, is_a, unwrapped
from .wrappers import as_outputs

FLOOR = 1e-9  # stands for a probability of exactly 0, such as a forest's, in a logarithm
_BOOSTED = ("BaseGradientBoosting", "BaseHistGradientBoosting")
_METHODS = {"predict_proba": "probability", "decision_function": "margin", "predict": "prediction"}
_IN_WORDS = {
    "predict": "the prediction",
    "predict_proba": "the probability",
    "predict_log_proba": "the log-probability",
    "decision_function": "the decision function",
}


def wrapped(model: Any) -> Any:
    """An onnxruntime session as an estimator or a function; any other model as it is."""
    return onnx.of_session(model) if is_a(model, "InferenceSession", of="onnxruntime") else model


def estimator_of(model: Any) -> Any:
    """The estimator or booster that `model` is, or is a method of; otherwise None."""
    owner = getattr(model, "__self__", model)
    if isinstance(owner, nn.Module | type):
        return None
    if statsmodels.is_results(owner):
        return statsmodels.Regression(owner)
    return owner if any(hasattr(owner, name) for name in _METHODS) else None


def is_estimator(model: Any) -> bool:
    """Whether it is a scikit-learn-style estimator, a native booster, or a method of either."""
    return estimator_of(model) is not None


def is_bare_trees(model: Any) -> bool:
    """Whether it is a tree model without a pipeline, and so with no code that the user chose."""
    owner = estimator_of(model)
    is_ours = type(owner).__module__.startswith(("sklearn.", *boosters.LIBRARIES))
    is_trees = boosters.library_of(owner) or is_a(
        owner, "BaseDecisionTree", "BaseForest", *_BOOSTED
    )
    return is_ours and bool(is_trees)


def default_method(estimator: Any) -> str:
    return next(name for name in _METHODS if hasattr(estimator, name))


@dataclass
class Predictor:
    """Calls `method` of `owner`, or else `owner` itself, on as many threads as torch uses.

    output: what is explained: "probability", "margin", "label" or "prediction".
    default: which output is explained without a target, as `Outputs` has it.
    source: what the method gives, if a margin has to be made of that.
    factor: turns the method's scores into logits.
    separate: whether the classes do not exclude each other, so that each has its own log-odds.
    asked: whether the user chose the output.
    """

    owner: Any
    method: str | None = None
    output: str = "prediction"
    about: str = "the function's value"
    classes: list[Any] | None = None
    default: Literal["largest", "second", "none"] = "largest"
    options: dict[str, Any] = field(default_factory=dict)
    source: Literal["probabilities", "log-probabilities", "logits", "means"] | None = None
    factor: float = 1.0
    separate: bool = False
    asked: bool = False
    # The threads, the owner, and its copy for those threads. `replace` hands them on.
    _ready: tuple[int, Any, Any] | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ready": None}

    def __call__(self, given: Any) -> Any:
        """The method's answer, for `finished`."""
        threads, ready = torch.get_num_threads(), self._ready
        if ready is None or ready[0] != threads or ready[1] is not self.owner:
            self._ready = ready = threads, self.owner, _on_threads(self.owner, threads)
        return self._answer(ready[2], given)

    def own(self, given: Any) -> Tensor:
        """(rows, outputs) as explained, from the untouched model, called as its library does."""
        count = given.shape[0] if hasattr(given, "shape") else len(given)
        answer = self._answer(boosters.taking_rows(self.owner), given)
        return self.finished(as_outputs(answer, torch.empty(count, dtype=torch.float64)))

    def _answer(self, model: Any, given: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):
            answer = (getattr(model, self.method) if self.method else model)(given, **self.options)
        return _one_hot(answer, self.classes) if self.output == "label" and self.classes else answer

    def finished(self, answer: Tensor) -> Tensor:
        """The answer (rows, outputs) on the scale asked for, with an output for each class."""
        if self.factor != 1:
            answer = self.factor * answer
        if answer.shape[1] == 1 and len(self.classes or ()) == 2:
            if self.output == "margin" and self.source != "probabilities":
                return torch.cat([-answer, answer], dim=1)
            answer = torch.cat([1 - answer, answer], dim=1)
        if self.source is None:
            return answer
        if self.source == "means":
            return answer.log()
        if self.source == "probabilities":
            answer = _log(answer) - _log(1 - answer) if self.separate else _log(answer)
        elif self.source == "log-probabilities":
            answer = answer.masked_fill(answer.isneginf(), np.log(FLOOR))
        if self.separate:
            return answer
        return answer - (answer.flip(1) if answer.shape[1] == 2 else answer.mean(1, keepdim=True))


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.masked_fill(probabilities <= 0, FLOOR).log()


def _one_hot(answer: Any, classes: list[Any]) -> np.ndarray:
    labels = np.asarray(answer)
    if labels.ndim == 2 and labels.shape[1] > 1:  # several labels to a row, each 0 or 1 already
        return labels
    found = labels.reshape(-1, 1) == np.array(classes)
    if not found.any(1).all():
        raise UsageError(
            f"the model predicts {labels.ravel()[~found.any(1)][0]}, which is not one of its "
            "classes; wrap it in a function that returns what is to be explained"
        )
    return found.astype(np.float64)


def predictor_of(model: Any, output: str | None) -> Predictor:
    """What the model tells of itself. `own_margin` completes it from real rows."""
    owner = estimator_of(model)
    if owner is None:
        if output is not None:
            raise _inapplicable(output, "a function; have it return what is to be explained")
        return Predictor(model)
    found, final = replace(_chosen(model, owner), asked=output is not None), final_step(owner)
    if found.output == "margin" and _scores_pairs(owner):
        raise UsageError(
            'with decision_function_shape="ovo" the model scores pairs of classes, not classes; '
            'set it to "ovr", which needs no new fit'
        )
    if output in (None, found.output):
        return found
    subject = f"{type(final).__name__}.{found.method}"
    if output == "probability":
        raise _inapplicable(output, f"{subject}, which gives no probabilities")
    if output == "prediction":
        raise _inapplicable(output, f"{subject}; it is for regressors")
    found_margin = replace(found, output="margin", about="the margin, on its link's scale")
    if isinstance(owner, statsmodels.Regression) and owner.has_link:
        return replace(found_margin, method="linear_predictor")
    if found.output == "probability" and getattr(final, "objective", None) == "binary:hinge":
        return _raw(found_margin)  # its probabilities are only 0 and 1
    if found.output == "probability":
        return replace(found_margin, source="probabilities")
    if found.output == "prediction" and found.method == "predict":
        if boosters.library_of(final):
            return _raw(found_margin)
        if link := _link(final):
            return replace(found_margin, source="means" if link == "log" else None)
    raise _inapplicable(output, f"{subject}, which gives neither log-odds nor a link's scale")


def _chosen(model: Any, owner: Any) -> Predictor:
    """What is explained unless an output is asked for."""
    final, options = final_step(owner), {}
    if boosters.is_native(owner):
        method, classes = "predict", boosters.native_classes(owner)
        output = "probability" if classes else "prediction"
        about = f"the {output}"
        if classes and boosters.library_of(owner) == "catboost":
            options = {"prediction_type": "Probability"}
    else:
        bound = getattr(model, "__self__", None) is owner
        method = model.__name__ if bound else default_method(owner)
        about = _IN_WORDS.get(method, method)
        output, classes = _METHODS.get(method, "prediction"), _classes(owner)
        if method == "predict" and _has_several_labels(owner):
            raise UsageError(
                "the model predicts several sets of classes; wrap it in a function that returns "
                "the probabilities of one"
            )
        if method == "predict" and (classes := classes or _clusters(final)):
            output, about = "label", "whether it is predicted"
        elif output == "margin" and classes is None:
            output = "prediction"  # an outlier detector's score
        elif output == "prediction" and method != "predict_log_proba":
            classes = None
    found = Predictor(owner, method, output, about, classes, options=options)
    if classes is None and output == "prediction":
        found.default = "none"
    elif len(classes or ()) == 2:
        found.default = "second"
    if method == "predict_proba" and boosters.has_no_probabilities(final):
        return _raw(replace(found, output="margin"))
    return found


def _raw(predictor: Predictor) -> Predictor:
    """The sum of a booster's trees."""
    final = final_step(predictor.owner)
    return replace(
        predictor,
        owner=_without_searches(predictor.owner),
        method="predict",
        about="the raw margin",
        options=boosters.RAW[str(boosters.library_of(final))],
        factor=boosters.margin_factor(final),
    )


def _without_searches(model: Any) -> Any:
    """A pipeline passes options on to its last step's `predict`, and a search does not."""
    model = unwrapped(model)
    if is_a(model, "Pipeline"):
        model, (name, last) = copy.copy(model), model.steps[-1]
        model.steps = [*model.steps[:-1], (name, _without_searches(last))]
    return model


def own_margin(predictor: Predictor, answer: Callable[[Predictor], Tensor]) -> Predictor:
    """The predictor, completed by what real rows show. `answer` runs a predictor on those rows.

    Probabilities round to 0 and 1, so a margin comes from any scores that are seen to imply them.
    """
    from_probabilities = predictor.source == "probabilities"
    if predictor.classes is None and not from_probabilities:
        return predictor
    plain = replace(predictor, output="probability", source=None)
    shown = answer(plain if from_probabilities else predictor)
    if len(predictor.classes or ()) != shown.shape[1]:
        predictor = replace(predictor, classes=None, default="largest")
    if predictor.method == "predict_proba" and shown.min() < -1e-3:
        if predictor.asked and not from_probabilities:
            raise _inapplicable("probability", "this model, whose scores can be negative")
        return replace(predictor, output="margin", about="the scores", source=None)
    if not from_probabilities:
        return predictor
    separate = not bool(((shown.sum(1) - 1).abs() < 1e-3).all())
    for exact in _exact_margins(predictor, separate):
        with suppress(Exception):  # a pipeline may not pass a booster's option on
            if _implies(exact, answer(exact), shown):
                break
    else:
        exact = replace(predictor, separate=separate)
    has_odds = exact.separate or shown.shape[1] == 2
    return replace(exact, about="the log-odds" if has_odds else "the centred logit")


def boosted_margin(
    model: Any, predictor: Predictor, answer: Callable[[Predictor], Tensor]
) -> Predictor:
    """The default for boosted trees: their margin, which is what their trees add up to.

    Any other model keeps its `predictor`, and so does a bound method, which is the user's choice.
    """
    final = final_step(owner) if (owner := estimator_of(model)) is not None else None
    is_boosted = boosters.library_of(final) or is_a(final, *_BOOSTED)
    if not is_boosted or hasattr(model, "__self__") or predictor.output == "margin":
        return predictor
    try:
        margin = replace(predictor_of(model, "margin"), asked=False, _ready=predictor._ready)
        margin = own_margin(margin, answer)
        is_same = answer(margin).equal(answer(predictor))
    except Exception:  # it has no link, or a pipeline does not pass the booster's option on
        return predictor
    return predictor if is_same else margin


def _exact_margins(predictor: Predictor, separate: bool) -> Iterator[Predictor]:
    """What may give the same margin as the probabilities do, without their rounding."""
    owner, final = predictor.owner, final_step(predictor.owner)
    logits = replace(predictor, source="logits")
    if boosters.library_of(final):
        yield _raw(logits)
        yield _raw(replace(logits, separate=True))
    elif hasattr(owner, "decision_function"):
        factor = 2 if getattr(final, "loss", None) == "exponential" else 1
        logits = replace(logits, method="decision_function", factor=factor)
        yield logits
        yield replace(logits, separate=True)
    if hasattr(owner, "predict_log_proba") and not separate:
        yield replace(predictor, method="predict_log_proba", source="log-probabilities")


def _implies(predictor: Predictor, margins: Tensor, probabilities: Tensor) -> bool:
    two = margins.shape[1] == 2
    implied = margins.sigmoid() if predictor.separate or two else margins.softmax(1)
    # A decision function may only look like logits where the model is sure, so small probabilities
    # are compared too. The first of two is 1 less the second, and onnxruntime's are rough.
    slack = torch.tensor(1e-6)
    if predictor.method == "decision_function" and not isinstance(predictor.owner, onnx.OnnxModel):
        slack = torch.tensor([1e-6, 1e-30] if two else [1e-30])
    allowed = slack + 1e-4 * probabilities
    return implied.shape == allowed.shape and bool(
        ((implied - probabilities).abs() <= allowed).all()
    )


def _classes(estimator: Any) -> list[Any] | None:
    classes = getattr(estimator, "classes_", None)
    if classes is None or len(classes) == 0 or np.ndim(classes[0]):
        return None
    return list(np.asarray(classes).tolist())


def _has_several_labels(estimator: Any) -> bool:
    """Whether each of its outputs has classes of its own, other than 0 and 1."""
    classes = getattr(estimator, "classes_", None)
    return isinstance(classes, list) and any(np.ndim(own) and {*own} - {0, 1} for own in classes)


def _clusters(model: Any) -> list[Any] | None:
    centres = model.means_ if is_a(model, "BaseMixture") and hasattr(model, "means_") else None
    if (centres := getattr(model, "cluster_centers_", centres)) is not None:
        return list(range(len(centres)))
    labels = getattr(model, "subcluster_labels_", getattr(model, "labels_", None))
    return None if labels is None else np.unique(labels).tolist()


def _link(model: Any) -> str | None:
    """Of scikit-learn's regressors that have one: "log" or "identity"."""
    if is_a(model, "TweedieRegressor"):
        by_power = "log" if model.power > 0 else "identity"
        return by_power if model.link == "auto" else str(model.link)
    is_glm = is_a(model, "PoissonRegressor", "GammaRegressor")
    return "log" if is_glm or getattr(model, "loss", None) in ("poisson", "gamma") else None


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


def _on_threads(model: Any, threads: int) -> Any:
    """`model` on so many threads, with copies of only those parts that have to change."""
    if type(model) in (list, tuple):
        parts = [_on_threads(part, threads) for part in model]
        same = all(new is old for new, old in zip(parts, model, strict=True))
        return model if same else type(model)(parts)
    if boosters.library_of(model):
        return boosters.on_threads(model, threads) if boosters.is_fitted(model) else model
    is_part = type(model).__module__.startswith("sklearn.") and hasattr(model, "predict_proba")
    if not (is_part or hasattr(type(model), "get_params")) or not hasattr(model, "__dict__"):
        return model
    changes = {
        name: new
        for name, old in vars(model).items()
        if (new := _on_threads(old, threads)) is not old
    }
    # None is one job, and more can mean a pool of processes, so that is never raised.
    if vars(model).get("n_jobs") not in (None, 1, threads):
        changes["n_jobs"] = threads
    if not changes:
        return model
    private = copy.copy(model)
    vars(private).update(changes)
    return private
