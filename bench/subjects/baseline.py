"""The row that stands for "feature removed"."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.errors import UsageError

from .reading.files import open_file
from .reading.sample import Sample, draw
from .reading.source import Drop, Source, from_object
from .rows import Names, as_tensor, is_pandas, order_of, require_finite


def choose(given: Any, sample: Sample, names: Names | None, drop: Drop) -> tuple[Tensor, str]:
    """One row, flat, and what it is in words."""
    word = given.strip().lower() if isinstance(given, str) else None
    if given is None or word == "mean":
        return sample.mean.flatten(), "the data's mean"
    if word == "median":
        # The lower median is a value of the column, so categories stay valid.
        return sample.rows.median(0).values.flatten(), f"the median of {len(sample.rows):,} rows"
    if word is not None:
        with suppress(ValueError):
            given = 0.0 if word in ("zero", "zeros") else float(word)
    optional = Drop(drop.names, optional=True)
    if isinstance(given, str | os.PathLike):
        if not Path(given).is_file():
            raise UsageError(
                f"the baseline must be mean, median, zero, a number or a file, not {str(given)!r}"
            )
        with open_file(Path(given), optional, one_row=True) as source:
            return _only_row(source, sample, names), f"the row in {Path(given).name}"
    if is_pandas(given, "Series"):
        given = given.to_frame().T.infer_objects()
    if is_pandas(given):
        return _only_row(from_object(given, optional, "the baseline"), sample, names), "a given row"
    values = as_tensor(given, "the baseline").cpu().double()
    require_finite(values, "the baseline")
    if values.ndim == 0:
        return torch.full_like(
            sample.mean.flatten(), float(values)
        ), f"{float(values):g} everywhere"
    return _fitted(values, sample), "a given row"


def _only_row(source: Source, sample: Sample, names: Names | None) -> Tensor:
    found = draw(source, lambda _: 1)
    if found.total != 1:
        raise UsageError(f"the baseline must be one row, not {found.total:,}")
    row = found.rows[0]
    if names and source.names:
        row = row[order_of(names, source.names, "the baseline", "the data")]
    return _fitted(row, sample)


def _fitted(values: Tensor, sample: Sample) -> Tensor:
    row = tuple(sample.mean.shape)
    flat = (sample.mean.numel(),)
    same = tuple(values.shape) in (row, (1, *row), flat, (1, *flat))
    if not same and not (len(row) == 1 and values.numel() == row[0]):
        raise UsageError(f"the baseline has shape {tuple(values.shape)}; give one row, {row}")
    return values.flatten()
