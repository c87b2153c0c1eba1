"""What all subjects of text share."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from bench.core.case import Case, Shown
from bench.core.problem import Problem
from bench.errors import UsageError
from bench.subjects.files.source import Source
from bench.subjects.models.estimators import estimator_of
from bench.subjects.options import Options
from bench.subjects.rows import is_pandas
from bench.subjects.subject import Recipe, Subject

from .reading import holds_texts, is_file, open_data
from .tokens import Unit


class Texts(Subject):
    judged_rows = 3
    most_in_call = 64  # a call holds its embeddings, and later texts may be longer

    @classmethod
    def recognises(cls, model: Any, data: Any, options: Options) -> bool:
        if isinstance(data, Tensor) or (isinstance(data, np.ndarray) and data.dtype.kind == "f"):
            return False  # whatever the options say, which are then refused
        if options.tokenizer is not None or (options.by or "").strip().lower() in ("word", "token"):
            return True
        if is_pipeline(model):
            return model.tokenizer is not None
        if (estimator := estimator_of(model)) is not None and _vectorises(estimator):
            return True
        if estimator is not None and _is_table(data):
            return False
        return holds_texts(data, options)

    @classmethod
    def open(cls, model: Any, data: Any, options: Options) -> AbstractContextManager[Source]:
        return open_data(data, options)

    @classmethod
    def whole(cls, model: Any, data: Any, options: Options) -> np.ndarray:
        with open_data(data, options) as source:
            chunks = list(source.chunks())
        if not chunks:
            raise UsageError("there are no texts")
        for note in source.notes:
            warnings.warn(note, stacklevel=4)
        return np.concatenate(chunks)

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        recipe.options.refuse("texts", "background", "shape", "group", "groups", "processor")

    def prepared(self, rows: Any) -> np.ndarray:
        is_table = is_file(rows) or is_pandas(rows)
        return self.whole(None, rows, self.options if is_table else replace(self.options, drop=()))


def is_pipeline(model: Any) -> bool:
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


def unit_of(options: Options) -> Unit:
    by = (options.by or "word").strip().lower()
    if by not in ("word", "token"):
        raise UsageError(f"by must be word or token for texts, not {options.by!r}")
    return "word" if by == "word" else "token"


def baseline_of(options: Options, default: str) -> str:
    if options.baseline is not None and options.word not in ("mask", "delete"):
        given = options.word or type(options.baseline).__name__
        raise UsageError(f"the baseline must be mask or delete for texts, not {given!r}")
    return options.word or default


def text_case(problem: Problem, names: Sequence[Sequence[str]]) -> Case:
    """names: of each row's features."""
    show = partial(_shown, names)
    return Case("texts", replace(problem, kind="text"), players_only=True, show=show)


def _shown(names: Sequence[Sequence[str]], row: int) -> Shown:
    return Shown(names[row])
