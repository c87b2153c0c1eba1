"""A random sample of a stream of rows, and the mean of them all, in one pass."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import bench
from bench.errors import UsageError

from .source import Source


@dataclass(frozen=True)
class Sample:
    """rows: in random order, so that any first part of them is a sample too.

    positions: (rows,), where each is in the data, from 0.
    mean: of all the data's rows, in float64.
    total: how many rows the data has.
    """

    rows: Tensor
    positions: Tensor
    mean: Tensor
    total: int


def draw(source: Source, size_for: Callable[[int], int]) -> Sample:
    """Keep the `size_for(features)` rows with the smallest lots.

    A row's lot depends on its position alone, so the same rows come from any kind of file.
    """
    generator = bench.generator("own rows")
    parts: list[tuple[Tensor, Tensor, Tensor]] = []
    total, bar = 0, 1.0
    for chunk in source.chunks:
        if not total:
            size = size_for(chunk[0].numel())
            # Summing around the first row keeps the mean of a constant column exact.
            origin = chunk[0].double().clone()
            offset = torch.zeros_like(origin)
        offset += (chunk - origin).sum(0)
        lots = torch.rand(len(chunk), generator=generator, dtype=torch.float64)
        (lucky,) = (lots < bar).nonzero(as_tuple=True)
        parts.append((lots[lucky], lucky + total, chunk[lucky]))
        total += len(chunk)
        if sum(len(part[0]) for part in parts) > 2 * size:
            parts = [_smallest(parts, size)]
            bar = float(parts[0][0][-1])
    if not total:
        raise UsageError("there are no rows")
    _, positions, rows = _smallest(parts, size)
    return Sample(rows, positions, origin + offset / total, total)


def _smallest(
    parts: list[tuple[Tensor, Tensor, Tensor]], size: int
) -> tuple[Tensor, Tensor, Tensor]:
    lots, positions, rows = (torch.cat(pieces) for pieces in zip(*parts, strict=True))
    best = lots.argsort()[:size]
    return lots[best], positions[best], rows[best]
