"""Stored runs, opened as one set of results."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

import pandas as pd

from bench.core.figures import Figure
from bench.errors import UsageError, unknown
from bench.registry.entries import YARDSTICK
from bench.registry.plugins import by_name
from bench.storage import files, store
from bench.storage.records import (
    CellRecord,
    Info,
    Manifest,
    MethodInfo,
    MetricInfo,
    TaskInfo,
    TaskRecord,
    same_cases,
)

from .leaderboard import Board, build, wide
from .sources import TaskResults
from .summary import summary_frame

Format = Literal["table", "markdown", "csv", "json", "latex"]


@dataclass(repr=False)
class Results:
    """records: every planned cell, by (task, method, seed); None where it has not finished."""

    folders: list[Path] = field(default_factory=list)
    manifests: list[Manifest] = field(default_factory=list)
    tasks: dict[str, TaskInfo] = field(default_factory=dict)
    methods: dict[str, MethodInfo] = field(default_factory=dict)
    metrics: dict[str, MetricInfo] = field(default_factory=dict)
    records: dict[tuple[str, str, int], CellRecord | None] = field(default_factory=dict)
    prepared: dict[tuple[str, int], TaskRecord] = field(default_factory=dict)
    figures: list[Figure] = field(default_factory=list)
    objects: dict[str, Any] = field(default_factory=dict)  # what `bench.run` was given in memory

    @classmethod
    def read(cls, folders: Sequence[Path]) -> "Results":
        """Also takes the folders of `simulate` and `tournament`, for their figures."""
        if not folders:
            raise UsageError("name at least one run's folder")
        results = cls()
        for folder in dict.fromkeys(folders):
            results.folders.append(folder)
            figures = store.read_figures(folder)
            results.figures += figures
            if not figures or (folder / store.MANIFEST).exists():
                results._merge(folder)
        return results

    def _merge(self, folder: Path) -> None:
        manifest = store.read_manifest(folder)
        self.manifests.append(manifest)
        run, described = len(self.manifests), store.read_tasks(folder)
        store.migrate(manifest, described.values())
        for (task, seed), record in described.items():
            earlier_record = self.prepared.get((task, seed))
            if earlier_record and not same_cases(earlier_record.probe, record.probe):
                manifest.tasks[task].fingerprint["outputs"] = str(record.probe)
        method_label = _enter(self.methods, manifest.methods, run)
        metric_label = _enter(self.metrics, manifest.metrics, run)
        task_label = _enter(self.tasks, manifest.tasks, run)
        for label, info in manifest.tasks.items():
            merged = self.tasks[task_label[label]]
            for name in ("metrics", "shown"):
                mine = [metric_label[metric] for metric in getattr(info, name)]
                earlier = [] if merged is info else getattr(merged, name)
                setattr(merged, name, list(dict.fromkeys([*earlier, *mine])))
        for (task, seed), record in described.items():
            key = task_label.get(task, task), seed
            self.prepared[key] = _later(self.prepared.get(key), record, metric_label)
        stored = store.read_cells(folder)
        for task, method, seed in manifest.cells:
            cell = task_label[task], method_label[method], seed
            found = stored.get((task, method, seed))
            self.records[cell] = _later(self.records.get(cell), found, metric_label)

    @cached_property
    def frame(self) -> pd.DataFrame:
        """The tidy table: task, method, seed, unit, metric, value, processor, threads."""
        rows: list[tuple[Any, ...]] = []
        for key, cell in self.records.items():
            if cell is not None and cell.machine is not None:
                machine = cell.machine.processor, cell.machine.threads
                rows += [(*key, *value, *machine) for value in cell.values]
        for (task, seed), record in self.prepared.items():
            rows += [(task, YARDSTICK, seed, *value, None, None) for value in record.values]
        columns = ["task", "method", "seed", "unit", "metric", "value", "processor", "threads"]
        return pd.DataFrame(rows, columns=columns).astype({"threads": "Int64"})

    @cached_property
    def cells(self) -> pd.DataFrame:
        """task, method, seed, status, reason. A partial run has "unfinished" cells."""
        rows = [
            (*key, *((cell.status, cell.reason) if cell else ("unfinished", "")))
            for key, cell in self.records.items()
        ]
        return pd.DataFrame(rows, columns=["task", "method", "seed", "status", "reason"])

    @cached_property
    def facts(self) -> pd.DataFrame:
        """What tasks record about their units: task, seed, unit, fact, value."""
        rows = [(*key, *fact) for key, record in self.prepared.items() for fact in record.facts]
        return pd.DataFrame(rows, columns=["task", "seed", "unit", "fact", "value"])

    @property
    def failed(self) -> int:
        """How many cells failed or ran out of time."""
        return sum(cell is not None and cell.failed for cell in self.records.values())

    @cached_property
    def boards(self) -> list[Board]:
        """A leaderboard for each task."""
        parts = {
            label: TaskResults(label, info, self.methods, self.metrics)
            for label, info in self.tasks.items()
        }
        for (task, method, seed), cell in self.records.items():
            parts[task].cells.setdefault(method, {})[seed] = cell
        for (task, seed), record in sorted(self.prepared.items()):
            if task in parts:
                parts[task].prepared[seed] = record
        return [build(part) for part in parts.values()]

    @property
    def verdicts(self) -> dict[str, str]:
        """Which method to use, by task."""
        return {board.task: board.verdict.text for board in self.boards}

    def leaderboard(self) -> pd.DataFrame:
        """A row for each task and method, best first, with its rank, means and intervals."""
        return wide(self.boards)

    def summary(self) -> pd.DataFrame:
        """A row for each method, best overall first, with its standing and its rank by task."""
        return summary_frame(self.boards)

    def text(self, format: Format = "table", *, brief: bool = False) -> str:
        """What the command line prints. `brief` leaves a terminal only the summary of the tasks."""
        if format not in get_args(Format):
            raise unknown("format", format, get_args(Format))
        return str(by_name("bench.reports.tables:render")(self.boards, format, brief=brief))

    def explainer(self, task: str | None = None, **objects: Any) -> Any:
        """A `bench.Explainer` of the verdict's pick, on the run's model and reference.

        task: which verdict, where several baselines were compared; by default the first.
        objects: for a run that was loaded, any of its arguments that were objects in memory.
        """
        return by_name("bench.explaining.picked:explainer")(self, task, self.objects | objects)

    def _repr_html_(self) -> str:
        return str(by_name("bench.reports.notebook:results")(self))

    def __repr__(self) -> str:
        return self.text()

    def write(self, folder: Path) -> None:
        """Write the tables and the page, all of which can be made again from the cells."""
        contents = (
            lambda: files.csv_text(self.frame),
            lambda: files.csv_text(self.cells),
            lambda: files.csv_text(self.facts),
            lambda: self.text("markdown"),
            lambda: by_name("bench.reports.page:render")(self),
        )
        for name, content in zip(store.REPORTS, contents, strict=True):
            files.write(folder / name, content())


def _enter(known: dict[str, Any], new: dict[str, Any], run: int) -> dict[str, str]:
    """Add a run's entries, and return their labels: its own, unless that means something else."""

    def same(a: Info, b: Info) -> bool:
        return (a.name, a.options, a.fingerprint) == (b.name, b.options, b.fingerprint)

    labels = {}
    for label, info in new.items():
        tries = [label, *(f"{label} (run {earlier})" for earlier in range(2, run + 1))]
        match = [name for name in tries if name in known and same(known[name], info)]
        labels[label] = match[0] if match else tries[-1] if label in known else label
        known.setdefault(labels[label], info)
    return labels


def _later(old: Any, new: Any, metric_label: dict[str, str]) -> Any:
    """The later of a cell's two records, unless it failed, with any metrics that it lacks."""
    if new is None or (old is not None and new.failed and not old.failed):
        return old
    measured = {metric_label.get(metric, metric) for _, metric, _ in new.values}
    for name in {"values", "zeros"} & set(vars(new)):
        values = [(unit, metric_label.get(m, m), value) for unit, m, value in getattr(new, name)]
        lacking = [value for value in getattr(old, name, ()) if value[1] not in measured]
        setattr(new, name, values + lacking * (new.status == "ok"))
    if old is not None and new.status == "ok":
        new.chance_rows = new.chance_rows or old.chance_rows
    if isinstance(new, TaskRecord):
        overall = [metric_label.get(metric, metric) for metric in new.overall]
        new.overall = list(dict.fromkeys(overall + getattr(old, "overall", [])))
        new.cases = new.cases or getattr(old, "cases", {})
    for name in {"gaps", "curves", "procedures", "yardsticks"} & set(vars(new)):
        mine = {metric_label.get(metric, metric): v for metric, v in getattr(new, name).items()}
        earlier = {m: v for m, v in getattr(old, name, {}).items() if m not in measured}
        setattr(new, name, earlier | mine)
    return new
