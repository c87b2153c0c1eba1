"""A table in a text file, read twice: once for its columns' types, and once for its rows."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import reduce

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bench.errors import UsageError
from bench.subjects.rows import Names, listing

from .cells import Cells, TextFile, blocks
from .columns import Column, decimal_mark, exact_integers, is_missing, is_number, number
from .layout import Layout, layout_of
from .source import Drop, Source, finite, require_narrow

FOOT_ROWS = 10
_SUMMARY = re.compile(
    r"(grand |sub-?)?(total[es]?|sum|summe|gesamt|gesamtsumme|all|average|mean)\b.{0,20}", re.I
)


def from_text(
    file: TextFile,
    drop: Drop,
    decimal: str | None,
    separator: str | None = None,
    dates: Collection[int] = (),
) -> Source:
    """dates: positions of the columns that are dates if all their cells are, as in a sheet."""
    layout = layout_of(file, separator)
    require_narrow(layout.width)
    header = _names(layout.header)
    kept, names, notes = drop.apply(header, layout.width)
    notes += layout.notes
    columns = {
        at: Column(repr(header[at]) if header else f"{at} (counting from 0)", dates=at in dates)
        for at in kept
    }
    skipped: Counter[str] = Counter()
    foot = _survey(_rows(file, layout, skipped), columns)
    notes += [f"skipped {count:,} {what}{'s' * (count > 1)}" for what, count in skipped.items()]
    notes += _see_foot(foot, columns)
    for at in _blank(layout, columns):
        notes.append(f"column {at + 1} is empty and has no name, so it is left out")
        del columns[at]
    if not columns:
        raise UsageError("no columns are left to explain")
    mark = decimal or decimal_mark(list(columns.values()), layout.separator in ", ")
    notes += _about_columns(list(columns.values()), mark)
    names = tuple(header[at] for at in columns) if header and names else None
    labels = pd.Index(names or _positions(header, list(columns)))

    def chunks() -> Iterator[pd.DataFrame]:
        start, total = 0, next(iter(columns.values())).rows
        for block in _rows(file, layout, Counter()):
            if len(block := block.slice(0, total - start)):
                frame = _frame(block, columns, mark)
                frame.columns, frame.index = labels, pd.RangeIndex(start, start + len(block))
                start += len(block)
                yield frame

    return Source(finite(chunks(), "the data", names), names, notes)


def _names(header: Names | None) -> Names | None:
    """As in pandas: a second `x` is `x.1`, and a third column without a name is `Unnamed: 2`."""
    if header is None:
        return None
    lead = next(at for at, name in enumerate(header) if name)  # the columns of an index
    names, taken, written = [""] * lead, set(), set(header)
    for at, name in enumerate(header[lead:], lead):
        unique, copies = name or f"Unnamed: {at}", 0
        while unique in taken or (copies and unique in written):
            copies += 1
            unique = f"{name}.{copies}"
        names.append(unique)
        taken.add(unique)
    return tuple(names)


def _positions(header: Names | None, kept: list[int]) -> list[int]:
    """pandas' labels for columns without real names."""
    return [int(header[at]) for at in kept] if header else kept


def _rows(file: TextFile, layout: Layout, skipped: Counter[str]) -> Iterator[pa.Table]:
    """The blocks of the file without the lines that are no rows, which are counted in `skipped`."""
    for block in blocks(file, layout.separator, layout.skip, layout.width):
        first, *others = block.columns
        found = {}
        if all(column.null_count for column in others):
            bare = reduce(pc.and_, map(pc.is_null, others), pa.repeat(True, len(block)))
            found["empty row"] = pc.and_(bare, pc.is_null(first))
            if others:
                found["comment"] = pc.and_(bare, pc.starts_with(first, "# "))
        if layout.header and not any(map(is_number, layout.header)):
            named = zip(block.columns, layout.header, strict=True)
            same = (pc.equal(column, name) for column, name in named if name)
            if others and pc.any(repeated := next(same)).as_py():
                found["repeated header"] = reduce(pc.and_, same, repeated)
        counts = {what: pc.sum(rows).as_py() or 0 for what, rows in found.items()}
        skipped += Counter(counts)
        if any(counts.values()):
            unwanted = reduce(pc.or_, (rows.fill_null(False) for rows in found.values()))
            block = block.filter(pc.invert(unwanted))
        yield block


def _survey(rows: Iterator[pa.Table], columns: dict[int, Column]) -> list[Cells]:
    """Show the columns their cells, but for the last rows if these may be a footer."""
    last = None
    for block in rows:
        if last is not None and len(block) < FOOT_ROWS:
            block = pa.concat_tables([last, block])
        elif last is not None:
            _see(last, columns)
        last = block
    if last is None:
        return []
    end = last.slice(max(1, len(last) - FOOT_ROWS))
    lines = [[cell or "" for cell in row.values()] for row in end.to_pylist()]
    foot: list[Cells] = []
    while lines and (_is_remark(lines[-1]) or _summary_label(lines[-1]) is not None):
        foot.insert(0, lines.pop())
    _see(last.slice(0, len(last) - len(foot)), columns)
    return foot


def _see(block: pa.Table, columns: dict[int, Column]) -> None:
    for at, column in columns.items():
        column.see(block.column(at).combine_chunks())


def _is_remark(line: Cells) -> bool:
    """Text in the first cell, and nothing else, such as "Source: the 2020 census"."""
    return len(line) > 1 and not any(line[1:]) and not (is_number(line[0]) or is_missing(line[0]))


def _summary_label(line: Cells) -> int | None:
    """Where a word such as Total is, if the line has no other text."""
    words = [at for at, cell in enumerate(line) if not is_number(cell) and not is_missing(cell)]
    return words[0] if len(words) == 1 and _SUMMARY.fullmatch(line[words[0]]) else None


def _see_foot(foot: list[Cells], columns: dict[int, Column]) -> list[str]:
    """Show the columns those last lines that are rows after all, and return notes on the others."""
    for start, line in enumerate(foot):
        if _is_footer(line, columns):
            texts = [" ".join(filter(None, line))[:80] for line in foot[start:]]
            return [f"left out the line {text!r} below the table" for text in texts]
        for at, column in columns.items():
            column.see(pa.array([line[at] or None], pa.string()))
    return []


def _is_footer(line: Cells, columns: dict[int, Column]) -> bool:
    label = _summary_label(line)
    beside = columns.get(label or 0)
    if beside is not None and beside.filled and beside.word is None:
        return True  # the only text in a column of numbers
    if _is_remark(line):
        return label is not None or (len(line) > 2 and len(line[0].split()) > 1)
    # A company may be called Total, so the numbers decide.
    summed = [
        _sums_up(line[at], column)
        for at, column in columns.items()
        if column.readings and column.filled and is_number(line[at])
    ]
    return 2 * sum(summed) >= len(summed)


def _sums_up(cell: str, column: Column) -> bool:
    """Whether the cell is the column's sum or mean, but for rounding."""
    for mark, numbers in column.readings.items():
        if (value := number(cell, mark)) is not None:
            places = len(cell.partition(mark)[2])
            for summary in (numbers.total, numbers.total / column.filled):
                if math.isclose(value, summary, rel_tol=1e-3, abs_tol=0.5 * 0.1**places):
                    return True
    return False


def _blank(layout: Layout, columns: dict[int, Column]) -> list[int]:
    """Columns with neither a name nor a value. Without a header, only a last one."""
    empty = [at for at, column in columns.items() if not column.filled and not column.markers]
    if layout.header:
        return [at for at in empty if not layout.header[at]]
    return [at for at in empty if at == layout.width - 1]


def _about_columns(columns: list[Column], mark: str) -> list[str]:
    notes, markers = [], set()
    for column in columns:
        if column.kind(mark) != pa.string():
            markers |= column.markers
        elif mark in column.misfits and column.numbers >= 0.9 * column.filled - 1 > 0:
            cell = column.word or column.misfits[mark]
            notes.append(f"column {column.label} is read as text, since it holds {cell[:40]!r}")
    if markers:
        notes.append(f"among numbers, {listing(sorted(markers))} is read as a missing cell")
    return notes


def _frame(block: pa.Table, columns: dict[int, Column], mark: str) -> pd.DataFrame:
    arrays = [c.convert(block.column(at).combine_chunks(), mark) for at, c in columns.items()]
    frame = pa.table(arrays, names=list(map(str, columns))).to_pandas(use_threads=False)
    for place, (column, array) in enumerate(zip(columns.values(), arrays, strict=True)):
        if pa.types.is_floating(array.type) or pa.types.is_timestamp(array.type):
            continue
        gaps = column.filled < column.rows
        if pa.types.is_integer(array.type):
            if gaps:
                frame.isetitem(place, exact_integers(array))
        elif (cells := frame.iloc[:, place]).dtype == object or (gaps and cells.dtype == bool):
            frame.isetitem(place, cells.astype(object).where(cells.notna(), np.nan))
    return frame
