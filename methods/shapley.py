"""Shapley values: enumerated, interpolated, sampled by permutations, or from gradients."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from pydantic import Field
from torch import Tensor

import bench
from bench.core import coalitions
from bench.shapley import background, budgets, draws, enumeration, gp, gradients, orders

Positive = Annotated[float, Field(gt=0)]
DEFAULT_PERMUTATIONS = 32
_method = partial(bench.method, takes="features")


@_method("shapley-exact", procedure=enumeration.ENUMERATION)
def shapley_exact(problem: bench.Problem, *, limit: bench.Count = 100_000_000) -> Tensor:
    """Exact Shapley values, from every coalition of the features that differ from the reference.

    limit: the most model rows to spend on one call.
    """
    enumeration.check_players(max(int(each.max()) for each in background.player_counts(problem)))
    if (rows := int(enumeration.model_rows(problem).sum())) > limit:
        raise bench.Skip(
            f"enumeration would take {rows:,} model rows, and the limit is {limit:,}; "
            "raise the option limit, or use shapley-gp"
        )
    return enumeration.exact(problem)


@_method("shapley-gp", default=True)
def gaussian_process(
    problem: bench.Problem, *, budget: bench.Count | None = None, adaptive: bool | None = None
) -> Tensor:
    """Shapley values of a Gaussian process fitted to pairs of complementary coalitions.

    budget: model rows for each explained row; by default 512 on one baseline and up to 128
        features, and about 64 to 128 on text and images. A row is enumerated if that fits.
    adaptive: learn for each row which features interact; the default on text and images.
    """
    if adaptive is None:
        adaptive = problem.kind in budgets.COSTLY_KINDS
    if not adaptive:
        return budgets.estimate(problem, budget, gp.estimator)
    from bench.shapley.adaptive import estimator  # it loads SciPy

    return budgets.estimate(problem, budget, estimator)


@_method("shapley-gradient", needs=("gradients",))
def shapley_gradient(problem: bench.Problem, *, budget: bench.Count | None = None) -> Tensor:
    """Shapley values from gradients at random coalitions, for networks with many features.

    budget: model rows for each explained row; by default 256, or 32 on text and images, and at
        least 16 for each row of the reference.
    """
    problem.require_quantities()
    usual = 32 if problem.kind in budgets.COSTLY_KINDS else 256
    return background.solve_within(
        problem,
        budget or max(usual, 16 * background.size(problem)),
        lambda players: gradients.LEAST_BUDGET,
        partial(gradients.estimator, seed=draws.seed_of(problem), device=problem.inputs.device),
    )


@dataclass(frozen=True)
class Orders:
    """How many orders of the features to draw for each row.

    permutations: this many, shared between the reference's rows; 32 unless `epsilon` is given.
    epsilon, delta: enough that a value is within epsilon with probability 1 − delta.
    range: for that, the width of the interval in which a marginal contribution lies. The default
        holds for any probability, and it is widened for a row that is seen to exceed it.
    """

    permutations: bench.Count | None = None
    epsilon: Positive | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] = 0.01
    range: Positive = 2.0

    def __post_init__(self) -> None:
        if self.permutations is not None and self.epsilon is not None:
            raise bench.UsageError("give shapley-sampling permutations or epsilon, not both")


_ORDERS = Orders()


@_method("shapley-sampling")
def shapley_sampling(problem: bench.Problem, *, plan: Orders = _ORDERS) -> Tensor:
    """Mean marginal contributions over random orders of the features (Castro et al. 2009)."""
    if plan.epsilon is not None:
        # The bound is for independent orders of one game, so each is taken on the whole reference.
        promise = {"width": plan.range, "epsilon": plan.epsilon, "delta": plan.delta}
        return coalitions.solve(problem, partial(orders.sampler_within, **promise))
    each = math.ceil((plan.permutations or DEFAULT_PERMUTATIONS) / background.size(problem))
    return background.solve(problem, partial(orders.sampler, count=each))
