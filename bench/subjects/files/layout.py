"""Where the table is in a text file or sheet, and its cells as blocks of strings.

No library's sniffer is asked. They read 1,5;2,5 as three columns, and take a first row of codes
for the header.
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import chain, islice
from statistics import median_high
from typing import Any, NamedTuple, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from bench.errors import UsageError, describe
from bench.subjects.rows import listing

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

    @property
    def _valid(self) -> str:
        """A pattern for lines in which a cell that starts with a quote also ends with one."""
        ends, after = rf"\r\n{self.separator}", "" if self.separator == " " else " *"
        lead, opening = (" *", '" ') if self.padded else ("", '"')
        return f'(?:{lead}(?:"[^"]*(?:""[^"]*)*"{after}|[^{opening}{ends}][^{ends}]*)?[{ends}])*'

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

    def _rows(self, lines: Iterable[str], end: int, width: int = 0) -> Iterator[Row]:
        spaced, taken, is_valid = (
            self.separator == " ",
            list[str](),
            re.compile(self._valid).fullmatch,
        )

        def feed() -> Iterator[str]:
            for line in lines:
                taken.append(line.replace("\t", " ").rstrip(" \r\n") + "\n" if spaced else line)
                yield taken[-1]

        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        skip = spaced or self.padded
        try:
            for cells in csv.reader(
                feed(), delimiter=self.separator, skipinitialspace=skip, quoting=quoting
            ):
                text = "".join(taken)
                # Two stray quotes can also pair up, around lines that each have a row's tabs.
                paired = len(taken) > 1 and all(0 < t.count("\t") == len(cells) - 1 for t in taken)
                if self.quoted and '"' in text and (paired or not is_valid(text + "\n")):
                    raise csv.Error
                if text.startswith("# ") and (spaced or 0 < width != len(cells)):
                    cells = [text.strip()]
                elif len(cells) != width > 0 and text.strip() and not self.quoted:
                    raise csv.Error
                elif len(cells) < width and text.strip() and spaced:
                    raise UsageError(
                        f"line {end + 1:,} has {len(cells)} of {width} cells, and spaces do not "
                        "show which are missing; write NA for those"
                    )
                if self.padded:  # as Arrow gives them
                    cells[1:] = [cell and f" {cell}" for cell in cells[1:]]
                yield Row(end + 1, end := end + len(taken), cells)
                taken.clear()
        except csv.Error:
            raise BadQuote(
                f"line {end + 1:,} opens a quote that does not close at the end of its cell, "
                f"or has a cell of over {csv.field_size_limit():,} characters"
            ) from None


def text_file(opener: Opener) -> TextFile:
    """With the separator that splits all lines alike, or else leaves the most digits in numbers."""
    with opener() as file:
        lines = list(islice(filter(str.strip, file), HEAD_ROWS))
    if lines and "\0" in lines[0]:  # UTF-16 without its mark
        raise UnicodeError
    bare = re.sub('"[^"]*"', '""', "".join(lines[len(lines) // 10 :]))  # below most titles
    padded = {s: set(re.findall(rf"[{s}]([^\r\n{s}])", bare)) == {" "} for s in ",;\t| "}
    *fits, spaces = (_Fit(TextFile(opener, *pair)) for pair in padded.items())
    best = max(fits, key=lambda fit: fit.rank)
    if best.digits and best.rows_alike and (best.alike or best.mostly_numbers):
        return best.file
    # Spaces also stand within cells, so they need more to speak for them. A header of one word
    # stands above a column of text, and R's header lacks the first cell.
    numbers = spaces.mostly_numbers and spaces.digits > best.digits
    headed = spaces.first_width > 1 and spaces.width - spaces.first_width in (0, 1)
    regular = headed and spaces.rows_alike and (spaces.digits or spaces.width > 2)
    return (
        spaces if spaces.width > 1 and (numbers or (regular and best.width == 1)) else best
    ).file


class _Fit:
    """How a separator splits the first line and some later ones."""

    def __init__(self, file: TextFile) -> None:
        self.file, lines = file, [[""]]
        for trial in (file, replace(file, quoted=False)):
            with suppress(BadQuote):
                lines = [row.cells for row in trial.head(30)] or lines
                break
        rows = lines[len(lines) // 2 :][:10]
        numbers = list(filter(is_number, chain(*rows)))
        self.width, self.first_width = median_high(map(len, rows)), len(lines[0])
        self.rows_alike = all(len(row) == self.width for row in rows)
        self.alike = self.rows_alike and self.first_width == self.width
        self.digits = sum(map(str.isdigit, "".join(numbers)))
        self.mostly_numbers = 2 * len(numbers) > sum(map(len, rows))
        split, numeric = self.rows_alike and self.width > 1, self.alike and self.digits > 0
        self.rank = (split and self.alike, self.digits, numeric, split, self.width)


class Sheet:
    """The first sheet that is shown and has several columns, or else one column.

    dates: the columns in which a real date was seen.
    """

    separator, padded, quoted = ",", False, True

    def __init__(self, book: Any, mark: str) -> None:
        self.mark, self.dates, widths = mark, set[int](), {}
        for self.sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            self.sheet.reset_dimensions()  # some programs write wrong ones
            widths[self.sheet] = max((_filled(row.cells) for row in self.head()), default=0)
            if widths[self.sheet] > 1:
                break
        if not any(widths.values()):
            raise UsageError("the workbook is empty")
        self.sheet, self.dates = max(widths, key=widths.__getitem__), set()

    def head(self) -> list[Row]:
        rows = _head(self._rows())
        width = max((_length(row.cells) for row in rows), default=0)
        return [row._replace(cells=(row.cells + [""] * width)[:width]) for row in rows]

    def blocks(self, skip: int, width: int) -> Iterator[pa.RecordBatch]:
        rows, count = islice(self._rows(), skip, None), BLOCK_CHARACTERS // (8 * width) + 1
        return (_block(some, width) for some in iter(lambda: list(islice(rows, count)), []))

    def _rows(self) -> Iterator[Row]:
        with workbook_errors():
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
def workbook_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # openpyxl passes on whatever its ZIP and XML readers raise
        raise UsageError(f"not an Excel workbook ({describe(error)})") from None


def _head(rows: Iterator[Row], count: int = HEAD_ROWS) -> list[Row]:
    """The first rows that hold anything, without the spaces around their cells."""
    bare = (row._replace(cells=[cell.strip(SPACES) for cell in row.cells]) for row in rows)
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


class Layout(NamedTuple):
    """Where the table is: below `skip` lines, and with one cell of `header` for each column."""

    skip: int
    width: int
    header: Cells
    notes: list[str]


def layout_of(head: list[Row]) -> Layout:
    if not head:
        raise UsageError("the file is empty")
    top = _top(head)
    notes = [f"skipped the title {shown(row.cells)}" for row in head[:top]]
    first, *rows = (row.cells for row in head[top:])
    if not _is_header(head[top:]):
        notes.append("the file has no header, so its first line is a row")
        return Layout(head[top].line - 1, len(first), [], notes)
    # R's write.table has no cell in the header for its first column, which names the rows.
    longer = all(len(row) == len(first) + 1 for row in rows) and any(row[-1] for row in rows)
    if longer and len({row[0] for row in rows}) == len(rows):
        first = ["", *first]
    if any(map(is_number, first)):
        notes.append(f"line {head[top].line} ({listing(first)}) is taken for the header, not a row")
    if len(rows) > 1 and not "".join(rows[0]).strip("-–—="):
        notes.append("skipped the line of dashes below the header")
        top += 1
    return Layout(head[top].end, len(first), first, notes)


def _top(head: list[Row]) -> int:
    """Where the table begins, below any titles."""
    lines = [row.cells for row in head]
    body = lines[len(lines) // 2 :]
    width = min(median_high(map(len, body)), max(map(_length, body)))
    top = next(at for at, line in enumerate(lines) if _length(line) >= width)
    # A title with commas in it can be as wide as the table. The header below fills it exactly.
    for at in range(top + 1, min(len(lines) - 1, top + 10)):
        if is_value(lines[at][0]) or (_filled(lines[top]) == width > 1):
            break
        if _filled(lines[at]) == width and not any(map(is_value, lines[at])):
            top = at if _named_values(head[at:]) else top
    # Shorter lines just above a row are rows with gaps, or a header that lacks a name.
    while top and not _is_header(head[top:]):
        if _filled(lines[top - 1]) == 1 and is_name(lines[top - 1][0]):
            break
        top -= 1
    return top


def _is_header(head: list[Row]) -> bool:
    """Whether the first row differs from those below it as a header does."""
    cells = head[0].cells
    names = [at for at, cell in enumerate(cells) if is_name(cell)]
    if not any(map(is_value, cells)):
        # Among text alone, a row's cells come again further down, and names do not.
        again = (cells[at] in _below(head, at) for at in names)
        return _named_values(head) or 3 * sum(again) < len(names)
    places = [at for at, cell in enumerate(cells) if is_number(cell)]
    numbers = np.array([_size(cells[at]) for at in places])
    steps = set(np.diff(numbers).round(6))
    # `id,2019,2020` is a header. A column of codes would have other text further down.
    above_values = (_below(head, at)[:-1] or _below(head, at) for at in names)
    fitting = min(steps, default=1) > 0 or 2 * len(places) < len(cells)
    if fitting and any(some and all(map(is_value, some)) for some in above_values):
        return True
    if len(places) < 2 or len(head) < 2 or min(steps) <= 0 <= max(steps):
        return False
    below = [list(filter(is_number, _below(head[:21], at))) for at in places]
    if [cells[at] for at in places] == list(map(str, range(len(places)))):  # pandas' labels
        fractions = sum(not any(cell.lstrip("-").isdigit() for cell in some) for some in below)
        clear, possible = not cells[0] or len(places) > 3 or fractions > 1, not names
    elif all(below):  # years or wavelengths, unlike the numbers below
        second, even = np.array([_size(some[0]) for some in below]), len(steps) == 1
        far = min(numbers) > 10 * max(abs(_size(cell)) for cell in chain(*below))
        years = _are_years(numbers) and not _are_years(second) and max(map(abs, steps)) <= 10
        clear = (far and even and len(places) > 2) or (years and (far or bool(names)))
        possible = far or years or (even and len(places) > 5 and np.ptp(np.diff(second)) > 1e-6)
    else:
        return False
    if possible and not clear:
        raise UsageError(
            f"line {head[0].line} ({listing(cells)}) could be the header or a row; "
            "begin the table with a line of names that are not numbers"
        )
    return clear


def _named_values(head: list[Row]) -> bool:
    """Whether the first row has some name with mostly values below it."""
    columns = (_below(head[:21], at) for at, cell in enumerate(head[0].cells) if is_name(cell))
    return any(2 * sum(map(is_value, below)) > len(below) for below in columns)


def _below(head: list[Row], at: int) -> Cells:
    """A column's cells below the first row, but for missing ones and copies of that row."""
    rows = (row.cells for row in head[1:] if row.cells != head[0].cells)
    return [cells[at] for cells in rows if at < len(cells) and not _is_missing(cells[at])]


def _are_years(numbers: np.ndarray) -> bool:
    return bool(np.isin(numbers, range(1900, 2101)).all())


def _size(cell: str) -> float:
    """A number's value, near enough to compare while the decimal mark is not known."""
    mark = "." if re.fullmatch(NUMBER["."], cell) else ","
    return float(re.sub(GROUPING[mark], "", cell).replace(",", ".").replace("−", "-"))


def _length(cells: Cells) -> int:
    """Without the empty cells at the end."""
    return max((at + 1 for at, cell in enumerate(cells) if cell), default=0)


def _filled(cells: Cells) -> int:
    return len(cells) - cells.count("")


def _is_missing(cell: str) -> bool:
    return cell in MISSING or cell.lower() in MARKERS


def is_value(cell: str) -> bool:
    return bool(is_number(cell)) or cell.lower() in ("true", "false")


def is_name(cell: str) -> bool:
    return not is_value(cell) and not _is_missing(cell)


def matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def shown(cells: Cells) -> str:
    return repr(" ".join(filter(None, cells))[:80])
