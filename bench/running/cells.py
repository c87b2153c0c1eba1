"""The jobs that a worker does: describe one seed of a task, and run a cell on it.

Each is a pure function of its coordinates, so it can run in any process and in any order.
"""

import math
import time
import traceback
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from bench.core import devices, limits
from bench.core.calling import attribute, require
from bench.core.case import Shareable
from bench.core.evaluation import global_importance
from bench.core.isolation import isolate
from bench.core.problem import Problem
from bench.core.seeding import stream
from bench.core.threads import pinned, usable
from bench.errors import Skip, UsageError, describe
from bench.registry.entries import Bound, Method, Metric, Task
from bench.shapley.setups import Setups
from bench.storage import provenance
from bench.storage.examples import SUFFIX as EXAMPLES
from bench.storage.records import CellRecord, Record, TaskRecord, Work, same_cases
from bench.storage.rounds import Round
from bench.workers.shipping import Parcel

from . import examples
from .export import exported
from .measure import Timing, measure, warm_up
from .prepare import PreparedCase, PreparedTask, prepare
from .rows import describe_cases
from .scoring import AttributedCase, Scores, references_of, scored_values
from .yardsticks import add_yardsticks

KEPT_BYTES = 256e6  # of prepared tasks in a worker, beyond the one in use
MAX_IMPORTANCES = 4096  # features; beyond this a cell's importances are not stored
SharedOutputs = dict[str, dict[str, Tensor]]  # by case, then by key


@dataclass(frozen=True)
class TaskSeed:
    """One seed of a task, with what the cells on it have in common.

    probe: of the cases that the run's other cells see, once that is known.
    shared: the model's outputs that metrics have in common, as `describe_task` found them.
    round, span: on a user's model, which round this is, and its rows.
    """

    label: str
    name: str
    parcel: Parcel[Bound[Task]]
    seed: int
    metrics: list[Parcel[Bound[Metric]]]
    threads: int
    device: str
    precision: str | None
    probe: list[float]
    shared: Parcel[SharedOutputs] | None = None
    round: int = 0
    span: Round | None = None
    timing: Timing = "repeated"

    def record(self) -> TaskRecord:
        return TaskRecord(task=self.label, seed=self.seed, round=self.round)

    def cell(self, method: str) -> CellRecord:
        return CellRecord(task=self.label, method=method, seed=self.seed, round=self.round)


@dataclass(frozen=True)
class Allowance:
    """What a job may take.

    deadline: a `time.time()`.
    preparing: seconds to prepare its task. seconds, passes: for its own work after that.
    """

    deadline: float = math.inf
    preparing: float = math.inf
    seconds: float = math.inf
    passes: float = math.inf


@dataclass
class Outcome:
    """What a job gives back.

    files: a cell's, by suffix. shared: a task's.
    passes: what it took once its task was prepared.
    over_limit: it ran over its allowance, and its record is void.
    """

    record: Record
    files: dict[str, bytes] = field(default_factory=dict)
    shared: SharedOutputs = field(default_factory=dict)
    passes: int = 0
    over_limit: bool = False

    @property
    def status(self) -> str:
        return "stopped at the limit" if self.over_limit else self.record.status


_kept: OrderedDict[tuple[str, int, int], PreparedTask] = OrderedDict()
_own_tasks: dict[str, Bound[Task]] = {}  # by token; each keeps its model from round to round


def _opened(task: TaskSeed) -> Bound[Task]:
    if task.span is None:
        return task.parcel.open()
    if task.parcel.token not in _own_tasks:
        _own_tasks[task.parcel.token] = task.parcel.open()
    return _own_tasks[task.parcel.token]


def _prepared_task(task: TaskSeed) -> PreparedTask:
    key = task.parcel.token, task.seed, task.round
    if key not in _kept:
        devices.require(task.device)
        while sum(kept.bytes for kept in _kept.values()) > KEPT_BYTES or len(_kept) > 32:
            _kept.popitem(last=False)
        metrics = [metric.open() for metric in task.metrics]
        # One thread whatever the run's setting, since sums in parallel would change the training.
        with pinned(1), devices.arithmetic():
            _kept[key] = prepare(_opened(task), task.seed, metrics, task.device, task.span)
        shared = task.shared.open() if task.shared else {}
        for prepared in _kept[key].cases:
            prepared.shared |= shared.get(prepared.case.name, {})
    _kept.move_to_end(key)
    if not same_cases(task.probe, _kept[key].probe):
        raise UsageError(
            "the task's models or rows differ from those of the run's other cells; it may draw "
            "without its seed, or have been trained again on another processor"
        )
    return _kept[key]


def forget() -> None:
    """Free the prepared tasks, at the end of a run in this process."""
    _kept.clear()
    _own_tasks.clear()


def _carry_out(
    outcome: Outcome, task: TaskSeed, allowance: Allowance, work: Callable[[PreparedTask], None]
) -> Outcome:
    """Do a job in the task's arithmetic and within its allowance, and record a skip or failure.

    Preparing is not counted, as it is done once in each worker that meets the task.
    """
    record = outcome.record
    try:
        with devices.arithmetic(task.precision), limits.within(allowance.deadline):
            with limits.within(time.time() + allowance.preparing):
                prepared_task = _prepared_task(task)
            with limits.within(time.time() + allowance.seconds, allowance.passes) as meter:
                try:
                    with prepared_task.protected() as private:
                        work(private)
                finally:
                    outcome.passes, record.seconds = meter.passes, meter.seconds
    except limits.OverLimit:
        outcome.over_limit = True
    except Skip as reason:
        record.status, record.reason = "skipped", str(reason)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        record.status, record.reason = "failed", describe(error)
    return outcome


def describe_task(task: TaskSeed, allowance: Allowance) -> Outcome:
    """Prepare the task, which fills the cache, and record its facts and its references' scores."""
    outcome = Outcome(record := task.record())

    def work(prepared_task: PreparedTask) -> None:
        metrics = [metric.open() for metric in task.metrics]
        record.probe = _prepared_task(task).probe
        _describe(record, prepared_task, metrics)
        with pinned(task.threads):
            # Shared outputs are the same for any answer, so scoring all zeros finds them.
            scores = Scores([m for m in metrics if m.entry.shares], (task.name, task.seed))
            with limits.within() as meter:
                for prepared in prepared_task.cases if scores.metrics else ():
                    scores.add(AttributedCase.by_no_method(prepared, prepared.zeros()))
            record.work = Work(seconds=meter.seconds, passes=meter.passes)
            add_yardsticks(record, task.name, prepared_task, metrics)
        for prepared in prepared_task.cases:
            # On the CPU, since the process that passes them on may lack a GPU.
            outputs = {key: part.cpu().contiguous() for key, part in prepared.shared.items()}
            outcome.shared[prepared.case.name] = outputs

    return _carry_out(outcome, task, allowance, work)


def _describe(
    record: TaskRecord, prepared_task: PreparedTask, metrics: list[Bound[Metric]]
) -> None:
    record.figures, notes = prepared_task.figures, list(prepared_task.notes)
    facts: dict[tuple[str, str], float] = {}
    for prepared in prepared_task.cases:
        case = prepared.case
        record.feature_names = [str(name) for name in case.feature_names or ()]
        notes += case.notes
        facts.update({(prepared.unit, name): float(v) for name, v in case.facts.items()})
        if (known := case.references.get("importance")) and known.rows is None:
            record.importance |= _importance(prepared, known.values.reshape(1, -1))
        for metric in metrics:
            for name in set(references_of(metric.entry)) & set(case.references):
                notes.append(case.references[name].note)
                if procedure := case.references[name].procedure:
                    record.procedures[metric.label] = procedure
    record.facts = [(*key, value) for key, value in facts.items() if abs(value) < torch.inf]
    record.notes = [str(note) for note in dict.fromkeys(notes) if note]
    record.shareable = list({str(note): None for note in notes if isinstance(note, Shareable)})
    describe_cases(record, prepared_task, metrics)


def run_cell(
    task: TaskSeed, allowance: Allowance, label: str, method: Parcel[Bound[Method]], export: bool
) -> Outcome:
    """The cell's record and files: its example rows, and its attributions if asked for."""
    outcome = Outcome(record := task.cell(label))

    def work(prepared_task: PreparedTask) -> None:
        bound, files = method.open(), outcome.files
        record.machine = provenance.machine(usable(task.threads), prepared_task.device)
        scores = Scores([m.open() for m in task.metrics], (task.name, task.seed))
        scores.curve_rows = task.span.curve_rows if task.span else None
        kept, notes = [], list[str]()
        skips: dict[str, list[str]] = defaultdict(list)  # the cases, by reason
        for prepared in prepared_task.cases:
            try:
                answer = _answer(task, bound, prepared, len(prepared_task.cases), record)
            except Skip as reason:
                skips[str(reason)].append(prepared.case.name)
                scores.leave_out(prepared, scores.metrics)
                continue
            with pinned(task.threads):
                scores.add(answer)
            if EXAMPLES not in files and (content := examples.kept(answer, scores)):
                files[EXAMPLES] = content
            record.importance |= _importance(prepared, answer.values)
            notes += answer.attribution.notes
            if prepared.case.problem.is_sampled:
                record.on_population = answer.attribution.on_population
            if bound.entry.reads_reference(**bound.resolved):
                notes += _reference_notes(answer, bound.entry)
            if prepared.case.picture is not None:
                record.figures.append(prepared.case.picture(label, answer.attribution.values.cpu()))
            if export:
                kept.append((prepared.case, answer.attribution))
        if skips and not scores.values():  # no unit is whole
            raise Skip("; ".join(skips))
        for why, (first, *others) in skips.items():
            cases = f"{first} and {len(others)} more" if others else first
            notes.append(f"skipped on {cases}: {why}")
        scores.fill(record)
        record.notes = list(dict.fromkeys(notes))
        if export:
            files |= exported(kept)
        if scores.faults:
            raise UsageError("; ".join(f"metric {m}: {why}" for m, why in scores.faults.items()))

    return _carry_out(outcome, task, allowance, work)


def _answer(
    task: TaskSeed, method: Bound[Method], prepared: PreparedCase, cases: int, record: CellRecord
) -> AttributedCase:
    """Also adds the case's rows, and the work that they took, to the `record`."""
    case = prepared.case
    require(method.entry.needs, case.problem, lambda: prepared.gradients)
    seed = stream("method", method.entry.name, task.name, task.seed, case.name)
    with nullcontext() if task.timing == "repeated" else Setups().in_use():
        with pinned(task.threads), limits.within() as warming:
            if not record.rows:
                warm_up(method, case, seed, task.timing)
        with pinned(task.threads):  # again, for any library that the warm-up imported
            attribution, cost = measure(method, case, seed, cases, task.timing)
    record.rows += len(case.problem.inputs)
    record.work = Work(
        seconds=cost.wall_seconds,
        passes=cost.model_rows,
        setup_seconds=warming.seconds,
        setup_passes=warming.passes,
    )

    def again(problem: Problem) -> Tensor:
        problem = _on_own_reference(problem, case.problem)
        found = attribute(method, replace(problem, model=isolate(problem.model)), seed=seed)
        return scored_values(found, problem, case.players_only)

    return AttributedCase(prepared, attribution, method.entry.returns, again, cost)


def _on_own_reference(problem: Problem, own: Problem) -> Problem:
    """A metric's problem, with the method's reference in place of the rows drawn for metrics."""
    if own.population is None or not problem.averaged:
        return problem
    names = ("baseline", "background", "population", "population_total")
    return replace(problem, **{name: getattr(own, name) for name in names})


def _reference_notes(answer: AttributedCase, method: Method) -> list[str]:
    problem = answer.prepared.case.problem
    if not problem.is_sampled or answer.attribution.on_population or method.control:
        return []
    return [f"explains against {problem.reference.shape[1]} rows that stand for the reference"]


def _importance(prepared: PreparedCase, values: Tensor) -> dict[str, list[float]]:
    if values[0].numel() > MAX_IMPORTANCES:
        return {}
    return {prepared.case.name: global_importance(values).round(decimals=7).tolist()}
