"""Shapley values of a model that is a sum of one term for each column.

A feature's value is then its terms less their mean over the background. The terms are read from
the coefficients of any estimator that has some, and the model's own answers show whether they hold.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from bench.core.problem import Attribution, Problem
from bench.errors import Skip, UsageError, describe
from bench.subjects.models import statsmodels

from . import setups, steps
from .trees.links import centred

CHUNK_CELLS = 2**20
MIXED_ROWS = 256  # of the background, whose mixtures with each other are checked
# Relative to the sum of the terms' sizes, by the precision of the model's answer.
TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-7}


def explain(problem: Problem) -> Attribution:
    """What `linearshap` returns, for a table's estimator. Raises Skip unless it is linear."""
    if problem.groups is not None and len(problem.groups) > 1:
        raise Skip("needs the same groups for all rows")
    model = setups.kept(LinearModel, lambda: _read(problem))
    per_row = problem.population is None and len(problem.reference) > 1
    background = model.background(
        problem.reference[0] if problem.population is None else problem.population
    )
    count = len(problem.inputs)
    values = problem.inputs.new_empty(count, problem.features)
    errors, bases = torch.zeros_like(values), problem.inputs.new_empty(count)
    every_target = (
        np.zeros(count, int) if problem.targets is None else problem.targets.cpu().numpy()
    )
    for first in range(0, count, model.chunk_rows):
        some = slice(first, first + model.chunk_rows)
        rows, targets = problem.inputs[some], every_target[some]
        if per_row:
            others = problem.reference[some].unbind(1)
            means = np.mean([model.checked_terms(own, rows, targets) for own in others], axis=0)
            partners = others[0]
        else:
            means = background.means[targets]
            partners = background.rows[torch.arange(len(rows)) % len(background.rows)]
        terms = model.checked_terms(rows, partners, targets)
        values[some] = torch.from_numpy(_by_feature(problem, terms - means)).to(values)
        bases[some] = torch.from_numpy(model.intercepts[targets] + means.sum(1)).to(values)
        if total := problem.population_total:
            variances = np.stack([model.variances(problem, target) for target in targets])
            share = 1 / len(background.rows) - 1 / total
            errors[some] = torch.from_numpy(np.sqrt(share * variances)).to(values)
    return Attribution(values, bases, errors=errors, on_population=problem.population is not None)


@dataclass
class Background:
    """means: (outputs, columns), of the terms. variances: by output and groups, where asked for."""

    rows: Tensor
    means: np.ndarray
    variances: dict[tuple[int, bytes], np.ndarray] = field(default_factory=dict)


class LinearModel:
    """The coefficients of a table's estimator. It keeps the last background that it was asked for.

    weights: (outputs, columns of the design matrix).
    origins: the user's column that each of the latter is made from.
    intercepts: (outputs,), what the model's own answer for one background row leaves.
    """

    def __init__(self, adapter: Any, row: Tensor) -> None:
        self.adapter, self.width = adapter, row.shape[1]
        self.steps, estimator = steps.unwrap(adapter.original)
        if isinstance(estimator, statsmodels.Regression):
            self.name = type(estimator.results.model).__name__
            design = statsmodels.Design(estimator, _names(adapter, row), self.width)
            self.steps, coefficients = [design], design.coefficients
            origins = [adapter.order[column] for column in design.origins]
        else:
            self.name, coefficients = type(estimator).__name__, _coefficients(estimator)
            origins = steps.origins(self.steps, list(adapter.order), _names(adapter, row))
        if adapter.output in ("probability", "label"):
            raise Skip(f"a {adapter.output} is not linear; set output=margin, or use the default")
        real, first = self._outputs(row)[0], _dense(self._design(row))[0]
        self.weights = _by_output(coefficients, adapter.predictor, len(real))
        if self.weights.shape != (len(real), len(first)) or len(origins) != len(first):
            raise Skip(f"the coefficients of this {self.name} do not fit its columns and outputs")
        self.origins = np.array(origins, int)
        self.chunk_rows = max(1, CHUNK_CELLS // max(self.width, *self.weights.shape))
        self.intercepts = real - self.weights @ first
        # The intercepts carry that row's rounding, and a logarithm that of numbers near 1.
        is_logarithm = adapter.predictor.source is not None
        self._least_sizes = np.abs(real) + np.abs(self.weights) @ np.abs(first) + is_logarithm
        self._background: Background | None = None

    def checked_terms(self, rows: Tensor, partners: Tensor, targets: np.ndarray) -> np.ndarray:
        """(rows, columns): what each column adds to a row's target.

        They must add up to the model's own output, also where a row is mixed with its partner for
        the highest output and for the lowest: a model may be linear on real rows alone.
        """
        both = self._terms(self._design(torch.cat([rows, partners])), np.tile(targets, 2))
        terms, theirs = np.split(both, 2)
        higher = terms > theirs
        own = np.stack([np.ones_like(higher), higher, ~higher])
        mixed = torch.where(torch.from_numpy(own).to(rows.device), rows, partners).flatten(0, 1)
        expected, aims = np.concatenate(np.where(own, terms, theirs)), np.tile(targets, 3)
        real = self._outputs(mixed)[np.arange(len(aims)), aims]
        self._check(expected.sum(1), np.abs(expected).sum(1), real, aims)
        return terms

    def background(self, rows: Tensor) -> Background:
        if self._background is not None and setups.same_rows(self._background.rows, rows):
            return self._background
        outputs = np.arange(len(self.weights))
        first = _dense(self._design(rows[:1]))[0]
        sums, varies = np.zeros_like(first), np.zeros(len(first), bool)
        for some in rows.split(self.chunk_rows):
            design = self._design(some)
            sizes = abs(design) @ np.abs(self.weights).T
            self._check(design @ self.weights.T, sizes, self._outputs(some), outputs)
            sums += design.sum(0)
            for extreme in (design.min(0), design.max(0)):
                varies |= _dense(extreme).ravel() != first
        some = rows[: min(MIXED_ROWS, self.chunk_rows)]
        self.checked_terms(some, some.roll(1, 0), np.resize(outputs, len(some)))
        mean = np.where(varies, sums / len(rows), first)  # so a constant column gets exactly 0
        means = self._terms(np.broadcast_to(mean, self.weights.shape), outputs)
        self._background = Background(rows, means)
        return self._background

    def variances(self, problem: Problem, output: int) -> np.ndarray:
        """(features,): of a feature's terms, between the rows of the last background."""
        background = self._background
        assert background is not None
        key = output, b"" if problem.groups is None else problem.groups.numpy(force=True).tobytes()
        if key not in background.variances:
            squares = np.zeros(problem.features)
            for some in background.rows.split(self.chunk_rows):
                terms = self._terms(self._design(some), np.full(len(some), output))
                squares += np.square(_by_feature(problem, terms - background.means[output])).sum(0)
            background.variances[key] = squares / len(background.rows)
        return background.variances[key]

    def _design(self, rows: Tensor) -> Any:
        """The array, dense or sparse, that the coefficients multiply."""
        design = steps.transform(self.steps, self.adapter.given(rows))
        if sparse.issparse(design):
            return sparse.csr_array(design, dtype=np.float64)
        return np.asarray(design, np.float64)

    def _terms(self, design: Any, targets: np.ndarray) -> np.ndarray:
        if sparse.issparse(design):
            cells = design.tocoo()
            rows, columns, numbers = cells.row, cells.col, cells.data
        else:
            rows, columns = np.ogrid[: len(design), : design.shape[1]]
            numbers = design
        products = numbers * self.weights[targets[rows], columns]
        places = rows * self.width + self.origins[columns]
        sums = np.bincount(places.ravel(), products.ravel(), len(targets) * self.width)
        return sums.reshape(len(targets), self.width)

    def _outputs(self, rows: Tensor) -> np.ndarray:
        """(rows, outputs): the model's own."""
        return self.adapter(rows).reshape(len(rows), -1).cpu().double().numpy()

    def _check(
        self, sums: np.ndarray, sizes: np.ndarray, real: np.ndarray, outputs: np.ndarray
    ) -> None:
        """`sums` are of the terms and `sizes` of their sizes. `outputs` is along the last axis."""
        ours = self.intercepts[outputs] + sums
        allowed = TOLERANCES[self.adapter.precision] * (self._least_sizes[outputs] + sizes)
        wrong = ~(np.abs(ours - real) <= allowed)
        if wrong.any():
            raise Skip(
                f"the {self.adapter.output} of this {self.name} is not linear: its coefficients "
                f"give {ours[wrong][0]:.9g} in place of {real[wrong][0]:.9g}; use shapley-gp"
            )


def _read(problem: Problem) -> LinearModel:
    try:
        return LinearModel(problem.adapter, problem.reference[0, :1])
    except UsageError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        # Any class may have a `coef_`. The other methods still apply.
        raise Skip(f"cannot read this model's coefficients ({describe(error)})") from error


def _coefficients(estimator: Any) -> np.ndarray:
    """(scores, columns), of a linear estimator or of one for each class or output."""
    members = [estimator] if hasattr(estimator, "coef_") else getattr(estimator, "estimators_", [])
    found = [getattr(member, "coef_", None) for member in members]
    if not found or any(each is None for each in found):
        raise Skip("needs a linear model of scikit-learn or statsmodels")
    return np.vstack([_dense(each) for each in found])


def _by_output(coefficients: np.ndarray, predictor: Any, outputs: int) -> np.ndarray:
    """Among classes that exclude each other, a margin is a logit less the others."""
    weights = coefficients.astype(np.float64)
    if len(weights) + 1 == outputs:  # the first class has a logit of 0
        return centred(np.vstack([np.zeros_like(weights[0]), weights]).T).T
    if predictor.source not in (None, "means") and not predictor.separate:
        return centred(weights.T).T
    return weights


def _by_feature(problem: Problem, by_column: np.ndarray) -> np.ndarray:
    return problem.by_feature(torch.from_numpy(by_column).to(problem.inputs.device)).cpu().numpy()


def _names(adapter: Any, row: Tensor) -> list[Any]:
    return list(getattr(adapter.given(row), "columns", ()))


def _dense(array: Any) -> np.ndarray:
    return array.toarray() if sparse.issparse(array) else array
