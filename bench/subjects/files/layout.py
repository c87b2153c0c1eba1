"""Where the table is in a text file or sheet, and its cells as blocks of strings.

No library's sniffer is asked. They read 1,5;2,5 as three columns, and take a first row of codes
for the header.
"""

import re
from itertools import chain, islice
from statistics import median_high
from typing import NamedTuple

import numpy as np

from bench.errors import UsageError
from bench.subjects.rows import listing

from .cells import (
    GROUPING,
    HEAD_ROWS,
    NUMBER,
    Cells,
    Opener,
    Row,
    TextFile,
    filled,
    is_missing,
    is_name,
    is_number,
    is_value,
    length,
    shown,
)


def text_file(opener: Opener) -> TextFile:
    """With the separator that splits all lines alike, or else leaves the most digits in numbers."""
    with opener() as file:
        lines = list(islice(filter(str.strip, file), HEAD_ROWS))
    if lines and 4 * lines[0].count("\0") > len(lines[0]):  # UTF-16 without its mark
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
        lines = [row.cells for row in file.lenient_head(30)] or [[""]]
        rows = lines[len(lines) // 2 :][:10]
        numbers = list(filter(is_number, chain(*rows)))
        self.file = file
        self.width = median_high(map(len, rows))
        self.first_width = len(lines[0])
        self.rows_alike = all(len(row) == self.width for row in rows)
        self.alike = self.rows_alike and self.first_width == self.width
        self.digits = sum(map(str.isdigit, "".join(numbers)))
        self.mostly_numbers = 2 * len(numbers) > sum(map(len, rows))
        several = self.width > 1
        self.rank = (
            self.alike and several,
            self.digits,
            self.alike and self.digits > 0,  # one column of 1,5 and 2,5
            self.rows_alike and several,
            sum(len(line) == self.width for line in lines) if several else 0,
            self.width,
        )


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
    width = min(median_high(map(len, body)), max(map(length, body)))
    top = next(at for at, line in enumerate(lines) if length(line) >= width)
    # A title with commas in it can be as wide as the table. The header below fills it exactly.
    for at in range(top + 1, min(len(lines) - 1, top + 10)):
        if is_value(lines[at][0]) or (filled(lines[top]) == width > 1):
            break
        if filled(lines[at]) == width and not any(map(is_value, lines[at])):
            top = at if _named_values(head[at:]) else top
    # Shorter lines just above a row are rows with gaps, or a header that lacks a name.
    while top and not _is_header(head[top:]):
        if filled(lines[top - 1]) == 1 and is_name(lines[top - 1][0]):
            break
        top -= 1
    return top


def _is_header(head: list[Row]) -> bool:
    """Whether the first row differs from those below it as a header does."""
    cells = head[0].cells
    names = [at for at, cell in enumerate(cells) if is_name(cell)]
    # A row's text comes again further down, and names do not.
    recurring = (cells[at] in _below(head, at) for at in names)
    if not any(map(is_value, cells)):
        return _named_values(head) or 3 * sum(recurring) < len(names)
    places = [at for at, cell in enumerate(cells) if is_number(cell)]
    steps = np.diff(np.array([_size(cells[at]) for at in places]))
    rising, falling = (steps > 0).all(), (steps < 0).all()
    # `id,2019,2020` is a header. A column of codes would have other text further down.
    columns = (_below(head, at)[:-1] or _below(head, at) for at in names)
    name_above_values = any(below and all(map(is_value, below)) for below in columns)
    few_numbers = 2 * len(places) < len(cells)
    if name_above_values and (rising or few_numbers) and not any(recurring):
        return True
    if len(places) < 2 or len(head) < 2 or not (rising or falling):
        return False
    numbers = [cells[at] for at in places]
    below = [list(filter(is_number, _below(head[:21], at))) for at in places]
    if numbers == list(map(str, range(len(numbers)))):
        answer = _are_positions(cells, below)
    else:
        answer = all(below) and _are_scale(numbers, below, beside_name=bool(names))
    if answer is None:
        raise UsageError(
            f"line {head[0].line} ({listing(cells)}) could be the header or a row; "
            "begin the table with a line of names that are not numbers"
        )
    return answer


def _are_positions(cells: Cells, below: list[Cells]) -> bool | None:
    """Whether 0,1,2 are pandas' labels. None if they are few, and above other whole numbers."""
    fractions = sum(not any(cell.lstrip("-").isdigit() for cell in some) for some in below)
    if not cells[0] or len(below) > 3 or fractions > 1:
        return True
    return False if any(map(is_name, cells)) else None


def _are_scale(numbers: Cells, below: list[Cells], beside_name: bool) -> bool | None:
    """Whether these are years or wavelengths, unlike the numbers below. None if that is unclear."""
    first = np.array([_size(cell) for cell in numbers])
    second = np.array([_size(some[0]) for some in below])
    even = _are_even(first)
    far = first.min() > 10 * max(abs(_size(cell)) for cell in chain(*below))
    years = _are_years(first) and not _are_years(second) and abs(np.diff(first)).max() <= 10
    if (far and even and len(first) > 2) or (years and (far or beside_name)):
        return True
    return None if far or years or (even and len(first) > 5 and not _are_even(second)) else False


def _are_even(numbers: np.ndarray) -> bool:
    return bool(np.ptp(np.diff(numbers)) < 1e-6)


def _are_years(numbers: np.ndarray) -> bool:
    return bool(np.isin(numbers, range(1900, 2101)).all())


def _named_values(head: list[Row]) -> bool:
    """Whether the first row has some name with mostly values below it."""
    columns = (_below(head[:21], at) for at, cell in enumerate(head[0].cells) if is_name(cell))
    return any(2 * sum(map(is_value, below)) > len(below) for below in columns)


def _below(head: list[Row], at: int) -> Cells:
    """A column's cells below the first row, but for missing ones and copies of that row."""
    rows = (row.cells for row in head[1:] if row.cells != head[0].cells)
    return [cells[at] for cells in rows if at < len(cells) and not is_missing(cells[at])]


def _size(cell: str) -> float:
    """A number's value, near enough to compare while the decimal mark is not known."""
    mark = "." if re.fullmatch(NUMBER["."], cell) else ","
    return float(re.sub(GROUPING[mark], "", cell).replace(",", ".").replace("−", "-"))
