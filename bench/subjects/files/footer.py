"""Lines below a table that are no rows of it: totals and remarks."""

import math
import re

from .column_types import Column
from .numerals import is_missing, is_number, number
from .splitting import Cells

_SUMMARY = re.compile(
    r"((grand |sub-?)?total[es]?|sum|summe|gesamt(summe)?|all|average|mean)\b.{0,20}", re.I
)


def may_be_footer(line: Cells) -> bool:
    return _is_lone(line) or _label(line) is not None


def is_footer(line: Cells, columns: dict[int, Column]) -> bool:
    """For a line that may be one, by what the columns hold above it."""
    label = _label(line)
    beside = columns.get(label or 0)
    if beside is not None and beside.filled and beside.word is None:
        return True  # it would be the only text in a column of numbers
    if _is_lone(line):  # "Source: the census" is a remark, and "New York" a row with gaps
        text = line[0]
        return label is not None or ":" in text or len(text.split()) > 2 or not text[0].isalnum()
    # A company may be called Total, so the numbers decide.
    summed = [
        _sums_up(line[at], column)
        for at, column in columns.items()
        if column.readings and column.filled and is_number(line[at])
    ]
    return any(summed) and 2 * sum(summed) >= len(summed)


def _is_text(cell: str) -> bool:
    return not is_number(cell) and not is_missing(cell)


def _is_lone(line: Cells) -> bool:
    """Text in the first cell, and nothing in the others."""
    return len(line) > 1 and not any(line[1:]) and _is_text(line[0])


def _label(line: Cells) -> int | None:
    """Where a word such as Total is, if the line has no other text."""
    words = [at for at, cell in enumerate(line) if _is_text(cell)]
    return words[0] if words and all(_SUMMARY.fullmatch(line[at]) for at in words) else None


def _sums_up(cell: str, column: Column) -> bool:
    """Whether the cell is the column's sum or mean, but for rounding."""
    for mark, reading in column.readings.items():
        if (value := number(cell, mark)) is None:
            continue
        places = len(cell.partition(mark)[2])
        summaries = [reading.total, reading.total / column.filled] if places else [reading.total]
        if any(math.isclose(value, s, rel_tol=1e-4, abs_tol=0.5 * 0.1**places) for s in summaries):
            return True
    return False
