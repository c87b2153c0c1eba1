"""Bidders: how each type turns its log into its next shading rule.

truthful         γ = 1
empirical        noise around the past γ whose utility has the best lower 95% bound
value learning   the best expected utility under a model of winning, by search or by a policy
policy learning  a policy trained on logged utility, weighted by the policy's density
doubly robust    a policy trained on modelled utility, corrected by its importance-weighted error
"""

from dataclasses import dataclass, replace

import numpy as np

from . import config, objectives
from .log import Log
from .numerics import Array, fit_logistic
from .shading import Fixed, Policy, Rule, Search

BUCKET_WIDTH = 0.005
POLICY_DECAY = 1e-4
VALUE_DECAY = 1e-6
# AuctionGym stops its win model's gradient descent early, which shrinks the weights. An exact
# solver needs a penalty in its place; this one reproduces AuctionGym's revenue on FP_DM_Oracle.
WIN_MODEL_DECAY = 3e-5


@dataclass(frozen=True)
class Bidder:
    """A bidder's settings and what it has learnt so far."""

    settings: config.Bidder
    rule: Rule
    win_model: Array
    """Weights on CTR, value and γ, and the intercept."""
    age: int = 0
    """How many updates its model or policy has had."""

    @classmethod
    def fresh(cls, settings: config.Bidder) -> "Bidder":
        if isinstance(settings, config.Truthful):
            return cls(settings, Fixed.of(1, 0), np.zeros(4))
        ceiling = 1 if isinstance(settings, config.Empirical) else np.inf
        start = Fixed.of(settings.kwargs.init_gamma, settings.kwargs.gamma_sigma, ceiling)
        return cls(settings, start, np.zeros(4))

    def updated(self, log: Log, rng: np.random.Generator) -> "Bidder":
        """The bidder after learning from `log`. One that won nothing starts again."""
        settings = self.settings
        if isinstance(settings, config.Truthful) or not log.won.any():
            return Bidder.fresh(settings)
        if isinstance(settings, config.Empirical):
            mean = best_bucket(log.gamma, log.utility, self.rule.parameters[0])
            return replace(self, rule=Fixed.of(mean, settings.kwargs.gamma_sigma))
        if isinstance(settings, config.PolicyLearning):
            objective = objectives.off_policy(log, settings.kwargs.loss)
            return replace(self, rule=self._climb(objective, log, rng), age=self.age + 1)
        win_model = fit_win_model(log, self.win_model)
        rule: Rule
        if isinstance(settings, config.DoublyRobust):
            rule = self._climb(objectives.doubly_robust(log, win_model, rng), log, rng)
        elif settings.kwargs.inference == "policy":
            objective = objectives.modelled(log, win_model, rng)
            rule = objectives.maximise(self._policy(rng), objective, log, VALUE_DECAY, self.age)
        else:
            rule = Search(win_model)
        return Bidder(settings, rule, win_model, self.age + 1)

    def _policy(self, rng: np.random.Generator) -> Policy:
        """The current policy, or one initialised as torch initialises linear layers."""
        if isinstance(self.rule, Policy):
            return self.rule
        return Policy(rng.uniform(-1, 1, (2, 2, 3)) / np.sqrt(2))

    def _climb(self, objective: objectives.Objective, log: Log, rng: np.random.Generator) -> Policy:
        policy = self._policy(rng)
        if policy is not self.rule:  # importance weights say nothing far from the logged γ
            policy = objectives.maximise(
                policy, objectives.imitation(log), log, POLICY_DECAY, age=0
            )
        return objectives.maximise(policy, objective, log, POLICY_DECAY, self.age)


def fit_win_model(log: Log, start: Array) -> Array:
    """P(win) as logistic in (CTR, value, γ), from the log and a lost copy of it at γ = 0."""
    rows = len(log.won)
    x, won = np.ones((4, 2, rows)), np.zeros((2, rows))
    x[0], x[1], x[2, 0], x[2, 1], won[0] = log.ctr, log.value, log.gamma, 0, log.won
    precision = np.full(4, WIN_MODEL_DECAY * 2 * rows)
    return fit_logistic(
        x.reshape(4, -1), won.ravel(), start=start, centre=np.zeros(4), precision=precision
    )


def best_bucket(gamma: Array, utility: Array, otherwise: float) -> float:
    """The middle of the bucket of γ with the best lower 95% bound on its mean utility."""
    lowest = float(gamma.min())
    bucket = ((gamma - lowest) / BUCKET_WIDTH).astype(np.intp)
    count = np.bincount(bucket)
    (usable,) = np.nonzero(count > 1)
    if not len(usable):
        return otherwise
    mean, square = (np.bincount(bucket, u)[usable] / count[usable] for u in (utility, utility**2))
    bound = mean - 1.96 * np.sqrt(np.maximum(square - mean**2, 0) / count[usable])
    # Buckets that never won tie at zero; the highest is the nearest to winning again.
    chosen = usable[bound == bound.max()][-1]
    return min(lowest + (chosen + 0.5) * BUCKET_WIDTH, 1.0)
