"""What a task yields: a problem, and what is known about its right answer."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .figures import Figure
from .models import Output, for_rows
from .problem import Model, Problem


class Shareable(str):
    """A note on a user's model that is known to quote none of the data, so report.html shows it."""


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
    numbers: for a row of two axes, such as channels over time, the row itself.
    question, answer: for a language model's answer, whose features are its sources.
    """

    names: Sequence[str]
    cells: Sequence[str] | None = None
    pixels: Tensor | None = None
    numbers: Tensor | None = None
    question: str | None = None
    answer: str | None = None

    @classmethod
    def of_cells(cls, names: Sequence[str], values: Iterable[Any]) -> "Shown":
        return cls(names, [_cell_text(value) for value in values])


def _cell_text(value: Any) -> str:
    if value is None or (not isinstance(value, str) and str(value) in ("nan", "<NA>", "NaT")):
        return "missing"
    if not isinstance(value, float | np.floating):
        return str(value)
    return f"{value:.15g}" if value.is_integer() else f"{value:.6g}"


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
    row_names: (rows,), what the user calls each row, such as its id or an image's file.
    id_name: the column that holds those names in outputs.
    row_lines: (rows,), each row's line in a file that has empty rows.
    facts: numbers about the unit that reports show, such as its accuracy.
    notes: lines that reports show with the task.
    noiseless: where `problem.model` draws noise, the model that metrics and references use.
    players_only: score only the features that differ from the reference, as if alone.
    picture: (the method's label, its attributions) -> a figure to keep with the cell.
    show: a row's position in the case -> that row as a person sees it.
    second: the same rows and features under another removal, which only metrics see.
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
    row_names: np.ndarray | None = None
    id_name: str = "name"
    row_lines: np.ndarray | None = None
    second: Problem | None = None

    def take(self, rows: Tensor) -> "Case":
        """The same case on some of its rows (ascending)."""
        if len(rows) == len(self.problem.inputs):
            return self
        places, rows = rows.cpu().numpy(), rows.to(self.problem.inputs.device)
        return replace(
            self,
            problem=self.problem.take(rows),
            references={name: known.take(rows) for name, known in self.references.items()},
            targets=None if self.targets is None else self.targets[rows],
            blocks=None if self.blocks is None else self.blocks[rows],
            row_numbers=None if self.row_numbers is None else self.row_numbers[rows],
            row_names=None if self.row_names is None else self.row_names[places],
            row_lines=None if self.row_lines is None else self.row_lines[places],
            noiseless=None if self.noiseless is None else for_rows(self.noiseless, rows),
            second=None if self.second is None else self.second.take(rows),
            show=None,
        )

    def labels(self, taken: Collection[str] = ()) -> dict[str, np.ndarray]:
        """The columns that tell its rows apart in an output: `row`, then any id and `line`."""
        numbers = self.row_numbers
        rows = np.arange(len(self.problem.inputs)) if numbers is None else numbers.numpy(force=True)
        taken = [*taken, self.id_name] if self.row_names is not None else taken
        found = {unlike("row", taken): rows}
        if self.row_names is not None:
            found[self.id_name] = self.row_names
        if self.row_lines is not None:
            found[unlike("line", taken)] = self.row_lines
        return found

    @property
    def scored_model(self) -> Model:
        return self.problem.model if self.noiseless is None else self.noiseless

    @property
    def scored_problem(self) -> Problem:
        """The problem on the noiseless model, with each row's target as its one output."""
        return replace(self.problem, model=Output.of(self.scored_model, self.targets))


def unlike(name: str, taken: Collection[str]) -> str:
    """Our column's name, with underscores before it where a user's column has the same one."""
    while name in taken:
        name = f"_{name}"
    return name


def row_title(at: int, numbers: Any, names: np.ndarray | None, id_name: str | None) -> str:
    """What pages call the row at this position: its file, its id, or else its number."""
    if names is None:
        return f"Row {at if numbers is None else int(numbers[at]):,}"
    return str(names[at]) if id_name == "name" else f"{id_name} {names[at]}"
