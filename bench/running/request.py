"""What a run was asked for, in the form that run.json keeps and `--resume` plans from again."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from bench import terminal
from bench.errors import UsageError
from bench.subjects.options import Options

from .suite import Grid
from .suite import load as load_suite

Specs = str | Iterable[str] | None


class Request(BaseModel):
    """What a run was asked for.

    own: the arguments of the task for a user's model, less any objects given in memory.
    """

    grids: list[Grid]
    plugins: list[str] = []
    own: dict[str, Any] | None = None
    seed: int = 0
    threads: int = 1
    device: str = "cpu"
    save_attributions: bool = False

    @property
    def precision(self) -> str | None:
        return (self.own or {}).get("precision")


def specs(given: Specs) -> tuple[str, ...]:
    found = (given,) if isinstance(given, str) or callable(given) else tuple(given or ())
    if not all(isinstance(spec, str) for spec in found):
        raise UsageError("name tasks, methods and metrics by strings, such as 'ig[steps=16]'")
    return found


def grids(asked: Grid, suite: str | Path | None, *, own: bool) -> list[Grid]:
    if suite is None:
        return [asked if asked.tasks or own else replace(asked, tasks=("all",))]
    if asked.tasks or own:
        raise UsageError("--suite names its own tasks, so it does not go with --tasks or --model")
    given = {name: value for name, value in vars(asked).items() if value}
    if not (found := [replace(grid, **given) for grid in load_suite(suite)]):
        raise UsageError(f"suite {suite} names nothing to run")
    return found


def plain(own: dict[str, Any]) -> dict[str, Any]:
    """The arguments that were given, with paths as text and NumPy's numbers as Python's."""

    def converted(value: Any) -> Any:
        if isinstance(value, np.number):
            return value.item()
        return str(value) if isinstance(value, Path) else value

    return {name: converted(value) for name, value in own.items() if value is not None}


def split_own(
    own: dict[str, Any], others: Sequence[str] = ()
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The own model's arguments that run.json can hold, and those that are objects in memory.

    `others` are the caller's own arguments, to suggest for a misspelt one.
    """
    if given := plain(own):
        Options.of({k: v for k, v in given.items() if k not in ("model", "data")}, others)
        if missing := {"model", "data"} - set(given):
            raise UsageError(f"--{next(iter(given))} needs --{' and --'.join(sorted(missing))}")
    stored = {name: value for name, value in given.items() if _is_stored(name, value)}
    return stored, {name: value for name, value in given.items() if name not in stored}


def _is_stored(name: str, value: Any) -> bool:
    if name in ("data", "background"):
        return isinstance(value, str)  # a path; a list would put the user's rows in run.json
    parts = value if isinstance(value, list | tuple) and len(value) <= 1000 else [value]
    return all(type(part) in (str, int, float) for part in parts)


def command(asked: Grid, suite: Any, request: Request, objects: dict[str, Any]) -> str:
    """What repeats the run: a command line or, with objects in memory, a call."""
    options: dict[str, Any] = {
        "suite": suite and str(suite),
        **{name: ",".join(getattr(asked, name)) for name in ("tasks", "methods", "metrics")},
        "seeds": asked.seeds,
        **request.model_dump(exclude={"grids", "own"}, exclude_defaults=True),
    }
    options = {name: value for name, value in options.items() if value} | (request.own or {})
    return terminal.run_command(options, list(objects))
