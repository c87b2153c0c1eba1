"""Whether a line of a text file is the header, by how it differs from the rows below it."""

from itertools import pairwise

from bench.errors import UsageError
from bench.subjects.rows import listing

from .numerals import MISSING, TRUTHS, is_missing, is_number, number
from .splitting import Cells


def is_value(cell: str) -> bool:
    return is_number(cell) or cell.lower() in TRUTHS


def is_name(cell: str) -> bool:
    return not is_value(cell) and not is_missing(cell)


def _column(rows: list[Cells], at: int) -> Cells:
    return [row[at] for row in rows if at < len(row) and not is_missing(row[at])]


def _holds_values(rows: list[Cells], at: int) -> bool:
    cells = _column(rows[:20], at)
    return 2 * sum(map(is_value, cells)) > len(cells)


def names_numbers(line: Cells, rows: list[Cells]) -> bool:
    """Whether the line has no values, and some name with values under it."""
    if any(map(is_value, line)):
        return False
    return any(is_name(cell) and _holds_values(rows, at) for at, cell in enumerate(line))


def is_header(line: Cells, rows: list[Cells]) -> bool:
    if names_numbers(line, rows):
        return True
    if not any(map(is_value, line)):
        # Among text alone, a row's cells come again further down, and names do not.
        names = [(at, cell) for at, cell in enumerate(line) if is_name(cell)]
        others = [row for row in rows if row != line]
        again = sum(cell in _column(others, at) for at, cell in names)
        return 2 * again < len(names)
    numbers = {at: _size(cell) for at, cell in enumerate(line) if is_number(cell)}
    rising = all(left < right for left, right in pairwise(numbers.values()))
    for at, cell in enumerate(line):
        if is_name(cell) and _holds_values(rows, at):
            below = _column(rows, at)
            # Years or wavelengths rise beside such a name. A column of codes has other text too.
            if all(map(is_value, below[:-1])) and (rising or 2 * len(numbers) < len(line)):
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
    below = [list(filter(is_number, _column(rows[:20], at))) for at in numbers]
    if [line[at] for at in numbers] == list(map(str, range(len(numbers)))):
        answer = _are_positions(line, below)
    else:
        answer = all(below) and _are_scale(line, list(numbers.values()), below)
    if answer is None:
        raise UsageError(
            f"the first line ({listing(line)}) could be the header or a row; "
            "begin the file with a line of names that are not numbers"
        )
    return answer


def _are_positions(line: Cells, below: list[Cells]) -> bool | None:
    """For 0,1,2: pandas' labels, unless they are few and stand above other whole numbers."""
    fractions = sum(not any(cell.lstrip("-").isdigit() for cell in cells) for cells in below)
    if not line[0] or len(below) > 3 or fractions > 1:
        return True
    return False if any(map(is_name, line)) else None


def _are_scale(line: Cells, values: list[float], below: list[Cells]) -> bool | None:
    """For years or wavelengths: they run one way, often evenly, unlike the numbers below."""
    steps = _steps(values)
    if min(steps) <= 0 <= max(steps):
        return False
    sizes = [list(map(_size, cells)) for cells in below]
    next_row = [column[0] for column in sizes]
    even = len(steps) == 1
    far = min(values) > 10 * max(abs(size) for column in sizes for size in column)
    years = _are_years(values) and not _are_years(next_row) and max(map(abs, steps)) <= 10
    if (far and even and len(values) > 2) or (years and (far or any(map(is_name, line)))):
        return True
    if far or years or (even and len(values) > 5 and len(_steps(next_row)) > 1):
        return None
    return False


def _steps(values: list[float]) -> set[float]:
    return {round(right - left, 6) for left, right in pairwise(values)}


def _are_years(values: list[float]) -> bool:
    return all(value.is_integer() and 1900 <= value <= 2100 for value in values)


def has_row_names(header: Cells, rows: list[Cells]) -> bool:
    """R's write.table has no cell in the header for its first column, which names the rows."""
    if any(len(row) != len(header) + 1 for row in rows) or not any(row[-1] for row in rows):
        return False
    return len({row[0] for row in rows}) == len(rows)


def refuse_second_header(rows: list[Cells]) -> None:
    """A line of units would turn every column into text."""
    first, *others = rows
    if not others or any(map(is_value, first)):
        return
    over_numbers = [
        cell
        for at, cell in enumerate(first)
        if cell not in MISSING and (below := _column(others, at)) and all(map(is_value, below))
    ]
    if len(over_numbers) > 1 and any(map(is_name, over_numbers)):
        raise UsageError(
            f"the line below the header has {listing(over_numbers)} above numbers; "
            "keep one line of names, and remove the other"
        )
