"""Shapley values of a model that is a sum of one term for each column.

A feature's value is then its terms less their mean over the background. The terms are read from
the coefficients of any estimator that has some, and the model's own answers show whether they hold.
"""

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
    (model,) = setups.kept(LinearModel, lambda: (_read(problem),))
    per_row = problem.population is None and len(problem.reference) > 1
    background = problem.reference[0] if problem.population is None else problem.population
    values = problem.inputs.new_empty(len(problem.inputs), problem.features)
    errors, bases = torch.zeros_like(values), torch.empty_like(values[:, 0])
    targets = torch.zeros_like(bases).long() if problem.targets is None else problem.targets
    for output in targets.unique().tolist():
        game = model.game(problem, background, output)
        for rows in (targets == output).nonzero()[:, 0].split(_chunk_rows(problem)):
            if per_row:
                others = problem.reference[rows]
                means = game.terms(others.flatten(0, 1)).reshape(others.shape).mean(1)
                partners = others[:, 0]
            else:
                means = game.means[None]
                partners = background[rows % len(background)]
            terms = game.terms_with_mixtures(problem.inputs[rows], partners)
            values[rows] = torch.from_numpy(_by_feature(problem, terms - means)).to(values)
            bases[rows] = torch.from_numpy(game.intercept + means.sum(1)).to(values)
            if total := problem.population_total:
                variances = game.variances * (1 / len(background) - 1 / total)
                errors[rows] = torch.from_numpy(np.sqrt(variances)).to(values)
    return Attribution(values, bases, errors=errors, on_population=problem.population is not None)


class LinearModel:
    """The coefficients of a table's estimator, and its games against the last background.

    weights: (outputs, columns of the design matrix).
    origins: the user's column that each of the latter is made from.
    """

    def __init__(self, adapter: Any, row: Tensor) -> None:
        self.adapter = adapter
        self.steps, estimator = steps.unwrap(adapter.original)
        self.name = type(estimator).__name__
        names = list(getattr(adapter.given(row), "columns", ()))
        if isinstance(estimator, statsmodels.Regression):
            design = statsmodels.Design(estimator, names, row.shape[1])
            self.name, self.steps = type(estimator.results.model).__name__, [design]
            coefficients, origins = design.coefficients, [adapter.order[c] for c in design.origins]
        else:
            coefficients = _coefficients(estimator)
            origins = steps.origins(self.steps, list(adapter.order), names)
        if adapter.output in ("probability", "label"):
            raise Skip(f"a {adapter.output} is not linear; set output=margin, or use the default")
        self.origins = np.array(origins, int)
        outputs, columns = self.outputs(row).shape[1], self.design(row).shape[1]
        self.weights = _by_output(coefficients, adapter.predictor, outputs)
        if self.weights.shape != (outputs, columns) or len(origins) != columns:
            raise Skip(f"the coefficients of this {self.name} do not fit its columns and outputs")
        self._against: tuple[Tensor, Tensor] | None = None
        self._games: dict[int, Game] = {}

    def design(self, rows: Tensor) -> Any:
        """The array or sparse matrix that the coefficients multiply."""
        design = steps.transform(self.steps, self.adapter.given(rows))
        return design if sparse.issparse(design) else np.asarray(design, np.float64)

    def outputs(self, rows: Tensor) -> np.ndarray:
        """(rows, outputs): the model's own."""
        return self.adapter(rows).reshape(len(rows), -1).cpu().double().numpy()

    def game(self, problem: Problem, background: Tensor, output: int) -> "Game":
        groups = torch.arange(problem.width) if problem.groups is None else problem.groups
        against = background, groups
        if self._against is None or not all(map(setups.same_rows, self._against, against)):
            self._against, self._games = against, {}
        if output not in self._games:
            self._games[output] = Game(self, problem, background, output)
        return self._games[output]


class Game:
    """One output of a linear model, against one background.

    means: (columns,), of the terms.
    variances: (features,), of a feature's terms between the background's rows.
    """

    def __init__(
        self, model: LinearModel, problem: Problem, background: Tensor, output: int
    ) -> None:
        self.model, self.output = model, output
        places = np.arange(len(model.origins)), model.origins
        shape = len(model.origins), problem.width
        self._by_column = sparse.csr_array((model.weights[output], places), shape)
        first = self._unchecked(background[:1])[0]
        self.intercept = model.outputs(background[:1])[0, output] - first.sum()
        # The intercept carries that row's rounding, and a logarithm that of numbers near 1.
        is_logarithm = model.adapter.predictor.source is not None
        self._least_size = abs(self.intercept) + np.abs(first).sum() + is_logarithm

        # Measured from the first row, so that a column that never varies gets exactly 0.
        sums, squares = np.zeros(problem.width), np.zeros(problem.features)
        for rows in background.split(_chunk_rows(problem)):
            gaps = self.terms(rows) - first
            sums += gaps.sum(0)
            squares += np.square(_by_feature(problem, gaps)).sum(0)
        shift = sums / len(background)
        self.means = first + shift
        spread = squares / len(background) - np.square(_by_feature(problem, shift[None])[0])
        self.variances = spread.clip(min=0)
        some = background[: min(MIXED_ROWS, _chunk_rows(problem))]
        self.terms_with_mixtures(some, some.roll(1, 0))

    def terms(self, rows: Tensor) -> np.ndarray:
        """(rows, columns): what each column adds. They must add up to the model's own output."""
        terms = self._unchecked(rows)
        self._check(rows, terms)
        return terms

    def terms_with_mixtures(self, rows: Tensor, partners: Tensor) -> np.ndarray:
        """As `terms`, but also checks each row's highest and lowest mixture with its partner.

        A model that is linear on all real rows may still be clipped, or bent, between them.
        """
        terms, theirs = np.split(self._unchecked(torch.cat([rows, partners])), 2)
        higher = terms > theirs
        own = np.stack([np.ones_like(higher), higher, ~higher])
        mixed = torch.where(torch.from_numpy(own).to(rows.device), rows, partners)
        self._check(mixed.flatten(0, 1), np.concatenate(np.where(own, terms, theirs)))
        return terms

    def _unchecked(self, rows: Tensor) -> np.ndarray:
        terms = self.model.design(rows) @ self._by_column
        return terms.toarray() if sparse.issparse(terms) else terms

    def _check(self, rows: Tensor, terms: np.ndarray) -> None:
        model = self.model
        ours, real = self.intercept + terms.sum(1), model.outputs(rows)[:, self.output]
        allowed = TOLERANCES[model.adapter.precision] * (self._least_size + np.abs(terms).sum(1))
        wrong = ~(np.abs(ours - real) <= allowed)
        if wrong.any():
            row = wrong.argmax()
            raise Skip(
                f"the {model.adapter.output} of this {model.name} is not linear: its coefficients "
                f"give {ours[row]:.9g} in place of {real[row]:.9g}; use shapley-gp"
            )


def _read(problem: Problem) -> LinearModel:
    try:
        return LinearModel(problem.adapter, problem.inputs[:1])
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
    return np.vstack([each.toarray() if sparse.issparse(each) else each for each in found])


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


def _chunk_rows(problem: Problem) -> int:
    return max(1, CHUNK_CELLS // problem.width)
