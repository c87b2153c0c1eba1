"""Models that do not map a tensor to a tensor, made to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from bench.core.models import call
from bench.errors import UsageError
from bench.subjects.rows import as_tensor

from .exported import first_tensor


def as_outputs(result: Any, rows: Tensor) -> Tensor:
    """A model's answer as (rows, outputs), of the rows' type and on their device."""
    return as_shaped(result, rows).reshape(len(rows), -1).to(rows)


def as_shaped(result: Any, rows: Tensor) -> Tensor:
    """A model's answer as a tensor, in its own shape."""
    result = first_tensor(result)
    if isinstance(result, tuple | dict) or (
        isinstance(result, list) and result and np.ndim(result[0]) > 1
    ):
        raise UsageError(
            f"the model returned a {type(result).__name__} of {len(result)} things; "
            "wrap it in a function that returns the one to explain"
        )
    values = result if isinstance(result, Tensor) else as_tensor(result, "the model's output")
    # A model that ends in squeeze() loses the first axis of a single row.
    if len(rows) > 1 and values.shape[:1] != rows.shape[:1]:
        raise UsageError(
            f"the model returned shape {tuple(values.shape)} for {len(rows)} rows; "
            "it must take a batch of rows and return one result for each"
        )
    return values


class Around(nn.Module):
    """One of our modules around the user's model."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.training = False

    @property
    def original(self) -> Any:
        return self.model.original if isinstance(self.model, Around | Function) else self.model


class Tidied(Around):
    """A module, or one of its methods, with its answer as (rows, outputs).

    dtype: what it takes, if not the rows' own type.
    """

    def __init__(
        self, model: nn.Module, method: str = "__call__", dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(model)
        self.method = method
        self.dtype = dtype

    def answer(self, rows: Tensor) -> Any:
        return getattr(self.model, self.method)(rows.to(self.dtype) if self.dtype else rows)

    def forward(self, rows: Tensor) -> Tensor:
        return as_outputs(self.answer(rows), rows)


class RowByRow(Around):
    """Gives `model` one row at a time. Dynamic quantisation scales a whole batch alike."""

    def forward(self, rows: Tensor) -> Tensor:
        return torch.cat([call(self.model, row).reshape(1, -1) for row in rows.split(1)])


@dataclass(frozen=True)
class Function:
    """Calls `original` on rows in the form and type that it takes; gives (rows, outputs)."""

    original: Callable[[Any], Any]
    form: Literal["tensor", "array"]
    dtype: torch.dtype | None = None

    def answer(self, rows: Tensor) -> Any:
        given: Any = rows.to(self.dtype or rows.dtype)
        return self.original(given if self.form == "tensor" else given.numpy(force=True).copy())

    def __call__(self, rows: Tensor) -> Tensor:
        return as_outputs(self.answer(rows), rows)
