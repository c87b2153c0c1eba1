"""What the first lines of a text file say: its separator, its titles and its header.

No library's sniffer is asked. They read 1,5;2,5 as three columns, and take a first row of codes
for the header.
"""

from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from statistics import median_high

from bench.errors import UsageError
from bench.subjects.rows import Names, listing

from .header import has_row_names, is_header, is_name, is_value, names_numbers, refuse_second_header
from .numerals import is_number
from .splitting import Cells, TextFile, records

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
    if not is_header(first, rows):
        notes.append("the file has no header, so its first line is a row")
        return Layout(separator, numbered[top - 1][0] if top else 0, len(first), None, notes)
    if not rows:
        raise UsageError("there is a header, but no rows")
    refuse_second_header(rows)
    header = first if any(any(row[len(_trimmed(first)) :]) for row in rows) else _trimmed(first)
    if has_row_names(header, rows):
        header = ["", *header]
    if any(map(is_number, header)):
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
    first_width: int
    rows_alike: bool
    digits: int  # in cells that are numbers
    mostly_numbers: bool

    @property
    def alike(self) -> bool:
        return self.rows_alike and self.first_width == self.width


def _fit(text: list[str], separator: str) -> _Fit:
    lines = [line for _, line in _head(text, separator, 30)] or [[""]]
    rows = lines[len(lines) // 2 :][:10]
    width = median_high(map(len, rows))
    rows_alike = all(len(row) == width for row in rows)
    numbers = [cell for row in rows for cell in row if is_number(cell)]
    digits = sum(map(str.isdigit, "".join(numbers)))
    mostly = 2 * len(numbers) > sum(map(len, rows))
    return _Fit(separator, width, len(lines[0]), rows_alike, digits, mostly)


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
    # A header of one word stands above a column of text. R's lacks the first cell.
    headed = spaces.first_width > 1 and spaces.width - spaces.first_width in (0, 1)
    regular = (
        best.width == 1 and headed and spaces.rows_alike and (spaces.digits or spaces.width > 2)
    )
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
        if any(map(is_value, lines[at][:1])) or (_filled(lines[top]) == width > 1):
            break
        if _filled(lines[at]) == width and names_numbers(lines[at], lines[at + 1 :]):
            top = at
    # Shorter lines just above a row are rows with gaps, or a header that lacks a name.
    while top and not is_header(lines[top], lines[top + 1 :]):
        above = lines[top - 1]
        if _filled(above) == 1 and above[0] and is_name(above[0]):
            break
        top -= 1
    return top
