"""The numbers in a CSV or TSV file, read by DuckDB."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.errors import UsageError
from bench.subjects.rows import first_gap

from .layout import MISSING, TRUTHS, Cells, has_decimal_commas, layout_of, trimmed
from .source import CHUNK_VALUES, Drop, Source

MAX_COLUMNS = 10_000
_DIALECT = """auto_detect = false, header = false, quote = '"', escape = '"', parallel = false,
    buffer_size = 4194304, null_padding = true, hive_partitioning = false"""


def require_narrow(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise UsageError(f"there are over {MAX_COLUMNS:,} columns; save the rows as .npy")


def from_text(path: Path, database: Any, pattern: str, drop: Drop) -> Source:
    layout = layout_of(path)
    header, rows = layout.header, layout.rows
    width = len(header or rows[0])
    require_narrow(width)
    kept, names, notes = drop.apply(header, width)
    notes += [f"skipped the title {' '.join(filter(None, line))[:80]!r}" for line in layout.titles]
    if header is None:
        notes.append("the file has no header, so its first line of numbers is a row")
    labels = [repr(header[at]) if header else f"{at} (counting from 0)" for at in kept]
    columns = [[row[at] for row in rows if at < len(row)] for at in kept]
    comma = has_decimal_commas(dict(zip(labels, columns, strict=True)), layout.separator)

    # One column more than the header has, to notice a row that is too long.
    cells = [f"c{at}" for at in range(max(width + 1, *map(len, layout.titles + rows)))]
    types = ", ".join(f"{cell}: 'VARCHAR'" for cell in cells)
    table = f"""read_csv($path, delim = '{layout.separator}', {_DIALECT}, columns = {{{types}}},
        strict_mode = {_vet(path, layout.separator, len(cells))})"""
    selected = [_number(cells[at], comma, seen) for at, seen in zip(kept, columns, strict=True)]
    selected += [f"{_filled(cells[width:])}::DOUBLE", f"{_filled(cells)}::DOUBLE"]
    # DuckDB keeps what it has read until it meets this limit.
    database.execute(f"SET memory_limit = '{48 + len(cells) // 4}MB'")
    skip = len(layout.titles) + (header is not None)

    def refuse(row: int, column: int) -> UsageError:
        query = f"FROM {table} WHERE {_filled(cells)} LIMIT 1 OFFSET {skip + row}"
        line = trimmed(database.execute(query, {"path": pattern}).fetchone())
        where = f"data row {row + 1:,}"
        if column == len(kept):
            return UsageError(f"{where} has more cells than the {width} of the first line")
        cell = line[kept[column]] if kept[column] < len(line) else ""
        return UsageError(f"{where}, column {labels[column]}: {_fault(cell)}")

    def chunks() -> Iterator[Tensor]:
        seen, empty = 0, 0
        for values in stream(database, selected, table, pattern):
            filled = values[:, -1] > 0
            empty += int((~filled).sum())
            values[values[:, -2] > 0, -2] = np.nan
            chunk = torch.from_numpy(values if filled.all() else values[filled])[:, :-1]
            start, seen = max(0, seen - skip), seen + len(chunk)
            chunk = chunk[max(0, skip - seen + len(chunk)) :]
            if (gap := first_gap(chunk)) is not None:
                raise refuse(start + gap[0], gap[1])
            if len(chunk):
                yield chunk[:, :-1]
        if empty:
            notes.append(f"skipped {empty:,} empty row{'s' * (empty > 1)}")

    return Source(chunks(), names, notes)


def stream(database: Any, selected: Sequence[str], table: str, path: str) -> Iterator[np.ndarray]:
    """The values of SQL expressions, as (some rows, expressions) with NaN for NULL."""
    named = ", ".join(f"{expression} AS v{at}" for at, expression in enumerate(selected))
    result = database.execute(f"SELECT {named} FROM {table}", {"path": path})
    vectors = max(1, CHUNK_VALUES // (2048 * len(selected)))
    while len(frame := result.fetch_df_chunk(vectors)):
        yield frame.to_numpy(np.float64, copy=True, na_value=np.nan)


def _vet(path: Path, separator: str, columns: int) -> bool:
    """Refuse what DuckDB would drop without a word, and say whether it can read strictly.

    It drops all that follows a quote which never closes. It takes mixed line endings only in its
    lax mode, in which it also drops surplus cells.
    """
    with path.open(encoding="utf-8-sig", newline="") as file:
        quotes = sum(block.count('"') for block in iter(lambda: file.read(2**20), ""))
        mixed = isinstance(file.newlines, tuple)
        # An odd quote may also be an inch mark within a cell, which only parsing can tell.
        if mixed or quotes % 2:
            file.seek(0)
            reader, line = csv.reader(file, delimiter=separator, strict=True), 1
            try:
                for record in reader:
                    if any(map(str.strip, record[columns:])):
                        raise UsageError(f"line {line:,} has more cells than the first lines")
                    line = reader.line_num + 1
            except csv.Error:
                raise UsageError(f"line {line:,} opens a quote that does not close") from None
    return not mixed


def _number(cell: str, comma: bool, seen: Cells) -> str:
    """SQL for a cell's value, NULL if it has none."""
    # Among decimal commas a point marks thousands. Swapping the two makes such a cell unreadable.
    text = f"replace(replace({cell}, '.', '?'), ',', '.')" if comma else cell
    number = f"TRY_CAST({text} AS DOUBLE)"
    if any(value.lower() in TRUTHS for value in seen):
        return f"CASE lower(trim({cell})) WHEN 'true' THEN 1 WHEN 'false' THEN 0 ELSE {number} END"
    return number


def _filled(cells: Cells) -> str:
    """SQL for whether any of these cells holds more than spaces."""
    texts = ", ".join(f"nullif(trim({cell}, ' '), '')" for cell in cells)
    return f"(coalesce({texts}) IS NOT NULL)"


def _fault(cell: str) -> str:
    if cell.lower() in MISSING:
        return "the value is missing; fill it, or remove the row or drop the column"
    if re.fullmatch(r"[+-]?\d[\d.,'’\s]*", cell):
        return f"cannot read {cell!r}; use one decimal mark throughout, and no thousands separators"
    return f"{cell[:40]!r} is not a finite number; encode the column as numbers, or drop it"
