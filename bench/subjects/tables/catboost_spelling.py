"""How categories were spelt for CatBoost, which keeps only the hashes of their text.

It takes "2.0" for a category that it has never seen if it was fitted on "2", without a word. But a
spelling that it knows changes its answer, compared with one that it cannot know.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from bench.errors import UsageError

from ..rows import listing
from .cells import MISSING, BadCell, as_number, as_text, spells_missing
from .choosing import distinct, hashed
from .columns import Coded
from .model import TableModel
from .unseen import all_unseen, looks_categorical

_UNKNOWN = "no category is spelt like this"
_BLANKS = ("?", "")
# CatBoost rejects NaN in a category, so users fill it. These are the usual fillers.
_FILLERS = (*MISSING, "missing", "Missing", "MISSING", "unknown", "Unknown", "none", "-999", "-1")


@dataclass(frozen=True)
class Spelling:
    """One way to write a cell as text.

    number: the format of a whole number or a truth value. None leaves text as it is.
    indent: what comes before text, without its own outer spaces.
    blanks: texts that stand for a missing cell.
    """

    number: str | None = None
    indent: str | None = None
    blanks: tuple[str, ...] = ()

    def __call__(self, cell: Any) -> Any:
        if isinstance(cell, str) and cell.strip() in self.blanks:
            return np.nan
        if self.number is not None and not spells_missing(cell):
            try:
                number = as_number(cell)
            except BadCell:
                return as_text(cell)
            if float(number).is_integer():
                return self.number.format(int(number), truth=bool(number))
        # CatBoost itself takes True for 1.
        text = as_text(int(cell) if isinstance(cell, bool) else cell)
        return text if self.indent is None else self.indent + text.strip()


def _spellings(values: list[Any]) -> list[Spelling]:
    """Those that differ on `values`, with CatBoost's own first."""
    digits = max((len(Spelling()(value)) for value in values), default=1)
    numbers = ["{}", "{}.0", *(f"{{:0{width}}}" for width in (digits, digits + 1))]
    if all(str(value).lower() in ("true", "false") for value in values):
        numbers.append("{truth}")
    candidates = [Spelling(), Spelling(indent=""), Spelling(indent=" "), *map(Spelling, numbers)]
    different: dict[tuple[str, ...], Spelling] = {}
    for spelling in candidates:
        different.setdefault(tuple(map(spelling, values)), spelling)
    return list(different.values())


def respelt(model: TableModel, at: int, cells: pd.Series, rows: Tensor, weighty: bool) -> Coded:
    """Column `at`, in the spelling that the model knows best.

    rows: an encoded sample. weighty: as `Use.weighty`.
    """
    values = distinct(cells)
    shown = values[: len(rows)] or [_UNKNOWN]
    felt = _feeling(model, at, rows)
    spelling = max(_spellings(shown), key=lambda one: felt([[one(v) for v in shown]])[0])
    checkable = weighty and looks_categorical(cells) and len(values) == len(shown)
    if checkable and not felt([[spelling(value)] for value in shown]).any():
        raise all_unseen(model.converter.name(at), cells)
    known = felt([[spelling(text)] for text in _BLANKS])
    blanks = tuple(text for text, count in zip(_BLANKS, known, strict=True) if not count)
    # A filler that the data has too is a category of its own.
    taken = set(map(spelling, values))
    fillers = [text for text in (*_FILLERS, " ?") if text not in taken]
    counts = felt([[text] for text in fillers])
    if not counts.any():
        return hashed(spelling, "nan")
    has_gaps = cells.hasnans or any(str(value).strip() in blanks for value in values)
    known_fillers = [text for text, count in zip(fillers, counts, strict=True) if count]
    if has_gaps and len(known_fillers) > 1:
        raise UsageError(
            f"column {model.converter.name(at)!r} has missing cells, and CatBoost was fitted on "
            f"each of {listing(known_fillers)} there; fill the cells as in training"
        )
    return hashed(replace(spelling, blanks=blanks), fillers[counts.argmax()])


def _feeling(model: TableModel, at: int, rows: Tensor) -> Callable[[list[list[str]]], np.ndarray]:
    """For lists of texts: in how many rows each, put in column `at`, is not as an unknown text."""
    column = hashed(str, _UNKNOWN)
    columns = [column if place == at else old for place, old in enumerate(model.converter.columns)]
    trial = replace(model, converter=replace(model.converter, columns=columns))

    def felt(lists: list[list[str]]) -> np.ndarray:
        lists = [[_UNKNOWN], *lists]
        filled = rows.repeat(len(lists), 1)
        codes = [np.resize([column.encode(text) for text in texts], len(rows)) for texts in lists]
        filled[:, at] = filled.new_tensor(np.concatenate(codes))
        answers = trial(filled).reshape(len(lists), len(rows), -1)
        counts: np.ndarray = (answers[1:] != answers[0]).any(2).sum(1).numpy()
        return counts

    return felt
