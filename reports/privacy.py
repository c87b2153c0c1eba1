"""Keeping the user's data off report.html.

Records hold only scores, but their sentences may quote the data: a note on an unseen category, or
the message of whatever a model raised. So on a user's model, the page shows only:

- the task's notes that were marked as `Shareable`;
- what built-in methods and metrics say, up to the first colon, after which they may quote;
- for a plugin, the phrases of `_CORE_SKIPS`, and never its own text.
"""

import re
from dataclasses import replace
from typing import Any

from bench.ranking.leaderboard import Board, build
from bench.ranking.sources import TaskResults
from bench.registry.entries import METHODS, METRICS, TASKS, Registry
from bench.storage.records import CellRecord, Manifest, TaskRecord

WITHHELD = "(the message is in examples.html)"
# How the core's own reasons begin, which it also gives for a plugin. One reworded is withheld.
_CORE_SKIPS = (
    "needs gradients, which this model does not give",
    "needs a torch module, which this model is not",
    "needs real numbers, and there are categories",
    "needs real numbers, and some cells are missing or infinite",
    "applies only to methods that return contributions",
)
_EXCEPTION = re.compile(r"\b([A-Z]\w*)?(Error|Exception)\b")


def shareable(board: Board) -> Board:
    """The same board without any sentence that might quote the user's data."""
    source = board.source
    if not source.info.is_own_model and is_built_in(TASKS, source.info.name):
        return board
    cells = {
        method: {seed: cell and _cell(cell, source, method) for seed, cell in by_seed.items()}
        for method, by_seed in source.cells.items()
    }
    prepared = {seed: _task(record, source) for seed, record in source.prepared.items()}
    safe = replace(source, cells=cells, prepared=prepared)
    return replace(board, source=safe) if cells == source.cells else build(safe)


def command(manifest: Manifest) -> str | None:
    """What repeats the run, unless rows were given in it as a list."""
    return None if manifest.listed_rows else manifest.command


def _task(record: TaskRecord, source: TaskResults) -> TaskRecord:
    """A plugin's task has an author, who chose its notes for reports."""
    if source.info.is_own_model:
        notes = [note for note in record.notes if note in record.shareable]
    else:
        notes = [_up_to_exception(note) for note in record.notes]
    return record.model_copy(update={"notes": notes})


def _cell(cell: CellRecord, source: TaskResults, method: str) -> CellRecord:
    def safe(text: str, built_in: bool) -> str:
        if not text or not source.info.is_own_model:
            return _up_to_exception(text)
        if not built_in:
            return next((phrase for phrase in _CORE_SKIPS if text.startswith(phrase)), WITHHELD)
        start, colon, _ = text.partition(": ")
        return f"{start} {WITHHELD}" if colon else text

    built_in = is_built_in(METHODS, source.methods[method].name)
    notes = [safe(note, built_in) for note in cell.notes]
    if cell.status == "failed":
        reason, gaps = _kind_of_failure(cell.reason), dict.fromkeys(cell.gaps, WITHHELD)
    else:
        reason = safe(cell.reason, built_in or cell.status == "timeout")
        # A metric that runs the method again passes on the method's own reason.
        gaps = {
            metric: safe(why, built_in and is_built_in(METRICS, source.metrics[metric].name))
            for metric, why in cell.gaps.items()
        }
    return cell.model_copy(update={"reason": reason, "gaps": gaps, "notes": notes})


def _kind_of_failure(reason: str) -> str:
    kind = _EXCEPTION.match(reason)
    return f"{kind[0]} {WITHHELD}" if kind else WITHHELD


def _up_to_exception(text: str) -> str:
    """Without the message of an exception that it passes on."""
    found = _EXCEPTION.search(text)
    return f"{text[: found.end()]} {WITHHELD}" if found else text


def is_built_in(registry: Registry[Any], name: str) -> bool:
    entry = registry.all().get(name)
    return entry is not None and bool(entry.builtin)
