"""Suites: TOML files that say what to run.

    description = "IG's steps against dimension"
    tasks = ["bidder[dim=[5,20]]"]
    methods = ["ig[steps=[8,32]]"]
    metrics = ["total_ordering"]    # optional
    seeds = 5                       # optional

A file may instead, or also, hold several `[[run]]` tables with those keys, which take what they
leave out from the top, and `include = [...]`, naming other suites.
"""

import tomllib
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from bench.errors import UsageError, unknown

MAX_BYTES = 1_000_000
_MUST_BE = {
    "seeds": "a whole number of at least 1",
    "description": "a string",
    "run": "[[run]] tables, one for each run",
}


@dataclass(frozen=True)
class Grid:
    """Tasks × methods, as specs. What is left empty takes its default."""

    tasks: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    seeds: int | None = None


_Texts = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class _Run(BaseModel, strict=True):
    """A [[run]] table."""

    description: str = ""
    tasks: _Texts = []
    methods: _Texts = []
    metrics: _Texts = []
    seeds: Annotated[int, Field(ge=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _keys_in_any_case(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        lowered = {}
        for key, value in table.items():
            if key.lower() not in cls.model_fields:
                raise unknown("key", key, cls.model_fields)
            if key.lower() in lowered:
                raise UsageError(f"the key {key.lower()!r} is given twice")
            lowered[key.lower()] = value
        return lowered


class _Suite(_Run):
    include: _Texts = []
    run: list[_Run] | None = None


def builtin() -> dict[str, Path]:
    """The suites that ship with the tasks, by name."""
    (root,) = import_module("bench.tasks").__path__
    return {path.stem: path for path in sorted(Path(root).glob("*/suites/*.toml"))}


def description(path: Path) -> str:
    return _read(path).description


def load(name: str | Path, parents: tuple[Path, ...] = ()) -> list[Grid]:
    """The grids of a built-in suite or a file. An included file is relative to its parent."""
    path = _find(str(name), parents[-1].parent if parents else Path())
    if path.resolve() in parents:
        raise UsageError(f"suite {path} includes itself")
    top = _read(path)
    runs = top.run
    if runs is None:  # the top is the one run, unless the file only includes others
        runs = [_Run()] if top.tasks or not top.include else []
    grids = [grid for other in top.include for grid in load(other, (*parents, path.resolve()))]
    for own in runs:
        run = top.model_copy(update=own.model_dump(exclude_unset=True))
        if not run.tasks:
            raise UsageError(f"suite {path}: 'tasks' is missing")
        grids.append(Grid(tuple(run.tasks), tuple(run.methods), tuple(run.metrics), run.seeds))
    return grids


def _find(name: str, beside: Path) -> Path:
    if name in builtin():
        return builtin()[name]
    if name.lower().endswith(".toml") or (beside / name).is_file():
        return beside / name
    raise unknown("suite", name, builtin())


def _read(path: Path) -> _Suite:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"suite {path} is over the limit of {MAX_BYTES:,} bytes")
        return _Suite.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise UsageError(f"cannot read suite {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"suite {path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"suite {path} is not valid TOML: {error}") from None
    except ValidationError as error:
        raise UsageError(f"suite {path}: {_first_fault(error)}") from None


def _first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    if fault["type"] == "value_error":
        return str(fault["ctx"]["error"])
    key = [part for part in fault["loc"] if isinstance(part, str)][-1]
    return f"{key!r} must be {_MUST_BE.get(key, 'a string or a list of strings')}"
