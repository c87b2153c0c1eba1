"""Opening a data file by its kind."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from bench.errors import UsageError, describe
from bench.subjects.rows import as_tensor, require_finite

from .source import Drop, Source, from_object
from .text import from_text, require_narrow, stream

_TEXT = (".csv", ".tsv", ".tab", ".txt")
_NUMBERS = ("INT", "FLOAT", "DOUBLE", "DECIMAL", "BOOLEAN")


@contextmanager
def open_file(path: Path, drop: Drop, *, one_row: bool = False) -> Iterator[Source]:
    """The rows of a CSV, TSV, Parquet or NPY file. Errors while reading them name the file.

    one_row: an array may then be the row itself, without an axis for rows.
    """
    name = path.name.lower()
    try:
        if not path.is_file():
            raise UsageError("there is no such file")
        path.open("rb").close()
        if name.endswith(".npy"):
            yield _from_npy(path, drop, one_row)
        elif name.endswith(_TEXT):
            with _database(path) as (database, pattern):
                yield from_text(path, database, pattern, drop)
        elif name.endswith((".parquet", ".pq")):
            with _database(path) as (database, pattern):
                yield _from_parquet(database, pattern, drop)
        else:
            raise UsageError("the data must be a .csv, .tsv, .parquet or .npy file")
    except UnicodeDecodeError:
        raise UsageError(f"{path}: the file is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


@contextmanager
def _database(path: Path) -> Iterator[tuple[Any, str]]:
    """A DuckDB that can read this one file and nothing else, and the pattern that names it."""
    import duckdb

    # DuckDB takes a path for a pattern, so data[1].csv would otherwise mean data1.csv.
    pattern = glob.escape(str(path.absolute()))
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "temp_directory": "",
        "threads": 1,
    }
    with duckdb.connect(config=settings) as database:
        try:
            database.execute("SET enable_progress_bar = false")
            database.execute("PRAGMA disable_optimizer")  # it takes half a minute on 10,000 columns
            database.execute("SET allowed_paths = ?", [[str(path.absolute()), pattern]])
            database.execute("SET enable_external_file_cache = false")
            database.execute("SET enable_external_access = false")
            yield database, pattern
        except duckdb.Error as error:
            raise UsageError(_cause(error)) from error


def _cause(error: Exception) -> str:
    lines = [line for line in str(error).partition("Possible ")[0].splitlines() if line.strip()]
    return "; ".join(line[:200] for line in lines[:3] if not line.startswith("LINE "))


def _from_parquet(database: Any, pattern: str, drop: Drop) -> Source:
    table = "read_parquet($path, hive_partitioning = false)"
    columns = database.execute(f"FROM {table} LIMIT 0", {"path": pattern}).description
    require_narrow(len(columns))
    kept, names, notes = drop.apply(tuple(column[0] for column in columns), len(columns))
    for name, kind, *_ in (columns[at] for at in kept):
        plain = str(kind).partition("(")[0]
        if not plain.removesuffix("EGER").endswith(_NUMBERS) or str(kind).endswith("]"):
            raise UsageError(f"column {name!r} holds {kind} values, not numbers; encode or drop it")

    def chunks() -> Iterator[Tensor]:
        start = 0
        for values in stream(database, [f"#{at + 1}::DOUBLE" for at in kept], table, pattern):
            chunk = as_tensor(values, "the data")
            require_finite(chunk, "the data", names, start)
            start += len(chunk)
            yield chunk

    return Source(chunks(), names, notes)


class _Mapped:
    """An NPY file that is mapped anew for each slice, so that read pages do not stay in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.shape = self[...].shape

    def __getitem__(self, part: Any) -> np.ndarray:
        return np.lib.format.open_memmap(self.path, mode="r")[part]


def _from_npy(path: Path, drop: Drop, one_row: bool) -> Source:
    try:
        # Mapping never unpickles: it refuses an array of objects.
        array = _Mapped(path)
    except (ValueError, EOFError) as error:
        raise UsageError(f"not an NPY array of numbers ({describe(error)})") from None
    bare = one_row and (len(array.shape) < 2 or array.shape[0] != 1)
    return from_object(array[None] if bare else array, drop, "the array")
