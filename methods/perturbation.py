"""Finite differences, one feature at a time."""

from dataclasses import replace

import torch
from torch import Tensor

import bench
from bench.core import coalitions


def _passes(problem: bench.Problem, players: int, **_: float) -> int:
    return (players + 1) * problem.reference.shape[1]


@bench.method(
    "perturbation", procedure="perturbation", default=True, takes="features", passes=_passes
)
def perturbation(problem: bench.Problem, *, factor: float = 0.0) -> Tensor:
    """The drop in output when one feature is removed.

    factor: the feature moves to baseline + factor · (input − baseline).
    """
    if factor == 0:
        return coalitions.drops(problem)
    problem.require_quantities()

    def drops(part: bench.Problem) -> Tensor:
        nearer = part.reference.lerp(part.inputs[:, None], factor)
        return coalitions.drops(replace(part, background=nearer, averaged=True))

    return torch.cat([drops(part) for part in problem.chunks(problem.reference.shape[1])])
