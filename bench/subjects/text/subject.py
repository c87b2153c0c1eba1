"""Recognising text, and choosing its subject."""

from contextlib import suppress
from typing import Any

from torch import nn

from bench.errors import UsageError
from bench.subjects.files.sample import Sample
from bench.subjects.models.estimators import estimator_of
from bench.subjects.options import Options
from bench.subjects.subject import Subject

from .reading import holds_texts
from .reading import open_data as open_data
from .strings import Strings
from .tokenised import Tokenised

_PIPELINES = ("text-classification", "sentiment-analysis", "text-generation")


def recognises(model: Any, data: Any, options: Options) -> bool:
    if options.tokenizer is not None or (options.by or "").strip().lower() in ("word", "token"):
        return True
    if _is_pipeline(model):
        return model.tokenizer is not None
    if (estimator := estimator_of(model)) is not None and _vectorises(estimator):
        return True
    if estimator is not None and (hasattr(estimator, "n_features_in_") or _is_table(data)):
        return False
    return holds_texts(data, options)


def build(model: Any, sample: Sample, options: Options) -> Subject:
    options.refuse("texts", "background", "shape", "group", "groups", "processor")
    tokenizer = options.tokenizer
    if tokenizer is None and (isinstance(model, nn.Module) or _is_pipeline(model)):
        tokenizer = getattr(model, "tokenizer", None)
    if _is_pipeline(model):
        if model.task not in _PIPELINES:
            raise UsageError(
                f"a pipeline for {model.task} cannot be explained as it is; wrap it in a function "
                "from a list of texts to their scores"
            )
        model = model.model
    if tokenizer is not None:
        if estimator_of(model) is not None or not callable(model):
            raise UsageError("a tokenizer goes with a torch module, or a function of its ids")
        return Tokenised(model, tokenizer, sample.rows, options)
    if isinstance(model, nn.Module):
        raise UsageError("a torch module needs its tokenizer to take texts: give tokenizer=...")
    return Strings(model, sample.rows[:3], options)


def _is_pipeline(model: Any) -> bool:
    return any(kind.__module__ == "transformers.pipelines.base" for kind in type(model).__mro__)


def _is_table(data: Any) -> bool:
    """Rows of several cells, which for an estimator are never pairs of texts."""
    if isinstance(data, list | tuple):
        return any(not isinstance(row, str) for row in data[:1])
    return getattr(data, "ndim", 0) > 1


def _vectorises(estimator: Any) -> bool:
    """Whether it holds one of scikit-learn's vectorisers, and was not fitted on columns."""
    if hasattr(estimator, "n_features_in_") or hasattr(estimator, "feature_names_in_"):
        return False
    with suppress(AttributeError, TypeError):
        steps = estimator.get_params().values()
        on_columns = any(hasattr(step, "remainder") for step in steps)  # a ColumnTransformer
        return any(hasattr(step, "build_analyzer") for step in steps) and not on_columns
    return False
