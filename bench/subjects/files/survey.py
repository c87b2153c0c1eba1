"""The first pass over a text file's rows, which shows each column all of its cells."""

from collections.abc import Iterator
from typing import IO

import pyarrow as pa

from .column_types import Column
from .footer import is_footer, may_be_footer

FOOT_ROWS = 10
STORED_BYTES = 2**30


class Survey:
    """It stores what it has parsed in a temporary file, which saves parsing most files twice.

    columns: by their position in the file.
    """

    def __init__(self, columns: dict[int, Column], store: IO[bytes]) -> None:
        self.columns, self._store = columns, store
        self._sizes: list[int] | None = []

    def read(self, blocks: Iterator[pa.Table]) -> list[str]:
        """See every row. Returns the lines at the end that are no rows."""
        last = None
        for block in blocks:
            if last is not None and len(block) < FOOT_ROWS:
                block = pa.concat_tables([last, block])
            elif last is not None:
                self._see(last)
            last = block
        if last is None:
            return []
        # As text, from the end upwards. A table's only row is never a footer.
        foot: list[list[str]] = []
        for at in range(len(last) - 1, 0, -1)[:FOOT_ROWS]:
            line = [column[at].as_py() or "" for column in last.columns]
            if not may_be_footer(line):
                break
            foot.append(line)
        self._see(last.slice(0, len(last) - len(foot)))
        while foot and not is_footer(foot[-1], self.columns):
            self._see(last.slice(len(last) - len(foot), 1))
            foot.pop()
        return [" ".join(filter(None, line)) for line in reversed(foot)]

    def stored(self, mark: str) -> Iterator[pa.Table] | None:
        """The blocks again, with columns named by position; None if the file must be read again.

        That is so for a very large one, and where numbers have turned out to be text.
        """
        texts = [column for column in self.columns.values() if column.kind(mark) == pa.string()]
        if self._sizes is None or any(column.parsed for column in texts):
            return None
        self._store.seek(0)
        return (pa.ipc.open_stream(self._store.read(size)).read_all() for size in self._sizes)

    def _see(self, block: pa.Table) -> None:
        if not len(block):
            return
        (cells,) = block.combine_chunks().to_batches()
        seen = pa.table({str(at): column.see(cells[at]) for at, column in self.columns.items()})
        if self._sizes is not None:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, seen.schema) as writer:
                writer.write_table(seen)
            self._sizes.append(sink.tell())
            if sum(self._sizes) > STORED_BYTES or not self._written(sink.getvalue()):
                self._store.truncate(0)
                self._sizes = None

    def _written(self, data: pa.Buffer) -> bool:
        try:
            return self._store.write(data) == len(data)
        except OSError:  # the disk is full
            return False
