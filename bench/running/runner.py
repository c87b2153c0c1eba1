"""Running a plan's cells on a pool, and saving each as it finishes."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bench.storage import examples, files, store
from bench.storage.records import CellRecord, TaskRecord
from bench.terminal import signals_as_ctrl_c
from bench.workers.jobs import Job, JobResult, Pool
from bench.workers.pools import drain

from .cells import TaskSeed, decides, describe_task, forget, run_cell, score_yardstick
from .plan import Plan
from .progress import progress
from .request import Request

TIMEOUT = 3600.0  # seconds for a cell by default, and at least for preparing a task
_UNSCORED = "the yardstick is not scored yet"

Keep = Callable[[JobResult], tuple[int, str]]  # stores a result; gives the steps done and a note


@signals_as_ctrl_c()
def execute(
    plan: Plan, request: Request, folder: Path, pool: Pool, *, timeout: float, quiet: bool
) -> None:
    """Run every cell that `folder` lacks or holds as failed."""
    run = _Run(plan, request, folder, pool, timeout)
    steps = len(run.due) + sum(map(len, run.due.values()))
    try:
        with progress("Running", steps, quiet=quiet or not steps, rows=pool.model_rows) as advance:
            for keep, result in drain(pool, run.waiting):
                advance(*keep(result))
    finally:
        forget()


class _Run:
    """The jobs that wait, and what follows from each one's result."""

    def __init__(
        self, plan: Plan, request: Request, folder: Path, pool: Pool, timeout: float
    ) -> None:
        self.plan = plan
        self.request = request
        self.folder = folder
        self.pool = pool
        self.timeout = timeout
        self.long_timeout = max(timeout, TIMEOUT)
        self.described = {
            k: task for k, task in store.read_tasks(folder).items() if not task.failed
        }
        self.due = self._due()
        self.methods = {label: pool.share(bound) for label, bound in plan.methods.items()}
        tasks = {label: pool.share(bound) for label, bound in plan.tasks.items()}
        metrics = {label: pool.share(bound) for label, bound in plan.metrics.items()}
        # Tasks are prepared first, so that each is trained by one worker while others train theirs.
        self.waiting: deque[tuple[Keep, Job]] = deque()
        for label, seed in self.due:
            earlier = self.described.get((label, seed))
            task = TaskSeed(
                label=label,
                name=plan.tasks[label].entry.name,
                parcel=tasks[label],
                seed=seed,
                metrics=[metrics[metric] for metric in plan.scored[label]],
                threads=request.threads,
                device=request.device,
                precision=request.precision,
                probe=earlier.probe if earlier else [],
            )
            self._add(task, describe_task, partial(self._keep_task, task), self.long_timeout)

    def _due(self) -> dict[tuple[str, int], list[str]]:
        """The methods still to run, for each seed of a task that lacks anything."""
        done = {key for key, cell in store.read_cells(self.folder).items() if not cell.failed}
        due: dict[tuple[str, int], list[str]] = defaultdict(list)
        for task, method, seed in self.plan.cells:
            if (task, method, seed) not in done:
                due[task, seed].append(method)
            elif (task, seed) not in self.described or _unscored(self.described[task, seed]):
                due.setdefault((task, seed), [])
        return due

    def _add(
        self, task: TaskSeed, call: Callable[[TaskSeed], Any], keep: Keep, timeout: float
    ) -> None:
        self.waiting.append((keep, Job(partial(call, task), timeout, (task.label, task.seed))))

    def _keep_task(self, task: TaskSeed, result: JobResult) -> tuple[int, str]:
        record, shared = result.value or (_lost_task(task, result), {})
        methods, metrics = self.due[task.label, task.seed], self.plan.scored[task.label]
        if record.status == "ok" and any(decides(self.plan.metrics[m]) for m in metrics):
            record.notes.append(_UNSCORED)
        # What the finished cells were scored on stays on record, whatever happens now.
        stored = self.described.get((task.label, task.seed), record)
        if stored is record:
            store.save(self.folder, record, result.log)
        if record.status != "ok":
            for method in methods:
                store.save(self.folder, _without_task(record, method))
            return 1 + len(methods), f"{task.label}, seed {task.seed}: {record.status}"
        task = replace(task, probe=record.probe, shared=self.pool.share(shared))
        if _unscored(stored):
            keep = partial(self._keep_yardstick, task, stored, result.log)
            self._add(task, score_yardstick, keep, self.long_timeout)
        for label in methods:
            export = self.request.save_attributions
            call = partial(run_cell, label=label, method=self.methods[label], export=export)
            self._add(task, call, partial(self._keep_cell, task, label), self.timeout)
        # With a yardstick to come, this step ends with that.
        return 0 if _unscored(stored) else 1, f"{task.label}, seed {task.seed}: prepared"

    def _keep_yardstick(
        self, task: TaskSeed, record: TaskRecord, log: str, result: JobResult
    ) -> tuple[int, str]:
        scored: TaskRecord = result.value or _lost_task(task, result)
        record.notes = [note for note in record.notes if not note.startswith(_UNSCORED)]
        if scored.failed:
            record.notes.append(f"{_UNSCORED}: {scored.reason}")
        else:
            record.values += scored.values
            record.zeros += scored.zeros
            record.yardsticks |= scored.yardsticks
            record.chance_rows = scored.chance_rows
        store.save(self.folder, record, log + result.log)
        return 1, f"{task.label} × yardstick, seed {task.seed}: {scored.status}"

    def _keep_cell(self, task: TaskSeed, method: str, result: JobResult) -> tuple[int, str]:
        lost = CellRecord(
            task=task.label,
            method=method,
            seed=task.seed,
            status=result.status,
            reason=result.reason,
        )
        record, exports = result.value or (lost, dict[str, bytes]())
        stem = store.path_of(self.folder, record).stem
        # The record goes last: once it is there, the cell is whole.
        if examples.SUFFIX in exports:
            files.write(examples.path(self.folder, record), exports.pop(examples.SUFFIX))
        for suffix, content in exports.items():
            files.write(self.folder / "attributions" / (stem + suffix), content)
        store.save(
            self.folder, record, result.log or (f"{record.reason}\n" if record.failed else "")
        )
        return 1, f"{task.label} × {method}, seed {task.seed}: {record.status}"


def _unscored(record: TaskRecord) -> bool:
    return any(note.startswith(_UNSCORED) for note in record.notes)


def _lost_task(task: TaskSeed, result: JobResult) -> TaskRecord:
    return TaskRecord(task=task.label, seed=task.seed, status=result.status, reason=result.reason)


def _without_task(task: TaskRecord, method: str) -> CellRecord:
    reason = f"preparing the task: {task.reason}" if task.failed else task.reason
    return CellRecord(
        task=task.task, method=method, seed=task.seed, status=task.status, reason=reason
    )
