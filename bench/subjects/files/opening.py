"""Opening a data file by its kind. Each reader is imported only for a file that needs it."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TextIO
from zipfile import BadZipFile

import numpy as np

from bench.errors import UsageError, describe

from .source import Reading, Source, from_object

PARQUET = (".parquet", ".pq")
BINARY_FILES = (*PARQUET, ".npy", ".npz")
_SHEETS = (".xlsx", ".xlsm")
_TEXT = (".csv", ".tsv", ".tab", ".txt", ".data", ".dat")
# Text that is no delimited table, and an old kind of workbook.
_UNREAD = (".json", ".jsonl", ".ndjson", ".xml", ".html", ".xls")


@contextmanager
def open_file(path: Path, reading: Reading) -> Iterator[Source]:
    """The rows of a data file. Errors while reading them name the file."""
    if reading.decimal not in (None, ".", ","):
        raise UsageError(f"the decimal mark must be . or , and not {reading.decimal!r}")
    with named(path, reading.encoding), _open(path, reading) as source:
        yield source


def read_header(path: Path, encoding: str | None, sought: str) -> list[str]:
    """The header that `open_file` finds in a text file or sheet, from the first rows alone.

    sought: a name in lower case. A text file that lacks it near its start is not parsed, and gives
        no header, since finding that of a wide table takes time.
    """
    with named(path, encoding):
        if path.name.lower().endswith(BINARY_FILES) or not path.is_file():
            return []
        if path.name.lower().endswith(_SHEETS):
            from .delimited import sheet_header

            return sheet_header(path)
        opener = _table_opener(path, encoding)
        with opener() as file:
            if sought not in file.read(2**16).lower():
                return []
        from .layout import layout_of, text_file

        return layout_of(text_file(opener).lenient_head()).header


@contextmanager
def open_lines(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """A text file, perhaps gzipped, in which every line ends in "\\n". Errors name the file."""
    with named(path, encoding), _text(path, encoding, newline=None) as file:
        yield file


@contextmanager
def _text(path: Path, encoding: str | None, newline: str | None) -> Iterator[TextIO]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding=encoding or "utf-8", newline=newline) as file:
        if file.read(1) != "\ufeff":
            file.seek(0)
        yield file


@contextmanager
def named(path: Path, encoding: str | None) -> Iterator[None]:
    """Errors while reading become one line that names the file."""
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise UsageError(f"unknown encoding {encoding!r}; try cp1252 or utf-16") from None
    try:
        yield
    except UnicodeError:
        raise UsageError(
            f"{path}: the file is not {encoding or 'UTF-8'} text; name its encoding, such as "
            "--encoding cp1252 for Excel's CSV or --encoding utf-16 for its Unicode text"
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot read {path}: {cause}") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _open(path: Path, reading: Reading) -> AbstractContextManager[Source]:
    name = path.name.lower()
    if not path.is_file():
        raise UsageError("there is no such file")
    if name.endswith(_SHEETS):
        from .delimited import open_sheet

        return open_sheet(path, reading)
    if name.endswith(PARQUET):
        from .parquet import open_parquet

        return open_parquet(path, reading)
    if name.endswith(".npy"):
        return nullcontext(_from_npy(path, reading))
    if name.endswith(".npz"):
        return nullcontext(_from_npz(path, reading))
    from .delimited import open_text

    return open_text(_table_opener(path, reading.encoding), reading)


def _table_opener(path: Path, encoding: str | None) -> Callable[[], AbstractContextManager[TextIO]]:
    """What opens a table in text. Any other file is refused."""
    with _text(path, "latin-1", newline="") as file:
        binary = "\0" in file.read(4096)  # as UTF-16 also is
    plain = path.name.lower().removesuffix(".gz")
    if plain.endswith(_UNREAD) or (binary and not encoding and not plain.endswith(_TEXT)):
        raise UsageError(
            "the data must be a .csv or another table in text (perhaps .gz), "
            "or a .xlsx, .parquet, .npy or .npz file"
        )
    return lambda: _text(path, encoding, newline="")


def mapped(path: Path) -> np.ndarray:
    """An NPY file's array. Mapping never unpickles: it refuses an array of objects."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise UsageError(f"not an NPY array of numbers ({describe(error)})") from None


class _Mapped:
    """An NPY file that is mapped anew for each slice, so that read pages do not stay in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.shape = mapped(path).shape

    def __getitem__(self, part: Any) -> np.ndarray:
        return mapped(self.path)[part]


def _from_npy(path: Path, reading: Reading) -> Source:
    array = _Mapped(path)
    bare = reading.one_row and (len(array.shape) < 2 or array.shape[0] != 1)
    return from_object(array[None] if bare else array, reading, "the array")


def _from_npz(path: Path, reading: Reading) -> Source:
    from scipy.sparse import load_npz

    try:
        matrix = load_npz(path)  # never unpickles
        if hasattr(matrix, "check_format"):  # SciPy's own code trusts the indices
            matrix.check_format()
    except (ValueError, KeyError, TypeError, BadZipFile) as error:
        raise UsageError(
            f"not a matrix from scipy.sparse.save_npz ({describe(error)}); "
            "save a dense array as .npy"
        ) from None
    return from_object(matrix, reading, "the matrix")
