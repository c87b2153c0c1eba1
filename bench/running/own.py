"""The tasks for a user's own model, with the methods and metrics that suit it."""

import math
import time
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from bench.core import coalitions, devices, limits
from bench.core.calling import require
from bench.core.problem import Problem, has_gradients
from bench.errors import Skip, UsageError
from bench.registry.entries import METHODS, METRICS, Bound, Method, Task
from bench.registry.specs import resolve
from bench.storage.records import RowCounts
from bench.storage.rounds import DEFAULT_SECONDS
from bench.subjects.options import Options
from bench.subjects.subject import Subject

from .request import Request
from .study import Study

SHAPLEY_FEATURES = 256  # beyond this the reference would take longer than the methods
HEAVY_BATCH = 512  # a network whose batches are smaller than this is too slow for that reference


@dataclass(frozen=True)
class Own:
    """What a plan holds of a user's model.

    problems: of each task's first rows, for which methods and metrics declare their passes.
    pass_seconds: what a pass took at set-up. It sizes the first round alone.
    travels: the model may go to worker processes.
    asked: for a function whose calls may be paid for, how many scores it gave at set-up.
    """

    tasks: list[Bound[Task]]
    rows: RowCounts
    problems: list[Problem]
    pass_seconds: float
    travels: bool
    asked: int | None


def study(request: Request, objects: dict[str, Any], *, frozen: bool = False) -> Study:
    given = (request.own or {}) | objects
    if given.get("device") == "cuda" and not torch.cuda.is_available():
        del given["device"]  # a cluster's workers may have the GPU that we lack
    model, data = given.pop("model"), given.pop("data")
    # Text in a request names a file. One text alone would be too few rows.
    data = Path(data) if isinstance(data, str) else data
    return Study.of(model, data, Options.of(given), frozen=frozen)


def tasks(request: Request, objects: dict[str, Any], *, choose_methods: bool, workers: bool) -> Own:
    """Set the model up, which may not take the whole of a time limit.

    workers: the run has worker processes, or a cluster.
    """
    options = request.own or {}
    seconds = (
        math.inf if options.keys() & {"rows", "passes"} else options.get("time", DEFAULT_SECONDS)
    )
    try:
        with devices.arithmetic(), limits.within(time.time() + seconds):
            return _set_up(request, study(request, objects), choose_methods, workers)
    except limits.OverLimit as over:
        how_long = f"about {over.seconds:,.0f} s, which is " if over.seconds else ""
        raise UsageError(
            f"setting this model up takes {how_long}more than --time {seconds:g}; give a larger "
            "--time or, on a table, --baseline sample:16, which needs no choosing of rows"
        ) from None


def _set_up(request: Request, found: Study, choose_methods: bool, workers: bool) -> Own:
    subject, count = found.first, found.checked_rows
    problems = [found.unaimed(count, label).scored_problem for label in found.subjects]
    if request.device == "cpu":
        request.device = devices.used_by(problems[0])
        devices.require_for(request.precision, problems[0])
    made = found.tasks(count, travel=workers and subject.travels)
    lineup, lacking = subject.lineup, _lacking(found, problems[0])
    shown = [m.label for m in resolve(METRICS, lineup.metrics) if not lacking & set(m.entry.needs)]

    def declaring(task: Task, problem: Problem) -> Task:
        methods = default_methods(subject, problem) if choose_methods else []
        labels, extra = tuple(method.label for method in methods), (lineup.extra_metrics,)
        return replace(task, methods=labels, metrics=tuple(shown), extra_metrics=extra)

    in_rounds = subject.options.rows is None
    return Own(
        [replace(t, entry=declaring(t.entry, p)) for t, p in zip(made, problems, strict=True)],
        RowCounts(given=subject.recipe.sample.total, most=found.most_rows, in_rounds=in_rounds),
        problems,
        min(found.pass_seconds),
        subject.travels,
        None if subject.asked is None else len(subject.asked.known),
    )


def _lacking(found: Study, problem: Problem) -> set[str]:
    """What metrics may need, and this model has not or would take too long to give."""
    heavy = problem.batch is not None and problem.batch_rows < HEAVY_BATCH
    heavy = heavy and isinstance(problem.adapter, torch.nn.Module) and not found.first.options.batch
    lacks = {
        "shapley": heavy or int(coalitions.player_counts(problem).max()) > SHAPLEY_FEATURES,
        "second": found.first.second_baseline is None,
    }
    return {need for need, is_lacking in lacks.items() if is_lacking}


def default_methods(subject: Subject, problem: Problem) -> list[Bound[Method]]:
    """Those of the subject's lineup that the model allows, and that add something on it."""
    gradients = cache(partial(has_gradients, problem))
    found = []
    for method in resolve(METHODS, subject.lineup.methods):
        try:
            require(method.entry.needs, problem, gradients)
            if method.entry.takes != "features":
                problem.require_quantities()
        except Skip:
            continue
        if method.entry.suits(problem):
            found.append(method)
    return found
