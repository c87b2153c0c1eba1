"""The table in a text file or sheet: its rows, their labels, and messages on lines that are none.

One pass parses every cell, and keeps the result in a temporary file for the chunks.
"""

import math
import pickle
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import reduce
from itertools import chain, pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bench.errors import UsageError
from bench.subjects.rows import LINE, Names, listing

from .cells import (
    SPACES,
    BadQuote,
    Cells,
    Opener,
    Row,
    Sheet,
    TextFile,
    is_name,
    is_number,
    is_value,
    open_workbook,
    shown,
)
from .columns import BOOL, DATE, EITHER, FLOAT, NUMERIC, Column, first_where
from .layout import layout_of, text_file
from .source import Reading, Source, labelled, require_narrow

STORED_BYTES = 2**30
FOOT_ROWS = 5
_SUMMARY = r"(?i)((grand |sub-?)?total[es]?|sum|summe|gesamt(summe)?|all|average|mean)\b.{0,20}"


@contextmanager
def open_text(opener: Opener, reading: Reading) -> Iterator[Source]:
    file = text_file(opener)
    with TemporaryFile(buffering=0) as store:
        try:
            source = _Table(file, reading, store).source()
        except BadQuote as error:
            try:
                source = _Table(replace(file, quoted=False), reading, store).source()
            except BadQuote:
                raise error from None
            source.notes.append("quotation marks are read as part of the text")
        yield source


@contextmanager
def open_sheet(path: Path, reading: Reading) -> Iterator[Source]:
    with open_workbook(path) as book, TemporaryFile(buffering=0) as store:
        table = Sheet.first_of(book, reading.decimal or ".")
        source = _Table(table, reading, store).source()
        if others := [name for name in book.sheetnames if name != table.sheet.title]:
            source.notes.append(f"read the sheet {table.sheet.title!r}, not {listing(others)}")
        yield source


def sheet_header(path: Path) -> Cells:
    with open_workbook(path) as book:
        return layout_of(Sheet.first_of(book, ".").head()).header


def _row(block: pa.RecordBatch, at: int) -> Row:
    *cells, line = (column[at].as_py() for column in block.columns)
    return Row(line, line, [(cell or "").strip(SPACES) for cell in cells])


def _all(masks: Iterable[pa.Array]) -> pa.Array:
    """Where all hold. It stops early, since most blocks have no such row."""
    found = pa.scalar(True)
    for mask in masks:
        if not (found := pc.and_(found, mask.fill_null(False))).true_count:
            break
    return found


def _blank(cells: pa.Array) -> pa.Array:
    return pc.utf8_is_space(cells).fill_null(True)


class _Table:
    """One reading of a file.

    skipped: how many lines of each kind were no rows. `first_skipped` is the first such line.
    stray_rows: by line, the rows whose words made text of a column of numbers.
    foot: the last rows.
    ends: where each parsed block ends in the store, after a 0. Empty if there was no room.
    """

    def __init__(self, file: TextFile | Sheet, reading: Reading, store: IO[bytes]) -> None:
        head = file.head()
        if not file.quoted and any(re.fullmatch('".*"', cell) for cell in head[0].cells):
            raise BadQuote  # its writer did use quotes
        self.file = file
        self.store = store
        self.layout = layout_of(head)
        require_narrow(self.layout.width)
        self.header = _names(self.layout.header) if self.layout.header else None
        self.chosen = reading.select(self.header, self.layout.width)
        self.columns: list[Column] = []
        self.stray_rows: dict[int, Cells] = {}
        self.skipped: Counter[str] = Counter()
        self.first_skipped = math.inf
        self.foot: list[Row] = []
        self.ends: list[int] = []

        mark = self._parse_with_mark(reading.decimal, head)
        self.notes = [*self.chosen.notes, *self.layout.notes, *self._about_strays()]
        while self._settle():
            self._parse({column.at: column.types for column in self.columns}, mark)

    def _parse_with_mark(self, decimal: str | None, head: list[Row]) -> str:
        """Parse the file with the decimal mark that is given, or that its numbers allow."""
        kinds = [*NUMERIC, BOOL, DATE] if isinstance(self.file, Sheet) else [*NUMERIC, BOOL]
        types = dict.fromkeys(self.chosen.kept, kinds)
        # The first rows mostly show the mark, which saves a pass.
        cells = (cell for row in head[-5:] for at, cell in enumerate(row.cells) if at in types)
        likely = "," if any("," in cell and is_number(cell) for cell in cells) else "."
        self._parse(types, decimal or likely)
        mark = decimal or self._decimal_mark(likely)
        if not decimal and mark != likely:
            self._parse(types, mark)
            self._decimal_mark(mark)  # this pass may have come upon the other mark
        return mark

    def _settle(self) -> bool:
        """Fix each column's type. Returns whether the file must be parsed again."""
        dates = self.file.dates if isinstance(self.file, Sheet) else ()
        stale = [column.settle(has_dates=column.at in dates) for column in self.columns]
        return any(stale)

    def _parse(self, types: dict[int, list[pa.DataType]], mark: str) -> None:
        """Pass over the whole file."""
        self.columns = []
        for at, some in types.items():
            label = repr(self.header[at]) if self.header else f"{at} (counting from 0)"
            text, padded = at in self.chosen.as_text, self.file.padded and at > 0
            self.columns.append(Column(at, label, [] if text else some, mark, padded, text))
        self.ends = [self.store.seek(0)]
        for block in self._parsed():
            if self.ends and not self._keep(pickle.dumps(block)):
                self.ends = []
                self.store.truncate(0)
        if not self.foot:
            raise UsageError("there is a header, but no rows")

    def _keep(self, data: bytes) -> bool:
        self.ends.append(self.ends[-1] + len(data))
        with suppress(OSError):  # the disk is full
            return self.ends[-1] <= STORED_BYTES and self.store.write(data) == len(data)
        return False

    def _blocks(self) -> Iterator[pa.RecordBatch]:
        if not self.ends:
            yield from self._parsed()
        for start, end in pairwise(self.ends):
            self.store.seek(start)
            yield pickle.loads(self.store.read(end - start))

    def _parsed(self) -> Iterator[pa.RecordBatch]:
        self.skipped = Counter()
        self.foot = []
        for block in self.file.blocks(self.layout.skip, self.layout.width):
            block = self._rows_of(block)
            if not len(block):
                continue
            last = [_row(block, at) for at in range(len(block))[-FOOT_ROWS:]]
            self.foot = [*self.foot, *last][-FOOT_ROWS:]
            parsed = {str(column.at): column.read(block) for column in self.columns}
            for line in {c.stray for c in self.columns if c.stray} - self.stray_rows.keys():
                self.stray_rows[line] = _row(block, pc.index(block["line"], line).as_py()).cells
            if self.chosen.id:
                at, _ = self.chosen.id
                ids = block[at]
                parsed["id"] = pc.utf8_ltrim(ids, " ") if self.file.padded and at else ids
            yield pa.record_batch({**parsed, "line": block["line"]})

    def _rows_of(self, block: pa.RecordBatch) -> pa.RecordBatch:
        """Without the lines that are no rows."""
        first, *others, lines = block.columns
        found = {"empty row": _all(map(_blank, [first, *others]))}
        if others:
            found["comment"] = _all(chain([pc.starts_with(first, "# ")], map(_blank, others)))
        if others and any(map(is_name, self.layout.header)):
            named = ((block[at], name) for at, name in enumerate(self.layout.header) if name)
            same = (pc.equal(pc.utf8_trim(cells, SPACES + "\ufeff"), name) for cells, name in named)
            found["repeated header"] = _all(same)
        if not (unwanted := reduce(pc.or_, found.values())).true_count:
            return block
        self.skipped += Counter({what: rows.true_count for what, rows in found.items()})
        self.first_skipped = min(self.first_skipped, first_where(lines, unwanted))
        return block.filter(pc.invert(unwanted))

    def source(self) -> Source:
        if not (columns := [column for column in self.columns if not self._is_spare(column)]):
            raise UsageError("no columns are left to explain")
        names = dict(zip(self.chosen.kept, self.chosen.names or (), strict=False))
        # Where the header is pandas' 0,1,2, those are the labels.
        labels = [
            names.get(c.at) or int(self.header[c.at] if self.header else c.at) for c in columns
        ]
        levels = {self.chosen.id[1]: "id"} if self.chosen.id else {}
        if self.first_skipped < self.foot[-1].line:
            levels[LINE] = "line"
        else:
            del self.skipped["empty row"]

        def chunks() -> Iterator[pd.DataFrame]:
            end = 0
            for block in self._blocks():
                frame = _frame(block, columns)
                frame.columns = labels
                frame.index = pd.RangeIndex(end, end + len(block))
                end += len(block)
                yield labelled(
                    frame, {key: block[name].to_pandas() for key, name in levels.items()}
                )

        def lines() -> Iterator[int]:
            for block in self._blocks():
                yield from block["line"].to_pylist()

        notes = [*self.notes, *self._about_cells()]
        for row in self.foot:
            if _is_remark(row.cells):
                notes += self._about_foot(row)
        doubts = {key: c.code or c.changed or "" for key, c in zip(labels, columns, strict=True)}
        doubts = {key: cell for key, cell in doubts.items() if cell}
        return Source(chunks, tuple(map(str, labels)) if names else None, notes, doubts, lines)

    def _is_spare(self, column: Column) -> bool:
        """Whether it has neither a name nor a cell. Without a header, only a last one counts."""
        header, empty = self.layout.header, bool(column.types) and not column.given
        return empty and (not header[column.at] if header else column.at == self.layout.width - 1)

    def _decimal_mark(self, assumed: str) -> str:
        """The one mark that the file's numbers allow."""
        proofs: dict[str, str] = {}
        for column in self.columns:
            for mark, cell in column.proofs.items():
                # Who writes decimal commas does not put commas between cells.
                unproven = column.proofs.keys() == {EITHER}
                if unproven and "." in cell and self.file.separator in ", ":
                    mark = "."
                proofs.setdefault(mark, f"{cell!r} in column {column.label}")
        fix = "say which is the decimal mark, with --decimal . or --decimal ,"
        if "." in proofs and "," in proofs:
            raise UsageError(
                f"{proofs['.']} goes with decimal points, and {proofs[',']} with decimal commas; "
                f"use one throughout or, if one of them is text, {fix}"
            )
        if proofs.keys() == {EITHER}:
            raise UsageError(
                f"{proofs[EITHER]} could hold a decimal mark or a thousands separator; {fix}"
            )
        return next((mark for mark in proofs if mark != EITHER), assumed)

    def _about_strays(self) -> Iterator[str]:
        """Notes on words that make text of numbers. A line that is plainly no row is refused."""
        strays = [(c, c.stray, self.stray_rows[c.stray]) for c in self.columns if c.stray]
        words = Counter(line for line, _ in {(line, cells[c.at]) for c, line, cells in strays})
        for column, line, cells in strays:
            if not self.file.quoted and cells[column.at].startswith('"'):
                raise BadQuote
            if _is_remark(cells) or (words[line] > 1 and not any(map(is_value, cells))):
                raise UsageError(
                    f"line {line:,} ({shown(cells)}) has text where column {column.label} has "
                    "numbers; remove the line or, if it is a row, name the column with --as-text"
                )
            word = shown([cells[column.at]])
            yield f"column {column.label} is read as text, since line {line:,} holds {word}"

    def _about_cells(self) -> Iterator[str]:
        numeric = [column for column in self.columns if column.types]
        if column := next((column for column in numeric if column.infinite_line), None):
            raise UsageError(
                f"there is an infinite value in line {column.infinite_line:,}, column "
                f"{column.label}; replace it, or leave the cell empty"
            )
        for what, count in self.skipped.items():
            yield f"skipped {count:,} {what}{'s' if count > 1 else ''}"
        if markers := {marker for column in numeric for marker in column.markers}:
            yield f"among numbers, {listing(sorted(markers))} is read as a missing cell"

    def _about_foot(self, row: Row) -> list[str]:
        """A note on a last row that looks like a remark. One that is plainly no row is refused."""
        place = f"line {row.line:,} ({shown(row.cells)})"
        if self._holds_sums(row):
            raise UsageError(f"{place} holds totals; remove it")
        if row.cells[0] == "```":
            raise UsageError(f"{place} is no row; remove it")
        one_gap = len(row.cells) == 2 and not row.cells[1]  # an ordinary row
        return [] if one_gap else [f"{place} is read as a row; remove it if it is none"]

    def _holds_sums(self, row: Row) -> bool:
        """A company may be called Total, so the numbers decide."""
        columns = [c for c in self.columns if c.types and is_number(row.cells[c.at])]
        if not columns:
            return False
        above, own = np.zeros((2, len(columns)))
        for block in self._blocks():
            values = _frame(block, columns).to_numpy(float, na_value=0)
            lines = block["line"].to_numpy()
            above += values[lines < row.line].sum(0)
            own += values[lines == row.line].sum(0)
        rounding = [0.5 * 0.1 ** len(row.cells[c.at].partition(c.mark)[2]) for c in columns]
        return bool(np.isclose(own, above, rtol=1e-4, atol=rounding).mean() >= 0.5)


def _is_remark(cells: Cells) -> bool:
    """Whether a line looks like one: text in its first cell alone, or no word but Total or such."""
    words = list(filter(is_name, cells))
    alone = words == cells[:1] and not any(cells[1:])
    return (
        len(cells) > 1 and bool(words) and (alone or all(re.fullmatch(_SUMMARY, w) for w in words))
    )


def _names(header: Cells) -> Names:
    """As in pandas: a second `x` is `x.1`, and a third column without a name is `Unnamed: 2`."""
    lead = next(at for at, name in enumerate(header) if name)  # the columns of an index
    names, written = dict[str, None](), set(header)
    for at, name in enumerate(header[lead:], lead):
        unique, copies = name or f"Unnamed: {at}", 0
        while unique in names or (copies and unique in written):
            copies += 1
            unique = f"{name}.{copies}"
        names[unique] = None
    return ("",) * lead + tuple(names)


def _frame(block: pa.RecordBatch, columns: list[Column]) -> pd.DataFrame:
    arrays = {str(c.at): block[str(c.at)].cast(c.type, safe=False) for c in columns}
    frame = pa.table(arrays).to_pandas(use_threads=False)
    for place, (column, array) in enumerate(zip(columns, arrays.values(), strict=True)):
        if column.gaps and pa.types.is_integer(array.type):
            frame.isetitem(place, exact_integers(array))
        elif column.gaps and array.type != FLOAT and frame.dtypes.iloc[place] in (object, bool):
            made = frame.iloc[:, place]  # pandas' own reader gives NaN, and Arrow None
            frame.isetitem(place, made.astype(object).where(made.notna(), np.nan))
    return frame


def exact_integers(values: pa.Array) -> pd.api.extensions.ExtensionArray:
    """Integers with gaps, for those too large to be floats."""
    kinds = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
    return values.to_pandas(types_mapper=kinds.get).array
