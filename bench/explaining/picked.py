"""The explainer of a run's verdict."""

import contextlib
from pathlib import Path
from typing import Any

from bench.errors import UsageError, unknown
from bench.ranking.results import Results
from bench.registry import plugins
from bench.running import own
from bench.running.request import Request
from bench.running.study import Study
from bench.storage.records import Manifest

from .explainer import Explainer, snapshot


def explainer(results: Results, task: str | None, objects: dict[str, Any]) -> Explainer:
    """`task` is a task's label or, where several baselines were compared, one of those."""
    runs = {label: run for run in results.manifests for label in _own_tasks(run)}
    if not runs:
        raise UsageError("only a run on a model of your own has an explainer")
    label = next(iter(runs)) if task is None else _label(task, list(runs))
    verdict = next((board.verdict for board in results.boards if board.task == label), None)
    if verdict is None or verdict.use is None:
        raise UsageError(f"the run picks no method. {verdict.text if verdict else ''}".strip())
    run = runs[label]
    request = Request.model_validate(run.request)
    if missing := {"model", "data"} - {*(request.own or ()), *objects}:
        wanted = ", ".join(f"{name}=..." for name in sorted(missing))
        raise UsageError(f"the run was on objects in memory; pass them to explainer({wanted})")
    copies = {name: v if name == "model" else snapshot(v) for name, v in objects.items()}
    # Paths in the request are relative to where the run began, if that place still exists.
    with contextlib.chdir(run.directory if Path(run.directory).is_dir() else Path.cwd()):
        plugins.load(request.plugins)
        study = own.study(request, copies, frozen=True)
        at = _own_tasks(run).index(label)
        _require_unchanged(study, at, run.tasks[label].fingerprint)
    subject = list(study.subjects.values())[at]
    target = subject.options.target
    # Targets by row were those of the run's own rows.
    target = None if subject.outputs.is_per_row(target) else target
    return Explainer._of(subject, verdict.use, request.seed, target)


def _own_tasks(run: Manifest) -> list[str]:
    return [label for label, info in run.tasks.items() if info.is_own_model]


def _label(task: str, labels: list[str]) -> str:
    for label in labels:
        if label == task or label.endswith(f"[baseline={task}]"):
            return label
    raise unknown("task", task, labels)


def _require_unchanged(study: Study, at: int, before: dict[str, str]) -> None:
    now = study.tasks(int(before["rows"]), travel=False)[at].entry.fingerprint
    if changed := [key for key, value in now.items() if before.get(key, value) != value]:
        raise UsageError(
            f"these have changed since the run: {', '.join(changed)}. Put them back, pass again "
            "any option that was an object in memory, or build a bench.Explainer with the method"
        )
