"""The type of one column of a text file or sheet, from all of its cells.

pandas and Arrow choose types chunk by chunk, so that 007 is a number in one and text in the next.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from bench.subjects.rows import EXACT

from .cells import (
    ANY_NUMBER,
    GROUPING,
    MARKERS,
    MISSING,
    NUMBER,
    SPACES,
    matches,
)

DIGITS, FLOAT, BOOL, DATE = pa.string(), pa.float64(), pa.bool_(), pa.timestamp("us")
# A column has the first type that all its cells fit. DIGITS are whole numbers past 64 bits.
NUMERIC = (pa.int64(), pa.uint64(), DIGITS, FLOAT)
_WRITTEN = {DIGITS: r"[+-]?\d+", BOOL: "(?i)true|false", DATE: r"\d{4}-\d\d-\d\d \d\d:\d\d:[\d.]+"}
# Cells with a leading zero sort between these, and comparing is much quicker than a pattern.
_ZEROS = (pa.scalar("00"), pa.scalar("0:"))
_OTHER = {".": ",", ",": "."}
EITHER = "either"  # in place of a decimal mark, for a number such as 1,234


@dataclass
class Column:
    """A column's type, and what its cells have shown so far.

    types: those that may still fit. Text is what fits none.
    given: the types in which `read` has given cells that were not empty.
    proofs: by decimal mark, a number that only goes with it. Under EITHER, one that fits both.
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
            values = self._parse(cells, block) if self.types else None
            if values is None:
                missing = pc.is_in(cells, pa.array(MISSING))
                self.changed = self.changed or first_where(written, missing)
                values = pc.if_else(missing, None, cells) if missing.true_count else cells
            if self.padded and values.type in (pa.string(), BOOL):
                self.changed = self.changed or first_where(written, pc.starts_with(written, " "))
        self.gaps |= bool(values.null_count)
        return values

    def _parse(self, cells: pa.Array, block: pa.RecordBatch) -> pa.Array | None:
        if (values := self._convert(cells)) is None:
            cells = pc.utf8_trim(cells, SPACES)
            marker = pc.is_in(pc.ascii_lower(cells), pa.array(MARKERS))
            missing = pc.or_(marker, pc.is_in(cells, pa.array(MISSING)))
            self.markers |= set(cells.filter(missing).unique().to_pylist()) - set(MISSING)
            cells = pc.if_else(missing, None, cells)
            if (values := self._convert(cells)) is None:
                self._become_text(cells, block)
                return None
            self.changed = self.changed or first_where(block[self.at], missing)
        if values.null_count == len(values):
            self.given.add(pa.null())
            return pa.nulls(len(values))
        self.given.add(values.type)
        self.types = self.types[self.types.index(values.type) :]
        if values.type in NUMERIC:
            self._see_numbers(cells, values, block["line"])
        return values

    def _convert(self, cells: pa.Array) -> pa.Array | None:
        """The cells in the first type that they fit."""
        grouped = self.mark == "," and _holds(cells, ".")
        types = [kind for kind in self.types if not grouped or kind != FLOAT]
        values = _fitted(cells, types, self.mark)
        if values is None and _all_match(cells, NUMBER[self.mark]):
            plain = pc.replace_substring_regex(cells, GROUPING[self.mark], "")
            return _fitted(pc.replace_substring(plain, "−", "-"), self.types, self.mark)
        return values

    def _become_text(self, cells: pa.Array, block: pa.RecordBatch) -> None:
        words = pc.invert(matches(cells, ANY_NUMBER))
        if words.true_count or FLOAT not in self.types:
            self.proofs = {}
            if self.given & {*NUMERIC} or words.false_count > words.true_count > 0:
                self.stray = first_where(block["line"], words)
        else:
            self._see_marks(cells, _OTHER[self.mark])
            self._see_marks(cells, self.mark)
        self.types = []

    def _see_marks(self, cells: pa.Array, mark: str) -> None:
        if mark not in self.proofs and _holds(cells, ".,"):
            first, other = cells[0].as_py() or "0", NUMBER[_OTHER[mark]]
            if not re.fullmatch(other, first):  # mostly so, and much quicker
                self.proofs[mark] = first
            elif proof := first_where(cells, pc.invert(matches(cells, other))):
                self.proofs[mark] = proof
            elif EITHER not in self.proofs and (
                marked := first_where(cells, matches(cells, ".*[.,].*"))
            ):
                self.proofs[EITHER] = marked

    def _see_numbers(self, cells: pa.Array, values: pa.Array, lines: pa.Array) -> None:
        self._see_marks(cells, self.mark)
        codes = pc.and_(pc.greater_equal(cells, _ZEROS[0]), pc.less(cells, _ZEROS[1]))
        if _holds(cells, "+"):
            codes = pc.or_(codes, pc.starts_with(cells, "+"))
        self.code = self.code or first_where(cells, codes)
        if values.type == FLOAT:
            self.infinite_line = self.infinite_line or first_where(lines, pc.is_inf(values))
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
        return len(parsed) > 1 and not (self.types[0] == FLOAT and parsed <= {*NUMERIC})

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
        pattern = _WRITTEN.get(DIGITS if odd else kind)
        if pattern and not _all_match(cells, pattern):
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


def first_where(cells: pa.Array, chosen: pa.Array) -> Any:
    return cells.filter(chosen)[0].as_py() if chosen.true_count else None
