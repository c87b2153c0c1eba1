"""A run's folder: run.json, and a file for each finished cell and each prepared seed of a task."""

import ast
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from bench.core.figures import Figure
from bench.core.seeding import digest
from bench.errors import UsageError

from . import files
from .records import FORMAT, CellRecord, Manifest, Record, StoredFigure, TaskRecord
from .rounds import Ledger, R, joined

MANIFEST = "run.json"
LEDGER = "rounds.json"
PAGES = ("report.html", "examples.html")
REPORTS = ("results.csv", "cells.csv", "facts.csv", "leaderboard.md", *PAGES)
OUTPUTS = (MANIFEST, *REPORTS, "cells")
# Up to format 3, the notes that quote no data were known by how they begin.
_SHAREABLE_OPENINGS = (
    *("explains ", "the reference is ", "the output averages ", "related columns can "),
    *("to fit --time ", "Shapley values are ", "the model has no column names"),
)


def stem(*coordinates: str | int) -> str:
    """A file name that hints at the coordinates, and is theirs alone whatever text they hold."""
    hint = "_".join(re.sub(r"[^A-Za-z0-9]+", "-", str(c)).strip("-")[:40] for c in coordinates)
    return f"{hint}_{digest(coordinates)[:12]}"


def coordinates(record: Record) -> tuple[Any, ...]:
    """(task, method, seed) of a cell, and (task, seed) of a task."""
    method = [record.method] if isinstance(record, CellRecord) else []
    return record.task, *method, record.seed


def path_of(folder: Path, record: Record) -> Path:
    later = [f"round {record.round + 1}"] if record.round else []
    kind = "cells" if isinstance(record, CellRecord) else "tasks"
    return folder / kind / f"{stem(*coordinates(record), *later)}.json"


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


def save_shared(folder: Path, record: TaskRecord, shared: dict[str, dict[str, Tensor]]) -> None:
    """The model's outputs that all methods are scored by, for those that run the round later."""
    flat = {f"{key} {case}": part for case, own in shared.items() for key, part in own.items()}
    files.write(path_of(folder, record).with_suffix(".safetensors"), safetensors.torch.save(flat))


def read_shared(folder: Path, record: TaskRecord) -> dict[str, dict[str, Tensor]] | None:
    """None if they are missing or damaged."""
    try:
        content = path_of(folder, record).with_suffix(".safetensors").read_bytes()
        flat = safetensors.torch.load(content)
    except (OSError, safetensors.SafetensorError):
        return None
    shared: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, outputs in flat.items():
        key, _, case = name.partition(" ")
        shared[case][key] = outputs
    return dict(shared)


def save_ledger(folder: Path, ledger: Ledger) -> None:
    files.write(folder / LEDGER, ledger.model_dump_json(indent=1) + "\n")


def read_ledger(folder: Path) -> Ledger:
    """An empty one where no round has begun."""
    path = folder / LEDGER
    try:
        return Ledger.model_validate_json(path.read_bytes()) if path.exists() else Ledger()
    except (OSError, ValidationError):
        raise UsageError(f"{path} is damaged or cannot be read") from None


def read_cells(folder: Path) -> dict[tuple[str, str, int], CellRecord]:
    return _joined(read_records(folder / "cells", CellRecord))


def read_tasks(folder: Path) -> dict[tuple[str, int], TaskRecord]:
    return _joined(read_records(folder / "tasks", TaskRecord))


def _joined(records: Iterable[R]) -> dict[Any, R]:
    rounds = defaultdict(list)
    for record in sorted(records, key=lambda record: record.round):
        rounds[coordinates(record)].append(record)
    return {key: joined(parts) for key, parts in rounds.items()}


def migrate(manifest: Manifest, tasks: Collection[TaskRecord]) -> None:
    """Fill in what an earlier format left unsaid, in memory. The files are never rewritten.

    Format 1 has no faithfulness yardstick, row counts, bad rows or top features. Those cannot be
    made up for, and stay empty.
    """
    if manifest.format < 4:
        manifest.objects = _objects_in(manifest.command)
        for record in tasks:
            record.shareable = [n for n in record.notes if n.startswith(_SHAREABLE_OPENINGS)]
    if manifest.format > 1:
        return
    rankings = ("total_ordering", "top_k_recall", "spearman", "cosine")
    for record in tasks:
        if record.importance:  # stored only where one reference holds for all rows
            record.overall = [m for m, info in manifest.metrics.items() if info.name in rankings]


def _objects_in(command: str) -> list[str]:
    """Up to format 3, only the command recorded them, as in `bench.run(model=model, rows=20)`."""
    try:
        call = ast.parse(command, mode="eval").body
    except SyntaxError:  # a command line, which has none
        return []
    keywords = call.keywords if isinstance(call, ast.Call) else []
    return [one.arg for one in keywords if one.arg and one.arg == ast.unparse(one.value)]


def read_records(folder: Path, kind: type[R]) -> Iterator[R]:
    """Each round's own."""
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
