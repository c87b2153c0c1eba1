"""Shapley values without gradients: enumerated, interpolated, or sampled by permutations."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import bench
from bench.core import coalitions, seeding
from bench.core.coalitions import Game, Solver
from bench.shapley import enumeration, gp, solvers

Positive = Annotated[float, Field(gt=0)]
DEFAULT_PERMUTATIONS = 32
MOST_PERMUTATIONS = 10_000_000


@bench.method("shapley-exact", procedure=enumeration.ENUMERATION)
def shapley_exact(problem: bench.Problem, *, limit: bench.Count = 100_000_000) -> Tensor:
    """Exact Shapley values, from every coalition of the features that differ from the baseline.

    limit: the most model rows to spend on one call.
    """
    counts = coalitions.player_counts(problem)
    # Beyond the limit on players, the enumerator's refusal is the one to give.
    if counts.max() <= enumeration.MOST_PLAYERS and (rows := int((2**counts).sum())) > limit:
        raise bench.Skip(
            f"enumeration would take {rows:,} model rows, and the limit is {limit:,}; "
            "raise the option limit, or use shapley-gp"
        )
    return enumeration.exact(problem)


@bench.method("shapley-gp", default=True)
def gaussian_process(problem: bench.Problem, *, budget: bench.Count = 512) -> Tensor:
    """Shapley values of a Gaussian process fitted to pairs of complementary coalitions.

    budget: model rows for each explained row. A row is enumerated if that fits.
    """
    return coalitions.solve(
        problem, lambda players: gp.estimator(players, budget, problem.generator)
    )


@dataclass(frozen=True)
class Orders:
    """How many orders of the features to draw for each row.

    permutations: this many; 32 unless `epsilon` is given.
    epsilon, delta: enough that a value is within epsilon with probability 1 − delta.
    range: for that, the width of the interval in which a marginal contribution lies.
    """

    permutations: bench.Count | None = None
    epsilon: Positive | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] = 0.01
    range: Positive = 1.0

    def __post_init__(self) -> None:
        if self.permutations is not None and self.epsilon is not None:
            raise bench.UsageError("give shapley-sampling permutations or epsilon, not both")

    @property
    def count(self) -> int:
        needed: float = self.permutations or DEFAULT_PERMUTATIONS
        if self.epsilon is not None:  # Hoeffding's bound
            steps = self.range / self.epsilon
            needed = max(1, steps * steps * math.log(2 / self.delta) / 2)
        if needed > MOST_PERMUTATIONS:
            raise bench.Skip(
                f"{needed:,.0f} permutations are too many; the limit is {MOST_PERMUTATIONS:,}"
            )
        return math.ceil(needed)


_ORDERS = Orders()


@bench.method("shapley-sampling")
def shapley_sampling(problem: bench.Problem, *, orders: Orders = _ORDERS) -> Tensor:
    """Mean marginal contributions over random orders of the features (Castro et al. 2009)."""
    return coalitions.solve(problem, partial(_sampler, orders=orders.count))


def _sampler(players: int, orders: int) -> Solver:
    step = max(1, solvers.TABLE_VALUES // players)

    def shares(game: Game) -> Tensor:
        ends = game.values(torch.tensor([[False], [True]]).expand(2, players)).cpu().double()
        counts = (min(step, orders - done) for done in range(0, orders, step))
        return sum((_marginals(game, ends, count) for count in counts), torch.zeros(())) / orders

    return solvers.in_parts(shares, players * orders)


def _marginals(game: Game, ends: Tensor, orders: int) -> Tensor:
    """(rows, players): marginal contributions summed over new orders. `ends` is v(none), v(all)."""
    rows, players = game.features.shape
    inner = players - 1
    place = seeding.permutations(game.problem.generator, rows, orders, players)
    on_device = place.to(game.features.device, torch.int32)
    steps = torch.arange(orders * inner, dtype=torch.int32, device=on_device.device)
    order_of, last_of = steps // max(inner, 1), (steps % max(inner, 1))[:, None]

    def prefixes(some_rows: slice, some: slice) -> Tensor:
        # 1 where place ≤ last. Integer arithmetic is several times as fast as a comparison.
        places = on_device[some_rows].index_select(1, order_of[some])
        return places.sub_(last_of[some] + 1).clamp_(-1, 0).neg_()

    between = game.drawn_values(orders * inner, prefixes).cpu().view(rows, orders, inner)
    none, everyone = ends[:, None].expand(rows, orders, 2).chunk(2, 2)
    return torch.cat([none, between, everyone], 2).diff().gather(2, place).sum(1)
