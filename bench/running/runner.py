"""Running a plan's cells on a pool, and saving each as it finishes."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from bench.storage import examples, store
from bench.storage.records import Record, TaskRecord
from bench.storage.rounds import JUDGE, Entry, Round
from bench.terminal import signals_as_ctrl_c
from bench.workers.jobs import Job, JobResult, Pool
from bench.workers.pools import drain

from . import export
from .account import Account
from .cells import Allowance, Outcome, SharedOutputs, TaskSeed, describe_task, forget, run_cell
from .plan import Plan
from .progress import progress
from .request import Request

if TYPE_CHECKING:
    from .rounds import Rounds

TIMEOUT = 3600.0  # seconds for a cell by default, and at least for preparing a task
GRACE = 0.08  # of the time that is left: how much later a job that makes no pass is killed

Keep = Callable[[JobResult], tuple[int, str]]  # stores a result; gives the steps done and a note
Place = tuple[str, int, int]  # a task, a seed and a round
Due = dict[Place, list[str]]  # the methods to run


@signals_as_ctrl_c()
def execute(
    plan: Plan,
    request: Request,
    folder: Path,
    pool: Pool,
    rounds: "Rounds | None",
    *,
    timeout: float,
    quiet: bool,
) -> None:
    """Run the rounds on any model of the user's, then each other cell that is missing or failed."""
    run = _Run(plan, request, folder, pool, rounds.account if rounds else None, timeout, quiet)
    try:
        if rounds:
            for step in rounds.steps():
                span = rounds.account.ledger.rounds[max(at for *_, at in step)]
                title = f"Running rows {span.start + 1:,} to {span.stop:,}:"
                run.carry_out(title, _due(step, rounds.account), step)
        run.carry_out("Running", run.others_due(), {})
    finally:
        forget()


def _due(entries: Iterable[Entry], account: Account) -> Due:
    due: Due = defaultdict(list)
    for task, method, at in entries:
        for seed in account.missing_seeds((task, method, at)):
            due[task, seed, at] += [] if method == JUDGE else [method]
    return due


class _Run:
    """The jobs that wait, and what follows from each one's result."""

    def __init__(
        self,
        plan: Plan,
        request: Request,
        folder: Path,
        pool: Pool,
        account: Account | None,
        timeout: float,
        quiet: bool,
    ) -> None:
        self.plan, self.request, self.folder, self.pool = plan, request, folder, pool
        self.account, self.timeout, self.quiet = account, timeout, quiet
        self.own = account.tasks if account else []
        self.described = {
            (record.task, record.seed, record.round): record
            for record in store.read_records(folder / "tasks", TaskRecord)
            if not record.failed
        }
        self.methods = {label: pool.share(bound) for label, bound in plan.methods.items()}
        self.tasks = {label: pool.share(bound) for label, bound in plan.tasks.items()}
        self.metrics = {label: pool.share(bound) for label, bound in plan.metrics.items()}
        self.waiting: deque[tuple[Keep, Job]] = deque()
        self.allowances: Mapping[Entry, Allowance] = {}

    def others_due(self) -> Due:
        """For each seed of a task that lacks anything, unless it is a user's model."""
        done = {key for key, cell in store.read_cells(self.folder).items() if not cell.failed}
        due: Due = defaultdict(list)
        for task, method, seed in self.plan.cells:
            is_missing = (task, method, seed) not in done
            if task not in self.own and (is_missing or (task, seed, 0) not in self.described):
                due[task, seed, 0] += [method] if is_missing else []
        return due

    def carry_out(self, title: str, due: Due, allowances: Mapping[Entry, Allowance]) -> None:
        self.allowances, steps = allowances, sum(map(len, due.values()))
        # Tasks are prepared first, so that each is trained by one worker while others train theirs.
        for place, methods in due.items():
            task = self._task(*place)
            if (
                place in self.described
                and (shared := store.read_shared(self.folder, self.described[place])) is not None
            ):
                self._add_cells(task, shared, methods)
            else:
                steps += 1
                self._add(task, JUDGE, describe_task, partial(self._keep_task, task, methods))
        quiet = self.quiet or not steps
        with progress(title, steps, quiet=quiet, rows=self.pool.model_rows) as advance:
            for keep, result in drain(self.pool, self.waiting):
                advance(*keep(result))

    def _task(self, label: str, seed: int, at: int) -> TaskSeed:
        earlier = self.described.get((label, seed, at))
        span = self.account.ledger.rounds[at] if self.account and label in self.own else None
        metrics = [m for m in self.plan.scored[label] if span is None or self._scores(span, m)]
        return TaskSeed(
            label=label,
            name=self.plan.tasks[label].entry.name,
            parcel=self.tasks[label],
            seed=seed,
            metrics=[self.metrics[metric] for metric in metrics],
            threads=self.request.threads,
            device=self.request.device,
            precision=self.request.precision,
            probe=earlier.probe if earlier else [],
            round=at,
            span=span,
            timing=self.account.timing if self.account and span else "repeated",
        )

    def _scores(self, span: Round, metric: str) -> bool:
        entry = self.plan.metrics[metric].entry
        if "shapley" in entry.needs and span.shapley_budget is None:
            return False
        return span.curve_rows > 0 or not entry.passes_each_method

    def _allowance(self, task: TaskSeed, method: str) -> Allowance:
        return self.allowances.get((task.label, method, task.round), Allowance())

    def _add(self, task: TaskSeed, method: str, call: Callable[..., Outcome], keep: Keep) -> None:
        allowance = self._allowance(task, method)
        timeout = max(self.timeout, TIMEOUT) if method == JUDGE else self.timeout
        kill_at = allowance.deadline + 0.5 + GRACE * max(0.0, allowance.deadline - time.time())
        job = Job(partial(call, task, allowance), timeout, (task.label, task.seed), kill_at)
        self.waiting.append((keep, job))

    def _add_cells(self, task: TaskSeed, shared: SharedOutputs, methods: list[str]) -> None:
        task = replace(task, shared=self.pool.share(shared))
        for label in methods:
            exports = self.request.save_attributions
            call = partial(run_cell, label=label, method=self.methods[label], export=exports)
            self._add(task, label, call, partial(self._keep_cell, task, label))

    def _outcome(self, task: TaskSeed, method: str, result: JobResult, blank: Record) -> Outcome:
        """A job that was lost has only a `blank` record."""
        if isinstance(result.value, Outcome):
            return result.value
        blank.status, blank.reason, blank.seconds = result.status, result.reason, result.seconds
        is_late = time.time() > self._allowance(task, method).deadline
        return Outcome(blank, over_limit=is_late and result.status == "timeout")

    def _save(self, outcome: Outcome, log: str = "") -> None:
        if not outcome.over_limit:
            store.save(self.folder, outcome.record, log)
        if self.account and outcome.record.task in self.own:
            self.account.add(outcome)

    def _keep_task(self, task: TaskSeed, methods: list[str], result: JobResult) -> tuple[int, str]:
        outcome = self._outcome(task, JUDGE, result, task.record())
        record, place = outcome.record, (task.label, task.seed, task.round)
        assert isinstance(record, TaskRecord)
        is_ready = record.status == "ok" and not outcome.over_limit
        if is_ready and task.span:
            store.save_shared(self.folder, record, outcome.shared)
        # What the finished cells were scored on stays on record, whatever happens now.
        if place not in self.described:
            self._save(outcome, result.log)
        if is_ready:
            self.described.setdefault(place, record)
            self._add_cells(replace(task, probe=record.probe), outcome.shared, methods)
            return 1, f"{task.label}, seed {task.seed}: prepared"
        # Later rows that cannot be prepared leave the earlier rounds' cells as they are.
        if not outcome.over_limit and (not task.round or place in self.described):
            reason = f"preparing the task: {record.reason}" if record.failed else record.reason
            for cell in map(task.cell, methods):
                cell.status, cell.reason = record.status, reason
                self._save(Outcome(cell))
        return 1 + len(methods), f"{task.label}, seed {task.seed}: {outcome.status}"

    def _keep_cell(self, task: TaskSeed, method: str, result: JobResult) -> tuple[int, str]:
        outcome = self._outcome(task, method, result, task.cell(method))
        record, start = outcome.record, task.span.start if task.span else 0
        first = task.cell(method).model_copy(update={"round": 0})  # whose files hold all rounds
        # The record goes last: once it is there, the cell is whole.
        for suffix, content in ({} if outcome.over_limit else outcome.files).items():
            if suffix == examples.SUFFIX:
                examples.add(examples.path(self.folder, first), content, start)
            else:
                name = store.path_of(self.folder, first).stem + suffix
                export.add(self.folder / "attributions" / name, content, later=start > 0)
        self._save(outcome, result.log or (f"{record.reason}\n" if record.failed else ""))
        return 1, f"{task.label} × {method}, seed {task.seed}: {outcome.status}"
