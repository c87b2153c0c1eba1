"""Working through a problem a batch at a time, so that memory does not grow with its rows."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

import bench
from bench.core.models import for_rows
from bench.core.spread import Spread

Explain = Callable[[bench.Problem], tuple[Tensor, Tensor]]
"""One batch → its attributions, and the output at each row's baseline."""


def by_chunks(
    problem: bench.Problem,
    explain: Callable[[bench.Problem], Tensor],
    *,
    cost: int = 1,
    whole: bool = False,
) -> Tensor:
    """Join the attributions of parts that each fill a batch; with `whole`, there is one part."""
    if whole or len(problem.inputs) * cost <= problem.batch_rows:
        return explain(problem).detach()
    values, start = problem.inputs.new_empty(len(problem.inputs), *problem.feature_shape), 0
    for part in problem.chunks(cost):
        values[start : start + len(part.inputs)] = explain(part).detach()
        start += len(part.inputs)
    return values


def background_sets(problem: bench.Problem) -> Tensor:
    """The background as (1 or rows, n, ...)."""
    return problem.background if problem.background_per_row else problem.background[None]


def draw(problem: bench.Problem, count: int | None) -> Tensor:
    """The positions of `count` distinct background rows; of all, for None or if there are fewer."""
    size = background_sets(problem).shape[1]
    if count is None or size <= count:
        return torch.arange(size)
    return torch.randperm(size, generator=problem.generator)[:count]


def averaged(
    problem: bench.Problem,
    count: int,
    explain: Callable[[bench.Problem, range], Tensor],
    *,
    cost: int = 1,
    whole: bool = False,
) -> Tensor:
    """The mean of `count` attributions per row. `explain` gives some, as (some × rows, ...)."""

    def mean(part: bench.Problem) -> Tensor:
        rows = len(part.inputs)
        size = count if whole else max(1, part.batch_rows // cost // rows)
        total = torch.zeros_like(part.inputs)
        for start in range(0, count, size):
            values = explain(part, range(count)[start : start + size])
            total += values.detach().unflatten(0, (-1, rows)).sum(0)
        return total.div_(count)

    return by_chunks(problem, mean, cost=cost * count, whole=whole)


def copies(rows: Tensor, times: int) -> Tensor:
    """All the rows, `times` times over: the order in which a model knows them."""
    return rows.expand(times, *rows.shape).flatten(0, 1)


def over_background(
    problem: bench.Problem, chosen: Tensor, explain: Explain, *, whole: bool = False
) -> bench.Attribution:
    """DeepLIFT's mean attributions, base values and errors, from the `chosen` background rows."""
    # Made up front: small tensors kept between batches would fragment the heap.
    bases, done = problem.inputs.new_zeros(len(problem.inputs)), 0
    chosen = chosen.to(problem.inputs.device)
    is_reference = problem.is_sampled and len(chosen) == problem.reference.shape[1]
    spread = Spread(problem) if is_reference else None

    def paired(part: bench.Problem, some: range) -> Tensor:
        nonlocal done
        rows = len(part.inputs)
        baselines = background_sets(part)[:, chosen[some.start : some.stop]]
        owners = copies(torch.arange(rows, device=part.inputs.device), len(some))
        pairs = replace(
            part,
            model=for_rows(part.model, owners),
            inputs=copies(part.inputs, len(some)),
            baseline=baselines.expand(rows, *baselines.shape[1:]).transpose(0, 1).flatten(0, 1),
            background=part.inputs[:1],  # no longer used
            averaged=False,
        )
        values, outputs = explain(pairs)
        if spread is not None:
            spread.add(problem.by_feature(values), slice(done, done + rows))
        bases[done : done + rows] += outputs.reshape(-1, rows).sum(0)
        done += rows if some.stop == len(chosen) else 0
        return values

    values = averaged(problem, len(chosen), paired, cost=2, whole=whole)
    errors = None if spread is None else spread.errors()
    return bench.Attribution(values, bases.div_(len(chosen)), errors=errors)
