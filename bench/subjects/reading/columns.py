"""The type of each column of a text file, and the file's decimal mark, from all of its cells.

pandas and Arrow choose types chunk by chunk, so that 007 is a number in one and text in the next.
Here a first pass finds the types that pandas gives a whole file, and a second converts to them.
"""

import re
from dataclasses import dataclass, field

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bench.errors import UsageError

# Missing in any column, as in pandas.
MISSING = (*pyarrow.csv.ConvertOptions().null_values, "None", "<NA>")
# Missing among numbers, in any letter case, and text among text.
MARKERS = ("?", "-", "--", "–", "—", ".", "na", "n/a", "n.a.", "nan", "null", "\\n")
MARKERS += ("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
TRUTHS = ("true", "false")
EXACT = 2**53  # float64 holds every integer up to here
_DATE = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d{6})?"
_GROUPING = " '’\xa0\u202f"
_OTHER = {".": ",", ",": "."}
_NUMBER = {
    mark: rf"[+−-]?((\d+|[1-9]\d{{0,2}}([{other}{_GROUPING}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
    r"([eE][+-]?\d+)?|[+-]?(?i:inf|infinity)"
    for mark, other in _OTHER.items()
}
_ANY_NUMBER = "|".join(_NUMBER.values())
_IS_NUMBER = re.compile(_ANY_NUMBER, re.ASCII)


def is_missing(cell: str) -> bool:
    return cell in MISSING or cell.lower() in MARKERS


def is_number(cell: str) -> bool:
    """With either decimal mark."""
    return bool(_IS_NUMBER.fullmatch(cell))


def number(cell: str, mark: str) -> float | None:
    """One cell's value, if it is a number with this decimal mark."""
    if not re.fullmatch(_NUMBER[mark], cell, re.ASCII):
        return None
    return float(
        re.sub(f"[{_OTHER[mark]}{_GROUPING}]", "", cell).replace(",", ".").replace("−", "-")
    )


@dataclass
class Numbers:
    """A column's cells so far, read with one decimal mark."""

    total: float = 0.0
    largest: float = 0.0
    whole: bool = True
    integers: tuple[pa.DataType, ...] = (pa.int64(), pa.uint64())  # those that hold every cell

    def add(self, plain: pa.Array, values: pa.Array) -> None:
        self.total += pc.sum(values).as_py() or 0
        self.whole = self.whole and _all_match(plain, r"[+-]?\d+", quickly_as=pa.int64())
        if not self.whole:
            return
        least, most = (end.as_py() or 0 for end in pc.min_max(values).values())
        self.largest = max(self.largest, most, -least)
        if least < 0 or self.largest >= EXACT:
            unsigned = pc.utf8_ltrim(plain, "+")
            self.integers = tuple(k for k in self.integers if _cast(unsigned, k) is not None)


@dataclass
class Column:
    """What the cells seen so far allow a column to be.

    label: what messages call it.
    readings: by decimal mark, for those with which every cell is a number.
    misfits: by decimal mark, the first cell that is no number with it.
    marked: the first number with a point or comma in it.
    word: the first cell that is no number with either mark.
    truths, dates: whether every cell is one.
    filled, numbers: how many cells are not missing, and how many of those are numbers.
    """

    label: str
    readings: dict[str, Numbers] = field(default_factory=lambda: {".": Numbers(), ",": Numbers()})
    misfits: dict[str, str] = field(default_factory=dict)
    marked: str | None = None
    word: str | None = None
    markers: set[str] = field(default_factory=set)
    truths: bool = True
    dates: bool = False
    rows: int = 0
    filled: int = 0
    numbers: int = 0

    def see(self, cells: pa.Array) -> None:
        self.rows += len(cells)
        if self.word is not None and not self.truths and not self.dates:
            return
        cells = cells.drop_null()
        values = _cast(cells, pa.float64())
        if values is None or pc.any(pc.is_nan(values)).as_py():
            gaps = _are_gaps(cells)
            self.markers.update(set(cells.filter(gaps).unique().to_pylist()) - set(MISSING))
            cells, values = cells.filter(pc.invert(gaps)), None
        if not len(cells):
            return
        self.filled += len(cells)
        self.truths = self.truths and _all_match(cells, "(?i)true|false")
        self.dates = self.dates and _all_match(cells, _DATE)
        if self.word is None:
            self._see_numbers(cells, values)

    def _see_numbers(self, cells: pa.Array, values: pa.Array | None) -> None:
        """values: the cells as floats, if they are plain numbers with decimal points."""
        if self.marked is None and _cast(cells, pa.int64()) is None:
            self.marked = _first(cells, pc.match_substring_regex(cells, "[.,]"))
        for mark in list(self.readings):
            same = values is not None and (mark == "." or self.marked is None)
            if read := (cells, values) if same else _read(cells, mark):
                self.readings[mark].add(*read)
            else:
                del self.readings[mark]
                self.misfits[mark] = _first(cells, pc.invert(_match(cells, _NUMBER[mark]))) or ""
        if self.readings:
            self.numbers += len(cells)
        else:
            numeric = _match(cells, _ANY_NUMBER)
            self.numbers += numeric.true_count
            self.word = _first(cells, pc.invert(numeric))

    def kind(self, mark: str) -> pa.DataType:
        if not self.filled:
            return pa.string() if self.markers else pa.float64()
        if self.truths:
            return pa.bool_()
        if self.dates:
            return pa.timestamp("us")
        if (found := self.readings.get(mark)) is None:
            return pa.string()
        if not found.whole or (self.filled < self.rows and found.largest < EXACT):
            return pa.float64()
        return found.integers[0] if found.integers else pa.string()

    def convert(self, cells: pa.Array, mark: str) -> pa.Array:
        kind = self.kind(mark)
        if kind == pa.string():
            return pc.if_else(pc.is_in(cells, pa.array(MISSING)), None, cells)
        if self.filled < self.rows:
            cells = pc.if_else(_are_gaps(cells), None, cells)
        if kind == pa.bool_():
            return pc.equal(pc.ascii_lower(cells), "true")
        plain = mark == "." or self.marked is None or self.dates
        if plain and (values := _cast(cells, kind)) is not None:
            return values
        if (read := _read(cells, mark)) is None:
            raise UsageError("the file changed while it was read")
        return read[1] if kind == pa.float64() else pc.utf8_ltrim(read[0], "+").cast(kind)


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
            proofs.setdefault(_OTHER[mark], f"{cell!r} in column {column.label}")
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


def _read(cells: pa.Array, mark: str) -> tuple[pa.Array, pa.Array] | None:
    """The cells spelt as plain numbers, and as floats; None if one is no number with this mark."""
    if not _all_match(cells[:16], _NUMBER[mark]):
        return None
    if not pc.any(pc.match_substring(cells, _OTHER[mark])).as_py():
        plain = pc.replace_substring(cells, ",", ".")
        if (values := _cast(plain, pa.float64())) is not None:
            return plain, values
    if not _all_match(cells, _NUMBER[mark]):
        return None
    plain = pc.replace_substring_regex(cells, f"[{_OTHER[mark]}{_GROUPING}]", "")
    plain = pc.replace_substring(pc.replace_substring(plain, ",", "."), "−", "-")
    return plain, plain.cast(pa.float64())


def _cast(cells: pa.Array, kind: pa.DataType) -> pa.Array | None:
    try:
        cells[:16].cast(kind)  # Arrow is slow to fail on many cells
        return cells.cast(kind)
    except pa.ArrowInvalid:
        return None


def _are_gaps(cells: pa.Array) -> pa.Array:
    marked = pc.is_in(pc.ascii_lower(cells), pa.array(MARKERS))
    return pc.or_(marked, pc.is_in(cells, pa.array(MISSING)))


def _match(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^({pattern})$")


def _all_match(cells: pa.Array, pattern: str, quickly_as: pa.DataType | None = None) -> bool:
    """quickly_as: a type that only matching cells can be cast to, which is the faster test."""
    if quickly_as is not None and _cast(cells, quickly_as) is not None:
        return True
    return not _match(cells, pattern).false_count


def _first(cells: pa.Array, chosen: pa.Array) -> str | None:
    at = pc.index(chosen, True).as_py()
    return None if at < 0 else cells[at].as_py()
