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
from bench.storage import examples, files, store
from bench.storage.records import (
    CellRecord,
    Manifest,
    MethodInfo,
    MetricInfo,
    TaskInfo,
    TaskRecord,
    same_cases,
)

from . import merging
from .frames import summary_frame, wide
from .leaderboard import Board, build
from .sources import Run, TaskResults

Format = Literal["table", "markdown", "csv", "json", "latex"]


@dataclass(repr=False)
class Results:
    """One or more stored runs, with their leaderboards and verdicts.

    records: every planned cell, by (task, method, seed); None where it has not finished.
    prepared: what was stored of each task, by (task, seed).
    runs: by task.
    example_files: by the key of `records`, where a cell that ran would have kept its examples.
    """

    folders: list[Path] = field(default_factory=list)
    manifests: list[Manifest] = field(default_factory=list)
    tasks: dict[str, TaskInfo] = field(default_factory=dict)
    methods: dict[str, MethodInfo] = field(default_factory=dict)
    metrics: dict[str, MetricInfo] = field(default_factory=dict)
    records: dict[tuple[str, str, int], CellRecord | None] = field(default_factory=dict)
    prepared: dict[tuple[str, int], TaskRecord] = field(default_factory=dict)
    example_files: dict[tuple[str, str, int], Path] = field(default_factory=dict)
    runs: dict[str, Run] = field(default_factory=dict)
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
        method_label = merging.enter(self.methods, manifest.methods, run)
        metric_label = merging.enter(self.metrics, manifest.metrics, run)
        task_label = merging.enter(self.tasks, manifest.tasks, run)
        stored_run = Run(folder, manifest, store.read_ledger(folder))
        for label, info in manifest.tasks.items():
            self.runs[task_label[label]] = stored_run
            info.metrics = [metric_label[metric] for metric in info.metrics]
            info.shown = [metric_label[metric] for metric in info.shown]
            merged = self.tasks[task_label[label]]
            merged.metrics = list(dict.fromkeys(merged.metrics + info.metrics))
            merged.shown = list(dict.fromkeys(merged.shown + info.shown))
        for (task, seed), record in described.items():
            key = task_label.get(task, task), seed
            merging.relabel(record, metric_label)
            self.prepared[key] = merging.later(self.prepared.get(key), record)
        stored = store.read_cells(folder)
        for task, method, seed in manifest.cells:
            cell = task_label[task], method_label[method], seed
            earlier = self.records.setdefault(cell, None)
            if (found := stored.get((task, method, seed))) is not None:
                merging.relabel(found, metric_label)
                self.records[cell] = merging.later(earlier, found)
                if found.status == "ok":
                    self.example_files[cell] = examples.path(folder, found)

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
            label: TaskResults(label, info, self.methods, self.metrics, run=self.runs[label])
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
        """A row for each task and method, best first, with its rank, rows and scores."""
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
        """Write the tables and the pages, all of which can be made again from the cells."""
        contents = (
            lambda: files.csv_text(self.frame),
            lambda: files.csv_text(self.cells),
            lambda: files.csv_text(self.facts),
            lambda: self.text("markdown"),
            lambda: by_name("bench.reports.page:render")(self),
            lambda: by_name("bench.reports.examples:render")(self),
        )
        for name, content in zip(store.REPORTS, contents, strict=True):
            files.write(folder / name, content())
