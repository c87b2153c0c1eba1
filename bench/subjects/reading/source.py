"""Users' rows as a stream of chunks, so that data of any length needs little memory."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from bench.errors import UsageError, unknown
from bench.subjects.rows import (
    Names,
    as_tensor,
    is_pandas,
    listing,
    names_of,
    require_finite,
    spelt_as,
)

CHUNK_VALUES = 2**20
MAX_FEATURES = 1_000_000
_INDEX = re.compile(r"|Unnamed: 0(\.\d+)?|__index_level_\d+__")


@dataclass(frozen=True)
class Source:
    """chunks: finite, each of shape (some rows, ...). They can be read once.

    notes: what was left out or assumed; complete once the chunks have been read.
    """

    chunks: Iterator[Tensor]
    names: Names | None
    notes: list[str]


@dataclass(frozen=True)
class Drop:
    """Columns to leave out. Unless `optional`, each must be there."""

    names: Sequence[str] = ()
    optional: bool = False

    def apply(self, names: Names | None, width: int) -> tuple[list[int], Names | None, list[str]]:
        """The positions that are features, their names, and notes on the others.

        Columns without names go by their position, from 0.
        """
        known = names or tuple(map(str, range(width)))
        parts = [[name] if name in known else name.split(",") for name in self.names]
        asked = spelt_as([name for some in parts for name in some], known)
        if not self.optional and (missing := [name for name in asked if name not in known]):
            error = unknown("column", missing[0], known if width <= 1000 else ())
            short = len(str(error)) < 200 and width <= 1000
            raise error if short else UsageError(f"no column {missing[0]!r} in {listing(known)}")
        dropped = {at for at, name in enumerate(known) if name in asked}
        index = {at for at, name in enumerate(known) if _INDEX.fullmatch(name)} - dropped
        kept = [at for at in range(width) if at not in dropped and at not in index]
        if not kept:
            raise UsageError("no columns are left to explain")
        if twice := [name for name, n in Counter(known[at] for at in kept).items() if n > 1]:
            raise UsageError(f"more than one column is named {listing(twice)}; rename them")
        notes = [f"column {at + 1} is taken for a row index, not a feature" for at in sorted(index)]
        if dropped:
            notes.append(
                f"dropped the columns {listing([known[at] for at in sorted(dropped)], 20)}"
            )
        own = tuple(known[at] for at in kept)
        by_position = names is None or own == tuple(map(str, range(len(own))))
        return kept, None if by_position else own, notes


def from_object(data: Any, drop: Drop, what: str) -> Source:
    """An array (perhaps mapped from a file), a tensor, a DataFrame or a list of rows."""
    if not hasattr(data, "shape") or hasattr(data, "tocsr"):
        data = as_tensor(data, what)
    shape = tuple(data.shape)
    if len(shape) < 2 or 0 in shape:
        raise UsageError(f"{what} must have shape (rows, features, ...), not {shape}")
    if (features := math.prod(shape[1:])) > MAX_FEATURES:
        raise UsageError(f"a row has {features:,} features, and the limit is {MAX_FEATURES:,}")
    if len(shape) > 2 and drop.names and not drop.optional:
        raise UsageError(f"only a table has columns to drop, and {what} has shape {shape}")
    kept, names, notes = (drop if len(shape) == 2 else Drop()).apply(names_of(data), shape[1])
    columns = slice(None) if len(kept) == shape[1] else kept
    table, step = data.iloc if is_pandas(data) else data, max(1, CHUNK_VALUES // features)

    def chunks() -> Iterator[Tensor]:
        for start in range(0, shape[0], step):
            chunk = as_tensor(table[start : start + step, columns], what).cpu()
            require_finite(chunk, what, names, start)
            yield chunk

    return Source(chunks(), names, notes)
