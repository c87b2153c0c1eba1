"""Questions from a .jsonl file, a table or a list, in chunks (rows, 1) of `Question`s."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from bench.errors import UsageError, describe
from bench.subjects.files.opening import PARQUET, named, open_file, open_lines, read_header
from bench.subjects.files.source import Reading, Source, from_object
from bench.subjects.options import Options, is_path
from bench.subjects.rows import LINE, Label, labels_of, listing
from bench.subjects.text import words
from bench.subjects.text.reading import with_labels

from .questions import KEYS, ROLES, Question, with_usual_keys

_JSON_LINES = re.compile(r".*\.(jsonl|ndjson)(\.gz)?", re.I)
_CHUNK = 1000

Parse = Callable[[Any, str], Question]
"""A row and its name in messages -> its question."""


def is_json_lines(data: Any) -> bool:
    return is_path(data) and bool(_JSON_LINES.fullmatch(Path(data).name))


def holds_questions(data: Any, options: Options) -> bool:
    """Whether the data is plainly questions. It reads only a file's first rows."""
    if is_json_lines(data):
        return True
    first = data[0] if isinstance(data, list | tuple) and data else data
    if isinstance(first, Mapping):
        cells = with_usual_keys(first)
        return any(isinstance(cells.get(key), str | list | tuple) for key in KEYS)
    names = {name.strip().lower() for name in _column_names(data, options)}
    return {"context", "question"} <= names or ("messages" in names and _has_messages(data))


def _column_names(data: Any, options: Options) -> list[str]:
    """May be empty for data that holds no questions. A file's fault is told when it is read."""
    if not is_path(data):
        return list(map(str, getattr(data, "column_names", getattr(data, "columns", ()))))
    with suppress(OSError, ValueError):
        if Path(data).suffix.lower() in PARQUET:
            from pyarrow import parquet

            return list(parquet.read_schema(data).names)
        return read_header(Path(data), options.encoding, "question")
    return []


def _has_messages(data: Any) -> bool:
    """Whether the column of that name holds lists, since it might also hold a count."""
    with suppress(Exception):
        if not is_path(data):
            cell = next(iter(data["messages"]))
            return isinstance(cell, Sized) and not isinstance(cell, str)
        if Path(data).suffix.lower() in PARQUET:
            from pyarrow import parquet

            return bool(parquet.read_schema(data).field("messages").type.num_fields)
    return False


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
        placed = [(row, _row(at), at) for at, row in enumerate(rows)]
        yield Source.of(_chunk(placed, parse, options, lines=False))
    elif _JSON_LINES.fullmatch((path := Path(data)).name):
        with open_lines(path, options.encoding) as file:
            yield _from_lines(file, parse, options)
    elif path.suffix.lower() in PARQUET:
        with named(path, None):
            yield Source(partial(_from_parquet, path, parse, options))
    else:
        as_text = [name for name in _column_names(path, options) if name.lower() in KEYS]
        reading = replace(
            reading, as_text=as_text, encoding=options.encoding, decimal=options.decimal
        )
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
            placed = [(_decoded(line, number), _line(number), number) for number, line in some]
            yield _chunk(placed, parse, options, lines=has_gaps)

    return Source(chunks)


def _from_parquet(path: Path, parse: Parse, options: Options) -> Iterator[Any]:
    """The reader of tables would refuse its lists of passages or messages."""
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(path) as file:
            batches = file.iter_batches(_CHUNK)
            rows = enumerate(row for batch in batches for row in batch.to_pylist())
            while some := list(islice(rows, _CHUNK)):
                yield _chunk([(row, _row(at), at) for at, row in some], parse, options, lines=False)
    except ArrowException as error:
        raise UsageError(f"not a Parquet file that can be read ({describe(error)})") from None


def _decoded(line: str, number: int) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg}, at column {error.colno}"
        raise UsageError(
            f"line {number} is not JSON ({cause}); each line must hold one whole object"
        ) from None


def _chunk(
    placed: list[tuple[Any, str, int]], parse: Parse, options: Options, *, lines: bool
) -> Any:
    """placed: each row, its name in messages, and its line, which is kept only with `lines`."""
    labels: dict[Label, Any] = {LINE: [line for *_, line in placed]} if lines else {}
    found, ids, key = [], [], options.id_column
    for row, where, _ in placed:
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
        places = map(_line, source.lines()) if source.lines else map(_row, count())
        for chunk in source.chunks():
            # In a column of answers, a missing cell is an empty answer, which is refused.
            cells = chunk.astype(object).where(chunk.notna(), "").to_dict("records")
            found = list(map(parse, cells, places))
            yield with_labels(np.array(found, dtype=object)[:, None], labels_of(chunk))

    return Source(chunks, source.names, source.notes)


def _line(number: int) -> str:
    return f"line {number}"


def _row(position: int) -> str:
    return f"row {position} (counting from 0)"
