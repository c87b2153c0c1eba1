"""Gradients averaged along straight paths from a baseline, through Captum."""

from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import bench
from bench.core import coalitions

from ._captum.explainers import check_memory, explainer
from ._shared.autograd import gradients
from ._shared.batches import averaged, background_sets, by_chunks, copies
from ._shared.steps import checked

# Captum's own arithmetic is least for each step when a call holds a few.
_STEPS_PER_CALL = 5


@bench.method("ig", needs="gradients", default=True, takes="rows", passes=gradients("steps"))
def ig(
    problem: bench.Problem, *, steps: Annotated[int, Field(ge=1, le=5000)] = 50, stock: bool = False
) -> Tensor:
    """Captum's integrated gradients (Sundararajan et al. 2017), by Gauss–Legendre quadrature."""
    from ._captum.private_names import PartialIntegral, quadrature

    def integral(part: bench.Problem) -> Tensor:
        weights, points = quadrature(steps)
        size, total = max(1, part.batch_rows // len(part.inputs)), torch.zeros_like(part.inputs)
        captum = explainer(PartialIntegral, part, stock=False)
        for start in range(0, steps, size):
            some = slice(start, start + size)
            total += captum.over(part.inputs, part.baseline, weights[some], points[some])
        return total

    if stock:
        captum = explainer("IntegratedGradients", problem, stock=True, cost=steps)
        values = captum.attribute(problem.inputs, problem.baseline, n_steps=steps)
    else:
        values = by_chunks(problem, integral, cost=min(steps, _STEPS_PER_CALL))
    return checked(problem, values)


@bench.method(
    "gradientshap", needs="gradients", takes="rows", averages=False, passes=gradients("samples")
)
def gradientshap(
    problem: bench.Problem, *, samples: bench.Count = 50, stock: bool = False
) -> bench.Attribution:
    """Captum's GradientShap: gradients at random points between background rows and the input."""
    from ._captum.private_names import gradient_shap_step

    step = gradient_shap_step(problem.generator)

    def sampled(part: bench.Problem, some: range) -> Tensor:
        sets, rows = background_sets(part), len(part.inputs)
        picks = torch.randint(sets.shape[1], (len(some), rows), generator=part.generator)
        picks += torch.arange(len(sets)) * sets.shape[1]
        baselines = sets.flatten(0, 1).index_select(0, picks.flatten().to(sets.device))
        captum = explainer(step, part, stock=stock)
        return captum.attribute(copies(part.inputs, len(some)), baselines)

    if stock:
        check_memory(problem, samples * len(problem.inputs))
    values = averaged(problem, samples, sampled, whole=stock)
    base = coalitions.base_values(replace(problem, averaged=True))
    return bench.Attribution(checked(problem, values), base)
