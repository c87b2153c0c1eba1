"""The first sheet of an Excel workbook, by way of a CSV file, so that the same rules hold."""

import csv
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import openpyxl

from bench.errors import UsageError, describe
from bench.subjects.rows import listing

from .cells import TextFile
from .source import Drop, Source
from .text import from_text


@contextmanager
def open_sheet(path: Path, drop: Drop, decimal: str | None) -> Iterator[Source]:
    with TemporaryDirectory() as folder:
        copy = Path(folder, "sheet.csv")
        try:
            dates, notes = _copy(path, copy)
        except (OSError, UsageError):
            raise
        except Exception as error:  # openpyxl passes on whatever its ZIP and XML readers raise
            raise UsageError(f"not an Excel workbook ({describe(error)})") from None
        source = from_text(TextFile(copy), drop, decimal, separator=",", dates=dates)
        source.notes.extend(notes)
        yield source


def _copy(path: Path, copy: Path) -> tuple[set[int], list[str]]:
    """Write the sheet as CSV. Returns the positions of the columns that have dates, and notes."""
    dates: set[int] = set()
    with warnings.catch_warnings(), path.open("rb") as file:
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and drawings
        with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
            shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            for sheet in shown:
                sheet.reset_dimensions()  # some programs write wrong ones
                if _write(sheet, copy, dates):
                    break
            else:
                raise UsageError("the workbook is empty")
            others = [name for name in book.sheetnames if name != sheet.title]
    notes = [f"read the sheet {sheet.title!r}, and not {listing(others)}"] if others else []
    return dates, notes


def _write(sheet: Any, copy: Path, dates: set[int]) -> bool:
    """Returns whether the sheet holds anything."""
    width = 0
    with copy.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for row in sheet.iter_rows(values_only=True):
            dates.update(at for at, value in enumerate(row) if isinstance(value, datetime))
            cells = list(map(_text, row))
            if any(cells):
                width = max(width, len(cells))
            writer.writerow(cells + [""] * (width - len(cells)))
    return width > 0


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        value = int(value)  # as in pandas, since Excel has one kind of number
    return "" if value is None else str(value)
