"""Texts from a file, a table or a list, as arrays of strings (rows, 1), or (rows, 2) for pairs."""

import gzip
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from bench.errors import UsageError
from bench.subjects.files.opening import named, open_file
from bench.subjects.files.source import Reading, Source, from_object
from bench.subjects.options import Options
from bench.subjects.rows import is_pandas, listing

_FILE = re.compile(r".*\.(txt|csv|tsv|tab|data|dat|xlsx|xlsm|parquet|pq|jsonl?)(\.gz)?", re.I)
_CHUNK = 10_000
_HEAD = 20  # lines that show what a file holds
_SENTENCE = 3  # words


def is_file(data: Any) -> bool:
    """A string is one text, unless it is named like a data file."""
    return isinstance(data, os.PathLike) or (isinstance(data, str) and bool(_FILE.fullmatch(data)))


def holds_texts(data: Any, options: Options) -> bool:
    """Whether the data is plainly texts, whatever the model."""
    if is_file(data):
        lines = _head(Path(data), options.encoding)
        prose = [line for line in lines if re.search(r"[^\W\d]\W? [^\W\d]", line)]
        return 2 * len(prose) > len(lines) and not _is_table(lines)
    if isinstance(data, str):
        return not Path(data[:200]).suffix[1:].isalnum() and " " in data
    if is_pandas(data):
        return data.shape[1] == 1 and _holds_sentences(data.iloc[:_HEAD, 0])
    listed = isinstance(data, list | tuple) or (np.ndim(data) == 1 and hasattr(data, "tolist"))
    head = list(islice(data, _HEAD)) if listed else []
    pairs = [row for row in head if isinstance(row, list | tuple) and len(row) == 2]
    if pairs:
        return _holds_sentences([row[1] for row in pairs])
    return any(isinstance(row, str) for row in head)


@contextmanager
def open_data(data: Any, options: Options) -> Iterator[Source]:
    drop = Reading(options.dropped, encoding=options.encoding, decimal=options.decimal)
    if not is_file(data):
        is_table = is_pandas(data) or hasattr(data, "column_names") or hasattr(data, "columns")
        if is_table:
            yield _from_table(from_object(data, drop, "the data"))
        else:
            options.refuse("a list of texts", "drop")
            yield Source.of(_checked(_listed(data), 0))
        return
    path = Path(data)
    if not _is_lines(path) or _is_table(_head(path, options.encoding)):
        with open_file(path, drop) as source:
            yield _from_table(source)
        return
    options.refuse("a file of one text a line", "drop", "decimal")
    notes: list[str] = []
    with named(path, options.encoding), _opened(path, options.encoding) as file:

        def chunks() -> Iterator[np.ndarray]:
            file.seek(0)
            notes.clear()
            return _in_chunks(_lines(file, notes))

        yield Source(chunks, None, notes)


def _is_lines(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(".txt")


def _opened(path: Path, encoding: str | None) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        file: IO[str] = opener(path, "rt", encoding=encoding or "utf-8-sig")
    except LookupError:
        raise UsageError(f"unknown encoding {encoding!r}; try cp1252 or utf-16") from None
    return file


def _head(path: Path, encoding: str | None) -> list[str]:
    """The first lines of a .txt file. Whatever is wrong with it is told when it is read."""
    if _is_lines(path):
        with suppress(OSError, ValueError, EOFError), _opened(path, encoding) as file:
            return [line for line in file.read(2**16).split("\n") if line.strip()][:_HEAD]
    return []


def _is_table(lines: list[str]) -> bool:
    return bool(lines) and all("\t" in line.strip() for line in lines)


def _lines(file: IO[str], notes: list[str]) -> Iterator[str]:
    empty, last = [], 0
    for number, line in enumerate(file, 1):
        if line.strip():
            last = number
            yield line.strip()
        else:
            empty.append(number)
    if between := [number for number in empty if number < last]:
        which = "line" if len(between) == 1 else "lines"
        notes.append(f"skipped the empty {which} {listing(between)}; rows count only the texts")


def _in_chunks(lines: Iterator[str]) -> Iterator[np.ndarray]:
    while some := list(islice(lines, _CHUNK)):
        yield np.array(some, dtype=object)[:, None]


def _holds_sentences(cells: Iterable[Any]) -> bool:
    words = [len(cell.split()) for cell in cells if isinstance(cell, str)]
    return bool(words) and float(np.median(words)) >= _SENTENCE


def _from_table(source: Source) -> Source:
    """Its one column of text, or two for pairs. Labels and numbers beside them are left out."""
    first = next(source.chunks())
    cells = np.asarray(first, dtype=object).T
    strings = [at for at, column in enumerate(cells) if any(isinstance(c, str) for c in column)]
    kept = [at for at in strings if _holds_sentences(cells[at])] or strings
    names = [source.names[at] if source.names else at for at in kept]
    if not kept:
        raise UsageError("the model takes text, and the data has no column of text")
    if len(kept) > 2:
        raise UsageError(
            f"the columns {listing(names)} all hold text; leave one, or two for pairs, with --drop"
        )
    notes = list(source.notes)
    if len(kept) == 2:
        notes.append(f"the columns {names[0]!r} and {names[1]!r} are read as a pair of texts")
    elif len(cells) > 1:
        notes.append(f"the texts are the column {names[0]!r}, and no other column is used")

    def chunks() -> Iterator[np.ndarray]:
        start = 0
        for chunk in source.chunks():
            yield _checked(np.asarray(chunk, dtype=object)[:, kept], start)
            start += len(chunk)

    return Source(chunks, source.names, notes)


def _listed(data: Any) -> np.ndarray:
    if isinstance(data, str):
        data = [data]
    if isinstance(data, dict) or not isinstance(data, Iterable):
        raise UsageError(f"the model takes a list of texts, not {type(data).__name__}")
    rows = [list(row) if isinstance(row, list | tuple | np.ndarray) else [row] for row in data]
    if not rows:
        raise UsageError("there are no texts")
    if {len(row) for row in rows} not in ({1}, {2}):
        raise UsageError("give a list of texts, or a list of pairs of texts")
    texts = np.empty((len(rows), len(rows[0])), dtype=object)
    for at, row in enumerate(rows):
        for part, cell in enumerate(row):
            texts[at, part] = str(cell) if isinstance(cell, str) else cell
    return texts


def _checked(texts: np.ndarray, start: int) -> np.ndarray:
    for (row, _), cell in np.ndenumerate(texts):
        if isinstance(cell, str) and cell.strip():
            continue
        empty = isinstance(cell, str) or str(cell) in ("None", "nan", "<NA>")
        fault = "is empty; remove it" if empty else f"is of type {type(cell).__name__}, not str"
        raise UsageError(f"text {start + row} (counting from 0) {fault}")
    return texts
