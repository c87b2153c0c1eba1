"""Columns that a model reads only through a step, such as a category: no gradient reaches them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import bench
from bench.core.models import Output, RowCounter

from .autograd import leaf
from .watching import Call

_CASTS = frozenset(
    {"bool", "byte", "char", "int", "long", "short"}
    | {"as_tensor", "to", "to_copy", "type", "type_as"}
)
_STEPS = frozenset(
    {"eq", "ne", "gt", "ge", "lt", "le", "isin", "bucketize", "searchsorted", "argmax"}
    | {"round", "floor", "ceil", "trunc", "sign"}
)


def checked(problem: bench.Problem, values: Tensor) -> Tensor:
    """`values`, after `refuse_steps` if they leave some column at 0 in every row."""
    # The first rows are the quick test.
    if not values[:8].any(0).all() and not values.any(0).all():
        refuse_steps(problem)
    return values


def refuse_steps(problem: bench.Problem) -> None:
    """Raise Skip if a column moves the output through a step, and has no gradient."""
    first = problem.take(slice(1))
    if not _watched(first, first.inputs)[1]:
        return
    farthest = (problem.inputs - problem.baseline).abs().argmax(0).unique()
    few = problem.take(farthest[: problem.batch_rows])
    ends = leaf(few.baseline.expand_as(few.inputs)), leaf(few.inputs)
    (at_baseline, _), (output, steps) = (_watched(few, rows) for rows in ends)
    gradients = torch.cat(torch.autograd.grad((at_baseline + output).sum(), ends))

    def matter(columns: Tensor) -> bool:
        moved = few.inputs.flatten(1).clone()
        moved[:, columns] = few.baseline.flatten(1)[:, columns]
        other, others = _watched(few, moved.view(few.inputs.shape))
        return not torch.equal(other, output) and not all(map(torch.equal, steps, others))

    (columns,) = (~gradients.flatten(1).any(0)).nonzero(as_tuple=True)
    if not len(columns) or not matter(columns):
        return
    while len(columns) > 1:
        front, back = columns.chunk(2)
        columns = front if matter(front) else back
    place = ", ".join(map(str, np.unravel_index(int(columns), few.inputs.shape[1:])))
    raise bench.Skip(
        f"the model reads column {place} only through a step, such as a cast to an integer, "
        "so no gradient reaches it; use deeplift-complete or shapley-gp"
    )


def _watched(problem: bench.Problem, rows: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The output, and what each step in the model gave. Its rows do not count."""
    model = Output.of(problem.model, None, RowCounter())
    with _Steps() as steps:
        return model(rows.clone()), steps.results


class _Steps(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.results: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {})
        result = call()
        if isinstance(result, Tensor) and args and isinstance(args[0], Tensor):
            rounds = call.name in _CASTS and not result.is_floating_point()
            if args[0].is_floating_point() and (rounds or call.name in _STEPS):
                self.results.append(result.detach().clone())
        return result
