"""From a task's records to its leaderboard."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from string import ascii_lowercase
from typing import Any

import pandas as pd

from bench.registry.entries import YARDSTICK
from bench.storage.records import (
    CellRecord,
    Machine,
    MethodInfo,
    MetricInfo,
    Record,
    TaskInfo,
    TaskRecord,
)

from .columns import Column
from .verdict import Verdict, composite, decide, listed

TIMES = ("cpu_seconds", "wall_seconds")


@dataclass
class TaskResults:
    """cells: by method, then seed. prepared: by seed."""

    label: str
    info: TaskInfo
    methods: dict[str, MethodInfo]
    metrics: dict[str, MetricInfo]
    cells: dict[str, dict[int, CellRecord | None]] = field(default_factory=dict)
    prepared: dict[int, TaskRecord] = field(default_factory=dict)

    def finished(self, method: str) -> list[CellRecord]:
        return [cell for cell in self.cells.get(method, {}).values() if cell is not None]


@dataclass
class Board:
    """rows: the methods best first, then any yardstick. gaps: by method, what is missing and why.

    decider: the column that orders the rows. cost: the one that "cheapest" is judged by.
    """

    source: TaskResults
    columns: list[Column]
    rows: list[str]
    decider: Column | None
    cost: Column | None
    control: str | None
    verdict: Verdict
    gaps: dict[str, list[str]]
    machines: list[Machine]

    @property
    def task(self) -> str:
        return self.source.label

    @property
    def units(self) -> int:
        scored = [column for column in self.columns if column.role != "cost"] or self.columns
        return max((e.units for column in scored for e in column.entries.values()), default=0)

    def rank(self, method: str) -> int | None:
        entry = self.decider.entries.get(method) if self.decider else None
        return entry.rank if entry else None


def build(task: TaskResults) -> Board:
    control = next((name for name in task.cells if task.methods[name].control), None)
    values = _values(task)
    procedures = {k: v for record in task.prepared.values() for k, v in record.procedures.items()}
    columns = []
    for label in task.info.metrics:
        info = task.metrics[label]
        own = {info.procedure, procedures.get(label)} - {None}
        circular = {name for name in task.cells if task.methods[name].procedure in own}
        shown = label in task.info.shown
        column = Column(label, info.better, info.role, info.summary, shown, values[label])
        zeros = [v for record in task.prepared.values() for _, m, v in record.zeros if m == label]
        column.zeros = fmean(zeros) if zeros else None
        if column.values:
            columns.append(column.score(circular, [YARDSTICK], control))
    decider = _decider(task, columns, control)
    if decider is not None:
        decider.shown = True
    columns = [
        *([decider] if decider else []),
        *sorted((c for c in columns if c is not decider), key=lambda c: c.role == "cost"),
    ]
    machines = _mark_machines(task, columns)
    clock = "cpu_seconds" if all(m.device == "cpu" for m in machines) else "wall_seconds"
    # Times from different machines are never ranked together; rows of the model carry over.
    price = clock if len(machines) < 2 else "model_rows"
    cost = next((column for column in columns if column.label == price), None)
    can_decide = decider is not None and decider.role != "informs"
    verdict = decide(decider if can_decide else None, cost, control)

    def place(name: str) -> tuple[Any, ...]:
        entry = decider.entries.get(name) if decider else None
        mean = -decider.sign * entry.mean if decider and entry else math.inf
        return entry is None, entry is None or entry.rank is None, mean, name

    rows = sorted(task.cells, key=place)
    rows += [YARDSTICK] if any(YARDSTICK in column.entries for column in columns) else []
    gaps = {name: _gaps(task, name) for name in task.cells}
    return Board(task, columns, rows, decider, cost, control, verdict, gaps, machines)


def _values(task: TaskResults) -> dict[str, dict[str, dict[Any, float]]]:
    """By metric, method and unit. Seeds that repeat the same units are averaged first."""
    sources: dict[str, list[Record]] = {name: [*task.finished(name)] for name in task.cells}
    sources[YARDSTICK] = [*task.prepared.values()]
    values: dict[str, dict[str, dict[Any, float]]] = defaultdict(lambda: defaultdict(dict))
    for name, records in sources.items():
        repeats: dict[tuple[str, int, str], list[float]] = defaultdict(list)
        for record in records:
            for unit, metric, value in record.values:
                shared = task.info.shared_units and task.metrics[metric].role != "cost"
                repeats[metric, 0 if shared else record.seed, unit].append(value)
        for (metric, seed, unit), found in repeats.items():
            values[metric][name][seed, unit] = fmean(found)
    return values


def _decider(task: TaskResults, columns: list[Column], control: str | None) -> Column | None:
    """The declared metric or the composite; if `--metrics` left those out, the first one named."""
    rank_by = task.info.rank_by
    declared = [c for c in columns if rank_by in (c.label, task.metrics[c.label].name)]
    if declared:
        return declared[0]
    if rank_by is None and (combined := composite(columns, control)):
        return combined
    preference = ("decides", "quality", "informs") if rank_by is None else ()
    ordered = [c for role in preference for c in columns if c.role == role]
    ordered += sorted((c for c in columns if c.role != "cost"), key=lambda c: c.role == "informs")
    return ordered[0] if ordered else None


def _mark_machines(task: TaskResults, columns: list[Column]) -> list[Machine]:
    """The task's machines. Where there are several, each time gets its machine's letter."""
    used = {
        name: {cell.machine: None for cell in task.finished(name) if cell.machine and cell.values}
        for name in task.cells
    }
    machines = list({machine: None for found in used.values() for machine in found})
    for column in columns:
        if len(machines) > 1 and column.label in TIMES:
            for name, entry in list(column.entries.items()):
                first, *others = used[name]
                entry.machine = ascii_lowercase[machines.index(first) % 26]
                if others:  # a mean over machines would describe none of them
                    del column.entries[name]
    return machines


def _gaps(task: TaskResults, method: str) -> list[str]:
    cells = task.cells[method]
    seeds: dict[tuple[str, str], list[int]] = defaultdict(list)
    metrics: dict[str, dict[str, None]] = defaultdict(dict)
    for seed, cell in cells.items():
        if cell is None or cell.status != "ok":
            seeds[(cell.status, cell.reason) if cell else ("unfinished", "")].append(seed)
        for metric, reason in cell.gaps.items() if cell else ():
            metrics[reason][metric] = None
    lines = []
    for (status, reason), where in seeds.items():
        which = "" if len(where) == len(cells) else f" on seed {listed(list(map(str, where)))}"
        lines.append(f"{status}{which}: {reason}".removesuffix(": "))
    lines += [f"no {listed(list(names))}: {reason}" for reason, names in metrics.items()]
    return lines + list({note: None for cell in task.finished(method) for note in cell.notes})


def wide(boards: list[Board]) -> pd.DataFrame:
    """task, method, rank, then each metric's mean and `_ci95`, its interval's half-width."""
    rows = []
    for board in boards:
        for method in board.rows:
            row: dict[str, Any] = {"task": board.task, "method": method, "rank": board.rank(method)}
            notes = list(board.gaps.get(method, ()))
            for column in board.columns:
                if (entry := column.entries.get(method)) is None:
                    continue
                row[column.label], row[f"{column.label}_ci95"] = entry.mean, entry.half
                notes += [f"circular on {column.label}"] * entry.circular
                notes += [f"{column.label} on only {entry.units} units"] * entry.partial
                if entry.machine:
                    machine = board.machines[ascii_lowercase.index(entry.machine)]
                    notes.append(f"timed on {machine}")
            rows.append(row | {"notes": "; ".join(dict.fromkeys(notes))})
    names = {"task": 0, "method": 0, "rank": 0} | {name: 0 for row in rows for name in row}
    columns = [*(name for name in names if name != "notes"), "notes"]
    return pd.DataFrame(rows, columns=columns).astype({"rank": "Int64"})
