"""A result of statsmodels as an estimator. Its own `predict` takes columns by position alone."""

import re
from functools import partial
from typing import Any

import numpy as np

from bench.errors import Skip

from . import private_names
from .fitted import is_a

_CONSTANT = "const"  # the column that add_constant adds
# In a formula: Q("a name"), `a name`, or a word that is not called as a function.
_VARIABLE = re.compile(r"""Q\(\s*["'](.+?)["']\s*\)|`(.+?)`|\b(\w+)\b(?!\s*\()""")
_is_a = partial(is_a, of="statsmodels")


def is_results(model: Any) -> bool:
    return _is_a(model, "ResultsWrapper", "Results")


class Regression:
    """Has `predict_proba` and `classes_` if it predicts classes, and its columns where known."""

    def __init__(self, results: Any) -> None:
        self.results, model = results, results.model
        self.has_link = _is_a(model, "GLM", "BinaryModel", "CountModel") and not _is_a(
            model, "MultinomialModel", "GenericZeroInflated"
        )
        if (classes := _classes(model)) is not None:
            self.classes_, self.predict_proba = classes, self.predict
        self.width: int | None = None  # of the design matrix, unless a formula makes that
        self.constant: int | None = None  # the place there of the constant
        self.n_features_in_: int | None
        if hasattr(model, "formula"):
            names = _variables(model)
            cells = (np.asarray(model.data.frame[name][:1]) for name in names)
            self.column_kinds_ = ["text" if isinstance(cell[0], str) else None for cell in cells]
        else:
            self.width, names = _design(results)
            if not names:  # rows may then come with the constant or without
                self.constant, self.n_features_in_ = model.data.const_idx, None
                return
            if _CONSTANT in names:
                self.constant = names.index(_CONSTANT)
                names.remove(_CONSTANT)
        self.feature_names_in_, self.n_features_in_ = names, len(names)

    def predict(self, rows: Any, **options: Any) -> np.ndarray:
        if self.width is not None:
            rows = np.asarray(rows, np.float64)
            if self.constant is not None and rows.shape[1] == self.width - 1:
                rows = np.insert(rows, self.constant, 1.0, axis=1)
        return np.asarray(self.results.predict(rows, **options))

    def linear_predictor(self, rows: Any) -> np.ndarray:
        return self.predict(rows, which="linear")


class Design:
    """A regression's design matrix, less the constant that it adds. Each column has one origin.

    coefficients: (scores, columns).
    origins: for each column, its place among the rows' `names`, or their `width` columns.
    """

    def __init__(self, regression: Regression, names: list[str], width: int) -> None:
        self.results, self.has_formula = regression.results, regression.width is None
        parameters = np.asarray(self.results.params)
        if self.has_formula:
            # Square brackets hold a category, which may be spelt like a column.
            terms = (re.sub(r"\[.*?\]", "", name) for name in self.results.model.exog_names)
            read = [[name for name in names if name in _words(term)] for term in terms]
            if joint := next((own for own in read if len(own) > 1), None):
                raise Skip(f"a term of the formula joins the columns {joint[0]} and {joint[1]}")
            self.columns = [at for at, own in enumerate(read) if own]
            self.origins = [names.index(read[at][0]) for at in self.columns]
        else:
            added = regression.constant if width + 1 == regression.width else None
            self.columns = [at for at in range(regression.width or 0) if at != added]
            self.origins = list(range(width))
        self.coefficients = np.atleast_2d(parameters[self.columns].T)

    def transform(self, rows: Any) -> Any:
        if not self.has_formula:
            return rows
        return private_names.design_matrix(self.results, rows)[:, self.columns]


def _design(results: Any) -> tuple[int, list[str]]:
    """The width of the design matrix, and its names unless statsmodels has made them up."""
    model = results.model
    if (exog := model.data.orig_exog) is not None:
        named = [exog.name] if getattr(exog, "ndim", 2) == 1 and hasattr(exog, "iloc") else []
        names = [str(name) for name in getattr(exog, "columns", named) if name is not None]
        return model.exog.reshape(len(model.exog), -1).shape[1], names
    # After remove_data. The last parameters may belong to no column.
    width = len(results.params) - getattr(model, "k_extra", 0)
    kept = model.exog_names if type(model.data).__name__ == "PandasData" else None
    return width, [str(name) for name in kept or ()][:width]


def _classes(model: Any) -> list[Any] | None:
    if _is_a(model, "MultinomialModel"):
        return private_names.multinomial_classes(model)
    if _is_a(model, "OrderedModel"):
        return list(model.labels)
    binary = _is_a(model, "BinaryModel") or _is_a(getattr(model, "family", None), "Binomial")
    return [0, 1] if binary else None


def _variables(model: Any) -> list[str]:
    """The training data's columns that the right side of the formula names."""
    named = _words(str(model.formula).split("~")[-1])
    return [name for name in model.data.frame if name in named]


def _words(formula: str) -> set[str]:
    return {"".join(groups) for groups in _VARIABLE.findall(formula)}
