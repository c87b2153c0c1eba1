"""Simpler problems, for methods and metrics that take numbers and not features."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from .models import for_rows, held_per_row
from .problem import Problem


def alike_rows(problem: Problem) -> list[Tensor]:
    """The sets of rows that have the same target and the same further inputs."""
    held = held_per_row(problem.model)
    if not held:
        return [torch.arange(len(problem.inputs), device=problem.inputs.device)]
    described = torch.cat([values.reshape(len(values), -1).double() for values in held], 1)
    _, kinds, counts = described.unique(dim=0, return_inverse=True, return_counts=True)
    return list(kinds.argsort(stable=True).split(counts.tolist()))


def of_one_kind(problem: Problem) -> Problem:
    """For rows that are alike: the same problem on a model that takes any rows in any order."""
    return replace(problem, model=for_rows(problem.model, slice(1)))


def on_baseline(problem: Problem, baseline: Tensor) -> Problem:
    """With one baseline in place of the reference, and each number a feature."""
    return replace(problem, baseline=baseline, averaged=False, groups=None)


def on_each_baseline(problem: Problem) -> Iterator[Problem]:
    """A problem for each row of the reference."""
    for baseline in problem.reference.unbind(1):
        yield on_baseline(problem, baseline)


def on_several_baselines(problem: Problem) -> Iterator[Problem]:
    """The same in fewer parts. Each holds whole copies of the rows, one copy for each baseline."""
    count, device = len(problem.inputs), problem.inputs.device
    for some in problem.reference.split(max(1, problem.batch_rows // count), 1):
        if some.shape[1] == 1:
            yield on_baseline(problem, some[:, 0])
            continue
        copies = problem.take(torch.arange(count, device=device).repeat(some.shape[1]))
        yield on_baseline(copies, some.expand(count, *some.shape[1:]).transpose(0, 1).flatten(0, 1))
