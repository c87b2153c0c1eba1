"""Preparing one seed of a task: its cases, with their references and the model's outputs."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from bench.core import batching, coalitions, devices
from bench.core.case import Case, Reference, ShapleyPlan
from bench.core.figures import Figure
from bench.core.isolation import frozen, isolate, outside_weights
from bench.core.problem import Problem, has_gradients
from bench.core.seeding import generator, seeded, stream
from bench.errors import Skip, UsageError, describe
from bench.registry.entries import Bound, Metric, Task
from bench.storage.rounds import Round

JUDGED_VALUES = 2**25  # in the rows that are drawn for a case's metrics


@dataclass
class PreparedCase:
    """A case, with what every cell needs of it worked out once.

    missing: for a reference that could not be made, the reason.
    shared: the model's outputs that the metrics of all methods have in common.
    drawn: (rows, n, ...), rows of the population that no method has seen as its reference.
    """

    case: Case
    missing: dict[str, str] = field(default_factory=dict)
    shared: dict[str, Tensor] = field(default_factory=dict)
    drawn: Tensor | None = None
    _probed: dict[str, bool] = field(default_factory=dict)  # one for the case and its copies

    @property
    def unit(self) -> str:
        return self.case.unit or self.case.name

    @cached_property
    def units(self) -> dict[str, Tensor]:
        """The rows of each unit."""
        inputs, blocks = self.case.problem.inputs, self.case.blocks
        if blocks is None:
            return {self.unit: torch.arange(len(inputs), device=inputs.device)}
        return {
            f"{self.unit} block {block}": (blocks == block).nonzero()[:, 0]
            for block in blocks.unique().tolist()
        }

    @cached_property
    def outputs(self) -> tuple[Tensor, Tensor]:
        """The output on the inputs and on the reference, each (rows,)."""
        problem = self.case.scored_problem
        with seeded(stream("outputs", self.case.name)):  # for a model that draws noise
            output = problem.outputs(problem.inputs).to(problem.inputs.dtype)
            start = coalitions.base_values(problem)
        if not (output.isfinite().all() and start.isfinite().all()):
            raise UsageError(f"the model of {self.case.name} gives NaN or infinite outputs")
        return output, start

    @property
    def judged(self) -> Problem:
        """The problem that metrics score on, whose reference favours no method's own."""
        problem = self.case.scored_problem
        if self.drawn is None:
            return problem
        given: dict = {"baseline": None, "population": None, "population_total": None}
        return replace(problem, background=self.drawn, **given)

    @cached_property
    def judged_start(self) -> Tensor:
        """(rows,): the output on the reference of `judged`."""
        if self.drawn is None:
            return self.outputs[1]
        with seeded(stream("outputs", self.case.name)):
            return coalitions.base_values(self.judged)

    @property
    def gradients(self) -> bool:
        if "gradients" not in self._probed:
            self._probed["gradients"] = has_gradients(self.case.problem)
        return self._probed["gradients"]

    @cached_property
    def outside_weights(self) -> list[Tensor]:
        return outside_weights(self.case.problem)

    def zeros(self) -> Tensor:
        """Attributions of all zeros."""
        problem = self.case.problem
        return problem.inputs.new_zeros(len(problem.inputs), *problem.feature_shape)

    def with_private_models(self) -> "PreparedCase":
        private = copy.copy(self)  # keeps what has been worked out
        private.case = _isolated(self.case)
        return private


@dataclass
class PreparedTask:
    """One seed of a task, as a worker keeps it from cell to cell."""

    cases: list[PreparedCase] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    device: str = "cpu"

    @cached_property
    def probe(self) -> list[float]:
        """The first outputs and the mean output of each case."""
        outputs = [prepared.outputs[0].double() for prepared in self.cases]
        for prepared in self.cases:
            _ = prepared.judged_start  # now, so that the cells' copies have it
        return [value for part in outputs for value in (*part[:3].tolist(), float(part.mean()))]

    @contextmanager
    def protected(self) -> Iterator["PreparedTask"]:
        """A copy for one cell, so that what its metrics do to a model ends with the cell."""
        with frozen([weight for prepared in self.cases for weight in prepared.outside_weights]):
            yield replace(self, cases=[prepared.with_private_models() for prepared in self.cases])

    @property
    def bytes(self) -> int:
        """Roughly what it holds."""
        problems = [prepared.case.problem for prepared in self.cases]
        models = [p.model for p in problems if isinstance(p.model, nn.Module)]
        tensors = [t for p in problems for t in (p.inputs, p.baseline, p.background)]
        tensors += [p.population for p in problems if p.population is not None]
        tensors += [prepared.drawn for prepared in self.cases if prepared.drawn is not None]
        return sum(t.nbytes for t in [*tensors, *(w for m in models for w in m.parameters())])


def prepare(
    task: Bound[Task],
    seed: int,
    metrics: Sequence[Bound[Metric]],
    device: str = "cpu",
    span: Round | None = None,
) -> PreparedTask:
    """`span` is the round's, where the task is a user's model."""
    prepared_task = PreparedTask()
    with seeded(stream("task", task.entry.name, seed)):
        function: Any = task.entry.function
        items = task(seed) if span is None else function.case(span)
        for item in [items] if isinstance(items, Case) else items or ():
            if isinstance(item, Case):
                with seeded(0):  # a model's noise must not move the task's own draws
                    prepared_task.cases.append(_prepared_case(item, device))
            elif isinstance(item, Figure):
                prepared_task.figures.append(item)
            elif isinstance(item, Skip):
                prepared_task.notes.append(f"Left out: {item}")
            else:
                raise UsageError(f"the task yielded {type(item).__name__}, not a bench.Case")
    if not prepared_task.cases:
        raise Skip("; ".join(prepared_task.notes) or "the task yielded no case")
    names = [prepared.case.name for prepared in prepared_task.cases]
    if len(set(names)) < len(names):
        raise UsageError("the task yielded two cases of one name")
    for prepared in prepared_task.cases:
        for metric in metrics:
            _add_reference(prepared, metric.entry, stream("reference", task.entry.name, seed))
    if any(devices.used_by(prepared.case.problem) == "cuda" for prepared in prepared_task.cases):
        prepared_task.device = "cuda"
    elif device == "cuda":
        prepared_task.notes.append("its model is not a network, so it ran on the CPU")
    return prepared_task


def _prepared_case(case: Case, device: str) -> PreparedCase:
    rows = len(case.problem.inputs)
    labels: dict[str, Any] = {}
    for name in ("targets", "blocks"):
        if (given := getattr(case, name)) is not None:
            labels[name] = torch.as_tensor(given).long()
            if labels[name].shape != (rows,):
                raise UsageError(f"case {case.name} has {rows} rows, and {name} of another shape")
    references = {
        name: known if isinstance(known, Reference) else Reference(torch.as_tensor(known))
        for name, known in case.references.items()
    }
    case = replace(_isolated(case), references=references, **labels)
    is_module = isinstance(case.problem.adapter, nn.Module)
    if device != "cpu" and (is_module or has_gradients(case.problem)):
        case = _on_gpu(case, device)
    problem = batching.fitted(case.problem)
    return PreparedCase(replace(case, problem=problem), drawn=_drawn(problem))


def _drawn(problem: Problem) -> Tensor | None:
    """For each row, as many random rows of the population as the reference has, if they fit."""
    if problem.population is None or not problem.is_sampled:
        return None
    size = max(1, min(problem.reference.shape[1], JUDGED_VALUES // problem.inputs.numel()))
    shape, draws = (len(problem.inputs), size), generator("judged rows")
    return problem.population[torch.randint(len(problem.population), shape, generator=draws)]


def _on_gpu(case: Case, device: str) -> Case:
    problem = case.problem
    if problem.batch_fitted and not problem.inputs.is_cuda:
        problem = replace(problem, batch=None)
    moved: Case = _moved(replace(case, problem=problem), device)
    first = moved.scored_problem.take(slice(1))
    try:
        with seeded(0):
            first.outputs(first.inputs)
    except RuntimeError as error:
        if not devices.is_mismatch(error):
            raise
        raise UsageError(f"{devices.MISPLACED} ({describe(error)})") from error
    return moved


def _isolated(case: Case) -> Case:
    problem = replace(case.problem, model=isolate(case.problem.model))
    noiseless = None if case.noiseless is None else isolate(case.noiseless)
    second = case.second and replace(case.second, model=isolate(case.second.model))
    return replace(case, problem=problem, noiseless=noiseless, second=second)


def _add_reference(prepared: PreparedCase, metric: Metric, seed: int) -> None:
    if metric.reference is None or (name := metric.needs[0]) in prepared.case.references:
        return
    case, make = _isolated(prepared.case), metric.reference

    def attempt(problem: Problem) -> Reference:
        with seeded(seed):
            return make(replace(case, problem=problem))

    try:
        made = batching.shrinking(case.problem, attempt)
    except Skip as reason:
        prepared.missing[name] = str(reason)
    else:
        prepared.case = replace(prepared.case, references={**prepared.case.references, name: made})


def _moved(value: Any, device: str) -> Any:
    """With every tensor and module in it on `device`."""
    if isinstance(value, nn.Module):
        return devices.move(value, device)
    if isinstance(value, Tensor):
        return value.to(device)
    if isinstance(value, dict):
        return {key: _moved(item, device) for key, item in value.items()}
    if isinstance(value, Case | Problem | Reference | ShapleyPlan):
        return replace(
            value, **{f.name: _moved(getattr(value, f.name), device) for f in fields(value)}
        )
    return value
