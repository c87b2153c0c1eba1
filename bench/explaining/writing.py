"""A CSV or Parquet file, written in parts, that has its name only once it is whole."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import pyarrow as pa
from pyarrow import csv, parquet

from bench.storage import files

if TYPE_CHECKING:
    import pandas as pd

GROUP_BYTES = 2**25  # of a group of rows in Parquet, which readers are slow with when small


@contextmanager
def new_table(
    path: Path, mixed: Collection[str] = ()
) -> Iterator[Callable[["pd.DataFrame"], None]]:
    """Yields `write(frame)`. The path is refused at once if it is taken or cannot be written.

    mixed: as in `files.guarded`.
    """
    with files.new_file(path) as file, ExitStack() as stack:
        table = _Table(file, stack, mixed, as_text=path.suffix.lower() == ".csv")
        yield table.add
        table.finish()


class _Table:
    """Takes its columns' types from the first frame that has lines. `stack` closes it."""

    def __init__(
        self, file: BinaryIO, stack: ExitStack, mixed: Collection[str], *, as_text: bool
    ) -> None:
        self.file, self.stack, self.mixed, self.as_text = file, stack, mixed, as_text
        self.header: pa.Table | None = None
        self.writer: Any = None
        self.waiting: list[pa.Table] = []
        self.bytes = 0

    def add(self, frame: "pd.DataFrame") -> None:
        frame = files.guarded(frame, self.mixed) if self.as_text else frame
        part = pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)
        part = part.replace_schema_metadata()
        if not part.num_rows:
            self.header = part
            return
        self.waiting.append(part)
        self.bytes += part.nbytes + 1000 * part.num_columns
        if self.as_text or self.bytes >= GROUP_BYTES:
            self.flush()

    def finish(self) -> None:
        if self.writer is None and not self.waiting and self.header is not None:
            self.waiting = [self.header]
        self.flush()

    def flush(self) -> None:
        if not self.waiting:
            return
        table = pa.concat_tables(self.waiting)
        self.waiting, self.bytes = [], 0
        if self.writer is None:
            self.writer = self.stack.enter_context(self._opened(table.schema))
        self.writer.write_table(table)

    def _opened(self, schema: pa.Schema) -> Any:
        if self.as_text:
            return csv.CSVWriter(self.file, schema)
        # Attributions seldom repeat, and the search for those that do is slow.
        repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
        return parquet.ParquetWriter(self.file, schema, use_dictionary=repeating)
