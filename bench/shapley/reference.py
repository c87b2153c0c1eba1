"""A case's Shapley values on a sample of its rows: enumerated or estimated, and cached."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from bench.core import coalitions, seeding
from bench.core.case import Case, Reference, Shareable
from bench.core.models import held_per_row, weights
from bench.core.problem import Problem
from bench.core.seeding import generator
from bench.storage.cache import cached

from . import background, budgets, enumeration, surrogate, trees

PROBES = 256  # model rows, at least, whose outputs stand for the model in the cache's key
_HERE = Path(__file__).parent
_SOURCES = (
    Path(coalitions.__file__),
    *sorted(_HERE.glob("*.py")),
    *sorted(_HERE.glob("surrogate/*.py")),
)


def reference(case: Case) -> Reference:
    """Exact values on all rows where a model's trees give them, else what `case.shapley` plans.

    They are against the problem's population, where it has one.
    """
    if (values := trees.exact(case.scored_problem)) is not None:
        return Reference.per_row(values, procedure=trees.PROCEDURE)
    rows = sample_rows(case)
    problem, budget = case.take(rows).scored_problem, case.shapley.budget
    if surrogate.suits(problem) and surrogate.enumerates(problem, budget):
        assert problem.population is not None
        problem = replace(problem, background=problem.population, population=None)
    evidence = list(_evidence(problem))
    key = budget, [(part.dtype, part.shape) for part in evidence], seeding.content_digest(evidence)
    small = (enumeration.model_rows(problem) <= budget) & (not surrogate.suits(problem))
    stored = cached(
        "shapley", key, lambda: {"halves": _halves(problem, small, budget)}, sources=_SOURCES
    )
    halves = stored["halves"].to(rows.device)
    if small.all():
        return Reference(halves[0], rows, enumeration.ENUMERATION)
    # Either half is as far from the mean of the two as that mean is, on average, from the truth.
    return Reference(
        halves.mean(0),
        rows,
        enumeration.ENUMERATION,
        note=Shareable(
            f"Shapley values are estimated from {budget:,} model rows for each row that would "
            "take more to enumerate"
        ),
        yardstick=halves[0],
        yardstick_note="the Shapley estimate's own error",
    )


def model_rows(problem: Problem, budget: int, rows: int) -> int:
    """The most that values for so many rows take, where trees do not give them."""
    if not surrogate.suits(problem):
        return rows * min(budget, int(enumeration.model_rows(problem).max()))
    return 2 * (
        surrogate.model_rows(problem.take(slice(1)), budget // 2) + (rows - 1) * budget // 2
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


def _halves(problem: Problem, small: Tensor, budget: int) -> Tensor:
    """(2, rows, ...): two independent estimates on half the budget, or the exact values twice."""
    halves = problem.inputs.new_empty(2, len(small), *problem.feature_shape)
    if not small.all():
        for number, half in enumerate(halves):
            own = generator("shapley-reference", number)
            large = replace(problem.take(~small), generator=own)
            half[~small] = _estimate(large, budget // 2)
    if small.any():
        halves[:, small] = enumeration.exact(problem.take(small))
    return halves


def _estimate(problem: Problem, budget: int) -> Tensor:
    if surrogate.suits(problem):
        return surrogate.explain(problem, budget).values
    return budgets.estimate(problem, budget)


def _evidence(problem: Problem) -> Iterator[Tensor]:
    """What the values depend on. Outputs stand in for code, and for models without weights."""
    yield from (problem.inputs, problem.reference)
    optional = problem.targets, problem.groups, problem.population
    yield from (known for known in optional if known is not None)
    yield from held_per_row(problem.model)
    yield from weights(problem.model)
    count = max(8, PROBES // (len(problem.inputs) * background.size(problem)))
    chance = torch.rand(count, problem.features, generator=generator("shapley-probes"))
    yield coalitions.values(problem, chance < torch.linspace(0, 1, count)[:, None])
