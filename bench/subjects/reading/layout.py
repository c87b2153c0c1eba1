"""What the first lines of a text file say: its separator, its titles and its header.

No library's sniffer is asked. They read 1,5;2,5 as three columns, and take a first row of codes
for the header.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import median_high

from bench.errors import UsageError
from bench.subjects.rows import Names, listing

from .cells import Cells, TextFile, records
from .spelling import MISSING, TRUTHS, is_missing, is_number, number

HEAD_LINES = 100
HEAD_CHARACTERS = 2**22


@dataclass(frozen=True)
class Layout:
    """Where a file's table is.

    skip: how many lines come before the first row.
    header: as it is written, one cell for each column.
    """

    separator: str
    skip: int
    width: int
    header: Names | None
    notes: list[str]


def layout_of(file: TextFile, separator: str | None = None) -> Layout:
    with file.open() as opened:
        text = opened.readlines(HEAD_CHARACTERS)[: 10 * HEAD_LINES]
    if text and "\0" in text[0]:  # UTF-16 without its mark
        raise UnicodeError
    separator = separator or _separator(text)
    numbered = _head(text, separator)
    if not numbered:
        list(records(text, separator))  # raises, if a quote in the first line is the cause
        raise UsageError("the file is empty")
    top = _top([line for _, line in numbered])
    titles = [" ".join(filter(None, line))[:80] for _, line in numbered[:top]]
    notes = [f"skipped the title {title!r}" for title in titles]
    first, *rows = (line for _, line in numbered[top:])
    if not _is_header(first, rows):
        notes.append("the file has no header, so its first line is a row")
        return Layout(separator, numbered[top - 1][0] if top else 0, len(first), None, notes)
    if not rows:
        raise UsageError("there is a header, but no rows")
    _refuse_second_header(rows)
    header = first if any(any(row[len(_trimmed(first)) :]) for row in rows) else _trimmed(first)
    if _has_row_names(header, rows):
        header = ["", *header]
    if all(map(is_number, filter(None, header))):
        notes.append(f"the first line ({listing(header)}) is taken for the header, not a row")
    if len(rows) > 1 and not "".join(rows[0]).strip("-–—="):
        notes.append("skipped the line of dashes below the header")
        top += 1
    return Layout(separator, numbered[top][0], len(header), tuple(header), notes)


def _head(text: list[str], separator: str, count: int = HEAD_LINES) -> list[tuple[int, Cells]]:
    """The first rows that hold anything, each with the number of its last line."""
    found: list[tuple[int, Cells]] = []
    with suppress(UsageError):  # a quote that is cut off, or a separator that is not the file's
        found.extend(islice((row for row in records(text, separator) if any(row[1])), count))
    return found


@dataclass(frozen=True)
class _Fit:
    """How a separator splits the first line and some later ones."""

    separator: str
    width: int
    alike: bool
    rows_alike: bool
    digits: int  # in cells that are numbers
    mostly_numbers: bool


def _fit(text: list[str], separator: str) -> _Fit:
    lines = [line for _, line in _head(text, separator, 30)] or [[""]]
    rows = lines[len(lines) // 2 :][:10]
    width = median_high(map(len, rows))
    rows_alike = all(len(row) == width for row in rows)
    numbers = [cell for row in rows for cell in row if is_number(cell)]
    digits = sum(map(str.isdigit, "".join(numbers)))
    mostly = 2 * len(numbers) > sum(map(len, rows))
    alike = rows_alike and len(lines[0]) == width
    return _Fit(separator, width, alike, rows_alike, digits, mostly)


def _separator(text: list[str]) -> str:
    """The one that splits all lines alike or, failing that, leaves the most digits in numbers."""
    best = max(
        (_fit(text, separator) for separator in ",;\t|"),
        key=lambda fit: (
            fit.alike and fit.width > 1,
            fit.digits,
            fit.alike and fit.digits > 0,  # one column of 1,5 and 2,5
            fit.rows_alike and fit.width > 1,
            fit.width,
        ),
    )
    if best.digits and best.rows_alike and (best.alike or best.mostly_numbers):
        return best.separator
    # Spaces also stand within cells, so they need more to speak for them.
    spaces = _fit(text, " ")
    numbers = spaces.mostly_numbers and spaces.digits > best.digits
    regular = best.width == 1 and spaces.rows_alike and (spaces.digits or spaces.width > 2)
    return " " if spaces.width > 1 and (numbers or regular) else best.separator


def _trimmed(line: Cells) -> Cells:
    """Without the empty cells at the end."""
    end = len(line)
    while end and not line[end - 1]:
        end -= 1
    return line[:end]


def _filled(line: Cells) -> int:
    return len(line) - line.count("")


def _top(lines: list[Cells]) -> int:
    """Where the table begins, below any titles."""
    body = lines[len(lines) // 2 :]
    width = min(median_high(map(len, body)), max(len(_trimmed(line)) for line in body))
    top = next(at for at, line in enumerate(lines) if len(_trimmed(line)) >= width)
    # A title with commas in it can be as wide as the table. The header below fills it exactly.
    for at in range(top + 1, min(len(lines) - 1, top + 10)):
        if any(map(_is_value, lines[at][:1])) or (_filled(lines[top]) == width > 1):
            break
        if _filled(lines[at]) == width and _names_numbers(lines[at], lines[at + 1 :]):
            top = at
    # Shorter lines just above a row are rows with gaps, or a header that lacks a name.
    while top and not _is_header(lines[top], lines[top + 1 :]):
        above = lines[top - 1]
        if _filled(above) == 1 and above[0] and _is_name(above[0]):
            break
        top -= 1
    return top


def _is_value(cell: str) -> bool:
    return is_number(cell) or cell.lower() in TRUTHS


def _is_name(cell: str) -> bool:
    return not _is_value(cell) and not is_missing(cell)


def _column(rows: list[Cells], at: int) -> Cells:
    return [row[at] for row in rows if at < len(row) and not is_missing(row[at])]


def _holds_values(rows: list[Cells], at: int) -> bool:
    cells = _column(rows[:20], at)
    return 2 * sum(map(_is_value, cells)) > len(cells)


def _names_numbers(line: Cells, rows: list[Cells]) -> bool:
    """Whether the line has no values, and some name with values under it."""
    if any(map(_is_value, line)):
        return False
    return any(_is_name(cell) and _holds_values(rows, at) for at, cell in enumerate(line))


def _is_header(line: Cells, rows: list[Cells]) -> bool:
    if _names_numbers(line, rows):
        return True
    if not any(map(_is_value, line)):
        # Among text alone, a row's cells come again further down, and names do not.
        names = [(at, cell) for at, cell in enumerate(line) if _is_name(cell)]
        others = [row for row in rows if row != line]
        again = sum(cell in _column(others, at) for at, cell in names)
        return 2 * again < len(names)
    numbers = {at: _size(cell) for at, cell in enumerate(line) if is_number(cell)}
    rising = all(left < right for left, right in pairwise(numbers.values()))
    for at, cell in enumerate(line):
        if _is_name(cell) and _holds_values(rows, at):
            below = _column(rows, at)
            # Years or wavelengths rise beside such a name. A column of codes has other text too.
            if all(map(_is_value, below[:-1])) and (rising or 2 * len(numbers) < len(line)):
                return True
    if len(numbers) < 2 or not rows:
        return False
    return _are_labels(line, numbers, rows)


def _size(cell: str) -> float:
    """A number's value, near enough to compare while the decimal mark is not known."""
    with_point = number(cell, ".")
    return with_point if with_point is not None else number(cell, ",") or 0.0


def _are_labels(line: Cells, numbers: dict[int, float], rows: list[Cells]) -> bool:
    """Whether the numbers of a first line name its columns. Refuses where that is unclear."""
    values = list(numbers.values())
    steps = {round(right - left, 6) for left, right in pairwise(values)}
    below = [[cell for cell in _column(rows[:20], at) if is_number(cell)] for at in numbers]
    if [cell for cell in line if cell] == list(map(str, range(len(values)))):  # pandas' labels
        fractions = sum(not any(cell.lstrip("-").isdigit() for cell in cells) for cells in below)
        if not line[0] or len(values) > 3 or fractions > 1:
            return True
    elif not all(below) or (min(steps) <= 0 <= max(steps)):
        return False
    else:
        sizes = [[_size(cell) for cell in cells] for cells in below]
        even = len(steps) == 1 and len(values) > 2
        far = min(values) > 10 * max(abs(size) for column in sizes for size in column)
        if far and even:
            return True
        years = all(value.is_integer() and 1900 <= value <= 2100 for value in values)
        like_next = len({round(b[0] - a[0], 6) for a, b in pairwise(sizes)}) == 1
        if not far and not (even and not like_next and (years or len(values) > 5)):
            return False
    raise UsageError(
        f"the first line ({listing(line)}) could be the header or a row; "
        "begin the file with a line of names that are not numbers"
    )


def _has_row_names(header: Cells, rows: list[Cells]) -> bool:
    """R's write.table has no cell in the header for its first column, which names the rows."""
    if any(len(row) != len(header) + 1 for row in rows) or not any(row[-1] for row in rows):
        return False
    return max(Counter(row[0] for row in rows).values()) == 1


def _refuse_second_header(rows: list[Cells]) -> None:
    """A line of units would turn every column into text."""
    first, *others = rows
    if not others or any(map(_is_value, first)):
        return
    over_numbers = [
        cell
        for at, cell in enumerate(first)
        if cell not in MISSING and (below := _column(others, at)) and all(map(_is_value, below))
    ]
    if len(over_numbers) > 1 and any(map(_is_name, over_numbers)):
        raise UsageError(
            f"the line below the header has {listing(over_numbers)} above numbers; "
            "keep one line of names, and remove the other"
        )
