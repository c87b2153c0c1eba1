"""The tasks for a user's own model, with the rows, methods and metrics that suit it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from bench.core import coalitions, devices
from bench.core.calling import require
from bench.core.case import Case
from bench.core.problem import Problem, has_gradients
from bench.errors import Skip, UsageError, describe
from bench.registry.entries import METHODS, METRICS, Bound, Method, Metric, Task
from bench.registry.specs import resolve
from bench.subjects import checks
from bench.subjects.options import Options

from . import budget, pricing
from .measure import warm_up_rows
from .request import Request
from .study import BLOCKS, Study, shapley_plan

SHAPLEY_FEATURES = 256  # beyond this the reference would take longer than the methods
HEAVY_BATCH = 512  # a network whose batches are smaller than this is too slow for that reference


@dataclass(frozen=True)
class Defaults:
    """For one kind of data. Methods run where the model allows, the most wanted first.

    start: seconds that loading takes, here and in the workers.
    """

    always: str
    optional: str
    metrics: str
    extra_metrics: str
    start: float


_NUMBERS = Defaults(
    "treeshap,linearshap,deeplift-complete,shapley-surrogate,shapley-gp",
    "perturbation,ig,deeplift",
    "deletion,shapley_error,local_accuracy",
    "faithfulness_correlation,insertion,infidelity,sparseness",
    start=6,
)
_TEXT = Defaults(
    "deeplift-complete,shapley-gp",
    "gradient-x-input,perturbation,ig[steps=16],libragrad,attention-rollout,partitionshap",
    "deletion[steps=8],insertion[steps=8],local_accuracy",
    "faithfulness_correlation[subsets=24],sparseness",
    start=12,
)
_IMAGES = replace(
    _TEXT,
    always="deeplift-complete,gradcam",
    optional="gradient-x-input,libragrad,attention-rollout,guided-backprop,ig[steps=16],"
    "perturbation,shapley-gp[budget=128],rise[budget=128]",
)
_DEFAULTS = {"text": _TEXT, "image": _IMAGES}


def study(request: Request, objects: dict[str, Any], *, frozen: bool = False) -> Study:
    given = (request.own or {}) | objects
    if given.get("device") == "cuda" and not torch.cuda.is_available():
        del given["device"]  # a cluster's workers may have the GPU that we lack
    model, data = given.pop("model"), given.pop("data")
    # Text in a request names a file. One text alone would be too few rows.
    data = Path(data) if isinstance(data, str) else data
    return Study.of(model, data, Options.of(given), frozen=frozen)


@devices.arithmetic()
def tasks(
    request: Request,
    objects: dict[str, Any],
    methods: list[Bound[Method]],
    metrics: list[Bound[Metric]],
    choice: budget.Choice | None,
    workers: Callable[[Request], int],
) -> tuple[list[Bound[Task]], budget.Choice]:
    """The tasks, and what was chosen for them, unless a `choice` stands from before.

    `methods` and `metrics` are those that the user named.
    """
    found = study(request, objects)
    case = found.unaimed(found.most_rows)
    if request.device == "cpu":
        request.device = devices.used_by(case.problem)
        devices.require_for(request.precision, case.problem)
    defaults = _DEFAULTS.get(case.problem.kind, _NUMBERS)
    choice = choice or _choose(
        request, found, case, defaults, methods, metrics, max(1, workers(request))
    )
    shown = [m.label for m in resolve(METRICS, defaults.metrics)]
    made = found.tasks(
        choice.rows,
        budget.omissions(choice),
        travel=workers(request) > 0,
        methods=() if methods else tuple(choice.methods),
        metrics=tuple(name for name in shown if choice.shapley or name != "shapley_error"),
        extra_metrics=(defaults.extra_metrics,),
    )
    return made, choice


def _choose(
    request: Request,
    found: Study,
    case: Case,
    defaults: Defaults,
    named: list[Bound[Method]],
    named_metrics: list[Bound[Metric]],
    workers: int,
) -> budget.Choice:
    options, problem = found.first.options, case.scored_problem
    passes = pricing.Passes(problem, _players(case))
    known = METHODS.all().values()
    required = named or _applicable(defaults.always, problem)
    required += [Bound(m) for m in known if m.control or not (named or m.builtin)]
    optional = [] if named else _applicable(defaults.optional, problem)
    metrics = named_metrics or resolve(METRICS, [defaults.metrics, defaults.extra_metrics])
    shapley = any(metric.entry.name == "shapley_error" for metric in metrics)
    if not named_metrics:
        heavy = problem.batch_rows < HEAVY_BATCH and problem.batch is not None
        heavy = heavy and isinstance(problem.adapter, torch.nn.Module) and not options.batch
        shapley = shapley and max(passes.players) <= SHAPLEY_FEATURES and not heavy
    second = pricing.OVERHEAD * _price(found, problem, request)
    enumerated = 2 ** min(max(passes.players), 30) * problem.reference.shape[1]
    plan = shapley_plan(problem)
    costs = budget.Costs(
        start=defaults.start,
        shapley=second * min(BLOCKS, found.most_rows) * min(plan.budget, enumerated),
        preparing=second * passes.of_preparing(metrics),
        yardstick=second * passes.of_yardstick(metrics),
        scoring=second * passes.of_scoring(metrics),
        methods={m.label: second * passes.of_method(m) for m in (*required, *optional)},
        warm_up=warm_up_rows(problem),
        workers=workers,
        tasks=len(found.subjects) * (request.grids[0].seeds or 1),
    )
    return budget.choose(
        costs,
        options.time or budget.SECONDS,
        [found.most_rows] if options.rows else budget.row_steps(found.most_rows),
        list(dict.fromkeys(method.label for method in required)),
        [method.label for method in optional],
        shapley=shapley,
        keep_shapley=bool(named_metrics or (named and options.rows)),
    )


def _price(found: Study, problem: Problem, request: Request) -> float:
    try:
        return pricing.price(problem, request.threads, request.precision)
    except UsageError:
        raise
    except Exception as error:
        checks.checked(*found.case(found.most_rows))  # which names the cause, if it can
        raise UsageError(
            f"the model fails on rows with some features removed: {describe(error)}"
        ) from error


def _players(case: Case) -> list[int]:
    """How many features play in each of a few rows, spread from the fewest to the most."""
    counts = coalitions.player_counts(case.problem).clamp(min=1).sort().values
    return counts[torch.linspace(0, len(counts) - 1, 9).round().long()].tolist()


def default_methods(problem: Problem) -> list[Bound[Method]]:
    """What a run would compare on this problem if time allowed, the most wanted first."""
    defaults = _DEFAULTS.get(problem.kind, _NUMBERS)
    return _applicable(f"{defaults.always},{defaults.optional}", problem)


def _applicable(specs: str, problem: Problem) -> list[Bound[Method]]:
    """Those of the methods that the model allows, and that add something on it."""
    gradients = cache(partial(has_gradients, problem))
    found = []
    for method in resolve(METHODS, specs):
        try:
            require(method.entry.needs, problem, gradients)
            if method.entry.takes != "features":
                problem.require_quantities()
        except Skip:
            continue
        if method.entry.suits(problem):
            found.append(method)
    return found
