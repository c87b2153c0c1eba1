"""Questions from a .jsonl file, a table or a list, in chunks (rows, 1) of `Question`s."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from bench.errors import UsageError
from bench.subjects.files.opening import open_file, open_lines
from bench.subjects.files.source import Reading, Source, from_object
from bench.subjects.options import Options, is_path
from bench.subjects.rows import LINE, Label, labels_of, listing
from bench.subjects.text import words
from bench.subjects.text.reading import with_labels

from .questions import KEYS, ROLES, Question

_JSON_LINES = re.compile(r".*\.(jsonl|ndjson)(\.gz)?", re.I)
_CHUNK = 1000

Parse = Callable[[Any, str], Question]
"""A row and its name in messages -> its question."""


def holds_questions(data: Any, options: Options) -> bool:
    """Whether the data is plainly questions. It reads little more than a file's header."""
    if is_path(data) and _JSON_LINES.fullmatch(Path(data).name):
        return True
    first = data[0] if isinstance(data, list | tuple) and data else data
    if isinstance(first, Mapping):
        return any(isinstance(first.get(key), str | list | tuple) for key in KEYS)
    columns = _columns(data, options)
    return "messages" in columns or {"context", "question"} <= columns


def _columns(data: Any, options: Options) -> set[str]:
    if not is_path(data):
        return set(map(str, getattr(data, "column_names", getattr(data, "columns", ()))))
    path = Path(data)
    with suppress(UsageError, OSError, ValueError):  # a fault is told when the file is read
        if path.suffix.lower() in (".parquet", ".pq"):
            from pyarrow import parquet

            return set(parquet.read_schema(path).names)
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            from openpyxl import load_workbook

            with suppress(Exception), path.open("rb") as file:
                sheet = load_workbook(file, read_only=True).worksheets[0]
                return set(map(str, next(sheet.iter_rows(values_only=True))))
        with open_lines(path, options.encoding) as file:
            return {name.strip('" ') for name in re.split("[,;\t\n]", file.readline(2**16))}
    return set()


@contextmanager
def open_questions(data: Any, options: Options) -> Iterator[Source]:
    parse = _parser(options)
    reading = Reading(options.dropped, options.id_column)
    if hasattr(data, "columns") or hasattr(data, "column_names"):
        yield _from_table(from_object(data, reading, "the data"), parse)
    elif not is_path(data):
        rows = [data] if isinstance(data, Mapping) else data
        if not isinstance(rows, Iterable) or not (rows := list(rows)):
            raise UsageError("give a list of rows, each with a context and a question")
        named = [(row, _row(at), at) for at, row in enumerate(rows)]
        yield Source.of(_chunk(named, parse, options, lines=False))
    elif _JSON_LINES.fullmatch((path := Path(data)).name):
        with open_lines(path, options.encoding) as file:
            yield _from_lines(file, parse, options)
    else:
        as_text = [key for key in KEYS[:3] if key in _columns(path, options) - {*options.dropped}]
        is_typed = path.suffix.lower() in (".parquet", ".pq")
        reading = replace(reading, as_text=() if is_typed else as_text, encoding=options.encoding)
        with open_file(path, reading) as source:
            yield _from_table(source, parse)


def _parser(options: Options) -> Parse:
    unit = (options.by or "sentence").strip().lower()
    if unit not in words.UNITS:
        raise UsageError(f"by must be one of {listing(words.UNITS)} for answers, not {unit!r}")
    if options.fixed not in (None, "question", "answer", *ROLES):
        raise UsageError(
            "a question and its answer always stay, so fixed can only name a role of messages, "
            f"such as system, not {options.fixed!r}"
        )
    return lambda row, where: Question.of(row, where, unit, str(options.fixed))


def _from_lines(file: Any, parse: Parse, options: Options) -> Source:
    start = file.tell()  # after any byte-order mark
    filled = [bool(line.strip()) for line in file]
    has_gaps = not all(filled[: sum(filled)])

    def chunks() -> Iterator[Any]:
        file.seek(start)
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        while some := list(islice(lines, _CHUNK)):
            named = [(_decoded(line, number), f"line {number}", number) for number, line in some]
            yield _chunk(named, parse, options, lines=has_gaps)

    return Source(chunks)


def _decoded(line: str, number: int) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, at column {error.colno}" if hasattr(error, "colno") else error  # type: ignore[union-attr]
        raise UsageError(
            f"line {number} is not JSON ({cause}); each line must hold one whole object"
        ) from None


def _chunk(
    named: list[tuple[Any, str, int]], parse: Parse, options: Options, *, lines: bool
) -> Any:
    """named: each row, its name in messages, and its line, which is kept only with `lines`."""
    labels: dict[Label, Any] = {LINE: [line for *_, line in named]} if lines else {}
    found, ids, key = [], [], options.id_column
    for row, where, _ in named:
        if isinstance(row, Mapping):
            if key is not None and not isinstance(row.get(key), str | int | float):
                raise UsageError(f"{where} has no {key!r} to be its id")
            ids.append(row.get(key))
            row = {name: value for name, value in row.items() if name not in options.dropped}
        found.append(parse(row, where))
    if key is not None:
        labels[Label(key)] = list(map(str, ids))
    return with_labels(np.array(found, dtype=object)[:, None], labels)


def _from_table(source: Source, parse: Parse) -> Source:
    def chunks() -> Iterator[Any]:
        start = 0
        for chunk in source.chunks():
            labels = labels_of(chunk)
            places = [_row(at) for at in range(start, start + len(chunk))]
            if LINE in labels:
                places = [f"line {line}" for line in labels[LINE]]
            # In a column of answers, a missing cell is an empty answer, which is refused.
            cells = chunk.astype(object).where(chunk.notna(), "").to_dict("records")
            found = list(map(parse, cells, places))
            yield with_labels(np.array(found, dtype=object)[:, None], labels)
            start += len(chunk)

    return Source(chunks, source.names, source.notes)


def _row(position: int) -> str:
    return f"row {position} (counting from 0)"
