"""The explainer of a run's verdict."""

from typing import Any

from bench.errors import UsageError, unknown
from bench.ranking.results import Results
from bench.registry import plugins
from bench.running import own
from bench.running.request import Request
from bench.subjects import task as own_task

from .explainer import Explainer


def explainer(results: Results, task: str | None, objects: dict[str, Any]) -> Explainer:
    manifest = results.manifests[-1] if results.manifests else None
    request = None if manifest is None else Request.model_validate(manifest.request)
    if manifest is None or request is None or request.own is None:
        raise UsageError("only a run on a model of your own has an explainer")
    if missing := {"model", "data"} - {*request.own, *objects}:
        wanted = ", ".join(f"{name}=..." for name in sorted(missing))
        raise UsageError(f"the run was on objects in memory; pass them to explainer({wanted})")
    labels = [
        label for label, info in manifest.tasks.items() if "model outputs" in info.fingerprint
    ]
    if task is not None and task not in labels:
        raise unknown("task", task, labels)
    label = task or labels[0]
    verdict = next(board.verdict for board in results.boards if board.task == label)
    if verdict.use is None:
        raise UsageError(f"the run picks no method. {verdict.text}")
    plugins.load(request.plugins)
    study, info = own.study(request, objects), manifest.tasks[label]
    now = own_task.tasks(study, int(info.fingerprint["rows"]))[labels.index(label)].entry
    if changed := [key for key, old in now.fingerprint.items() if info.fingerprint.get(key) != old]:
        raise UsageError(f"these have changed since the run: {', '.join(changed)}")
    baseline = list(study.subjects)[labels.index(label)]
    return Explainer.on(study.subjects[baseline], study.options[baseline], verdict.use)
