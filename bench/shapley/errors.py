"""Standard errors of Shapley values that are a mean over the rows of a table's reference.

Where those rows are a sample, the spread between them holds the whole error. Where they are the
whole background, only the estimator's noise is left, and a second draw on a few of them shows it.
"""

from dataclasses import replace

import torch
from torch import Tensor

from bench.core import seeding
from bench.core.problem import Problem
from bench.core.spread import Spread

from . import background, draws

REDRAWN_ROWS = 8
LEAST_ROWS = 4  # fewer say too little about the noise


def widening(freedom: int) -> float:
    """Student's t over 1.96, by Fisher's series, so that 1.96 errors hold 95% on few samples."""
    return 1 + 1.21 / freedom + 1.44 / freedom**2


def redrawn_rows(problem: Problem) -> int:
    """How many of the reference's rows take a second draw."""
    size = background.size(problem)
    if problem.population is None or problem.is_sampled or size < LEAST_ROWS:
        return 0
    return min(size, REDRAWN_ROWS)


def of_mean(problem: Problem, each: Tensor, solver_for: background.SolverFor) -> Tensor:
    """(rows, features), where `each` (rows, reference rows, features) is from `solver_for`."""
    if problem.is_sampled:
        spread = Spread(problem)
        spread.add(each.transpose(0, 1).flatten(0, 1))
        return spread.errors()
    size, count = background.size(problem), redrawn_rows(problem)
    if not count:
        return torch.full_like(each[:, 0], torch.nan)
    chosen = torch.linspace(0, size - 1, count, device=each.device).round().long()
    redrawn = replace(problem, generator=seeding.generator("redrawn", draws.seed_of(problem)))
    again = background.on_each(redrawn, problem.reference[:, chosen], solver_for)
    variances = (each[:, chosen] - again).square().mean(1) / 2
    # So few draws can miss a feature's noise, so half of the row's is shared out by size.
    sizes = each.square().mean(1).sqrt()
    shared = variances.sum(1, keepdim=True) * (sizes / sizes.sum(1, keepdim=True)).nan_to_num()
    return ((variances + shared) / 2 / size).sqrt() * widening(count)
