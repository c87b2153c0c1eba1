"""What a metric is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .case import Case
from .problem import Problem
from .returns import Returns


@dataclass(frozen=True)
class Cost:
    """What one call of a method on one case took. Memory is None where it cannot be read."""

    cpu_seconds: float = 0.0
    wall_seconds: float = 0.0
    model_rows: int = 0
    peak_memory_mb: float | None = None


@dataclass(frozen=True)
class Score:
    """A per-row metric's `values` (rows,), with a `curve` (rows, points) for reports to draw.

    The points are evenly spaced from 0 to 1.
    """

    values: Tensor
    curve: Tensor


@dataclass(frozen=True)
class Evaluation:
    """One method's answer on some rows of one case.

    case: those rows, with their references.
    problem: those rows on the noiseless, single-output model. Its generator is seeded anew for each
        metric, and alike for every method.
    attributions: the inputs' shape.
    output: (rows,), f(x).
    baseline_output: (rows,), f(baseline).
    base_value: (rows,), the output that the method says its attributions start from.
    returns: what the method declares that its attributions are.
    explain: runs the method again, with the same seed, on a changed `problem`.
    shared: for work that metrics have in common; it lasts as long as these rows and attributions.
    """

    case: Case
    problem: Problem
    attributions: Tensor
    output: Tensor
    baseline_output: Tensor
    base_value: Tensor
    returns: Returns
    explain: Callable[[Problem], Tensor]
    cost: Cost = field(default_factory=Cost)
    shared: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def importance(self) -> Tensor:
        """(features,): absolute attributions, scaled to sum to 1 in each row, then averaged."""
        return global_importance(self.attributions)

    def against(self, name: str) -> tuple[Tensor, Tensor]:
        """The attributions of the rows that a reference covers, and its values for them.

        Both are (those rows, features).
        """
        known = self.case.references[name]
        flat = self.attributions.flatten(1)
        if known.rows is None:
            return flat, known.values.reshape(1, -1).expand_as(flat)
        return flat[known.rows], known.values.flatten(1)


def global_importance(attributions: Tensor) -> Tensor:
    """(features,) in float64. A row of zeros adds nothing."""
    size = attributions.flatten(1).abs().double()
    total = size.sum(1, keepdim=True)
    return size.div_(torch.where(total > 0, total, 1.0)).mean(0)
