"""Keeping the user's data off report.html.

Records hold only scores, but their sentences may quote the data: a note on an unseen category, or
the message of whatever a model raised. So a sentence is shown only where it is known to be safe,
and a note that is added elsewhere later is private until it is marked as `Shareable`.
"""

import re
from dataclasses import replace
from typing import Any

from bench.ranking.leaderboard import Board, build
from bench.ranking.sources import TaskResults
from bench.registry.entries import METHODS, METRICS, TASKS
from bench.storage.records import CellRecord, Manifest, TaskRecord

WITHHELD = "(the message is in examples.html)"
# The core's own reasons, which it also gives for a plugin. One that is reworded is withheld.
_SAFE_SKIPS = (
    "needs gradients, which",
    "needs a torch module, which",
    "needs real numbers, and there are categories in",
    "needs real numbers, and some cells are missing",
    "applies only to methods that return contributions",
)
_EXCEPTION = re.compile(r"\b[A-Z]\w*(Error|Exception)\b")


def shareable(board: Board) -> Board:
    """The same board without any sentence that might quote the user's data."""
    source = board.source
    own = source.info.is_own_model
    if not own and is_built_in(TASKS, source.info.name):
        return board
    cells = {
        method: {seed: cell and _cell(cell, source, method, own) for seed, cell in by_seed.items()}
        for method, by_seed in source.cells.items()
    }
    prepared = {seed: _task(record, own) for seed, record in source.prepared.items()}
    safe = replace(source, cells=cells, prepared=prepared)
    return replace(board, source=safe) if cells == source.cells else build(safe)


def command(manifest: Manifest) -> str | None:
    """What repeats the run, unless rows were given in it as a list."""
    return None if manifest.listed_rows else manifest.command


def _task(record: TaskRecord, own: bool) -> TaskRecord:
    """A plugin's task has an author, who chose its notes for reports."""
    if own:
        notes = [note for note in record.notes if note in record.shareable]
    else:
        notes = [_up_to_exception(note) for note in record.notes]
    return record.model_copy(update={"notes": notes})


def _cell(cell: CellRecord, source: TaskResults, method: str, own: bool) -> CellRecord:
    def said(text: str, trusted: bool) -> str:
        if trusted or not text or text.startswith(_SAFE_SKIPS):
            return _up_to_exception(text)
        return WITHHELD

    trusted = not own or is_built_in(METHODS, source.methods[method].name)
    notes = [said(note, trusted) for note in cell.notes]
    if cell.status == "failed":
        reason, gaps = _kind_of_failure(cell.reason), dict.fromkeys(cell.gaps, WITHHELD)
    else:
        reason, gaps = said(cell.reason, trusted or cell.status == "timeout"), {}
        for metric, why in cell.gaps.items():
            gaps[metric] = said(why, not own or is_built_in(METRICS, source.metrics[metric].name))
    return cell.model_copy(update={"reason": reason, "gaps": gaps, "notes": notes})


def _kind_of_failure(reason: str) -> str:
    kind = _EXCEPTION.match(reason)
    return f"{kind[0]} {WITHHELD}" if kind else WITHHELD


def _up_to_exception(text: str) -> str:
    """Without the message of an exception that it passes on."""
    found = _EXCEPTION.search(text)
    return f"{text[: found.end()]} {WITHHELD}" if found else text


def is_built_in(registry: Any, name: str) -> bool:
    entry = registry.all().get(name)
    return entry is not None and bool(entry.builtin)
