"""Shapley values of a black box against a whole population, with a network as control variate."""

import math

from bench.core.models import Output, held_per_row
from bench.core.problem import Attribution, Problem
from bench.errors import Skip

from . import estimate, survey
from .estimate import enumerates as enumerates

USUAL_BUDGET = 2048
USUAL_ORDERS = 32  # at least, by default


def applies(problem: Problem) -> bool:
    """Whether there is a population, and one set-up can serve all the rows."""
    one_grouping = problem.groups is None or len(problem.groups) == 1
    one_model = not held_per_row(Output.of(problem.model, None).model)
    flat = problem.inputs.ndim == 2
    return problem.population is not None and flat and one_grouping and one_model


def suits(problem: Problem) -> bool:
    """Whether the population is larger than the reference. If not, `shapley-gp` does better."""
    return problem.is_sampled and applies(problem)


def explain(problem: Problem, budget: int | None) -> Attribution:
    """What `shapley-surrogate` returns."""
    if not applies(problem):
        raise Skip("needs a table whose reference is a background of rows; use shapley-gp")
    return estimate.attribution(problem, budget or _default_budget(problem))


def model_rows(problem: Problem, budget: int | None) -> int:
    """The most that each of the problem's rows costs, with its share of the set-up."""
    budget = budget or _default_budget(problem)
    if not applies(problem) or enumerates(problem, budget):
        return budget
    return budget + math.ceil(sum(survey.sizes(problem, budget)) / len(problem.inputs))


def _default_budget(problem: Problem) -> int:
    return max(USUAL_BUDGET, USUAL_ORDERS * problem.features)
