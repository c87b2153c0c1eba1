"""Whether nearly equal inputs get nearly equal attributions."""

from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import bench

from ._padding import scored_features

Radius = Annotated[float, Field(gt=0)]


@bench.metric("max_sensitivity", better="lower", per_row=True, role="informs", takes="features")
def max_sensitivity(
    evaluation: bench.Evaluation, *, draws: bench.Count = 10, radius: Radius = 0.1
) -> Tensor:
    """Largest relative change in the attributions when the input is nudged.

    Yeh et al. (2019). Each feature moves uniformly within `radius` times its spread. The method is
    run on `draws` times as many rows, and a sampling method's own noise counts as change.
    """
    problem = evaluation.problem
    problem.require_quantities()
    reach = radius * _spread(problem) * problem.by_number(scored_features(evaluation))
    indices = torch.arange(len(problem.inputs), device=problem.inputs.device)
    worst = []
    for rows in indices.split(max(1, problem.batch_rows // draws)):
        copies = rows.repeat_interleave(draws)
        part = problem.take(copies)
        noise = torch.rand(part.inputs.shape, generator=problem.generator).to(part.inputs)
        nudge = noise.mul_(2).sub_(1).mul_(reach[copies])
        nudged = evaluation.explain(replace(part, inputs=part.inputs + nudge))
        before = evaluation.attributions[rows].reshape(len(rows), 1, -1).double()
        change = (nudged.reshape(len(rows), draws, -1) - before).norm(dim=2).amax(1)
        size = before[:, 0].norm(dim=1)
        # From all zeros, any change is total.
        worst.append(torch.where(size > 0, change / size, change.sign()))
    return torch.cat(worst)


def _spread(problem: bench.Problem) -> Tensor:
    """Each feature's deviation in the background or, if that is one row, around the baseline."""
    axis = int(problem.background_per_row)
    if problem.background.shape[axis] > 1:
        return problem.background.std(axis, correction=0)
    return (problem.inputs - problem.baseline).square().mean(0).sqrt()
