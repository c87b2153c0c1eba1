"""A table in a text file: one pass for its columns' types, and another for its rows."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import reduce
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bench.errors import UsageError
from bench.subjects.rows import LINE, Names, listing

from .column_types import Column, decimal_mark, exact_integers
from .layout import Layout, layout_of
from .numerals import MISSING, are_missing, is_number
from .source import Reading, Source, finite, labelled, require_narrow
from .splitting import SPACES, TextFile, _with_nulls, blocks
from .survey import Survey


@contextmanager
def open_text(
    file: TextFile,
    reading: Reading,
    decimal: str | None,
    separator: str | None = None,
    dates: Collection[int] = (),
) -> Iterator[Source]:
    """The file's table. The columns at `dates` are dates if all their cells are, as in a sheet."""
    layout = layout_of(file, separator)
    require_narrow(layout.width)
    header = _names(layout.header)
    chosen = reading.select(header, layout.width)
    kept, names, notes = chosen.kept, chosen.names, chosen.notes
    columns = {
        at: Column(repr(header[at]) if header else f"{at} (counting from 0)", dates=at in dates)
        for at in kept
    }
    with TemporaryFile(buffering=0) as store:
        survey = Survey(columns, store)
        notes += [*layout.notes, *_survey(survey, file, layout)]
        mark = decimal or decimal_mark(list(columns.values()), layout.separator in ", ")
        notes += _about_columns(list(columns.values()), mark)
        if names:  # without those of blank columns
            names = tuple(name for at, name in zip(kept, names, strict=True) if at in columns)
        labels = pd.Index(names or _positions(header, list(columns)))

        doubts: dict[Any, str] = {}
        lines: list[int] = []
        breaks = 0
        with file.open() as text:
            padded = layout.separator + " " in text.readline()
        for block in _rows(file, layout, Counter()):
            lines += block["line"].to_pylist()
            for cells in block.columns[:-1]:
                breaks += pc.sum(pc.count_substring(cells, "\n")).as_py() or 0
            for label, (at, column) in zip(labels, columns.items(), strict=True):
                cells = block[at].unique().drop_null()
                odd = pc.is_in(cells, pa.array(MISSING))
                if column.kind(mark) != pa.string():
                    odd = pc.or_(are_missing(cells), pc.match_substring_regex(cells, r"^(0\d|\+)"))
                if odd.true_count and at not in chosen.as_text:
                    doubts.setdefault(label, cells.filter(odd)[0].as_py())
        del lines[next(iter(columns.values())).rows :]
        gaps = bool(lines) and lines[-1] - lines[0] >= len(lines) + breaks

        def chunks() -> Iterator[pd.DataFrame]:
            start, total = 0, next(iter(columns.values())).rows
            for block in _rows(file, layout, Counter()):
                if not len(block := block.slice(0, total - start)):
                    continue
                frame = _frame(_trimmed(block), columns, mark)
                for place, (at, column) in enumerate(columns.items()):
                    cells = block[at].to_pandas()
                    if at in chosen.as_text:
                        frame.isetitem(place, cells)
                    elif column.kind(mark) == pa.string():
                        if padded:
                            cells = cells.str.lstrip()
                        frame.isetitem(place, cells.where(frame.iloc[:, place].notna()))
                frame.columns, frame.index = labels, pd.RangeIndex(start, start + len(block))
                start += len(block)
                levels = {chosen.id[1]: block[chosen.id[0]].to_pandas()} if chosen.id else {}
                if gaps:
                    levels[LINE] = block["line"].to_numpy()
                yield labelled(frame, levels)

        yield Source(lambda: finite(chunks(), "the data", names), names, notes, doubts)


def _survey(survey: Survey, file: TextFile, layout: Layout) -> list[str]:
    """Make the first pass, and return notes on what it leaves out."""
    skipped: Counter[str] = Counter()
    footer = survey.read(map(_trimmed, _rows(file, layout, skipped)))
    notes = [
        f"skipped {count:,} {what}{'s' if count > 1 else ''}" for what, count in skipped.items()
    ]
    notes += [f"left out the line {line[:80]!r} below the table" for line in footer]
    for at in _blank(layout, survey.columns):
        notes.append(f"column {at + 1} is empty and has no name, so it is left out")
        del survey.columns[at]
    if not survey.columns:
        raise UsageError("no columns are left to explain")
    return notes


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
        raw, block = block, _trimmed(block)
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
            raw = raw.filter(pc.invert(unwanted))
        yield raw


def _trimmed(block: pa.Table) -> pa.Table:
    block = block.drop_columns("line")
    return _with_nulls(
        pa.table([pc.utf8_trim(c, SPACES) for c in block.columns], block.schema.names)
    )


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
        elif mark in column.misfits and 2 * column.numbers > column.filled:
            cell = column.word or column.misfits[mark]
            notes.append(f"column {column.label} is read as text, since it holds {cell[:40]!r}")
    if markers:
        notes.append(f"among numbers, {listing(sorted(markers))} is read as a missing cell")
    return notes


def _frame(block: pa.Table, columns: dict[int, Column], mark: str) -> pd.DataFrame:
    (cells,) = block.select(list(map(str, columns))).combine_chunks().to_batches()
    arrays = [column.convert(cells[at], mark) for at, column in enumerate(columns.values())]
    frame = pa.table(arrays, names=list(map(str, columns))).to_pandas(use_threads=False)
    for place, (column, array) in enumerate(zip(columns.values(), arrays, strict=True)):
        if pa.types.is_floating(array.type) or pa.types.is_timestamp(array.type):
            continue
        gaps = column.filled < column.rows
        if pa.types.is_integer(array.type):
            if gaps:
                frame.isetitem(place, exact_integers(array))
        elif (made := frame.iloc[:, place]).dtype == object or (gaps and made.dtype == bool):
            frame.isetitem(place, made.astype(object).where(made.notna(), np.nan))
    return frame
