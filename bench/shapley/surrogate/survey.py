"""What the model is asked once, before any row is explained: the set-up's model rows."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bench.core.models import Output, call
from bench.core.problem import Problem
from bench.core.removal import BITS, selected

from .. import unread

# In budgets of one explained row.
WHOLE_COST = 30
MOST_FOR_POPULATION = 15
MOST_FOR_PROBES = 2

MOST_PROBES = 2**13
PROBE_ROUNDS = 16
MOST_MIXES = 2**16
MOST_CELLS = 2**25  # of the mixes


@dataclass(frozen=True)
class Mixes:
    """Rows that each take the `present` features from one row, and the rest from another.

    first, second: (mixes,), row numbers. present: (mixes, features).
    """

    first: Tensor
    second: Tensor
    present: Tensor

    def cells(self, rows: Tensor, features: Tensor, some: Tensor) -> Tensor:
        """(some, columns), where `features` (columns,) holds the feature of each of `rows`'."""
        present = self.present.index_select(0, some).gather(1, features.expand(len(some), -1))
        first, second = (
            rows.index_select(0, numbers[some].to(rows.device))
            for numbers in (self.first, self.second)
        )
        return selected(present.to(rows.device, BITS[rows.element_size()]), first, second)


@dataclass(frozen=True)
class Survey:
    """All the model's outputs on the population, and on mixes of its rows.

    rows: (n, columns), the population, or as large a random sample as the budget affords.
    features: (columns,), each column's feature.
    outputs: (n, outputs). mixed_outputs: (mixes, outputs).
    read: (features, outputs), true where the feature was seen to move the output.
    """

    rows: Tensor
    features: Tensor
    outputs: Tensor
    read: Tensor
    mixes: Mixes
    mixed_outputs: Tensor


def sizes(problem: Problem, budget: int) -> tuple[int, int, int]:
    """The most model rows that go to the population, to probes and to mixes."""
    assert problem.population is not None
    rows = min(len(problem.population), MOST_FOR_POPULATION * budget)
    probes = min(MOST_FOR_PROBES * budget, max(MOST_PROBES, 4 * problem.features))
    left = WHOLE_COST * budget - rows - probes
    return rows, probes, min(left, MOST_MIXES, MOST_CELLS // problem.width)


def features_of(problem: Problem) -> Tensor:
    """(columns,): each column's feature. One of no feature follows feature 0, to no effect."""
    if problem.groups is None:
        return torch.arange(problem.width)
    return problem.groups[0].cpu().expand(problem.width).clamp(min=0)


def differing(row: Tensor, others: Tensor, features: Tensor, count: int) -> Tensor:
    """(others, count), on the CPU: the features in which each of `others` differs from `row`."""
    cells = ((others != row) & ~(others.isnan() & row.isnan())).cpu()
    return cells.new_zeros(len(others), count).index_add_(1, features, cells)


def survey(problem: Problem, budget: int, generator: torch.Generator) -> Survey:
    assert problem.population is not None
    count, probes, mixed = sizes(problem, budget)
    rows, features = problem.population, features_of(problem)
    if count < len(rows):
        rows = rows[torch.randperm(len(rows), generator=generator)[:count]]
    outputs = _all_outputs(problem, rows)
    read = _probed(problem, rows, outputs, probes, generator)

    # As in a random order, every number of present features is as likely.
    first, second = torch.randint(count, (2, mixed), generator=generator)
    levels = torch.randint(256, (mixed, 1), generator=generator, dtype=torch.uint8)
    chance = torch.randint(256, (mixed, problem.features), generator=generator, dtype=torch.uint8)
    mixes = Mixes(first, second, chance < levels)
    return Survey(rows, features, outputs, read, mixes, _on_mixes(problem, rows, mixes))


def _all_outputs(problem: Problem, rows: Tensor) -> Tensor:
    """(rows, outputs), on the CPU. One pass serves every target."""
    model = Output.of(problem.model, None)
    model.count(len(rows))
    every = Problem(partial(call, model.model), rows, batch=problem.batch)
    return every.outputs(rows).reshape(len(rows), -1).cpu()


def _on_mixes(problem: Problem, rows: Tensor, mixes: Mixes) -> Tensor:
    batches = torch.arange(len(mixes.first)).split(problem.batch_rows)
    features = features_of(problem)
    return torch.cat([_all_outputs(problem, mixes.cells(rows, features, some)) for some in batches])


def _probed(
    problem: Problem, rows: Tensor, outputs: Tensor, allowed: int, generator: torch.Generator
) -> Tensor:
    """`Survey.read`, from rows that have one feature changed. Those seen to matter drop out."""
    count, features = problem.features, features_of(problem)
    tolerance = unread.tolerance(outputs.T)

    # From the row of the least output to that of the greatest, some feature has to matter.
    widest = outputs[:, outputs.double().var(0, correction=0).argmax()]
    ends = widest.argmax().expand(count + 1), widest.argmin().expand(count + 1)
    path = Mixes(*ends, torch.arange(count) < torch.arange(count + 1)[:, None])
    read = _on_mixes(problem, rows, path).double().diff(dim=0).abs() > tolerance
    allowed -= count + 1

    for rounds_left in range(PROBE_ROUNDS, 0, -1):
        donor = torch.randint(len(rows), (), generator=generator)
        # Only rows that the change alters, so that a rare category is tried too.
        unseen = (~read.all(1)).nonzero()[:, 0]
        differs = differing(rows[donor], rows, features, count)[:, unseen].T
        varied = differs.any(1)
        if not 0 < int(varied.sum()) <= allowed:
            break
        each = max(1, allowed // (rounds_left * int(varied.sum())))
        changed = unseen[varied].repeat_interleave(each)
        chosen = torch.multinomial(differs[varied].float(), each, True, generator=generator).ravel()
        swaps = Mixes(donor.expand(len(chosen)), chosen, changed[:, None] == torch.arange(count))
        moves = _on_mixes(problem, rows, swaps).double() - outputs[chosen]
        read.index_add_(0, changed, moves.abs() > tolerance)
        allowed -= len(chosen)
    return read
