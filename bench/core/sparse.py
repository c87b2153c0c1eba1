"""Wide rows of mostly zeros, which a model can take as their filled cells alone."""

from dataclasses import replace

import torch

from .models import Output, WithArguments
from .problem import Problem


def applies(problem: Problem) -> bool:
    """Whether the model takes sparse rows, and to remove a cell is to empty it."""
    model = problem.model
    if not isinstance(model, Output) or getattr(model.model, "takes_cells", None) is not True:
        return False
    return not problem.reference.any()


def narrowed(problem: Problem) -> Problem:
    """The same features and outputs, where a row holds only its filled cells, padded with zeros."""
    model, inputs = problem.model, problem.inputs
    assert isinstance(model, Output)
    rows, filled = inputs.nonzero(as_tuple=True)
    counts = rows.bincount(minlength=len(inputs))
    places = torch.arange(len(rows)) - (counts.cumsum(0) - counts)[rows]
    columns = torch.zeros(len(inputs), max(1, int(counts.max())), dtype=torch.long)
    cells = inputs.new_zeros(columns.shape)
    columns[rows, places], cells[rows, places] = filled, inputs[rows, filled]
    groups = (
        columns if problem.groups is None else problem.groups.expand_as(inputs).gather(1, columns)
    )
    on_cells = WithArguments(problem.adapter.on_cells, columns=columns)
    return replace(
        problem,
        model=Output(on_cells, model.target, model.counter),
        inputs=cells,
        baseline=cells.new_zeros(1, cells.shape[1]),
        background=cells.new_zeros(1, cells.shape[1]),
        groups=groups,
        group_count=problem.features,
    )
