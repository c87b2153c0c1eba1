"""What methods and metrics cost on a user's model: as declared, until a round has measured it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean

import torch

from bench.core import coalitions
from bench.core.problem import Problem
from bench.registry.entries import Bound, Method, Metric
from bench.shapley import reference, trees
from bench.shapley.budgets import COSTLY_KINDS
from bench.storage.records import Record
from bench.storage.rounds import JUDGE, Round


@dataclass(frozen=True)
class Price:
    """For a round whatever its size, and for each of its rows."""

    setup: float
    row: float

    def of(self, rows: int) -> float:
        return self.setup + rows * self.row if rows > 0 else 0.0


class Prices:
    """Of one task, in passes or else in seconds. The shared scoring goes by the name JUDGE.

    curves: a method's passes for a row that gets the metrics which are not shared.
    """

    def __init__(
        self,
        problem: Problem,
        methods: Mapping[str, Bound[Method]],
        metrics: list[Bound[Metric]],
        first_pass_seconds: float,
        *,
        in_passes: bool,
    ) -> None:
        self.problem, self.in_passes = problem, in_passes
        self.curves = of_metrics([m for m in metrics if m.entry.passes_each_method], problem)
        self.needs_shapley = any("shapley" in metric.entry.needs for metric in metrics)
        self.has_free_shapley = (
            not self.needs_shapley or trees.exact(problem.take(slice(1))) is not None
        )
        self._first_pass_seconds = first_pass_seconds
        self._preparing = 2 + problem.reference.shape[1]  # a row's target, output and base value
        self._declared = {label: _with_setup(method, problem) for label, method in methods.items()}
        self._declared[JUDGE] = Price(
            0, of_metrics([m for m in metrics if m.entry.shares], problem)
        )
        self._measured: dict[str, list[Record]] = defaultdict(list)
        self._at_least: dict[str, float] = {}

    def measure(self, method: str, record: Record) -> None:
        if record.rows:
            self._measured[method].append(record)
            self._at_least.pop(method, None)

    def double(self, method: str, per_row: float) -> None:
        """Raise the price of a method that was stopped at its limit, having taken `per_row`."""
        self._at_least[method] = 2 * max(per_row, self.of(method).row)

    @property
    def pass_seconds(self) -> float:
        timed = [record.work for record in self._measured[JUDGE] if record.work.passes]
        return timed[-1].seconds / timed[-1].passes if timed else self._first_pass_seconds

    def row_seconds(self, method: str) -> float:
        """By the latest round alone, so that a slow moment is soon forgotten."""
        seconds = self._declared[method].row * self.pass_seconds
        if measured := self._measured[method]:
            seconds = measured[-1].work.seconds / measured[-1].rows
        overrun = self._at_least.get(method, 0.0)
        return max(seconds, overrun * self.pass_seconds if self.in_passes else overrun)

    def setup_seconds(self, method: str) -> float:
        """Against a whole background, a method may train for longer than its passes take."""
        if self.problem.is_sampled and (measured := self._measured[method]):
            return measured[-1].work.setup_seconds
        return self._passes(method).setup * self.pass_seconds

    def of_passes(self, count: float) -> float:
        return count if self.in_passes else count * self.pass_seconds

    def of(self, method: str) -> Price:
        """Without the curves and the Shapley values."""
        price = self._passes(method)
        if not self.in_passes:
            price = Price(self.setup_seconds(method), self.row_seconds(method))
        row = price.row + (self.of_passes(self._preparing) if method == JUDGE else 0)
        return Price(price.setup, max(row, self._at_least.get(method, 0.0)))

    def _passes(self, method: str) -> Price:
        if not (measured := self._measured[method]):
            return self._declared[method]
        per_row = sum(r.work.passes for r in measured) / sum(r.rows for r in measured)
        return Price(max(record.work.setup_passes for record in measured), per_row)

    def of_round(self, method: str, span: Round) -> float:
        extra = self.shapley_passes(span) if method == JUDGE else self.curves * span.curve_rows
        return self.of(method).of(span.rows) + self.of_passes(extra)

    def shapley_passes(self, span: Round) -> int:
        if self.has_free_shapley or span.shapley_budget is None:
            return 0
        return reference.model_rows(self.problem, span.shapley_budget, span.rows)

    def preparing_passes(self, span: Round) -> int:
        """As planned. The real ones depend on the cache, and on how many workers meet the round."""
        return span.rows * self._preparing + self.shapley_passes(span)


def _with_setup(method: Bound[Method], problem: Problem) -> Price:
    """A set-up is declared as a share for each row, so two sizes tell it apart."""
    one, two = (of_method(method, problem.take(slice(rows))) for rows in (1, 2))
    setup = max(0.0, 2 * (one - two)) if problem.is_sampled else 0.0
    row = of_method(method, problem) - setup / len(problem.inputs)
    return Price(setup + (0 if problem.kind in COSTLY_KINDS else row), row)  # with a warm-up


def of_method(method: Bound[Method], problem: Problem) -> float:
    """The passes that it declares for a row, or else a guess."""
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
