"""How numbers and missing cells are written, for one cell and for an Arrow array of them."""

import re

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

# Missing in any column, as in pandas.
MISSING = (*pyarrow.csv.ConvertOptions().null_values, "None", "<NA>")
# Missing among numbers, in any letter case, and text among text.
_SIGNS = ("?", "-", "--", "–", "—", ".", "na", "n/a", "n.a.", "nan", "null", "\\n")
_EXCEL_ERRORS = ("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
MARKERS = _SIGNS + _EXCEL_ERRORS
TRUTHS = ("true", "false")
_GROUPING = " '’\xa0\u202f"
OTHER_MARK = {".": ",", ",": "."}
NUMBER = {
    mark: rf"[+−-]?((\d+|[1-9]\d{{0,2}}([{other}{_GROUPING}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
    r"([eE][+-]?\d+)?|[+-]?(?i:inf|infinity)"
    for mark, other in OTHER_MARK.items()
}
ANY_NUMBER = "|".join(NUMBER.values())
_IS_NUMBER = re.compile(ANY_NUMBER, re.ASCII)


def is_missing(cell: str) -> bool:
    return cell in MISSING or cell.lower() in MARKERS


def is_number(cell: str) -> bool:
    """With either decimal mark."""
    return bool(_IS_NUMBER.fullmatch(cell))


def number(cell: str, mark: str) -> float | None:
    """One cell's value, if it is a number with this decimal mark."""
    if not re.fullmatch(NUMBER[mark], cell, re.ASCII):
        return None
    return float(
        re.sub(f"[{OTHER_MARK[mark]}{_GROUPING}]", "", cell).replace(",", ".").replace("−", "-")
    )


def are_missing(cells: pa.Array) -> pa.Array:
    marked = pc.is_in(pc.ascii_lower(cells), pa.array(MARKERS))
    return pc.or_(marked, pc.is_in(cells, pa.array(MISSING)))


def matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^({pattern})$")


def all_match(cells: pa.Array, pattern: str) -> bool:
    return not matches(cells[:16], pattern).false_count and not matches(cells, pattern).false_count


def may_hold(cells: pa.Array, characters: str) -> bool:
    """False only if no cell has any of these. Much quicker than a search of each cell."""
    data = cells.buffers()[2].to_pybytes()
    return any(character.encode() in data for character in characters)


def numbers(cells: pa.Array, mark: str) -> pa.Array | None:
    """The cells' values, or None if one is no number with this decimal mark.

    They are integers if all are written so, and stay text if these are too large for 64 bits.
    """
    if not may_hold(cells, OTHER_MARK[mark]):
        plain = cells if mark == "." else pc.replace_substring(cells, ",", ".")
        if (values := plain_numbers(plain)) is not None:
            return values
    if not all_match(cells, NUMBER[mark]):
        return None
    plain = pc.replace_substring_regex(cells, f"[{OTHER_MARK[mark]}{_GROUPING}]", "")
    return plain_numbers(pc.replace_substring(pc.replace_substring(plain, ",", "."), "−", "-"))


def plain_numbers(cells: pa.Array) -> pa.Array | None:
    """As `numbers`, for cells with decimal points, no thousands separators and no `nan`."""
    # Arrow would read 0x1F as an integer.
    if not may_hold(cells, ".xX") and (integers := _cast(cells, pa.int64())) is not None:
        return integers
    values = _cast(cells, pa.float64())
    if values is None or (may_hold(cells, "nN") and pc.any(pc.is_nan(values)).as_py()):
        return None
    if "." in (cells[0].as_py() or "") or not all_match(cells, r"[+-]?\d+"):
        return values
    digits = pc.utf8_ltrim(cells, "+")
    for kind in (pa.int64(), pa.uint64()):
        if (integers := _cast(digits, kind)) is not None:
            return integers
    return digits


def _cast(cells: pa.Array, kind: pa.DataType) -> pa.Array | None:
    try:
        cells[:16].cast(kind)  # Arrow is slow to fail on many cells
        return cells.cast(kind)
    except pa.ArrowInvalid:
        return None
