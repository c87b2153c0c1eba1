"""A case's Shapley values on a sample of its rows: enumerated or estimated, and cached."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from bench.core import coalitions, seeding
from bench.core.case import Case, Reference
from bench.core.coalitions import Solver
from bench.core.models import weights
from bench.core.problem import Problem
from bench.core.seeding import generator
from bench.storage.cache import cached

from . import design, enumeration, gp, solvers

PROBES = 256  # coalitions whose values stand for the model in the cache's key
_MAKERS = (coalitions, seeding, enumeration, design, gp, solvers)
_SOURCES = (Path(__file__), *(Path(str(module.__file__)) for module in _MAKERS))


def reference(case: Case) -> Reference:
    """The reference that `case.shapley` plans."""
    rows = sample_rows(case)
    sample, budget = case.take(rows), case.shapley.budget
    parts = list(sample.scored_problems())
    evidence = list(_evidence(sample, parts))
    key = budget, [(part.dtype, part.shape) for part in evidence], seeding.content_digest(evidence)
    stored = cached("shapley", key, lambda: {"halves": _halves(parts, budget)}, sources=_SOURCES)
    halves = stored["halves"].to(rows.device)
    counts = coalitions.player_counts(sample.problem).tolist()
    estimated = sum(2**players > budget for players in counts)
    if not estimated:
        return Reference(halves[0], rows, enumeration.ENUMERATION)
    # Either half is as far from the mean of the two as that mean is, on average, from the truth.
    return Reference(
        halves.mean(0),
        rows,
        enumeration.ENUMERATION,
        note=f"Shapley values are estimated from {budget:,} coalitions where a row has more than "
        f"{budget.bit_length() - 1} players",
        yardstick=halves[0],
        yardstick_note="the Shapley estimate's own error",
    )


def sample_rows(case: Case) -> Tensor:
    """The rows that the reference covers, ascending, with at least one from each block."""
    counts = coalitions.player_counts(case.problem).cpu()
    blocks = torch.zeros_like(counts) if case.blocks is None else case.blocks.cpu()
    wanted = case.shapley.rows
    chosen = torch.zeros_like(counts, dtype=torch.bool)
    if isinstance(wanted, Tensor):
        chosen[wanted.cpu()] = True
        # A block that the plan misses gets its cheapest row.
        order, each = counts.argsort(stable=True), 1
        order = order[~torch.isin(blocks[order], blocks[chosen])]
    else:
        order = torch.randperm(len(counts), generator=generator("shapley-rows"))
        each = max(1, wanted // len(blocks.unique()))
    # A row without players says nothing about a method, so it is the last choice.
    order = order[(counts[order] == 0).argsort(stable=True)]
    for block in blocks[order].unique():
        chosen[order[blocks[order] == block][:each]] = True
    return chosen.nonzero()[:, 0].to(case.problem.inputs.device)


def _halves(parts: list[tuple[Tensor, Problem]], budget: int) -> Tensor:
    """(2, rows, ...): two independent estimates on half the budget, or the exact values twice."""
    draws = generator("shapley-reference")

    @cache
    def estimator(players: int) -> Solver:
        return gp.estimator(players, budget // 2, draws)

    like = parts[0][1].inputs
    halves = like.new_empty(2, sum(len(rows) for rows, _ in parts), *like.shape[1:])
    for rows, problem in parts:
        small = coalitions.player_counts(problem) < budget.bit_length()
        if not small.all():
            for half in halves:
                half[rows[~small]] = coalitions.solve(problem.take(~small), estimator)
        if small.any():
            halves[:, rows[small]] = enumeration.exact(problem.take(small))
    return halves


def _evidence(sample: Case, parts: list[tuple[Tensor, Problem]]) -> Iterator[Tensor]:
    """What the values depend on. Outputs stand in for code, and for models without weights."""
    yield from (sample.problem.inputs, sample.problem.baseline)
    if sample.targets is not None:
        yield sample.targets
    yield from weights(sample.scored_model)
    count = max(8, PROBES // len(sample.problem.inputs))
    chance = torch.rand(count, sample.problem.features, generator=generator("shapley-probes"))
    present = chance < torch.linspace(0, 1, count)[:, None]
    for _, problem in parts:
        yield coalitions.values(problem, present)
