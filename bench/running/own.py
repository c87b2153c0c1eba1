"""The tasks for a user's own model, with the rows and the default methods that suit it."""

from typing import Any

from bench.registry.entries import Bound, Method, Metric, Task
from bench.subjects import task
from bench.subjects.options import Options

from .request import Request


def study(request: Request, objects: dict[str, Any]) -> task.Study:
    given = (request.own or {}) | objects
    return task.study(given.pop("model"), given.pop("data"), Options.of(given))


def tasks(
    request: Request,
    objects: dict[str, Any],
    methods: list[Bound[Method]],
    metrics: list[Bound[Metric]],
    chosen: dict[str, Any] | None,
) -> tuple[list[Bound[Task]], dict[str, Any]]:
    """The tasks, and what was chosen for them. `methods` and `metrics` are those named."""
    found = study(request, objects)
    return task.tasks(found, found.most_rows), {}
