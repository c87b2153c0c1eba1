"""Texts from a file, a table or a list, in chunks (rows, 1), or (rows, 2) for pairs.

A chunk is an array of strings, or a DataFrame where it has ids, line numbers or named pairs.
"""

import csv
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from bench.errors import UsageError
from bench.subjects.files.opening import open_file, open_lines
from bench.subjects.files.source import Reading, Source, from_object, labelled
from bench.subjects.names import spelt_as
from bench.subjects.options import Options, is_file
from bench.subjects.rows import LINE, is_pandas, labels_of, listing

_TABLE = re.compile(r".*\.(csv|tsv|tab|data|dat|xls[xm]?|parquet|pq|jsonl?|np[yz])(\.gz)?", re.I)
_LINES = re.compile(r".*\.txt(\.gz)?", re.I)
_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|\S+")  # Chinese and Japanese have no spaces
_CHUNK = 10_000
_HEAD = 20  # lines that show what a file holds
_SENTENCE = 3  # words


def names_file(data: Any) -> bool:
    """A string is one text, unless it is named like a data file."""
    is_named = isinstance(data, str) and (_TABLE.fullmatch(data) or _LINES.fullmatch(data))
    return isinstance(data, os.PathLike) or bool(is_named)


def holds_texts(data: Any, options: Options) -> bool:
    """Whether the data is plainly texts, whatever the model."""
    if names_file(data) or is_file(data):
        lines = _head(Path(data), options)
        prose = [line for line in lines if re.search(r"[^\W\d]\W? [^\W\d]", line)]
        return 2 * len(prose) > len(lines) and not _is_table(Path(data), options)
    if isinstance(data, str):
        return not Path(data[:200]).suffix[1:].isalnum() and " " in data
    if is_pandas(data):
        others = data.drop(columns=options.id_column or [], errors="ignore")
        return others.shape[1] == 1 and _holds_sentences(others.iloc[:_HEAD, 0])
    listed = isinstance(data, list | tuple) or (hasattr(data, "tolist") and np.ndim(data) == 1)
    head = list(islice(data, _HEAD)) if listed else []
    pairs = [row for row in head if isinstance(row, list | tuple) and len(row) == 2]
    if pairs:
        return _holds_sentences([row[1] for row in pairs])
    return any(isinstance(row, str) for row in head)


@contextmanager
def open_texts(data: Any, options: Options, *, pairs: bool = False) -> Iterator[Source]:
    """pairs: the model takes nothing else."""
    reading = Reading(options.dropped, options.id_column, options.text_columns)
    pairs = pairs or options.fixed is not None
    if is_pandas(data) or hasattr(data, "column_names") or hasattr(data, "columns"):
        source = from_object(data, reading, "the data")
        yield _from_table(source, _text_columns(source, reading, pairs))
    elif not names_file(data):
        options.refuse("a list of texts", "drop", "id", "as_text")
        yield Source.of(_checked(_listed(data), 0))
    elif _is_table(path := Path(data), options):
        reading = replace(reading, encoding=options.encoding, decimal=options.decimal)
        with open_file(path, reading) as source:
            columns = _text_columns(source, reading, pairs)
            if not source.doubts.keys() & columns.values():
                yield _from_table(source, columns)
                return
        # Read again, since a text such as "NA" was taken for a missing cell.
        as_text = [*reading.as_text, *map(str, columns.values())]
        with open_file(path, replace(reading, as_text=as_text)) as source:
            yield _from_table(source, columns)
    else:
        options.refuse("a file of one text a line", "drop", "id", "as_text", "decimal")
        with open_lines(path, options.encoding) as file:
            yield _from_lines(file)


def _head(path: Path, options: Options) -> list[str]:
    """The first lines of a file that may hold a text on each. A fault is told when it is read."""
    if not _TABLE.fullmatch(path.name):
        with suppress(UsageError), open_lines(path, options.encoding) as file:
            return [line for line in file.read(2**16).split("\n") if line.strip()][:_HEAD]
    return []


def _is_table(path: Path, options: Options) -> bool:
    """By its name, by a tab in each line or, but for a .txt, by fields as in a CSV."""
    if not (lines := _head(path, options)):
        return bool(_TABLE.fullmatch(path.name))
    if all("\t" in line.strip() for line in lines):
        return True
    if _LINES.fullmatch(path.name):
        return False
    is_binary = "\0" in lines[0]  # which the reader of tables refuses by name
    return is_binary or any(_are_fields(lines, separator) for separator in ",;")


def _are_fields(lines: list[str], separator: str) -> bool:
    """Each line has as many, and no space after the separator, as prose would."""
    widths = {len(row) for row in csv.reader(lines, delimiter=separator)}
    return len(widths) == 1 and all(re.search(rf"{separator}\S", line) for line in lines)


def _from_lines(file: Any) -> Source:
    start = file.tell()  # after any byte-order mark
    empty, last = [], 0
    for number, line in enumerate(file, 1):
        if line.strip():
            last = number
        else:
            empty.append(number)
    gaps = [number for number in empty if number < last]

    def chunks() -> Iterator[Any]:
        file.seek(start)
        lines = ((n, line.removesuffix("\n")) for n, line in enumerate(file, 1) if line.strip())
        while some := list(islice(lines, _CHUNK)):
            numbers, texts = zip(*some, strict=True)
            labels = {LINE: numbers} if gaps else {}
            yield with_labels(np.array(texts, dtype=object)[:, None], labels)

    which = "line" if len(gaps) == 1 else "lines"
    note = f"skipped the empty {which} {listing(gaps)}; rows count only the texts"
    return Source(chunks, None, [note] if gaps else [])


def with_labels(texts: np.ndarray, labels: dict[Any, Any], columns: Any = None) -> Any:
    if not labels and columns is None:
        return texts
    import pandas as pd

    return labelled(pd.DataFrame(texts, columns=columns, dtype=object), labels)


def _holds_sentences(cells: Iterable[Any]) -> bool:
    words = [len(_WORD.findall(cell[:200])) for cell in cells if _is_text(cell)]
    return bool(words) and float(np.median(words)) >= _SENTENCE


def _text_columns(source: Source, reading: Reading, pairs: bool) -> dict[int, Any]:
    """The one column of texts, or the two of pairs: their labels, by their places."""
    first = next(source.chunks())
    cells = np.asarray(first, dtype=object).T
    labels = list(getattr(first, "columns", range(len(cells))))
    filled = [np.mean([_is_text(cell) for cell in column]) for column in cells]
    kept = [at for at, share in enumerate(filled) if share]
    if not kept:
        raise UsageError("the model takes text, and the data has no column of text")
    asked = spelt_as(",".join(reading.as_text).split(","), list(map(str, labels)))
    named = [at for at in kept if str(labels[at]) in asked]
    if named:
        kept = named
    elif not pairs or len(kept) > 2:
        # Beside texts of a word or two, labels are told by how they repeat.
        varied = [at for at in kept if 2 * len(set(map(str, cells[at]))) > len(cells[at])]
        kept = [at for at in kept if _holds_sentences(cells[at])] or varied or kept
        kept = [at for at in kept if filled[at] > 0.5] or kept  # the others hold remarks
    if len(kept) > 2:
        raise UsageError(
            f"the columns {listing([labels[at] for at in kept])} all hold text; leave one, or two "
            "for pairs, with --drop"
        )
    return {at: labels[at] for at in kept}


def _from_table(source: Source, columns: dict[int, Any]) -> Source:
    names, notes = list(columns.values()), list(source.notes)
    if len(names) == 2:
        notes.append(f"the columns {names[0]!r} and {names[1]!r} are read as a pair of texts")
    elif next(source.chunks()).shape[1] > 1:
        notes.append(f"the texts are the column {names[0]!r}, and no other column is used")

    def chunks() -> Iterator[Any]:
        start = 0
        for chunk in source.chunks():
            texts = _checked(np.asarray(chunk, dtype=object)[:, list(columns)], start, names)
            yield with_labels(texts, labels_of(chunk), names if len(names) == 2 else None)
            start += len(chunk)

    return Source(chunks, source.names, notes)


def _listed(data: Any) -> np.ndarray:
    if isinstance(data, str):
        if is_file(data):
            raise UsageError(
                f"{data!r} is also a file's name; give a Path to read it, or a list to explain it"
            )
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


def _is_text(cell: Any) -> bool:
    return isinstance(cell, str) and bool(cell.strip())


def _checked(texts: np.ndarray, start: int, columns: list[Any] | None = None) -> np.ndarray:
    for (row, part), cell in np.ndenumerate(texts):
        if _is_text(cell):
            continue
        empty = isinstance(cell, str) or str(cell) in ("None", "nan", "<NA>")
        fault = "is empty; remove it" if empty else f"is of type {type(cell).__name__}, not str"
        where = f" in column {columns[part]!r}" if columns else ""
        if columns and len(columns) == 2:
            fault += f", or if {columns[0]!r} and {columns[1]!r} are no pair, --drop one"
        raise UsageError(f"text {start + row} (counting from 0){where} {fault}")
    return texts
