"""Shapley values: enumerated, interpolated, sampled by permutations, or from gradients."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor

import bench
from bench.core import coalitions
from bench.shapley import (
    background,
    budgets,
    draws,
    enumeration,
    gradients,
    interactions,
    orders,
    surrogate,
    unread,
)

from ._shared.autograd import WITH_GRADIENT

Positive = Annotated[float, Field(gt=0)]
DEFAULT_PERMUTATIONS = 32
_method = partial(bench.method, takes="features", interactions=interactions.estimate)


def _enumerated_rows(problem: bench.Problem, players: int, **_: int) -> int:
    # Beyond the limit, one more player is as good as any number.
    return 2 ** min(players, enumeration.MOST_PLAYERS + 1) * background.size(problem)


@_method(
    "shapley-exact",
    procedure=enumeration.ENUMERATION,
    passes=_enumerated_rows,
    interactions=interactions.exact,
)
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


def _fitted_rows(problem: bench.Problem, players: int, *, budget: int | None, **_: bool) -> int:
    allowed = budget or budgets.default_rows(problem, players) * background.size(problem)
    rows = min(allowed, _enumerated_rows(problem, players))
    if _checks(problem, budget):
        rows += budgets.rows_for_errors(problem, players)
        rows += players + 1 if budgets.fits(problem, players) else 0
    return rows


def _checks(problem: bench.Problem, budget: int | None) -> bool:
    """Errors and unread features take model rows, which a given budget has no room for."""
    return problem.kind == "table" and budget is None


@_method("shapley-gp", default=True, passes=_fitted_rows)
def gaussian_process(
    problem: bench.Problem, *, budget: bench.Count | None = None, adaptive: bool | None = None
) -> Tensor | bench.Attribution:
    """Shapley values of a Gaussian process fitted to pairs of complementary coalitions.

    budget: model rows for each explained row; by default 512 on one baseline and up to 128
        features, and about 64 to 128 on text and images. A row is enumerated if that fits.
    adaptive: learn for each row which features interact; the default on text and images.
    """
    if adaptive is None:
        adaptive = problem.kind in budgets.COSTLY_KINDS
    if adaptive:
        from bench.shapley.adaptive import estimator  # it loads SciPy
    else:
        from bench.shapley.gp import estimator
    if not _checks(problem, budget):
        return budgets.estimate(problem, budget, estimator)
    if problem.population is None:
        return unread.zeroed(problem, budgets.estimate(problem, None, estimator))
    found, errors = budgets.estimate_with_errors(problem, estimator)
    values = unread.zeroed(problem, found)
    return bench.Attribution(values, errors=errors.masked_fill((values == 0) & (found != 0), 0))


def _surrogate_rows(problem: bench.Problem, players: int, *, budget: int | None) -> int:
    return surrogate.model_rows(problem, budget)


@_method(
    "shapley-surrogate",
    passes=_surrogate_rows,
    suits=surrogate.suits,
    takes_population=lambda problem, budget: True,
)
def shapley_surrogate(
    problem: bench.Problem, *, budget: bench.Count | None = None
) -> bench.Attribution:
    """Shapley values against a table's whole background, with standard errors, for any model.

    budget: model rows for each explained row; by default 2,048, or 32 for each feature if that is
        more. The set-up takes up to 30 times as many, once.
    """
    return surrogate.explain(problem, budget)


def _gradient_rows(problem: bench.Problem, budget: int | None) -> int:
    usual = 32 if problem.kind in budgets.COSTLY_KINDS else 256
    return budget or max(usual, 16 * background.size(problem))


@_method(
    "shapley-gradient",
    needs="gradients",
    passes=lambda problem, players, budget: WITH_GRADIENT * _gradient_rows(problem, budget),
)
def shapley_gradient(problem: bench.Problem, *, budget: bench.Count | None = None) -> Tensor:
    """Shapley values from gradients at random coalitions, for networks with many features.

    budget: model rows for each explained row; by default 256, or 32 on text and images, and at
        least 16 for each row of the reference.
    """
    problem.require_quantities()
    return background.solve_within(
        problem,
        _gradient_rows(problem, budget),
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

    def on_each(self, problem: bench.Problem) -> int:
        """The orders for each row of the reference, unless `range` is exceeded."""
        if self.epsilon is not None:
            return orders.hoeffding_count(self.range, self.epsilon, self.delta)
        return math.ceil((self.permutations or DEFAULT_PERMUTATIONS) / background.size(problem))


_ORDERS = Orders()


def _sampled_rows(problem: bench.Problem, players: int, **options: Any) -> int:
    return (2 + Orders(**options).on_each(problem) * (players - 1)) * background.size(problem)


@_method("shapley-sampling", passes=_sampled_rows)
def shapley_sampling(problem: bench.Problem, *, plan: Orders = _ORDERS) -> Tensor:
    """Mean marginal contributions over random orders of the features (Castro et al. 2009)."""
    if plan.epsilon is not None:
        # The bound is for independent orders of one game, so each is taken on the whole reference.
        promise = plan.range, plan.epsilon, plan.delta
        return coalitions.solve(problem, lambda players: orders.sampler_within(players, *promise))
    return background.solve(problem, partial(orders.sampler, count=plan.on_each(problem)))
