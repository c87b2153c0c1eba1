"""A text file or sheet as blocks of cells, each still a string, and what a cell can be."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from bench.errors import UsageError, describe

HEAD_ROWS = 100
BLOCK_CHARACTERS = 2**21
COLUMN_CHARACTERS = 2000  # at least, since each column of a block has a fixed cost
SPACES = " \t\xa0"
# Missing in any column, as in pandas.
MISSING = (*arrow_csv.ConvertOptions().null_values, "None", "<NA>")
# Missing among numbers, in any letter case, and text among text.
_EXCEL_ERRORS = ("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
MARKERS = ("?", "-", "--", "–", "—", ".", "na", "n/a", "n.a.", "nan", "null", "\\n", *_EXCEL_ERRORS)
# By decimal mark: what may stand between thousands, and a number.
GROUPING = {".": "[, '’\xa0\u202f]", ",": "[. '’\xa0\u202f]"}
NUMBER = {
    mark: rf"[+−-]?((\d+|[1-9]\d{{0,2}}({grouping}\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
    r"([eE][+-]?\d+)?|[+-]?(?i:inf|infinity)"
    for mark, grouping in GROUPING.items()
}
ANY_NUMBER = "|".join(NUMBER.values())
is_number = re.compile(ANY_NUMBER, re.ASCII).fullmatch
Cells = list[str]
Opener = Callable[[], AbstractContextManager[TextIO]]


class BadQuote(UsageError):
    """The file's quoting is not valid."""


class Row(NamedTuple):
    """Cells, with their first and last line, from 1."""

    line: int
    end: int
    cells: Cells


@dataclass(frozen=True)
class TextFile:
    """A text file and how its cells are written. `padded`: a space follows each separator."""

    open: Opener
    separator: str
    padded: bool
    quoted: bool = True

    def head(self, count: int = HEAD_ROWS) -> list[Row]:
        with self.open() as file:
            return _head(self._rows(file, 0), count)

    def lenient_head(self, count: int = HEAD_ROWS) -> list[Row]:
        """As `head`, but quotation marks that are not valid count as text."""
        for trial in (self, replace(self, quoted=False)):
            with suppress(BadQuote):
                return trial.head(count)
        return []

    def blocks(self, skip: int, width: int) -> Iterator[pa.RecordBatch]:
        """The rows below `skip` lines: columns of strings, null where empty, and `line`.

        Arrow splits a block in which each line is one whole row. Python's slower reader takes the
        others: short rows, line breaks within cells, and cells between spaces.
        """
        size = max(BLOCK_CHARACTERS, COLUMN_CHARACTERS * width)
        with self.open() as file:
            end = len(list(islice(file, skip)))
            while text := file.read(size) + file.readline():
                if (block := self._split(text, width)) is not None:
                    yield block.append_column("line", pa.array(np.arange(len(block)) + end + 1))
                    end += len(block)
                    continue
                lines, rows = io.StringIO(text, newline="").readlines(), []
                for row in self._rows(chain(lines, file), end, width):
                    rows.append(row)
                    if row.end >= end + len(lines):
                        break
                end = rows[-1].end
                yield _block(rows, width)

    @cached_property
    def _valid(self) -> str:
        """A pattern for lines in which a cell that starts with a quote also ends with one."""
        ends = rf"\r\n{self.separator}"
        quoted = '"[^"]*(?:""[^"]*)*"' + ("" if self.separator == " " else " *")
        plain = f'[^" {ends}][^{ends}]*' if self.padded else f'[^"{ends}][^{ends}]*'
        padding = " *" if self.padded else ""
        return f"(?:{padding}(?:{quoted}|{plain})?[{ends}])*"

    def _split(self, text: str, width: int) -> pa.RecordBatch | None:
        quotes = self.quoted and '"' in text
        if self.separator == " " or (quotes and self.padded):
            return None
        # Arrow would remove a stray quote, or let it swallow the rows below.
        if quotes and matches(pa.array([text + "\n"]), self._valid).false_count:
            return None
        data, types = text.encode(), {str(at): pa.string() for at in range(width)}
        with suppress(pa.ArrowInvalid):
            table = arrow_csv.read_csv(
                pa.BufferReader(data),
                arrow_csv.ReadOptions(use_threads=False, block_size=len(data), column_names=types),
                arrow_csv.ParseOptions(
                    delimiter=self.separator, quote_char=quotes and '"', ignore_empty_lines=False
                ),
                arrow_csv.ConvertOptions(
                    column_types=types, null_values=[""], strings_can_be_null=True
                ),
            )
            if not quotes or len(table) == len(text.splitlines()):
                return table.combine_chunks().to_batches()[0]
        return None

    def _rows(self, lines: Iterable[str], end: int, width: int | None = None) -> Iterator[Row]:
        """The rows of the lines that follow line `end`. `width` is unknown in the file's head."""
        spaced = self.separator == " "
        taken: list[str] = []  # the lines of the row that is being read

        def feed() -> Iterator[str]:
            for line in lines:
                taken.append(line.replace("\t", " ").rstrip(" \r\n") + "\n" if spaced else line)
                yield taken[-1]

        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        skip = spaced or self.padded
        reader = csv.reader(
            feed(), delimiter=self.separator, skipinitialspace=skip, quoting=quoting
        )
        try:
            for cells in reader:
                text = "".join(taken)
                if self.quoted and '"' in text and self._has_stray_quote(taken, len(cells)):
                    raise csv.Error
                ragged = width is not None and len(cells) != width and bool(text.strip())
                if text.startswith("# ") and (spaced or ragged):  # a comment is not split
                    cells = [text.strip()]
                elif ragged and not self.quoted:
                    raise csv.Error
                elif ragged and spaced and len(cells) < (width or 0):
                    raise UsageError(
                        f"line {end + 1:,} has {len(cells)} of {width} cells, and spaces do not "
                        "show which are missing; write NA for those"
                    )
                if self.padded:  # as Arrow gives them
                    cells[1:] = [cell and f" {cell}" for cell in cells[1:]]
                yield Row(end + 1, end + len(taken), cells)
                end += len(taken)
                taken.clear()
        except csv.Error:
            raise BadQuote(
                f"line {end + 1:,} opens a quote that does not close at the end of its cell, "
                f"or has a cell of over {csv.field_size_limit():,} characters"
            ) from None

    def _has_stray_quote(self, lines: list[str], cells: int) -> bool:
        # Two stray quotes can pair up validly, around lines that each have a whole row's tabs.
        if len(lines) > 1 and cells > 1 and all(line.count("\t") == cells - 1 for line in lines):
            return True
        return not re.fullmatch(self._valid, "".join(lines) + "\n")


class Sheet:
    """A sheet as a `TextFile` would give it, so that the same rules hold.

    mark: the decimal mark to write its numbers with.
    dates: the columns in which a real date was seen.
    """

    separator, padded, quoted = ",", False, True

    def __init__(self, sheet: Any, mark: str) -> None:
        sheet.reset_dimensions()  # some programs write wrong ones
        self.sheet = sheet
        self.mark = mark
        self.dates: set[int] = set()

    @classmethod
    def first_of(cls, book: Any, mark: str) -> "Sheet":
        """The first sheet that is shown and has several columns, or else one column."""
        narrow = []
        for table in (cls(s, mark) for s in book.worksheets if s.sheet_state == "visible"):
            width = max((filled(row.cells) for row in table.head()), default=0)
            if width > 1:
                return table
            if width:
                narrow.append(table)
        if not narrow:
            raise UsageError("the workbook is empty")
        return narrow[0]

    def head(self) -> list[Row]:
        rows = _head(self._rows())
        width = max((length(row.cells) for row in rows), default=0)
        return [Row(line, end, (cells + [""] * width)[:width]) for line, end, cells in rows]

    def blocks(self, skip: int, width: int) -> Iterator[pa.RecordBatch]:
        rows = islice(self._rows(), skip, None)
        count = BLOCK_CHARACTERS // (8 * width) + 1  # a cell has about 8 characters
        while some := list(islice(rows, count)):
            yield _block(some, width)

    def _rows(self) -> Iterator[Row]:
        with _workbook_errors():
            for line, values in enumerate(self.sheet.iter_rows(values_only=True), 1):
                yield Row(line, line, [self._text(*cell) for cell in enumerate(values)])

    def _text(self, at: int, value: Any) -> str:
        if isinstance(value, datetime):
            self.dates.add(at)
        if not isinstance(value, float):
            return "" if value is None else str(value)
        if value.is_integer() and abs(value) < 2**63:  # as in pandas, since Excel has no integers
            return str(int(value))
        return str(value).replace(".", self.mark)


@contextmanager
def open_workbook(path: Path) -> Iterator[Any]:
    import openpyxl

    with path.open("rb") as file:
        with _workbook_errors():
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        with closing(book):
            yield book


@contextmanager
def _workbook_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # openpyxl passes on whatever its ZIP and XML readers raise
        raise UsageError(f"not an Excel workbook ({describe(error)})") from None


def _head(rows: Iterator[Row], count: int = HEAD_ROWS) -> list[Row]:
    """The first rows that hold anything, without the spaces around their cells."""
    bare = (Row(line, end, [cell.strip(SPACES) for cell in cells]) for line, end, cells in rows)
    return list(islice((row for row in bare if any(row.cells)), count))


def _block(rows: list[Row], width: int) -> pa.RecordBatch:
    for line, _, cells in (row for row in rows if len(row.cells) != width):
        if "".join(cells[width:]).strip():
            raise UsageError(
                f"line {line:,} has more cells than the {width} of the table's first line; "
                "name their columns, or put quotes around a cell that holds the separator"
            )
        cells[:] = (cells + [""] * width)[:width]  # as in pandas, a short row lacks its last cells
    columns = (pa.array(some, pa.string()) for some in zip(*(r.cells for r in rows), strict=True))
    named = {str(at): pc.if_else(pc.equal(c, ""), None, c) for at, c in enumerate(columns)}
    return pa.record_batch({**named, "line": [row.line for row in rows]})


def length(cells: Cells) -> int:
    """Without the empty cells at the end."""
    return max((at + 1 for at, cell in enumerate(cells) if cell), default=0)


def filled(cells: Cells) -> int:
    return len(cells) - cells.count("")


def is_missing(cell: str) -> bool:
    return cell in MISSING or cell.lower() in MARKERS


def is_value(cell: str) -> bool:
    return bool(is_number(cell)) or cell.lower() in ("true", "false")


def is_name(cell: str) -> bool:
    return not is_value(cell) and not is_missing(cell)


def matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def shown(cells: Cells) -> str:
    return repr(" ".join(filter(None, cells))[:80])
