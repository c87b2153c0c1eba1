"""The explainer of a run's verdict."""

import contextlib
from pathlib import Path
from typing import Any

from bench.errors import UsageError, unknown
from bench.ranking.leaderboard import Board
from bench.ranking.results import Results
from bench.registry import plugins
from bench.running import own
from bench.running.request import Request
from bench.running.study import Study

from .explainer import Explainer, snapshot


def explainer(results: Results, task: str | None, objects: dict[str, Any]) -> Explainer:
    """`task` is a task's label or, where several baselines were compared, one of those."""
    boards = [board for board in results.boards if board.source.info.is_own_model]
    if not boards:
        raise UsageError("only a run on a model of your own has an explainer")
    board = boards[0] if task is None else _named(task, boards)
    verdict, source = board.verdict, board.source
    if verdict.use is None:
        raise UsageError(f"the run picks no method. {verdict.text}")
    run = results.runs[source.label].manifest
    request = Request.model_validate(run.request)
    if missing := {"model", "data"} - {*(request.own or ()), *objects}:
        wanted = ", ".join(f"{name}=..." for name in sorted(missing))
        raise UsageError(f"the run was on objects in memory; pass them to explainer({wanted})")
    copies = {name: v if name == "model" else snapshot(v) for name, v in objects.items()}
    # Paths in the request are relative to where the run began, if that place still exists.
    with contextlib.chdir(run.directory if Path(run.directory).is_dir() else Path.cwd()):
        plugins.load(request.plugins)
        study = own.study(request, copies, frozen=True)
        own_tasks = [label for label, info in run.tasks.items() if info.is_own_model]
        at = own_tasks.index(source.info.spec)
        _require_unchanged(study, at, source.info.fingerprint)
    subject = list(study.subjects.values())[at]
    target = subject.options.target
    # Targets by row were those of the run's own rows.
    target = None if subject.outputs.is_per_row(target) else target
    return Explainer._of(subject, verdict.use, request.seed, target)


def _named(task: str, boards: list[Board]) -> Board:
    for board in boards:
        if task in (board.task, board.source.info.options.get("baseline")):
            return board
    raise unknown("task", task, [board.task for board in boards])


def _require_unchanged(study: Study, at: int, before: dict[str, str]) -> None:
    now = study.tasks(int(before["rows"]), travel=False)[at].entry.fingerprint
    if changed := [key for key, value in now.items() if before.get(key, value) != value]:
        raise UsageError(
            f"these have changed since the run: {', '.join(changed)}. Put them back, pass again "
            "any option that was an object in memory, or build a bench.Explainer with the method"
        )
