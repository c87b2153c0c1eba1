"""Running a plan's cells on a pool, and saving each as it finishes."""

from collections import defaultdict, deque
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.storage import files, store
from bench.storage.records import CellRecord, TaskRecord

from .cells import TaskSeed, describe_task, run_cell
from .jobs import Job, JobResult, Pool
from .plan import Plan
from .pools import drain
from .progress import progress
from .request import Request
from .terminal import sigterm_as_ctrl_c

TIMEOUT = 3600.0  # seconds for a cell by default, and at least for preparing a task


@sigterm_as_ctrl_c()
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

    tasks = {label: pool.share(bound) for label, bound in plan.tasks.items()}
    methods = {label: pool.share(bound) for label, bound in plan.methods.items()}
    metrics = {label: pool.share(bound) for label, bound in plan.metrics.items()}
    # Tasks are prepared first, so that each is trained by one worker while the others train theirs.
    waiting: deque[tuple[tuple[TaskSeed, str | None], Job, float]] = deque()
    for task, seed in due:
        scored = [metrics[label] for label in plan.scored[task]]
        name = plan.tasks[task].entry.name
        probe = described[task, seed].probe if (task, seed) in described else []
        task_seed = TaskSeed(
            task, name, tasks[task], seed, scored, request.threads, request.device, probe
        )
        waiting.append(
            ((task_seed, None), partial(describe_task, task_seed), max(timeout, TIMEOUT))
        )

    steps = len(due) + sum(map(len, due.values()))
    with progress("Running", steps, quiet=quiet or not steps, rows=pool.model_rows) as advance:
        for (task_seed, label), result in drain(pool, waiting):
            if label is not None:
                cell = _save_cell(folder, task_seed, label, result)
                advance(note=f"{task_seed.label} × {label}, seed {task_seed.seed}: {cell.status}")
                continue
            lost = TaskRecord(
                task=task_seed.label,
                seed=task_seed.seed,
                status=result.status,
                reason=result.reason,
            )
            prepared, shared = result.value or (lost, {})
            # What the finished cells were scored on stays on record, whatever happens now.
            if (task_seed.label, task_seed.seed) not in described:
                store.save(folder, prepared, result.log)
            task_seed = replace(task_seed, probe=prepared.probe, shared=pool.share(shared))
            advance(note=f"{task_seed.label}, seed {task_seed.seed}: prepared")
            for method in due[task_seed.label, task_seed.seed]:
                if prepared.status == "ok":
                    job = partial(
                        run_cell, task_seed, method, methods[method], request.save_attributions
                    )
                    waiting.append(((task_seed, method), job, timeout))
                else:
                    store.save(folder, _without_task(prepared, method))
                    advance()


def _without_task(task: TaskRecord, method: str) -> CellRecord:
    reason = f"preparing the task: {task.reason}" if task.failed else task.reason
    return CellRecord(
        task=task.task, method=method, seed=task.seed, status=task.status, reason=reason
    )


def _save_cell(folder: Path, task_seed: TaskSeed, method: str, result: JobResult) -> CellRecord:
    lost = CellRecord(
        task=task_seed.label,
        method=method,
        seed=task_seed.seed,
        status=result.status,
        reason=result.reason,
    )
    record, exports = result.value or (lost, {})
    # The record goes last: once it is there, the cell is whole.
    for suffix, content in exports.items():
        files.write(folder / "attributions" / (store.path_of(folder, lost).stem + suffix), content)
    store.save(folder, record, result.log or (f"{record.reason}\n" if record.failed else ""))
    return record
