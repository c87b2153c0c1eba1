"""Columns that a model turns into integers, such as categories: no gradient reaches them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import bench
from bench.core.models import Output, RowCounter

from ._autograd import leaf

_CASTS = frozenset(
    {"byte", "char", "int", "long", "short", "to", "type", "type_as", "_to_copy", "as_tensor"}
    | {"bucketize", "searchsorted"}
)


def checked(problem: bench.Problem, values: Tensor) -> Tensor:
    """`values`, after `refuse_casts` if they leave some column at 0 in every row."""
    if not values[:8].any(0).all() and not values.any(0).all():
        refuse_casts(problem)
    return values


def refuse_casts(problem: bench.Problem) -> None:
    """Raise Skip if a column moves the output through a cast to an integer, and has no gradient."""
    first = problem.take(slice(1))
    if not _watched(first, first.inputs)[1]:
        return
    farthest = (problem.inputs - problem.baseline).abs().argmax(0).unique()
    few = problem.take(farthest[: problem.batch_rows])
    rows = leaf(few.inputs)
    output, integers = _watched(few, rows)
    (gradient,) = torch.autograd.grad(output.sum(), rows)

    def matter(columns: Tensor) -> bool:
        moved = few.inputs.flatten(1).clone()
        moved[:, columns] = few.baseline.flatten(1)[:, columns]
        other, others = _watched(few, moved.view(rows.shape))
        return not torch.equal(other, output) and not all(map(torch.equal, integers, others))

    (columns,) = (~gradient.flatten(1).any(0)).nonzero(as_tuple=True)
    if not len(columns) or not matter(columns):
        return
    while len(columns) > 1:
        front, back = columns.chunk(2)
        columns = front if matter(front) else back
    place = ", ".join(map(str, np.unravel_index(int(columns), rows.shape[1:])))
    raise bench.Skip(
        f"the model turns column {place} into an integer, so no gradient reaches it; "
        "use deeplift-complete or shapley-gp"
    )


def _watched(problem: bench.Problem, rows: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The output, and the integers that the model made of real numbers. Its rows do not count."""
    model = Output.of(problem.model, None, RowCounter())
    with _Casts() as casts:
        return model(rows.clone()), casts.integers


class _Casts(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.integers: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in _CASTS and isinstance(result, Tensor) and args and isinstance(args[0], Tensor):
            whole = not result.is_floating_point() and result.dtype != torch.bool
            if whole and args[0].is_floating_point():
                self.integers.append(result.clone())
        return result
