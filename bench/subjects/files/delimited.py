"""The table in a text file or sheet, with one type for each column over the whole file.

pandas and Arrow choose types chunk by chunk, so that 007 is a number in one and text in the next.
Here one pass parses every cell, and keeps the result in a temporary file for the chunks.
"""

import math
import pickle
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain, pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bench.errors import UsageError
from bench.subjects.rows import EXACT, LINE, Names, listing

from . import layout
from .layout import MISSING, NUMBER, SPACES, BadQuote, Cells, Row, Sheet, TextFile, matches, shown
from .source import Reading, Source, labelled, require_narrow

STORED_BYTES = 2**30
FOOT_ROWS = 5
DIGITS, FLOAT, BOOL, DATE = pa.string(), pa.float64(), pa.bool_(), pa.timestamp("us")
# A column has the first type that all its cells fit. DIGITS are whole numbers past 64 bits.
_NUMERIC = (pa.int64(), pa.uint64(), DIGITS, FLOAT)
_WRITTEN = {DIGITS: r"[+-]?\d+", BOOL: "(?i)true|false", DATE: r"\d{4}-\d\d-\d\d \d\d:\d\d:[\d.]+"}
# Cells with a leading zero sort between these, and comparing is much quicker than a pattern.
_ZEROS = (pa.scalar("00"), pa.scalar("0:"))
_OTHER = {".": ",", ",": "."}
_SUMMARY = r"(?i)((grand |sub-?)?total[es]?|sum|summe|gesamt(summe)?|all|average|mean)\b.{0,20}"


@contextmanager
def open_text(opener: layout.Opener, reading: Reading) -> Iterator[Source]:
    file = layout.text_file(opener)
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
    import openpyxl

    with path.open("rb") as file, TemporaryFile(buffering=0) as store:
        with layout.workbook_errors():
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        with closing(book):
            table = Sheet(book, reading.decimal or ".")
            source = _Table(table, reading, store).source()
            if others := [name for name in book.sheetnames if name != table.sheet.title]:
                source.notes.append(f"read the sheet {table.sheet.title!r}, not {listing(others)}")
            yield source


@dataclass
class _Column:
    """A column's type, and what its cells have shown so far.

    types: those that may still fit. Text is what fits none.
    given: the types in which `read` has given cells that were not empty.
    proofs: by decimal mark, a number that only goes with it. Under "", one that goes with both.
    stray: the line of the word that made text of a column of numbers.
    code, changed: the first number such as 007, and the first other cell that is not as written.
    """

    at: int
    label: str
    types: list[pa.DataType]
    mark: str
    padded: bool
    as_text: bool
    given: set[pa.DataType] = field(default_factory=set)
    proofs: dict[str, str] = field(default_factory=dict)
    markers: set[str] = field(default_factory=set)
    stray: int | None = None
    code: str | None = None
    changed: str | None = None
    infinite_line: int | None = None
    gaps: bool = False
    large: bool = False

    def read(self, block: pa.RecordBatch) -> pa.Array:
        values = written = block[self.at]
        if not self.as_text and written.null_count < len(written):
            cells = pc.utf8_ltrim(written, " ") if self.padded else written
            if not self.types or (values := self._parse(cells, block)) is None:
                missing = pc.is_in(cells, pa.array(MISSING))
                self.changed = self.changed or _first(written, missing)
                values = pc.if_else(missing, None, cells) if missing.true_count else cells
            if self.padded and values.type in (pa.string(), BOOL):
                self.changed = self.changed or _first(written, pc.starts_with(written, " "))
        self.gaps |= bool(values.null_count)
        return values

    def _parse(self, cells: pa.Array, block: pa.RecordBatch) -> pa.Array | None:
        if (values := self._convert(cells)) is None:
            cells = pc.utf8_trim(cells, SPACES)
            marker = pc.is_in(pc.ascii_lower(cells), pa.array(layout.MARKERS))
            missing = pc.or_(marker, pc.is_in(cells, pa.array(MISSING)))
            self.markers |= set(cells.filter(missing).unique().to_pylist()) - set(MISSING)
            cells = pc.if_else(missing, None, cells)
            if (values := self._convert(cells)) is None:
                self._become_text(cells, block)
                return None
            self.changed = self.changed or _first(block[self.at], missing)
        if values.null_count == len(values):
            self.given.add(pa.null())
            return pa.nulls(len(values))
        self.given.add(values.type)
        self.types = self.types[self.types.index(values.type) :]
        if values.type in _NUMERIC:
            self._see_numbers(cells, values, block["line"])
        return values

    def _convert(self, cells: pa.Array) -> pa.Array | None:
        """The cells in the first type that they fit."""
        grouped = self.mark == "," and _holds(cells, ".")
        types = [kind for kind in self.types if not grouped or kind != FLOAT]
        values = _fitted(cells, types, self.mark)
        if values is None and _all_match(cells, NUMBER[self.mark]):
            plain = pc.replace_substring_regex(cells, layout.GROUPING[self.mark], "")
            return _fitted(pc.replace_substring(plain, "−", "-"), self.types, self.mark)
        return values

    def _become_text(self, cells: pa.Array, block: pa.RecordBatch) -> None:
        words = pc.invert(matches(cells, layout.ANY_NUMBER))
        if words.true_count or FLOAT not in self.types:
            self.proofs = {}
            if self.given & {*_NUMERIC} or words.false_count > words.true_count > 0:
                self.stray = _first(block["line"], words)
        else:
            self._see_marks(cells, _OTHER[self.mark])
            self._see_marks(cells, self.mark)
        self.types = []

    def _see_marks(self, cells: pa.Array, mark: str) -> None:
        if mark not in self.proofs and _holds(cells, ".,"):
            first, other = cells[0].as_py() or "0", NUMBER[_OTHER[mark]]
            if not re.fullmatch(other, first):  # mostly so, and much quicker
                self.proofs[mark] = first
            elif proof := _first(cells, pc.invert(matches(cells, other))):
                self.proofs[mark] = proof
            elif "" not in self.proofs and (marked := _first(cells, matches(cells, ".*[.,].*"))):
                self.proofs[""] = marked

    def _see_numbers(self, cells: pa.Array, values: pa.Array, lines: pa.Array) -> None:
        self._see_marks(cells, self.mark)
        codes = pc.and_(pc.greater_equal(cells, _ZEROS[0]), pc.less(cells, _ZEROS[1]))
        if _holds(cells, "+"):
            codes = pc.or_(codes, pc.starts_with(cells, "+"))
        self.code = self.code or _first(cells, codes)
        if values.type == FLOAT:
            self.infinite_line = self.infinite_line or _first(lines, pc.is_inf(values))
        elif values.type != DIGITS:
            self.large |= any(abs(end.as_py()) > EXACT for end in pc.min_max(values).values())

    def settle(self, has_dates: bool) -> bool:
        """Fix the type at the end of the file. Returns whether the cells must be read again."""
        parsed = self.given - {pa.null()}
        if (
            (self.markers and not parsed)
            or parsed == {DIGITS}
            or (DATE in parsed and not has_dates)
        ):
            self.types = []
        if not self.types:
            return bool(self.given)
        return len(parsed) > 1 and not (self.types[0] == FLOAT and parsed <= {*_NUMERIC})

    @property
    def type(self) -> pa.DataType:
        """Integers become floats beside gaps, as in pandas, unless that would round them."""
        kind = self.types[0] if self.types else pa.string()
        return FLOAT if pa.types.is_integer(kind) and self.gaps and not self.large else kind


def _fitted(cells: pa.Array, types: list[pa.DataType], mark: str) -> pa.Array | None:
    if mark == "," and _holds(cells, ","):
        cells = pc.replace_substring(cells, ",", ".")
    fraction = "." in (cells[0].as_py() or "")
    for kind in (kind for kind in types if not fraction or kind in (FLOAT, DATE)):
        # Arrow would read 0x1F as an integer and nan as a float, but +1 not as an integer.
        odd = pa.types.is_integer(kind) and _holds(cells, "+xX")
        if (pattern := _WRITTEN.get(DIGITS if odd else kind)) and not _all_match(cells, pattern):
            continue
        plain = pc.utf8_ltrim(cells, "+") if odd else cells
        with suppress(pa.ArrowInvalid):
            plain[:16].cast(kind)  # Arrow is slow to fail on many cells
            values = plain.cast(kind)
            return None if kind == FLOAT and pc.is_nan(values).true_count else values
    return None


def _all_match(cells: pa.Array, pattern: str) -> bool:
    return not matches(cells[:16], pattern).false_count and not matches(cells, pattern).false_count


def _holds(cells: pa.Array, characters: str) -> bool:
    """False only if no cell has any of these. Much quicker than a search of each cell."""
    data = cells.buffers()[2].to_pybytes()
    return any(character.encode() in data for character in characters)


def _first(cells: pa.Array, chosen: pa.Array) -> Any:
    return cells.filter(chosen)[0].as_py() if chosen.true_count else None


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
    foot: the last rows.
    ends: where each parsed block ends in the store, after a 0. Empty if there was no room.
    """

    def __init__(self, file: TextFile | Sheet, reading: Reading, store: IO[bytes]) -> None:
        self.file, self.store, head = file, store, file.head()
        if not file.quoted and any(re.fullmatch('".*"', cell) for cell in head[0].cells):
            raise BadQuote  # its writer did use quotes
        self.layout = layout.layout_of(head)
        require_narrow(self.layout.width)
        self.header = _names(self.layout.header) if self.layout.header else None
        self.chosen = reading.select(self.header, self.layout.width)
        # The first rows mostly show the decimal mark, which saves a pass.
        cells = (
            row.cells[at] for row in head[-5:] for at in self.chosen.kept if at < len(row.cells)
        )
        commas = any("," in cell and layout.is_number(cell) for cell in cells)
        types = [*_NUMERIC, BOOL, DATE] if isinstance(file, Sheet) else [*_NUMERIC, BOOL]
        self._parse(dict.fromkeys(self.chosen.kept, types), mark := reading.decimal or ".,"[commas])
        if not reading.decimal and self._decimal_mark(mark) != mark:
            self._parse(dict.fromkeys(self.chosen.kept, types), mark := _OTHER[mark])
            self._decimal_mark(mark)
        self.notes = [*self.chosen.notes, *self.layout.notes, *self._about_strays()]
        dates = file.dates if isinstance(file, Sheet) else ()
        while sum(column.settle(column.at in dates) for column in self.columns):
            self._parse({column.at: column.types for column in self.columns}, mark)

    def _parse(self, types: dict[int, list[pa.DataType]], mark: str) -> None:
        """Pass over the whole file."""
        self.columns, self.stray_rows = list[_Column](), dict[Any, Cells]()
        for at, some in types.items():
            label = repr(self.header[at]) if self.header else f"{at} (counting from 0)"
            text, padded = at in self.chosen.as_text, self.file.padded and at > 0
            self.columns.append(_Column(at, label, [] if text else some, mark, padded, text))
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
        self.skipped, self.first_skipped, self.foot = Counter[str](), math.inf, list[Row]()
        for block in self.file.blocks(self.layout.skip, self.layout.width):
            if not len(block := self._rows_of(block)):
                continue
            last = [_row(block, at) for at in range(len(block))[-FOOT_ROWS:]]
            self.foot = [*self.foot, *last][-FOOT_ROWS:]
            parsed = {str(column.at): column.read(block) for column in self.columns}
            for line in {column.stray for column in self.columns} - {None, *self.stray_rows}:
                self.stray_rows[line] = _row(block, pc.index(block["line"], line).as_py()).cells
            if self.chosen.id:
                ids = block[at := self.chosen.id[0]]
                parsed["id"] = pc.utf8_ltrim(ids, " ") if self.file.padded and at else ids
            yield pa.record_batch({**parsed, "line": block["line"]})

    def _rows_of(self, block: pa.RecordBatch) -> pa.RecordBatch:
        """Without the lines that are no rows."""
        first, *others, lines = block.columns
        found = {"empty row": _all(map(_blank, [first, *others]))}
        if others:
            found["comment"] = _all(chain([pc.starts_with(first, "# ")], map(_blank, others)))
        if others and any(map(layout.is_name, self.layout.header)):
            named = ((block[at], name) for at, name in enumerate(self.layout.header) if name)
            same = (pc.equal(pc.utf8_trim(cells, SPACES + "\ufeff"), name) for cells, name in named)
            found["repeated header"] = _all(same)
        if not (unwanted := reduce(pc.or_, found.values())).true_count:
            return block
        self.skipped += Counter({what: rows.true_count for what, rows in found.items()})
        self.first_skipped = min(self.first_skipped, _first(lines, unwanted))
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
                frame.columns, frame.index = labels, pd.RangeIndex(end, end := end + len(block))
                yield labelled(
                    frame, {key: block[name].to_pandas() for key, name in levels.items()}
                )

        notes = [*self.notes, *self._about_cells()]
        for row in self.foot:
            if _is_remark(row.cells):
                notes.append(self._about_foot(row))
        doubts = {key: c.code or c.changed or "" for key, c in zip(labels, columns, strict=True)}
        doubts = {key: cell for key, cell in doubts.items() if cell}
        return Source(chunks, tuple(map(str, labels)) if names else None, notes, doubts)

    def _is_spare(self, column: _Column) -> bool:
        """Whether it has neither a name nor a cell. Without a header, only a last one counts."""
        header, empty = self.layout.header, bool(column.types) and not column.given
        return empty and (not header[column.at] if header else column.at == self.layout.width - 1)

    def _decimal_mark(self, assumed: str) -> str:
        """The one mark that the file's numbers allow."""
        proofs: dict[str, str] = {}
        for column in self.columns:
            for mark, cell in column.proofs.items():
                # Who writes decimal commas does not put commas between cells.
                if len(column.proofs) == 1 and "." in cell and self.file.separator in ", ":
                    mark = mark or "."
                proofs.setdefault(mark, f"{cell!r} in column {column.label}")
        fix = "say which is the decimal mark, with --decimal . or --decimal ,"
        if "." in proofs and "," in proofs:
            raise UsageError(
                f"{proofs['.']} goes with decimal points, and {proofs[',']} with decimal commas; "
                f"use one throughout or, if one of them is text, {fix}"
            )
        if list(proofs) == [""]:
            raise UsageError(
                f"{proofs['']} could hold a decimal mark or a thousands separator; {fix}"
            )
        return max(proofs, default=assumed)

    def _about_strays(self) -> Iterator[str]:
        """Notes on words that make text of numbers. A line that is plainly no row is refused."""
        strays = [(c, c.stray, self.stray_rows[c.stray]) for c in self.columns if c.stray]
        words = Counter(line for line, _ in {(line, cells[c.at]) for c, line, cells in strays})
        for column, line, cells in strays:
            if not self.file.quoted and cells[column.at].startswith('"'):
                raise BadQuote
            if _is_remark(cells) or (words[line] > 1 and not any(map(layout.is_value, cells))):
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

    def _about_foot(self, row: Row) -> str:
        """A note on a last row that looks like a remark. One that holds the sums is refused."""
        columns = [c for c in self.columns if c.types and layout.is_number(row.cells[c.at])]
        above, own = np.zeros((2, len(columns)))
        for block in self._blocks() if columns else ():
            values, lines = (
                _frame(block, columns).to_numpy(float, na_value=0),
                block["line"].to_numpy(),
            )
            above, own = (
                above + values[lines < row.line].sum(0),
                own + values[lines == row.line].sum(0),
            )
        # A company may be called Total, so the numbers decide.
        rounding = [0.5 * 0.1 ** len(row.cells[c.at].partition(c.mark)[2]) for c in columns]
        if columns and np.isclose(own, above, rtol=1e-4, atol=rounding).mean() >= 0.5:
            raise UsageError(f"line {row.line:,} ({shown(row.cells)}) holds totals; remove it")
        return f"line {row.line:,} ({shown(row.cells)}) is read as a row; remove it if it is none"


def _is_remark(cells: Cells) -> bool:
    """Whether a line looks like one: text in its first cell alone, or no word but Total or such."""
    words = list(filter(layout.is_name, cells))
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
            unique = f"{name}.{(copies := copies + 1)}"
        names[unique] = None
    return ("",) * lead + tuple(names)


def _frame(block: pa.RecordBatch, columns: list[_Column]) -> pd.DataFrame:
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
