"""Finite differences, one feature at a time."""

from dataclasses import replace

from torch import Tensor

import bench
from bench.core import coalitions

from ._batches import by_chunks


@bench.method("perturbation", procedure="perturbation", default=True)
def perturbation(problem: bench.Problem, *, factor: float = 0.0) -> Tensor:
    """The drop in output when one feature moves to the baseline.

    factor: the feature moves to baseline + factor · (input − baseline).
    """
    if factor == 0:
        return coalitions.drops(problem)

    def drops(part: bench.Problem) -> Tensor:
        return coalitions.drops(replace(part, baseline=part.baseline.lerp(part.inputs, factor)))

    return by_chunks(problem, drops)
