"""The jobs that a worker does: describe one seed of a task, score its yardstick, and run a cell.

Each is a pure function of its coordinates, so it can run in any process and in any order.
"""

import traceback
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bench.core import devices
from bench.core.calling import attribute, require
from bench.core.evaluation import global_importance
from bench.core.isolation import isolate
from bench.core.problem import Problem
from bench.core.seeding import stream
from bench.core.threads import pinned, usable
from bench.errors import Skip, UsageError, describe
from bench.registry.entries import Bound, Method, Metric, Task
from bench.storage import provenance
from bench.storage.examples import SUFFIX as EXAMPLES
from bench.storage.records import CellRecord, Record, TaskRecord, same_cases
from bench.workers.shipping import Parcel

from . import examples
from .export import exported
from .measure import measure, warm_up
from .prepare import PreparedCase, PreparedTask, prepare
from .rows import describe_cases
from .scoring import AttributedCase, Scores, on_players, references_of
from .yardsticks import add_yardsticks

KEPT_BYTES = 256e6  # of prepared tasks in a worker, beyond the one in use
MAX_IMPORTANCES = 4096  # features; beyond this a cell's importances are not stored
SharedOutputs = dict[str, dict[str, Tensor]]  # by case, then by key


@dataclass(frozen=True)
class TaskSeed:
    """One seed of a task, with what the cells on it have in common.

    probe: of the cases that the run's other cells see, once that is known.
    shared: the model's outputs that metrics have in common, as `describe_task` found them.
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


_kept: OrderedDict[tuple[str, int], PreparedTask] = OrderedDict()


def _prepared_task(task: TaskSeed) -> PreparedTask:
    key = task.parcel.token, task.seed
    if key not in _kept:
        devices.require(task.device)
        while sum(kept.bytes for kept in _kept.values()) > KEPT_BYTES or len(_kept) > 32:
            _kept.popitem(last=False)
        metrics = [metric.open() for metric in task.metrics]
        # One thread whatever the run's setting, since sums in parallel would change the training.
        with pinned(1), devices.arithmetic():
            _kept[key] = prepare(task.parcel.open(), task.seed, metrics, task.device)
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


@contextmanager
def _recording(record: Record, task: TaskSeed) -> Iterator[None]:
    """Surrounds a job: it runs in the task's arithmetic, and its skip or failure is recorded."""
    try:
        with devices.arithmetic(task.precision):
            yield
    except Skip as reason:
        record.status, record.reason = "skipped", str(reason)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        record.status, record.reason = "failed", describe(error)


def describe_task(task: TaskSeed) -> tuple[TaskRecord, SharedOutputs]:
    """Prepare the task, which fills the cache, and record its facts and its references' scores."""
    record = TaskRecord(task=task.label, seed=task.seed)
    shared: SharedOutputs = {}
    with _recording(record, task), pinned(task.threads):
        prepared_task = _prepared_task(task)
        metrics = [metric.open() for metric in task.metrics]
        record.probe = prepared_task.probe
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
        record.notes = [note for note in dict.fromkeys(notes) if note]
        describe_cases(record, prepared_task, metrics)
        with prepared_task.protected() as private:
            others = [metric for metric in metrics if not decides(metric)]
            add_yardsticks(record, task.name, private, others)
            _find_shared_outputs(task, private, metrics)
        # Not from a GPU, which the process that passes them on may lack.
        if task.device == "cpu":
            shared = {prepared.case.name: prepared.shared for prepared in prepared_task.cases}
    return record, shared


def _find_shared_outputs(
    task: TaskSeed, prepared_task: PreparedTask, metrics: list[Bound[Metric]]
) -> None:
    """They are the same for any answer, so scoring all zeros finds them."""
    sharing = [metric for metric in metrics if metric.entry.shares]
    if sharing:
        scores = Scores(sharing, (task.name, task.seed))
        for prepared in prepared_task.cases:
            scores.add(AttributedCase.by_no_method(prepared, prepared.zeros()))


def decides(metric: Bound[Metric]) -> bool:
    return metric.entry.role == "decides"


def score_yardstick(task: TaskSeed) -> TaskRecord:
    """The yardstick of the deciding metrics. It costs as much as a cell, so it runs beside them."""
    record = TaskRecord(task=task.label, seed=task.seed)
    with (
        _recording(record, task),
        pinned(task.threads),
        _prepared_task(task).protected() as private,
    ):
        metrics = [metric.open() for metric in task.metrics]
        add_yardsticks(record, task.name, private, list(filter(decides, metrics)))
    return record


def run_cell(
    task: TaskSeed, label: str, method: Parcel[Bound[Method]], export: bool
) -> tuple[CellRecord, dict[str, bytes]]:
    """The cell's record, and files by suffix: its example rows, and attributions if asked for."""
    record = CellRecord(task=task.label, method=label, seed=task.seed)
    files: dict[str, bytes] = {}
    with _recording(record, task), ExitStack() as stack:
        prepared_task, bound = stack.enter_context(_prepared_task(task).protected()), method.open()
        record.machine = provenance.machine(usable(task.threads), prepared_task.device)
        scores = Scores([m.open() for m in task.metrics], (task.name, task.seed))
        kept, notes, warmed = [], list[str](), False
        skips: dict[str, list[str]] = defaultdict(list)  # the cases, by reason
        for prepared in prepared_task.cases:
            try:
                answer = _answer(task, bound, prepared, len(prepared_task.cases), warm=not warmed)
            except Skip as reason:
                skips[str(reason)].append(prepared.case.name)
                scores.leave_out(prepared, scores.metrics)
                continue
            warmed = True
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
                kept.append((prepared.case, answer.attribution.values))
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
    return record, files


def _answer(
    task: TaskSeed, method: Bound[Method], prepared: PreparedCase, cases: int, *, warm: bool
) -> AttributedCase:
    case = prepared.case
    require(method.entry.needs, case.problem, lambda: prepared.gradients)
    seed = stream("method", method.entry.name, task.name, task.seed, case.name)
    if warm:
        with pinned(task.threads):
            warm_up(method, case, seed)
    with pinned(task.threads):  # again, for any library that the warm-up imported
        attribution, cost = measure(method, case, seed, cases)

    def again(problem: Problem) -> Tensor:
        problem = _on_own_reference(problem, case.problem)
        found = attribute(method, replace(problem, model=isolate(problem.model)), seed=seed)
        is_masked = case.players_only and not found.on_population
        return on_players(found.values, problem) if is_masked else found.values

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
