"""One row of a file, under several methods."""

from contextlib import closing
from typing import Any

import torch

from bench.core.threads import pinned
from bench.errors import Skip, UsageError
from bench.registry.entries import Bound, Method
from bench.running import own
from bench.subjects.rows import take

from .engine import Engine
from .explanation import Explanation
from .opening import OpenedFile, cores, failures_named

DEFAULT_METHODS = 4


def explain(
    data: OpenedFile, row: int, named: list[Bound[Method]], seed: int, jobs: int | None
) -> tuple[list[Explanation], list[str]]:
    """The row's explanation by each method that takes it, and the reasons of the others."""
    rows, position, target = _read(data, row), torch.tensor([row]), data.options.target
    explanations, skipped = [], []
    with pinned(cores(jobs)), failures_named(f"row {row}"):
        case, _ = data.subject.aimed(rows, target, position)
        for method in named or own.default_methods(case.scored_problem)[:DEFAULT_METHODS]:
            try:
                whole = Engine(data.subject, method, seed).explain(rows, target, position)
            except Skip as reason:
                skipped.append(str(reason))
            else:
                explanations.append(Explanation.of(whole)[0])
    if not explanations:
        raise UsageError("; ".join(skipped))
    return explanations, skipped


def _read(data: OpenedFile, row: int) -> Any:
    if row >= data.sample.total:
        raise UsageError(f"there is no row {row}: the rows are 0 to {data.sample.total - 1}")
    with closing(data.chunks()) as chunks:
        holding = ((start, chunk) for start, chunk in chunks if row < start + chunk.shape[0])
        start, chunk = next(holding)
    return take(chunk, [row - start])
