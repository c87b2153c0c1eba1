"""From a method's answers on cases to metric values by unit."""

import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import NoReturn

import torch
from torch import Tensor

from bench.core import coalitions
from bench.core.calling import require
from bench.core.declarations import Returns
from bench.core.evaluation import Cost, Evaluation, Shared
from bench.core.problem import Attribution, Problem
from bench.core.seeding import reseed, seeded, stream
from bench.errors import Skip, UsageError, describe
from bench.registry.entries import FAITHFULNESS, Bound, Metric
from bench.storage.records import CellRecord, Value

from . import metric_calls
from .prepare import PreparedCase
from .rows import top_features, zero_rows

_OF_MODEL = ("gradients", "module")
_OF_CASES: dict[str, Callable[[list[float]], float]] = {"mean": fmean, "max": max, "sum": math.fsum}


def references_of(metric: Metric) -> list[str]:
    return [need for need in metric.needs if need not in (*_OF_MODEL, "contributions", "second")]


def scored_values(found: Attribution, problem: Problem, players_only: bool) -> Tensor:
    """With `players_only`, zeros for the features that equal their reference."""
    # A feature that equals the reference's rows may still differ from the population's.
    if not players_only or found.on_population:
        return found.values
    return found.values * coalitions.players(problem).view_as(found.values)


@dataclass
class AttributedCase:
    """A case with one method's attributions. `explain` runs that method on another problem."""

    prepared: PreparedCase
    attribution: Attribution
    returns: Returns
    explain: Callable[[Problem], Tensor]
    cost: Cost = field(default_factory=Cost)

    @cached_property
    def values(self) -> Tensor:
        case = self.prepared.case
        return scored_values(self.attribution, case.problem, case.players_only)

    @classmethod
    def by_no_method(cls, prepared: PreparedCase, values: Tensor) -> "AttributedCase":
        """Contributions such as a yardstick's. Metrics that run the method again skip them."""

        def explain(_: Problem) -> NoReturn:
            raise Skip("these are no method's attributions")

        return cls(prepared, Attribution(values), "contributions", explain)

    def evaluation(self, seed: int) -> Evaluation:
        """On all the case's rows. `seed` is for the draws that all methods' metrics share."""
        output, start = self.prepared.outputs
        base = self.attribution.base_value
        return Evaluation(
            case=self.prepared.case,
            problem=replace(self.prepared.judged, generator=torch.Generator()),
            attributions=self.values,
            output=output,
            baseline_output=self.prepared.judged_start,
            base_value=base if isinstance(base, Tensor) else start,
            returns=self.returns,
            explain=self.explain,
            cost=self.cost,
            shared=Shared(seed, self.prepared.shared),
        )


@dataclass
class Scores:
    """Collects one cell's values. A metric that breaks costs its own values, not the others'.

    randomness: names the metrics' stream, which no method has a part in.
    curve_rows: if given, the metrics that take passes for each method score only so many rows.
    by_row: by case and metric, each row's value, for the metrics that score rows.
    """

    metrics: Sequence[Bound[Metric]]
    randomness: tuple[str, int]
    curve_rows: int | None = None
    gaps: dict[str, str] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    by_row: dict[str, dict[str, Tensor]] = field(default_factory=lambda: defaultdict(dict))
    _zero_rows: dict[str, list[int]] = field(default_factory=dict)
    _top: dict[str, list[list[int]]] = field(default_factory=dict)
    _parts: dict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))
    _curves: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    _holes: set[tuple[str, str]] = field(default_factory=set)

    @seeded(0)  # each metric seeds the global states for itself
    def add(self, answer: AttributedCase) -> None:
        prepared = answer.prepared
        whole = answer.evaluation(stream("shared", *self.randomness, prepared.case.name))
        self._zero_rows[prepared.case.name] = zero_rows(whole)
        self._top[prepared.case.name] = top_features(answer.values)
        for metric in self.metrics:
            try:
                _check_needs(metric.entry, answer)
                for unit, value in list(self._score(metric, prepared, whole)):
                    if not math.isfinite(value):
                        raise UsageError(f"gave {value} on {unit}")
                    self._parts[unit, metric.label].append(value)
            except Skip as reason:
                self.gaps[metric.label] = str(reason)
                self.leave_out(prepared, [metric])
            except Exception as error:
                traceback.print_exc()
                self.gaps[metric.label] = self.faults[metric.label] = describe(error)
                self.leave_out(prepared, [metric])

    def leave_out(self, prepared: PreparedCase, metrics: Sequence[Bound[Metric]]) -> None:
        """A unit that lacks one of its cases gets no value, as the rest would misstate it."""
        self._holes.update((u, m.label) for u in (prepared.unit, *prepared.units) for m in metrics)

    def _score(
        self, metric: Bound[Metric], prepared: PreparedCase, whole: Evaluation
    ) -> Iterator[tuple[str, float]]:
        entry, units = metric.entry, prepared.units
        if entry.role == "cost":
            yield prepared.unit, float(metric(whole))
            return
        few = self.curve_rows if entry.passes_each_method else None
        if is_cut := few is not None and few < len(whole.output):
            # A row from each of the first units, and from another part of each.
            first = enumerate(list(units.items())[:few])
            chosen = sorted((int(rows[at % len(rows)]), unit) for at, (unit, rows) in first)
            device = whole.output.device
            whole = whole.take(torch.tensor([row for row, _ in chosen], device=device))
            units = {unit: torch.tensor([at], device=device) for at, (_, unit) in enumerate(chosen)}
        seed = stream("metric", entry.name, *self.randomness, prepared.case.name)
        reseed(seed)
        if not entry.per_row:
            for unit, rows in units.items():
                yield unit, metric_calls.of_unit(metric, whole.take(rows), seed)
            return
        values, curves = metric_calls.of_rows(metric, whole, seed)
        self._curves[metric.label] += curves
        if not is_cut:
            self.by_row[prepared.case.name][metric.label] = values
        for unit, rows in units.items():
            yield unit, float(getattr(values[rows], entry.reduce)())

    def fill(self, record: CellRecord) -> None:
        """Put all that was collected in a cell's record."""
        record.values, record.gaps, record.curves = self.values(), self.gaps, self.curves()
        record.zero_rows, record.chance_rows = self._zero_rows, self.chance_rows()
        record.top = self._top

    def chance_rows(self) -> dict[str, list[int]]:
        """By case, the rows whose faithfulness is below chance. With nothing to order, it is 0."""
        label = next((m.label for m in self.metrics if m.entry.name == FAITHFULNESS), "")
        return {
            case: (found[label] < 0).nonzero()[:, 0].tolist()
            for case, found in self.by_row.items()
            if label in found
        }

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
            if not parts:
                continue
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


def _check_needs(metric: Metric, answer: AttributedCase) -> None:
    for name in references_of(metric):
        if name not in answer.prepared.case.references:
            raise Skip(answer.prepared.missing.get(name, f"this task has no {name!r} reference"))
    if "contributions" in metric.needs and answer.returns != "contributions":
        raise Skip("applies only to methods that return contributions")
    if "second" in metric.needs and answer.prepared.case.second is None:
        raise Skip("this task has no second removal")
    require(metric.needs, answer.prepared.case.problem, lambda: answer.prepared.gradients)
