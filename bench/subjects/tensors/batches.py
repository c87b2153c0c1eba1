"""A user's tensors by name or position, and the same one row at a time, to be sampled."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from bench.errors import UsageError, describe

Key = int | str


@dataclass(frozen=True)
class Batch:
    """parts: tensors with the same number of rows. form: what the user held them in."""

    parts: dict[Key, Tensor]
    form: Literal["tensor", "tuple", "dict"]

    @classmethod
    def of(cls, data: Any, what: str = "the data") -> "Batch":
        if isinstance(data, Batch):
            return data
        if isinstance(data, np.ndarray) and data.dtype == object and data.size:
            return _stacked(data[:, 0].tolist())
        parts = {key: as_part(value, f"input {key!r} of {what}") for key, value in keyed(data)}
        sizes = {key: len(part) if part.ndim else 0 for key, part in parts.items()}
        if len(set(sizes.values())) != 1 or 0 in sizes.values():
            found = ", ".join(f"{key!r} has {size}" for key, size in sizes.items())
            raise UsageError(f"each input of {what} must have the same rows, but {found or 'none'}")
        if isinstance(data, Mapping):
            return cls(parts, "dict")
        return cls(parts, "tuple" if isinstance(data, tuple) else "tensor")

    @property
    def count(self) -> int:
        return len(next(iter(self.parts.values())))

    @property
    def shape(self) -> tuple[int]:
        return (self.count,)

    def __getitem__(self, rows: Any) -> "Batch":
        return self.take(rows)

    def take(self, rows: Any) -> "Batch":
        return Batch({key: part[rows].clone() for key, part in self.parts.items()}, self.form)

    def replacing(self, parts: Mapping[Key, Tensor]) -> "Batch":
        return Batch({**self.parts, **parts}, self.form)

    def one_by_one(self) -> np.ndarray:
        """(rows, 1), of batches of one row."""
        rows = np.empty((self.count, 1), dtype=object)
        rows[:, 0] = [self.take(slice(row, row + 1)) for row in range(self.count)]
        return rows

    def passed_to(self, model: Any) -> Any:
        if self.form == "dict":
            return model(**{str(name): part for name, part in self.parts.items()})
        return model(*self.parts.values())

    def as_given(self) -> Any:
        if self.form == "dict":
            return self.parts
        return tuple(self.parts.values()) if self.form == "tuple" else self.parts[0]


def is_several(data: Any) -> bool:
    """A tuple of flat arrays is the rows of one table."""
    if isinstance(data, Mapping):
        return any(isinstance(part, Tensor | np.ndarray) for part in data.values())
    arrays = isinstance(data, tuple) and any(isinstance(p, Tensor | np.ndarray) for p in data)
    return arrays and any(getattr(part, "ndim", 0) > 1 for part in data)


def keyed(data: Any) -> list[tuple[Key, Any]]:
    if isinstance(data, Mapping):
        return list(data.items())
    return list(enumerate(data)) if isinstance(data, tuple) else [(0, data)]


def as_part(value: Any, what: str) -> Tensor:
    try:
        part = value.detach().clone() if isinstance(value, Tensor) else torch.tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"{what} is no tensor ({describe(error)}); bind what is the same for all rows in a "
            "module or function of your own"
        ) from None
    if part.is_complex() or part.layout != torch.strided:
        raise UsageError(f"{what} must be a dense tensor of real numbers")
    return part


def _stacked(rows: list[Batch]) -> Batch:
    parts = {key: torch.cat([row.parts[key] for row in rows]) for key in rows[0].parts}
    return Batch(parts, rows[0].form)
