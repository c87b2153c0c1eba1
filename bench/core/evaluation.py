"""What a metric is given, and what it gives back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from . import coalitions, seeding
from .case import Case
from .declarations import Returns
from .problem import Problem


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
class Shared:
    """Draws and outputs that are the same for every method, so that they are worked out once."""

    seed: int = 0
    found: dict[str, Tensor] = field(default_factory=dict)

    def part(self, name: Any) -> "Shared":
        """The same store, for some of the rows."""
        return Shared(seeding.stream(self.seed, name), self.found)

    def generator(self, name: Any) -> torch.Generator:
        return seeding.generator(self.seed, name)

    def once(self, name: Any, build: Callable[[], Tensor]) -> Tensor:
        key = seeding.digest(self.seed, name)
        if key not in self.found:
            self.found[key] = build()
        return self.found[key]


@dataclass(frozen=True)
class Evaluation:
    """One method's answer on some rows of one case.

    case: those rows, with their references.
    problem: those rows on the noiseless, single-output model. Its generator is seeded anew for each
        metric, and alike for every method.
    attributions: (rows, *problem.feature_shape).
    output: (rows,), f(x).
    baseline_output: (rows,), the output on the reference.
    base_value: (rows,), the output that the method says its attributions start from.
    returns: what the method declares that its attributions are.
    explain: runs the method again, with the same seed, on a changed `problem`.
    shared: for work on these rows that does not depend on the method.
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
    shared: Shared = field(default_factory=Shared)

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

    def take(self, rows: Tensor) -> "Evaluation":
        """The same evaluation on some of its rows (ascending)."""
        if len(rows) == len(self.output):
            return self
        return replace(
            self,
            case=self.case.take(rows),
            problem=self.problem.take(rows),
            attributions=self.attributions[rows],
            output=self.output[rows],
            baseline_output=self.baseline_output[rows],
            base_value=self.base_value[rows],
            shared=self.shared.part(rows.tolist()),
        )

    def without_padding(self) -> Iterator[tuple[Tensor, "Evaluation"]]:
        """For each number of players: those rows, and their evaluation with no other features."""
        plays = coalitions.players(self.problem)
        plays[:, 0] |= ~plays.any(1)  # a row without players keeps one feature, to no effect
        counts = plays.sum(1)
        for count in counts.unique().tolist():
            rows = (counts == count).nonzero()[:, 0]
            part, own = self.take(rows), plays[rows]
            # Players are numbered from 1 here, so that 0 can stand for all the rest.
            numbered = part.problem.by_number(own.cumsum(1) * own)
            if (old := part.problem.groups) is not None:
                numbered = numbered[:, *(slice(size) for size in old.shape[1:])]
            problem = replace(part.problem, groups=numbered - 1, group_count=count)
            attributions = part.attributions.flatten(1)[own].view(-1, count)
            yield rows, replace(part, problem=problem, attributions=attributions)


def global_importance(attributions: Tensor) -> Tensor:
    """(features,) in float64. A row of zeros adds nothing."""
    size = attributions.flatten(1).abs().double()
    total = size.sum(1, keepdim=True)
    return size.div_(torch.where(total > 0, total, 1.0)).mean(0)
