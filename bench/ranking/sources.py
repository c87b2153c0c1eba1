"""The records of one task, and what can be read from them without ranking anything."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from bench.registry.entries import YARDSTICK
from bench.storage.records import (
    CellRecord,
    Manifest,
    MethodInfo,
    MetricInfo,
    Record,
    TaskInfo,
    TaskRecord,
)
from bench.storage.rounds import Ledger

from .stats import Design

SENSELESS = 2 / 3  # of the rows: a reference with a higher output than so many makes no sense
Unit = tuple[int, str]  # the seed, and the unit's name
Tops = list[list[int]]  # each row's top features


def overlap(pairs: Iterable[tuple[Tops, Tops]]) -> float | None:
    """The mean share of a row's top features that two answers on the same rows have in common."""
    shares = [
        len(set(mine) & set(theirs)) / max(len(mine), len(theirs))
        for one, other in pairs
        if len(one) == len(other)
        for mine, theirs in zip(one, other, strict=True)
        if mine or theirs
    ]
    return fmean(shares) if shares else None


@dataclass(frozen=True)
class Run:
    """The stored run that a task was last part of."""

    folder: Path
    manifest: Manifest
    ledger: Ledger


@dataclass
class TaskResults:
    """Everything that was stored about one task.

    cells: by method, then seed; None where a cell has not finished.
    prepared: by seed.
    """

    label: str
    info: TaskInfo
    methods: dict[str, MethodInfo]
    metrics: dict[str, MetricInfo]
    cells: dict[str, dict[int, CellRecord | None]] = field(default_factory=dict)
    prepared: dict[int, TaskRecord] = field(default_factory=dict)
    run: Run | None = None

    @property
    def in_rounds(self) -> bool:
        return self.info.rows is not None and self.info.rows.in_rounds

    @property
    def missing(self) -> str:
        """What to call a cell that has no record."""
        return "never ran" if self.in_rounds else "unfinished"

    @property
    def design(self) -> Design:
        most = self.info.rows.most if self.info.rows and self.in_rounds else None
        is_old = self.run is not None and self.run.manifest.format < 4  # and keeps its ranks
        return Design(self.info.shared_units and not is_old, most)

    @property
    def senseless_share(self) -> float:
        """The share of rows whose output is below the reference's, if that is most; or else 0."""
        cases = [case for record in self.prepared.values() for case in record.cases.values()]
        below, rows = sum(case.below_reference for case in cases), sum(case.rows for case in cases)
        return below / rows if below > SENSELESS * rows else 0.0

    @property
    def is_table(self) -> bool:
        cases = (case for record in self.prepared.values() for case in record.cases.values())
        return {case.kind for case in cases} == {"table"}

    def label_of(self, metric: str) -> str | None:
        """Of the task's first metric of this name, whatever its options."""
        return next((one for one in self.info.metrics if self.metrics[one].name == metric), None)

    def is_sound(self, method: str) -> bool:
        """Whether it has run, and has neither failed nor been skipped."""
        return {cell.status for cell in self.finished(method)} == {"ok"}

    @property
    def control(self) -> str | None:
        """The method that stands for chance: `random`, even where a plugin adds another."""
        controls = [name for name in self.cells if self.methods[name].control]
        return min(controls, key=lambda name: (name != "random", name), default=None)

    def finished(self, method: str) -> list[CellRecord]:
        return [cell for cell in self.cells.get(method, {}).values() if cell is not None]

    def values(self) -> dict[str, dict[str, dict[Unit, float]]]:
        """By metric, method and unit. Seeds that repeat the same units are averaged first."""
        sources: dict[str, list[Record]] = {name: [*self.finished(name)] for name in self.cells}
        sources[YARDSTICK] = [*self.prepared.values()]
        values: dict[str, dict[str, dict[Unit, float]]] = defaultdict(lambda: defaultdict(dict))
        for name, records in sources.items():
            repeats: dict[tuple[str, int, str], list[float]] = defaultdict(list)
            for record in records:
                for unit, metric, value in record.values:
                    shared = self.info.shared_units and self.metrics[metric].role != "cost"
                    repeats[metric, 0 if shared else record.seed, unit].append(value)
            for (metric, seed, unit), found in repeats.items():
                values[metric][name][seed, unit] = fmean(found)
        return values

    def zeros(self, metric: str) -> float | None:
        """What attributions of all zeros score, if the metric is an error."""
        found = [v for record in self.prepared.values() for _, m, v in record.zeros if m == metric]
        return fmean(found) if found else None

    def circular(self, metric: str) -> set[str]:
        """The methods that are the procedure behind the metric or its reference."""
        procedures = {record.procedures.get(metric) for record in self.prepared.values()}
        procedures = (procedures | {self.metrics[metric].procedure}) - {None}
        return {name for name in self.cells if self.methods[name].procedure in procedures}

    def is_overall(self, metric: str) -> bool:
        """Whether the metric judges one ranking of the features, and not each row's."""
        return any(metric in record.overall for record in self.prepared.values())

    def rows_by_unit(self, method: str) -> dict[Unit, int]:
        """By unit, how many rows the method was scored on. Empty in a run of format 1."""
        rows: dict[Unit, int] = defaultdict(int)
        for cell in self.finished(method):
            cases = self.prepared[cell.seed].cases if cell.seed in self.prepared else {}
            for name in cell.zero_rows.keys() & cases:
                rows[cell.seed, cases[name].unit] += cases[name].rows
        return dict(rows)

    def rows(self, method: str) -> int:
        """How many rows the method was scored on. Seeds that repeat the same rows add none."""
        by_seed: dict[int, int] = defaultdict(int)
        for (seed, _), count in self.rows_by_unit(method).items():
            by_seed[seed] += count
        return max(by_seed.values(), default=0) if self.info.shared_units else sum(by_seed.values())

    def tops(self, method: str) -> dict[tuple[int, str], Tops]:
        """By seed and case, the top features of a sample of its rows."""
        cells = self.finished(method)
        return {(cell.seed, case): rows for cell in cells for case, rows in cell.top.items()}

    def agreement(self, one: str, other: str, on: "TaskResults | None" = None) -> float | None:
        """The `overlap` of two methods. `on` is the other's task, if that is not this one."""
        mine, theirs = self.tops(one), (on or self).tops(other)
        return overlap((mine[case], theirs[case]) for case in mine if case in theirs)

    def bad_rows(self) -> dict[str, float]:
        """By method, the share of rows that are all zeros or no better than chance.

        A task's own `chance_rows`, up to format 3, are those on which there is no order to find.
        """
        shares = {}
        for method in self.cells:
            bad = rows = 0
            for cell in self.finished(method):
                task = self.prepared.get(cell.seed)
                for case, zero in cell.zero_rows.items():
                    if task is None or case not in task.cases:
                        continue
                    chance = set(cell.chance_rows.get(case, ()))
                    bad += len(chance.difference(task.chance_rows.get(case, ())).union(zero))
                    rows += task.cases[case].rows
            if rows:
                shares[method] = bad / rows
        return shares
