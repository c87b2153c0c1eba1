"""The table in an Excel workbook, by way of a CSV file, so that the same rules hold."""

import csv
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import openpyxl

from bench.errors import UsageError, describe
from bench.subjects.rows import listing

from .delimited import open_text
from .layout import HEAD_LINES
from .source import Reading, Source
from .splitting import TextFile


@contextmanager
def open_sheet(path: Path, reading: Reading, decimal: str | None) -> Iterator[Source]:
    with TemporaryDirectory() as folder:
        copy = Path(folder, "sheet.csv")
        try:
            dates, notes = _copy(path, copy, decimal or ".")
        except (OSError, UsageError):
            raise
        except Exception as error:  # openpyxl passes on whatever its ZIP and XML readers raise
            raise UsageError(f"not an Excel workbook ({describe(error)})") from None
        with open_text(TextFile(copy), reading, decimal, separator=",", dates=dates) as source:
            source.notes.extend(notes)
            yield source


def _copy(path: Path, copy: Path, mark: str) -> tuple[set[int], list[str]]:
    """Write the sheet as CSV. Returns the positions of the columns that have dates, and notes."""
    with warnings.catch_warnings(), path.open("rb") as file:
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and drawings
        with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
            sheet = _chosen(book)
            dates = _write(sheet, copy, mark)
            others = [name for name in book.sheetnames if name != sheet.title]
    return dates, [f"read the sheet {sheet.title!r}, not {listing(others)}"] if others else []


def _chosen(book: Any) -> Any:
    """The first sheet that is shown and has several columns, or else one column."""
    narrow = []
    for sheet in book.worksheets:
        if sheet.sheet_state == "visible":
            sheet.reset_dimensions()  # some programs write wrong ones
            head = islice(sheet.iter_rows(values_only=True), HEAD_LINES)
            width = max((len(row) - row.count(None) for row in head), default=0)
            if width > 1:
                return sheet
            if width:
                narrow.append(sheet)
    if not narrow:
        raise UsageError("the workbook is empty")
    return narrow[0]


def _write(sheet: Any, copy: Path, mark: str) -> set[int]:
    dates: set[int] = set()
    width = 0
    # Rows come without their last empty cells, and the widest is known only at the end.
    with TemporaryFile("w+", encoding="utf-8", newline="") as ragged:
        writer = csv.writer(ragged)
        for row in sheet.iter_rows(values_only=True):
            dates.update(at for at, value in enumerate(row) if isinstance(value, datetime))
            width = max(width, len(row))
            writer.writerow([_text(value, mark) for value in row])
        ragged.seek(0)
        with copy.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(
                row + [""] * (width - len(row)) for row in csv.reader(ragged)
            )
    return dates


def _text(value: Any, mark: str) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    if value.is_integer() and abs(value) < 2**63:  # as in pandas, since Excel has no integers
        return str(int(value))
    return str(value).replace(".", mark)
