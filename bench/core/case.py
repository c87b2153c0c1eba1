"""What a task yields: a problem, and what is known about its right answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .figures import Figure
from .models import Output, for_rows
from .problem import Model, Problem


@dataclass(frozen=True)
class Reference:
    """A known answer that metrics compare with.

    values: one for the whole case if `rows` is None; otherwise values[i] belongs to row rows[i].
    procedure: how it was made. A method that declares the same one is not ranked against it.
    note: a line that reports show, such as "estimated from 8,192 coalitions a row".
    yardstick: a second answer of the same shape, whose score shows how much agreement to expect.
    yardstick_note: what that second answer is.
    """

    values: Tensor
    rows: Tensor | None = None
    procedure: str | None = None
    note: str = ""
    yardstick: Tensor | None = None
    yardstick_note: str = ""

    @classmethod
    def per_row(cls, values: Tensor, **details: Any) -> "Reference":
        """A reference with one value for each of the case's rows."""
        return cls(values, torch.arange(len(values), device=values.device), **details)

    def take(self, rows: Tensor) -> "Reference":
        """The part that belongs to `rows` (ascending), renumbered from 0."""
        if self.rows is None:
            return self
        kept = torch.isin(self.rows, rows)
        return replace(
            self,
            values=self.values[kept],
            rows=torch.searchsorted(rows, self.rows[kept]),
            yardstick=None if self.yardstick is None else self.yardstick[kept],
        )


@dataclass(frozen=True)
class ShapleyPlan:
    """How much to spend on a case's Shapley reference.

    rows: how many rows to sample, spread evenly over the blocks (at least one each), or which.
    budget: model rows for each. A row is enumerated if that fits, and estimated otherwise.
    """

    rows: int | Tensor = 8
    budget: int = 2**16


@dataclass(frozen=True)
class Shown:
    """One row as a person sees it.

    names: of its features, which for a text are its words or tokens. Padding has none.
    cells: for a table, each feature's value.
    pixels: for an image, (height, width, 3) bytes.
    """

    names: Sequence[str]
    cells: Sequence[str] | None = None
    pixels: Tensor | None = None


@dataclass(frozen=True)
class Case:
    """One problem of a task.

    references: by name. The built-in metrics read
        "importance": non-negative, of one row's shape, or one per row;
        "mask": true where the evidence lies, of one row's shape, or one per row;
        "dummies": true on features that the model ignores, likewise;
        "shapley": per row; computed as `shapley` plans, unless the task gives it.
    targets: (rows,) integers. With them, `problem.model` returns (rows, outputs), and the core
        hands methods and metrics a model with one output.
    target_names: what the outputs are called, by position.
    unit: cases of one unit (an agent's ads, say) are averaged. The name by default.
    blocks: (rows,) integers. With them, each block of rows is a unit; for tasks with one model.
    row_numbers: (rows,), where each row stands in the user's data; saved with the attributions.
    row_names: what the user calls each row, such as an image's file.
    facts: numbers about the unit that reports show, such as its accuracy.
    notes: lines that reports show with the task.
    noiseless: where `problem.model` draws noise, the model that metrics and references use.
    players_only: score only the features that differ from the reference, as if alone.
    picture: (the method's label, its attributions) -> a figure to keep with the cell.
    show: a row's position in the case -> that row as a person sees it.
    """

    name: str
    problem: Problem
    references: Mapping[str, Reference] = field(default_factory=dict)
    targets: Tensor | None = None
    unit: str | None = None
    blocks: Tensor | None = None
    feature_names: Sequence[str] | None = None
    row_numbers: Tensor | None = None
    facts: Mapping[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    noiseless: Model | None = None
    players_only: bool = False
    shapley: ShapleyPlan = field(default_factory=ShapleyPlan)
    picture: Callable[[str, Tensor], Figure] | None = None
    show: Callable[[int], Shown] | None = None
    target_names: Sequence[str] | None = None
    row_names: Sequence[str] | None = None

    def take(self, rows: Tensor) -> "Case":
        """The same case on some of its rows (ascending)."""
        if len(rows) == len(self.problem.inputs):
            return self
        names, rows = self.row_names, rows.to(self.problem.inputs.device)
        return replace(
            self,
            problem=self.problem.take(rows),
            references={name: known.take(rows) for name, known in self.references.items()},
            targets=None if self.targets is None else self.targets[rows],
            blocks=None if self.blocks is None else self.blocks[rows],
            row_numbers=None if self.row_numbers is None else self.row_numbers[rows],
            row_names=None if names is None else [names[row] for row in rows.tolist()],
            noiseless=None if self.noiseless is None else for_rows(self.noiseless, rows),
            show=None,
        )

    @property
    def scored_model(self) -> Model:
        return self.problem.model if self.noiseless is None else self.noiseless

    @property
    def scored_problem(self) -> Problem:
        """The problem on the noiseless model, with each row's target as its one output."""
        return replace(self.problem, model=Output.of(self.scored_model, self.targets))
