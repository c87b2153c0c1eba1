"""Each row's values: the network's own, plus sampled orders for what the network gets wrong."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bench.core import coalitions, seeding
from bench.core.problem import Attribution, Problem

from .. import draws, enumeration, setups, solvers, unread
from . import means
from .control import Control
from .survey import Survey, differing, features_of, survey

LEAST_ORDERS = 4
CONTROL_STEPS = 8  # the network's, for each model row
MOST_CONTROL_STEPS = 2**17  # unless the budget itself is more


def enumerates(problem: Problem, budget: int) -> bool:
    """Whether the budget pays for every coalition on every row of the population."""
    assert problem.population is not None
    few = problem.features <= enumeration.MOST_PLAYERS and problem.population_total is None
    return few and 2**problem.features * len(problem.population) <= budget


def attribution(problem: Problem, budget: int) -> Attribution:
    """Values against the population, from at most `budget` model rows each and one set-up."""
    assert problem.population is not None
    if enumerates(problem, budget):
        whole = replace(problem, background=problem.population)
        values, base = enumeration.exact(whole), coalitions.base_values(whole)
        return Attribution(values, base, errors=torch.zeros_like(values), on_population=True)
    solvers.check_budget(problem.features, budget, LEAST_ORDERS * problem.features + 1)
    seed = draws.seed_of(problem)
    key = _Estimator, budget, seed, tuple(features_of(problem).tolist())
    estimator = setups.kept(key, lambda: _Estimator(problem, budget, seed))

    count = len(problem.inputs)
    values, errors = problem.inputs.new_empty(2, count, problem.features)
    bases = problem.inputs.new_empty(count)
    for at in range(count):
        values[at], errors[at], bases[at] = estimator.explain(problem.take(slice(at, at + 1)))
    notes = []
    if (surveyed := len(estimator.survey.rows)) < len(problem.population):
        notes.append(
            f"its budget affords a random sample of {surveyed:,} of the {estimator.total:,} "
            "background rows; the base value is their mean, and the errors include that"
        )
    return Attribution(values, bases, tuple(notes), errors=errors, on_population=True)


class _Estimator:
    """The survey of one model, and a control variate for each output that has been explained."""

    def __init__(self, problem: Problem, budget: int, seed: int) -> None:
        assert problem.population is not None
        self.budget, self.seed = budget, seed
        self.survey = survey(problem, budget, seeding.generator("survey", seed))
        self.total = problem.population_total or len(problem.population)
        self.tolerances = unread.tolerance(self.survey.outputs.T)
        self._controls: dict[int, Control] = {}

    def _control(self, output: int) -> Control:
        if output not in self._controls:
            generator = seeding.generator("control", self.seed)
            self._controls[output] = Control(self.survey, output, generator)
        return self._controls[output]

    def explain(self, problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
        """One row's values and errors (features,), and its base value."""
        output = 0 if problem.targets is None else int(problem.targets[0])
        known, read = self.survey.outputs[:, output].double(), self.survey.read[:, output]
        rng = draws.row_generator(self.seed, problem.inputs)
        others, places, differs = _orders(problem, self.survey, self.budget - 1, rng)
        samples, own = _marginals(problem, self.survey, known, others, places, differs)
        samples *= read | unread.matters(samples.T, differs.T, self.tolerances[output])

        # The rows in hand are a sample of all, and its error is that of a mean of the marginals.
        variances = samples.var(0) * (1 / len(known) - 1 / self.total)
        if read.any():
            control = self._control(output)
            row = control.positions(problem.inputs)
            imitated = control.marginals(row, others, places)
            expected, doubts = control.shapley(row, self._control_pairs(problem), rng)
            slopes = means.slopes_without(samples, imitated, pooled=True).clamp(0, 1)
            samples = samples - slopes * (imitated - expected)
            variances += slopes.mean() ** 2 * doubts
        base = known.mean()
        samples = means.adding_up(samples, own - base, read)

        variances += means.variance(samples)
        values = solvers.rounded(samples.mean(0)[None], problem.inputs.dtype, base[None], own[None])
        return values[0], variances.sqrt(), base

    def _control_pairs(self, problem: Problem) -> int:
        steps = max(min(CONTROL_STEPS * self.budget, MOST_CONTROL_STEPS), self.budget)
        return max(64, steps // (2 * problem.features))


def _orders(
    problem: Problem, survey: Survey, budget: int, rng: np.random.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """As many orders as `budget` pays for: their rows, the features' places, and which differ.

    A feature that is the same in both rows costs nothing. To stop before the first order that
    does not fit leaves the mean unbiased (Pathak 1976).
    """
    count = problem.features
    others, places = means.draw(len(survey.rows), count, min(budget, 4 * budget // count), rng)
    differs = differing(problem.inputs[0], survey.rows[others], survey.features, count)
    affordable = (differs.sum(1) - 1).clamp(min=1).cumsum(0) <= budget
    return others[affordable], places[affordable], differs[affordable]


def _marginals(
    problem: Problem, survey: Survey, known: Tensor, others: Tensor, places: Tensor, differs: Tensor
) -> tuple[Tensor, Tensor]:
    """What each feature adds to the model's output in each order, and the output on the row."""
    row, device = problem.inputs, problem.inputs.device
    own = problem.outputs(row)[0].cpu().double()
    # The features that differ come first. The last of them leads to the row itself.
    orders = (places + places.shape[1] * ~differs).argsort(1)
    places = orders.argsort(1)
    inner = torch.arange(places.shape[1]) < differs.sum(1, keepdim=True) - 1

    by_column, starts = places[:, survey.features].to(device, torch.int32), survey.rows[others]
    found = [own.new_empty(0)]
    for steps in inner.nonzero().to(device).split(problem.batch_rows):
        order, last = steps.unbind(1)
        present = by_column.index_select(0, order) <= last[:, None].int()
        if len(steps):
            found.append(problem.outputs(row.where(present, starts.index_select(0, order))).cpu())
    reached = own.expand(inner.shape).masked_scatter(inner, torch.cat(found).double())
    gains = reached.diff(prepend=known[others, None]).gather(1, places)
    return gains * differs, own
