"""The type of each column of a text file, and the file's decimal mark, from all of its cells.

pandas and Arrow choose types chunk by chunk, so that 007 is a number in one and text in the next.
Here a column first sees every cell, and then converts them to the type that pandas gives it whole.
"""

from dataclasses import dataclass, field

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bench.errors import UsageError
from bench.subjects.rows import EXACT

from . import numerals
from .numerals import ANY_NUMBER, MISSING, NUMBER, OTHER_MARK, all_match, matches

_DATE = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d{6})?"


@dataclass
class Reading:
    """A column's cells so far, as numbers with one decimal mark."""

    kinds: set[pa.DataType] = field(default_factory=set)
    total: float = 0.0
    least: int = 0
    most: int = 0

    def add(self, values: pa.Array) -> None:
        self.kinds.add(values.type)
        floats = values if values.type == pa.float64() else values.cast(pa.float64(), safe=False)
        self.total += pc.sum(floats).as_py()
        if pa.types.is_integer(values.type):
            least, most = (end.as_py() for end in pc.min_max(values).values())
            self.least, self.most = min(self.least, least), max(self.most, most)

    def kind(self, gaps: bool) -> pa.DataType:
        """Integers become floats beside gaps, as in pandas, unless that would round them."""
        if pa.float64() in self.kinds:
            return pa.float64()
        if pa.string() in self.kinds or (pa.uint64() in self.kinds and self.least < 0):
            return pa.string()
        if gaps and max(self.most, -self.least) <= EXACT:
            return pa.float64()
        return pa.uint64() if pa.uint64() in self.kinds else pa.int64()


@dataclass
class Column:
    """What the cells seen so far allow a column to be.

    label: what messages call it.
    dates, truths: whether every cell is one.
    readings: by decimal mark, for those with which every cell is a number.
    misfits: by decimal mark, the first cell that is no number with it.
    marked: the first number with a point or comma in it.
    word: the first cell that is no number with either mark.
    markers: the ways of writing a missing cell that pandas does not know, such as `?`.
    filled, numbers: how many cells are not missing, and how many of those are numbers. They are
        counted until the column is known to be text.
    parsed: whether `see` has returned numbers.
    """

    label: str
    dates: bool = False
    truths: bool = True
    readings: dict[str, Reading] = field(default_factory=lambda: {".": Reading(), ",": Reading()})
    misfits: dict[str, str] = field(default_factory=dict)
    marked: str | None = None
    word: str | None = None
    markers: set[str] = field(default_factory=set)
    rows: int = 0
    filled: int = 0
    numbers: int = 0
    parsed: bool = False

    def see(self, cells: pa.Array) -> pa.Array:
        """Take note of more cells. Returns them, as numbers if there is one way to read them."""
        self.rows += len(cells)
        is_text = self.word is not None and not self.truths and not self.dates
        if is_text or cells.null_count == len(cells):
            return cells
        present = cells
        plain = self._without_search(cells)
        if plain is None and (gaps := numerals.are_missing(cells)).true_count:
            self.markers |= set(cells.filter(gaps).drop_null().unique().to_pylist()) - set(MISSING)
            present = pc.if_else(gaps, None, cells)
        if not (filled := len(present) - present.null_count):
            return cells
        self.filled += filled
        self.truths = self.truths and all_match(present, "(?i)true|false")
        self.dates = self.dates and all_match(present, _DATE)
        if self.word is not None:
            return cells
        found = self._read(present, plain)
        if not found:
            numeric = matches(present, ANY_NUMBER)
            self.numbers += numeric.true_count
            self.word = _first(present, pc.invert(numeric))
            return cells
        self.numbers += filled
        if found[0].type == pa.string() or (len(found) == 2 and self.marked is not None):
            return cells
        self.parsed = True
        return found[0]

    def _without_search(self, cells: pa.Array) -> pa.Array | None:
        """The values with the first mark that still fits, if no cell needs a closer look."""
        if "." in self.readings:
            return numerals.plain_numbers(cells)
        return numerals.numbers(cells, ",") if self.readings else None

    def _read(self, cells: pa.Array, plain: pa.Array | None) -> list[pa.Array]:
        """The cells' values with each decimal mark that still fits. `plain` may be one of them."""
        if self.marked is None and numerals.may_hold(cells, ".,"):
            self.marked = _first(cells, pc.match_substring_regex(cells, "[.,]"))
        found = []
        for at, mark in enumerate(list(self.readings)):
            known = plain is not None and (at == 0 or self.marked is None)
            if (values := plain if known else numerals.numbers(cells, mark)) is None:
                del self.readings[mark]
                self.misfits[mark] = _first(cells, pc.invert(matches(cells, NUMBER[mark]))) or ""
            else:
                self.readings[mark].add(values)
                found.append(values)
        return found

    def kind(self, mark: str) -> pa.DataType:
        if not self.filled:
            return pa.string() if self.markers else pa.float64()
        if self.truths:
            return pa.bool_()
        if self.dates:
            return pa.timestamp("us")
        if mark not in self.readings:
            return pa.string()
        return self.readings[mark].kind(gaps=self.filled < self.rows)

    def convert(self, cells: pa.Array, mark: str) -> pa.Array:
        """Cells, or what `see` returned for them, in the column's type."""
        kind = self.kind(mark)
        if cells.type != pa.string():
            return cells if cells.type == kind else cells.cast(kind, safe=False)
        if kind == pa.string():
            return pc.if_else(pc.is_in(cells, pa.array(MISSING)), None, cells)
        if self.filled < self.rows:
            cells = pc.if_else(numerals.are_missing(cells), None, cells)
        if self.truths and self.filled:
            return pc.equal(pc.ascii_lower(cells), "true")
        if self.dates or cells.null_count == len(cells):
            return cells.cast(kind)
        if (values := numerals.numbers(cells, mark)) is None:
            raise UsageError("the file changed while it was read")
        return values.cast(kind, safe=False)


def decimal_mark(columns: list[Column], points_are_decimal: bool) -> str:
    """The one mark that the file's numbers allow.

    points_are_decimal: 1.234 is then no doubtful case, as in a file with commas between cells.
    """
    proofs: dict[str, str] = {}
    doubts = []
    for column in columns:
        if column.word is not None or column.marked is None:
            continue
        for mark, cell in column.misfits.items():
            proofs.setdefault(OTHER_MARK[mark], f"{cell!r} in column {column.label}")
        if not column.misfits:
            place = f"{column.marked!r} in column {column.label}"
            if points_are_decimal and "." in column.marked:
                proofs.setdefault(".", place)
            else:
                doubts.append(place)
    fix = "say which is the decimal mark, with --decimal . or --decimal ,"
    if len(proofs) == 2:
        raise UsageError(
            f"{proofs['.']} goes with decimal points, and {proofs[',']} with decimal commas; "
            f"use one throughout or, if one of them is text, {fix}"
        )
    if doubts and not proofs:
        raise UsageError(f"{doubts[0]} could hold a decimal mark or a thousands separator; {fix}")
    return next(iter(proofs), ".")


def exact_integers(values: pa.Array) -> pd.api.extensions.ExtensionArray:
    """Integers with gaps, for those too large to be floats."""
    kinds = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
    return values.to_pandas(types_mapper=kinds.get).array


def _first(cells: pa.Array, chosen: pa.Array) -> str | None:
    at = pc.index(chosen, True).as_py()
    return None if at < 0 else cells[at].as_py()
