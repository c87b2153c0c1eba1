"""A text file as blocks of cells, each still a string.

Arrow splits a block in which every line is one whole row. Python's slower reader takes the others:
short rows, line breaks within cells, and cells between spaces.
"""

import csv
import gzip
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bench.errors import UsageError

BLOCK_CHARACTERS = 2**21
COLUMN_CHARACTERS = 2000  # at least, since each column of a block has a fixed cost
SPACES = " \t\xa0"
Cells = list[str]


@dataclass(frozen=True)
class TextFile:
    """A file, perhaps gzipped, that can be read more than once."""

    path: Path
    encoding: str = "utf-8"

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        opener = gzip.open if self.path.suffix.lower() == ".gz" else open
        with opener(self.path, "rt", encoding=self.encoding, newline="") as file:
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield file


def records(
    lines: Iterable[str], separator: str, before: int = 0, raw: bool = False
) -> Iterator[tuple[int, Cells]]:
    """The cells of each row without outer spaces, and the number of the row's last line.

    before: how many lines of the file came before these.
    """
    taken: list[str] = []

    def feed() -> Iterator[str]:
        # The line that is added shows up a quote left open in the last one.
        for line in chain(lines, ["\n"]):
            taken.append(line)
            yield line.replace("\t", " ").rstrip(" \r\n") + "\n" if separator == " " else line

    try:
        for record in csv.reader(feed(), delimiter=separator, skipinitialspace=True):
            if len(taken) > 1:  # a stray quote must not swallow the rows below it
                list(csv.reader(taken, delimiter=separator, skipinitialspace=True, strict=True))
            before += len(taken)
            taken.clear()
            if separator == " " and record[:1] == ["#"]:  # a comment is not split into words
                record = [" ".join(record)]
            yield before, record if raw else [cell.strip(SPACES) for cell in record]
    except csv.Error:
        raise UsageError(
            f"line {before + 1:,} opens a quote that does not close, "
            f"or has a cell of over {csv.field_size_limit():,} characters"
        ) from None


def blocks(file: TextFile, separator: str, skip: int, width: int) -> Iterator[pa.Table]:
    """The rows below the first `skip` lines, in `width` columns of strings, null if empty."""
    schema = pa.schema([(str(at), pa.string()) for at in range(width)])
    with file.open() as text:
        before = len(list(islice(text, skip)))
        while lines := text.readlines(max(BLOCK_CHARACTERS, COLUMN_CHARACTERS * width)):
            end = before + len(lines)
            block = _split_whole_rows(lines, separator, schema)
            numbers = [at for at, line in enumerate(lines, before + 1) if line.strip("\r\n")]
            if block is None:
                rows, numbers = [], []
                for number, cells in records(chain(lines, text), separator, before, True):
                    if cells:
                        rows.append(_fitted(cells, width, separator, number))
                        numbers.append(number)
                    if number >= end:
                        end = number
                        break
                arrays = [pa.array(column, pa.string()) for column in zip(*rows, strict=True)]
                block = pa.table(arrays, schema=schema) if rows else schema.empty_table()
                block = _with_nulls(block)
            before = end
            yield block.append_column("line", pa.array(numbers, pa.int64()))


def _split_whole_rows(lines: list[str], separator: str, schema: pa.Schema) -> pa.Table | None:
    """The block, or None unless each line is a row of the full width."""
    if separator == " ":
        return None
    ending = "" if lines[-1].endswith(("\n", "\r")) else "\n"
    # One more row, which a quote that is left open would swallow.
    text = "".join([*lines, ending, '""', separator * (len(schema) - 1), "\n"])
    padded = any(space in text for space in SPACES if space != separator)
    if padded and ' "' in text:  # Arrow takes a quote after a space for part of the cell
        return None
    data = text.encode()
    try:
        block = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                column_names=schema.names, use_threads=False, block_size=len(data) + 1
            ),
            pyarrow.csv.ParseOptions(delimiter=separator),
            pyarrow.csv.ConvertOptions(
                column_types=schema, null_values=[""], strings_can_be_null=True, check_utf8=False
            ),
        )
    except pa.ArrowInvalid:
        return None
    if len(block) - 1 != len(lines) - sum(map(lines.count, ("\n", "\r\n", "\r"))):
        return None
    return block.slice(0, len(block) - 1)


def _with_nulls(block: pa.Table) -> pa.Table:
    columns = [pc.if_else(pc.equal(column, ""), None, column) for column in block.columns]
    return pa.table(columns, schema=block.schema)


def _fitted(cells: Cells, width: int, separator: str, line: int) -> Cells:
    """Exactly `width` cells. As in pandas, a short row lacks its last ones."""
    if len(cells) == width:
        return cells
    if separator == " " and len(cells) < width and not cells[0].startswith("# "):
        raise UsageError(
            f"line {line:,} has {len(cells)} of {width} cells, and spaces do not show which are "
            "missing; write NA for those"
        )
    if any(cells[width:]):
        raise UsageError(
            f"line {line:,} has more cells than the {width} of the table's first line; "
            f"put quotes around a cell that holds {separator!r}"
        )
    return cells[:width] + [""] * (width - len(cells))
