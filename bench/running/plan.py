"""From what was asked for to the cells to run. Everything is checked here, before any work."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from bench.errors import UsageError
from bench.registry import plugins
from bench.registry.entries import (
    FAITHFULNESS,
    METHODS,
    METRICS,
    TASKS,
    Bound,
    E,
    Method,
    Metric,
    Task,
)
from bench.registry.specs import resolve
from bench.storage.records import MethodInfo, MetricInfo, TaskInfo

from .fingerprints import fingerprint
from .request import Request
from .suite import Grid

if TYPE_CHECKING:
    from .own import Own

MAX_CELLS = 1_000_000
MAX_METHODS = 5_000  # on one task: every pair of them is tested
FALLBACK_METRICS = ("local_accuracy", "shapley_error")
SHOWN_COSTS = ("model_rows",)


@dataclass
class Plan:
    """Entries by label. `scored` and `shown` list, by task, the labels of its metrics."""

    tasks: dict[str, Bound[Task]] = field(default_factory=dict)
    methods: dict[str, Bound[Method]] = field(default_factory=dict)
    metrics: dict[str, Bound[Metric]] = field(default_factory=dict)
    scored: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    shown: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    cells: dict[tuple[str, str, int], None] = field(default_factory=dict)
    own: "Own | None" = None

    def infos(self) -> dict[str, Any]:
        """The manifest's `tasks`, `methods` and `metrics`."""
        own = {task.label: self.own.rows for task in self.own.tasks} if self.own else {}
        return {
            "tasks": {
                label: TaskInfo(
                    **_info(task, "rank_by", "units", "shared_units"),
                    metrics=self.scored[label],
                    shown=self.shown[label],
                    rows=own.get(label),
                )
                for label, task in self.tasks.items()
            },
            "methods": {
                label: MethodInfo(**_info(method, "procedure", "control"))
                for label, method in self.methods.items()
            },
            "metrics": {
                label: MetricInfo(**_info(metric, "better", "role", "procedure"))
                for label, metric in self.metrics.items()
            },
        }


def _info(bound: Bound[Any], *declared: str) -> dict[str, Any]:
    return {
        "name": bound.entry.name,
        "summary": bound.entry.summary,
        "options": json.loads(json.dumps(bound.resolved, default=_plain)),
        "fingerprint": fingerprint(bound),
        **{name: getattr(bound.entry, name) for name in declared},
    }


def _plain(value: Any) -> str:
    """Without the memory address that a function's or an object's text holds."""
    return str(value).partition(" at 0x")[0]


def make(request: Request, objects: dict[str, Any], *, workers: bool) -> Plan:
    """The plan for a request, whose device becomes the GPU if the user's model is there already.

    objects: the own model's arguments that were given in memory.
    workers: cells may run in other processes.
    """
    plugins.load(request.plugins)
    plan = Plan()
    resolved = [_resolve(grid) for grid in request.grids]
    if request.own is not None:
        from . import own  # it needs pandas, which runs of built-in tasks can do without

        tasks, methods, _ = resolved[0]
        if tasks and "precision" in request.own:
            raise UsageError("--precision is for your own model, so it does not go with --tasks")
        plan.own = own.tasks(request, objects, choose_methods=not methods, workers=workers)
        tasks += plan.own.tasks
        torch.cuda.empty_cache()  # what the checks held on a GPU is for the workers now
    clock = "cpu_seconds" if request.device == "cpu" else "wall_seconds"
    for grid, (tasks, named, metrics) in zip(request.grids, resolved, strict=True):
        for task in tasks:
            methods = _methods_of(task.entry, named)
            _enter(plan.methods, methods)
            _enter(plan.tasks, [task])
            _add_metrics(plan, task, metrics, clock)
            seeds = grid.seeds or task.entry.seeds
            if len(plan.cells) + seeds * len(methods) > MAX_CELLS:
                raise UsageError(f"this run has more than the limit of {MAX_CELLS:,} cells")
            for seed in range(request.seed, request.seed + seeds):
                plan.cells.update({(task.label, method.label, seed): None for method in methods})
    if len(plan.methods) > MAX_METHODS:
        raise UsageError(f"{len(plan.methods):,} methods are over the limit of {MAX_METHODS:,}")
    every: list[Bound[Any]] = [*plan.tasks.values(), *plan.methods.values(), *plan.metrics.values()]
    plugins.adopt({bound.entry.function.__module__ for bound in every if not bound.entry.builtin})
    return plan


def _resolve(grid: Grid) -> tuple[list[Bound[Task]], list[Bound[Method]], list[Bound[Metric]]]:
    methods, metrics = resolve(METHODS, grid.methods), resolve(METRICS, grid.metrics)
    return resolve(TASKS, grid.tasks), methods, metrics


def _methods_of(task: Task, named: list[Bound[Method]]) -> list[Bound[Method]]:
    """The methods named, or else the task's defaults and all plugins; and always the control."""
    known = METHODS.all().values()
    defaults = resolve(METHODS, task.methods) or [Bound(m) for m in known if m.default]
    methods = named or [*defaults, *(Bound(m) for m in known if not m.builtin)]
    return [*methods, *(Bound(m) for m in known if m.control)]


def _enter(table: dict[str, Bound[E]], bounds: Iterable[Bound[E]]) -> list[str]:
    return [table.setdefault(bound.label, bound).label for bound in bounds]


def _add_metrics(plan: Plan, task: Bound[Task], named: list[Bound[Metric]], clock: str) -> None:
    known, entry = METRICS.all().values(), task.entry
    shown, extra = named, []
    if not named:
        deciding = [entry.rank_by] if entry.rank_by else [m.name for m in known if _decides(m)]
        users = [metric.name for metric in known if not metric.builtin]
        shown = resolve(METRICS, [*(entry.metrics or (*deciding, *FALLBACK_METRICS)), *users])
        extra = resolve(METRICS, entry.extra_metrics)
        # A task may give a deciding metric options of its own. A user's model lists all it gets.
        given = {metric.entry.name for metric in (*shown, *extra)}
        if plan.own is None or task.label not in [own.label for own in plan.own.tasks]:
            extra = resolve(METRICS, [name for name in deciding if name not in given]) + extra
    names = {metric.entry.name for metric in (*shown, *extra) if _decides(metric.entry)}
    if names and FAITHFULNESS not in names and not entry.rank_by:
        shown = [*resolve(METRICS, FAITHFULNESS), *shown]
    shown = [*shown, *resolve(METRICS, [clock, *SHOWN_COSTS])]
    costs = [Bound(metric) for metric in known if metric.role == "cost"]
    for labels, more in ((plan.shown, shown), (plan.scored, [*shown, *extra, *costs])):
        labels[task.label] = list(dict.fromkeys(labels[task.label] + _enter(plan.metrics, more)))


def _decides(metric: Metric) -> bool:
    return metric.role == "decides"
