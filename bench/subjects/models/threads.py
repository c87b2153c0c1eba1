"""An estimator that predicts on a given number of threads, with the user's own left as it is."""

import copy
from functools import partial, update_wrapper
from types import SimpleNamespace
from typing import Any

from . import boosters


def on_threads(model: Any, threads: int) -> Any:
    """`model`, with copies of only those parts that have to change."""
    if type(model) in (list, tuple):
        parts = [on_threads(part, threads) for part in model]
        same = all(new is old for new, old in zip(parts, model, strict=True))
        return model if same else type(model)(parts)
    if boosters.library_of(model):
        return _booster(model, threads) if boosters.is_fitted(model) else model
    has_parts = hasattr(type(model), "get_params") or type(model).__module__.startswith("sklearn.")
    if not has_parts or not hasattr(model, "__dict__"):
        return model
    changes = {
        name: new
        for name, old in vars(model).items()
        if (new := on_threads(old, threads)) is not old
    }
    # None is one job, and more can mean a pool of processes, so that is never raised.
    if vars(model).get("n_jobs") not in (None, 1, threads):
        changes["n_jobs"] = threads
    if not changes:
        return model
    private = copy.copy(model)
    vars(private).update(changes)
    return private


def _booster(model: Any, threads: int) -> Any:
    library, native = boosters.library_of(model), boosters.is_native(model)
    if library == "xgboost":
        private = copy.deepcopy(model)
        boosters.booster_of(private).set_param({"nthread": threads, "n_jobs": threads})
        if native:
            return boosters.NativeXGBoost(private)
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
