"""Running a plan's cells on a pool, and saving each as it finishes."""

from collections import defaultdict, deque
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.storage import files, store
from bench.storage.records import CellRecord, TaskRecord

from .cells import Work, describe_task, run_cell
from .plan import Plan
from .pools import Job, Pool, drain
from .progress import progress
from .request import Request
from .shipping import Parcel
from .workers import Outcome

TIMEOUT = 3600.0  # seconds for a cell by default, and at least for preparing a task


def execute(
    plan: Plan, request: Request, folder: Path, pool: Pool, *, timeout: float, quiet: bool
) -> None:
    """Run every cell that `folder` lacks or holds as failed."""
    done = {key for key, cell in store.read_cells(folder).items() if not cell.failed}
    described = {key: task for key, task in store.read_tasks(folder).items() if not task.failed}
    due: dict[tuple[str, int], list[str]] = defaultdict(list)
    for task, method, seed in plan.cells:
        if (task, method, seed) not in done:
            due[task, seed].append(method)
        elif (task, seed) not in described:
            due.setdefault((task, seed), [])

    tasks = {label: Parcel(bound) for label, bound in plan.tasks.items()}
    methods = {label: Parcel(bound) for label, bound in plan.methods.items()}
    metrics = {label: Parcel(bound) for label, bound in plan.metrics.items()}
    # Tasks are prepared first, so that each is trained by one worker while the others train theirs.
    waiting: deque[tuple[tuple[Work, str | None], Job, float]] = deque()
    for task, seed in due:
        scored = [metrics[label] for label in plan.scored[task]]
        name = plan.tasks[task].entry.name
        probe = described[task, seed].probe if (task, seed) in described else []
        work = Work(task, name, tasks[task], seed, scored, request.threads, request.device, probe)
        waiting.append(((work, None), partial(describe_task, work), max(timeout, TIMEOUT)))

    steps = len(due) + sum(map(len, due.values()))
    with progress("Running", steps, quiet=quiet or not steps) as advance:
        for (work, label), outcome in drain(pool, waiting):
            if label is not None:
                cell = _save_cell(folder, work, label, outcome)
                advance(note=f"{work.label} × {label}, seed {work.seed}: {cell.status}")
                continue
            prepared = outcome.value or TaskRecord(
                task=work.label, seed=work.seed, status=outcome.status, reason=outcome.reason
            )
            # What the finished cells were scored on stays on record, whatever happens now.
            if (work.label, work.seed) not in described:
                store.save(folder, prepared, outcome.log)
            work = replace(work, probe=prepared.probe)
            advance(note=f"{work.label}, seed {work.seed}: prepared")
            for method in due[work.label, work.seed]:
                if prepared.status == "ok":
                    job = partial(
                        run_cell, work, method, methods[method], request.save_attributions
                    )
                    waiting.append(((work, method), job, timeout))
                else:
                    store.save(folder, _without_task(prepared, method))
                    advance()


def _without_task(task: TaskRecord, method: str) -> CellRecord:
    reason = f"preparing the task: {task.reason}" if task.failed else task.reason
    return CellRecord(
        task=task.task, method=method, seed=task.seed, status=task.status, reason=reason
    )


def _save_cell(folder: Path, work: Work, method: str, outcome: Outcome) -> CellRecord:
    lost = CellRecord(
        task=work.label, method=method, seed=work.seed, status=outcome.status, reason=outcome.reason
    )
    record, exports = outcome.value or (lost, {})
    # The record goes last: once it is there, the cell is whole.
    for suffix, content in exports.items():
        files.write(folder / "attributions" / (store.path_of(folder, lost).stem + suffix), content)
    store.save(folder, record, outcome.log or (f"{record.reason}\n" if record.failed else ""))
    return record
