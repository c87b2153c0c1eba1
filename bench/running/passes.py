"""The passes that methods and metrics declare for a row of a problem."""

from collections.abc import Iterable
from statistics import fmean

import torch

from bench.core import coalitions
from bench.core.problem import Problem
from bench.registry.entries import Bound, Method, Metric


def of_method(method: Bound[Method], problem: Problem) -> float:
    """A guess, for a method that declares none."""
    entry, size = method.entry, problem.reference.shape[1]
    if entry.passes is not None:
        own = _declared(method, problem)
    else:
        own = 3 if "gradients" in entry.needs else 1 + fmean(_players(problem))
        own *= size if entry.takes == "features" else 1
    return own * size if entry.takes != "features" and entry.averages else own


def of_metrics(metrics: Iterable[Bound[Metric]], problem: Problem) -> float:
    """Those that metrics share by name count once."""
    each = {(m.entry.shares or m.label, _declared(m, problem)) for m in metrics if m.entry.passes}
    return sum(passes for _, passes in each) * problem.reference.shape[1]


def _declared(bound: Bound[Method] | Bound[Metric], problem: Problem) -> float:
    declared = bound.entry.passes
    assert declared is not None
    return fmean(declared(problem, players, **bound.resolved) for players in _players(problem))


def _players(problem: Problem) -> list[int]:
    """How many features play in each of a few rows, spread from the fewest to the most."""
    counts = coalitions.player_counts(problem).clamp(min=1).sort().values
    return counts[torch.linspace(0, len(counts) - 1, 9).round().long()].tolist()
