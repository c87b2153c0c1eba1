"""A run's folder: run.json, and a file for each finished cell and each prepared seed of a task."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from bench.core.figures import Figure
from bench.core.seeding import digest
from bench.errors import UsageError

from . import files
from .records import FORMAT, CellRecord, Manifest, Record, StoredFigure, TaskRecord

MANIFEST = "run.json"
PAGES = ("report.html", "examples.html")
REPORTS = ("results.csv", "cells.csv", "facts.csv", "leaderboard.md", *PAGES)
OUTPUTS = (MANIFEST, *REPORTS, "cells")
R = TypeVar("R", bound=Record)


def stem(*coordinates: str | int) -> str:
    """A file name that hints at the coordinates, and is theirs alone whatever text they hold."""
    hint = "_".join(re.sub(r"[^A-Za-z0-9]+", "-", str(c)).strip("-")[:40] for c in coordinates)
    return f"{hint}_{digest(coordinates)[:12]}"


def path_of(folder: Path, record: Record) -> Path:
    if isinstance(record, CellRecord):
        return folder / "cells" / f"{stem(record.task, record.method, record.seed)}.json"
    return folder / "tasks" / f"{stem(record.task, record.seed)}.json"


def save(folder: Path, record: Record, log: str = "") -> None:
    path = path_of(folder, record)
    if log:
        files.write(folder / "logs" / f"{path.stem}.log", log)
    files.write(path, record.model_dump_json())


def save_manifest(folder: Path, manifest: Manifest) -> None:
    files.write(folder / MANIFEST, manifest.model_dump_json(indent=1) + "\n")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        content = json.loads(path.read_bytes())
        version = content["format"]
        newer = version > FORMAT
        manifest = None if newer else Manifest.model_validate(content)
    except OSError as error:
        raise UsageError(f"{folder} holds no run: {MANIFEST}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{path} is damaged, or is not a run of attribution-bench") from None
    if manifest is None:
        raise UsageError(
            f"{folder} is a run of format {version}, and this release reads up to format {FORMAT}; "
            "upgrade attribution-bench"
        )
    return manifest


def read_cells(folder: Path) -> dict[tuple[str, str, int], CellRecord]:
    return {(r.task, r.method, r.seed): r for r in _read_all(folder / "cells", CellRecord)}


def read_tasks(folder: Path) -> dict[tuple[str, int], TaskRecord]:
    return {(r.task, r.seed): r for r in _read_all(folder / "tasks", TaskRecord)}


def migrate(manifest: Manifest, tasks: Iterable[TaskRecord]) -> None:
    """Fill in what an earlier format left unsaid, in memory. The files are never rewritten.

    Format 1 has no faithfulness yardstick, row counts, bad rows or top features. Those cannot be
    made up for, and stay empty.
    """
    if manifest.format > 1:
        return
    rankings = ("total_ordering", "top_k_recall", "spearman", "cosine")
    for record in tasks:
        if record.importance:  # stored only where one reference holds for all rows
            record.overall = [m for m, info in manifest.metrics.items() if info.name in rankings]


def _read_all(folder: Path, kind: type[R]) -> Iterator[R]:
    for path in sorted(folder.glob("*.json")):
        try:
            yield kind.model_validate_json(path.read_bytes())
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        except ValidationError:
            continue  # a damaged cell is an unfinished one: reports say so, and --resume redoes it


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep a second process from writing the same run. The lock dies with its process."""
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise UsageError(f"another process is still writing the run in {folder}") from None
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from None
    with lock:
        yield


def read_figures(folder: Path) -> list[Figure]:
    """The figures that a command such as `simulate` left in its folder."""
    figures = []
    for path in sorted(folder.glob("*.figure.json")):
        try:
            figures.append(TypeAdapter(StoredFigure).validate_json(path.read_bytes()))
        except (OSError, ValidationError):
            raise UsageError(f"{path} is damaged or cannot be read") from None
    return figures
