"""From a method's answers on cases to metric values by unit."""

import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean

import torch
from torch import Tensor

from bench.core.case import Case
from bench.core.evaluation import Cost, Evaluation, Score
from bench.core.models import Output
from bench.core.problem import Attribution, Problem
from bench.core.returns import Returns
from bench.core.seeding import seeded, stream
from bench.errors import Skip, UsageError, describe
from bench.registry.entries import Bound, Metric
from bench.storage.records import Value

from .calling import require
from .prepare import Ready

_OF_MODEL = ("gradients", "module")
_OF_CASES: dict[str, Callable[[list[float]], float]] = {"mean": fmean, "max": max, "sum": math.fsum}


def references_of(metric: Metric) -> list[str]:
    return [need for need in metric.needs if need not in (*_OF_MODEL, "contributions")]


@dataclass
class Answer:
    """A method's answer on one case, cut up in the ways that metrics read it."""

    ready: Ready
    attribution: Attribution
    returns: Returns
    explain: Callable[[Problem], Tensor]
    cost: Cost = field(default_factory=Cost)

    @cached_property
    def values(self) -> Tensor:
        problem, values = self.ready.case.problem, self.attribution.values
        players_only = self.ready.case.players_only
        return values * (problem.inputs != problem.baseline) if players_only else values

    @cached_property
    def by_target(self) -> list[tuple[Tensor, Evaluation]]:
        case = self.ready.case
        return [
            (rows, self._evaluation(rows, case.take(rows), problem))
            for rows, problem in case.scored_problems()
        ]

    @cached_property
    def by_unit(self) -> dict[str, Evaluation]:
        return {unit: self._of_rows(rows) for unit, rows in self.ready.units.items()}

    @cached_property
    def whole(self) -> Evaluation:
        return self._of_rows(torch.arange(len(self.values), device=self.values.device))

    def _of_rows(self, rows: Tensor) -> Evaluation:
        case = self.ready.case.take(rows)
        return self._evaluation(
            rows, case, replace(case.problem, model=Output(case.scored_model, case.targets))
        )

    def _evaluation(self, rows: Tensor, case: Case, problem: Problem) -> Evaluation:
        output, start = self.ready.outputs
        base = self.attribution.base_value
        return Evaluation(
            case=case,
            problem=replace(problem, generator=torch.Generator()),
            attributions=self.values[rows],
            output=output[rows],
            baseline_output=start[rows],
            base_value=(base if isinstance(base, Tensor) else start)[rows],
            returns=self.returns,
            explain=self.explain,
            cost=self.cost,
        )


@dataclass
class Scores:
    """Collects one cell's values. A metric that breaks costs its own values, not the others'.

    randomness: names the metrics' stream, which no method has a part in.
    """

    metrics: Sequence[Bound[Metric]]
    randomness: tuple[str, int]
    gaps: dict[str, str] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    _parts: dict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))
    _curves: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    _holes: set[tuple[str, str]] = field(default_factory=set)

    def add(self, answer: Answer) -> None:
        for metric in self.metrics:
            try:
                _check_needs(metric.entry, answer)
                for unit, value in list(self._score(metric, answer)):
                    if not math.isfinite(value):
                        raise UsageError(f"gave {value} on {unit}")
                    self._parts[unit, metric.label].append(value)
                continue
            except Skip as reason:
                self.gaps[metric.label] = str(reason)
            except Exception as error:
                traceback.print_exc()
                self.gaps[metric.label] = self.faults[metric.label] = describe(error)
            self.leave_out(answer.ready, [metric])

    def leave_out(self, ready: Ready, metrics: Sequence[Bound[Metric]]) -> None:
        """A unit that lacks one of its cases gets no value, as the rest would misstate it."""
        self._holes.update((u, m.label) for u in (ready.unit, *ready.units) for m in metrics)

    def _score(self, metric: Bound[Metric], answer: Answer) -> Iterator[tuple[str, float]]:
        entry, ready = metric.entry, answer.ready
        if entry.role == "cost":
            yield ready.unit, float(metric(answer.whole))
            return
        seed = stream("metric", entry.name, *self.randomness, ready.case.name)
        with seeded(seed) as generator:
            if not entry.per_row:
                for unit, evaluation in answer.by_unit.items():
                    evaluation.problem.generator.set_state(generator.get_state())
                    yield unit, _number(metric(evaluation))
                return
            values = answer.values.new_empty(len(answer.values), dtype=torch.float64)
            for rows, evaluation in answer.by_target:
                evaluation.problem.generator.manual_seed(stream(seed, int(rows[0])))
                result = metric(evaluation)
                if isinstance(result, Score):
                    self._curves[metric.label].append(result.curve.detach().double().cpu())
                    result = result.values
                result = torch.as_tensor(result).detach().to(values)
                if result.shape != rows.shape:
                    raise UsageError(f"returned shape {tuple(result.shape)} for {len(rows)} rows")
                values[rows] = result
        for unit, rows in ready.units.items():
            yield unit, float(getattr(values[rows], entry.reduce)())

    def values(self) -> list[Value]:
        reduce = {metric.label: _OF_CASES[metric.entry.reduce] for metric in self.metrics}
        return [
            (unit, label, reduce[label](parts))
            for (unit, label), parts in self._parts.items()
            if (unit, label) not in self._holes
        ]

    def curves(self, points: int = 33) -> dict[str, list[float]]:
        """The mean curve of each metric, on one grid whatever the cases' own."""
        means = {}
        for label, parts in self._curves.items():
            on_grid = [
                torch.nn.functional.interpolate(
                    part.sum(0)[None, None], points, mode="linear", align_corners=True
                )[0, 0]
                for part in parts
            ]
            mean = torch.stack(on_grid).sum(0) / sum(map(len, parts))
            if mean.isfinite().all():
                means[label] = mean.tolist()
        return means


def _number(result: Tensor | float) -> float:
    if isinstance(result, Tensor) and result.numel() != 1:
        raise UsageError(
            f"returned shape {tuple(result.shape)}; return one number, or declare per_row=True"
        )
    return float(result)


def _check_needs(metric: Metric, answer: Answer) -> None:
    for name in references_of(metric):
        if name not in answer.ready.case.references:
            raise Skip(answer.ready.missing.get(name, f"this task has no {name!r} reference"))
    if "contributions" in metric.needs and answer.returns != "contributions":
        raise Skip("applies only to methods that return contributions")
    require(metric.needs, answer.ready.case.problem, lambda: answer.ready.gradients)
