"""What the first lines of a CSV or TSV file say: its separator, titles, header and decimal mark.

DuckDB's sniffer is not asked. It reads 1,5;2,5 as three columns, and skips any leading lines that
it finds irregular without a word.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from bench.errors import UsageError
from bench.subjects.rows import Names

HEAD_LINES = 100
HEAD_CHARACTERS = 2**21
TRUTHS = ("true", "false")
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")
Cells = list[str]

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")


@dataclass(frozen=True)
class Layout:
    """`rows` are the first few. Empty lines are in none of these."""

    separator: str
    titles: list[Cells]
    header: Names | None
    rows: list[Cells]


def layout_of(path: Path) -> Layout:
    with path.open(encoding="utf-8-sig", newline="") as file:
        text = list(islice(file.readlines(HEAD_CHARACTERS), 10 * HEAD_LINES))
    readings = [(mark, list(islice(_lines(text, mark), HEAD_LINES))) for mark in ",;\t|"]
    separator, lines = max(readings, key=lambda reading: _fit(reading[1]))
    if not lines:
        raise UsageError("the file is empty")
    top = _top(lines)
    titles, (first, *rows) = lines[:top], lines[top:]
    if not _is_header(first, rows[0] if rows else first):
        return Layout(separator, titles, None, [first, *rows])
    if not rows:
        raise UsageError("there is a header, but no rows")
    named = next(at for at, name in enumerate(first) if name)
    if "" in first[named:]:
        raise UsageError(f"column {first.index('', named) + 1} has no name in the header")
    return Layout(separator, titles, tuple(first), rows)


def _lines(text: list[str], separator: str) -> Iterator[Cells]:
    try:
        yield from filter(None, map(trimmed, csv.reader(text, delimiter=separator)))
    except csv.Error:  # a cell of absurd length: a wide row, under a separator that is not its own
        return


def trimmed(record: "list[str] | tuple[str | None, ...]") -> Cells:
    """Without spaces around the cells, and without the empty ones at the end."""
    cells = [(cell or "").strip(" ") for cell in record]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _fit(lines: list[Cells]) -> tuple[int, bool, int]:
    """The right separator leaves the most digits in cells that are numbers, and lines alike."""
    lines = lines[:1] + lines[1:][-10:]
    numbers = "".join(cell for line in lines for cell in line if _NUMBER.fullmatch(cell))
    widths = {len(line) for line in lines}
    return sum(map(str.isdigit, numbers)), len(widths) == 1, max(widths, default=0)


def _top(lines: list[Cells]) -> int:
    """Where the table begins, below any titles."""
    width = np.median([len(line) for line in lines[1:] or lines])

    def is_row(line: Cells) -> bool:
        blank = all(cell.lower() in MISSING for cell in line)
        return blank or _is_value(line[0]) or (2 * len(line) > width and any(map(_is_value, line)))

    top = next((at for at, line in enumerate(lines) if is_row(line)), 0)
    is_header = _is_header(lines[top], lines[min(top + 1, len(lines) - 1)])
    if top and not is_header and (len(lines[top - 1]) > 1 or width == 1):
        top -= 1
    # Text as wide as the header is no title: it is the header, over a row that will be refused.
    while top and len(lines[top - 1]) == len(lines[top]) > 1:
        top -= 1
    return top


def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or cell.lower() in TRUTHS


def _is_header(line: Cells, below: Cells) -> bool:
    numbers = [cell for cell in line if _NUMBER.fullmatch(cell)]
    if not any(map(_is_value, line)):
        return any(cell.lower() not in MISSING for cell in line)
    if len(numbers) > 1 and numbers == list(map(str, range(len(numbers)))):
        return True  # pandas' names for the columns of an array
    # Years or wavelengths rise, and stand beside some name that has numbers under it.
    rising = (np.diff([float(number.replace(",", ".")) for number in numbers]) > 0).all()
    return bool(rising) and any(
        _is_value(under) and not _is_value(cell) and cell.lower() not in MISSING
        for cell, under in zip(line, below, strict=False)
    )


def has_decimal_commas(columns: dict[str, Cells], separator: str) -> bool:
    """`columns` holds the first cells of each feature, by what messages call it."""
    numbers = [
        (cell, label)
        for label, cells in columns.items()
        for cell in cells
        if _NUMBER.fullmatch(cell)
    ]
    commas, points = ([found for found in numbers if mark in found[0]] for mark in ",.")
    # Semicolons come from places where a point may mark thousands.
    doubtful = commas or (points if separator == ";" else [])
    if doubtful and all(_THOUSANDS.fullmatch(cell) for cell, _ in doubtful):
        raise UsageError(
            f"{doubtful[0][0]!r} in column {doubtful[0][1]} could hold a decimal mark or a "
            "thousands separator; save the table with commas between cells and decimal points only"
        )
    return len(commas) > len(points)
