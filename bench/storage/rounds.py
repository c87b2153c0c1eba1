"""What a run in rounds keeps beside its records, and joining the records of its rounds."""

from collections.abc import Sequence
from itertools import chain
from typing import TypeVar

import numpy as np
from pydantic import BaseModel

from .records import CellRecord, Record, TaskRecord, Value

R = TypeVar("R", bound=Record)
Entry = tuple[str, str, int]  # a task, a method and a round
DEFAULT_SECONDS = 120
JUDGE = ""  # in place of a method: the scoring that all of them share
_PEAKS = ("peak_memory_mb",)  # the other costs add up over rounds


class Round(BaseModel, frozen=True):
    """The rows from `start` up to `stop`, in the sample's order.

    curve_rows: how many of them also get the metrics that cost passes for each method.
    shapley_budget: model rows for each row's Shapley values, if the round gets them.
    """

    start: int
    stop: int
    curve_rows: int = 0
    shapley_budget: int | None = None

    @property
    def rows(self) -> int:
        return self.stop - self.start


class Ledger(BaseModel):
    """rounds.json.

    begun: what the last step was to run, which a resumed run finishes before it decides anew.
    seconds, passes: spent so far.
    row_seconds: what one more row would take, by method and for the JUDGE.
    setup_seconds: what each further round would take beside its rows, by method.
    pass_seconds: what a pass of the model takes.
    """

    rounds: list[Round] = []
    begun: list[Entry] = []
    seconds: float = 0.0
    passes: int = 0
    row_seconds: dict[str, float] = {}
    setup_seconds: dict[str, float] = {}
    pass_seconds: float = 0.0


def joined(parts: Sequence[R]) -> R:
    """One record from those of a cell's or a task's rounds, which are in order."""
    first, *later = parts
    if not later:
        return first
    whole = first.model_copy()
    whole.rows = sum(part.rows for part in parts)
    whole.seconds = sum(part.seconds for part in parts)
    whole.values = _values(parts)
    whole.notes = list(dict.fromkeys(note for part in parts for note in part.notes))
    whole.zero_rows = {case: rows for part in parts for case, rows in part.zero_rows.items()}
    whole.chance_rows = {case: rows for part in parts for case, rows in part.chance_rows.items()}
    whole.importance = dict.fromkeys(
        first.importance, _mean([(p.rows, v) for p in parts for v in p.importance.values()])
    )
    if isinstance(whole, CellRecord):
        _join_cells(whole, [part for part in parts if isinstance(part, CellRecord)])
    if isinstance(whole, TaskRecord):
        _join_tasks(whole, [part for part in parts if isinstance(part, TaskRecord)])
    return whole


def _join_cells(whole: CellRecord, parts: list[CellRecord]) -> None:
    worst = next((part for part in parts if part.status != "ok"), whole)
    whole.status, whole.reason = worst.status, worst.reason
    whole.top = {case: rows for part in parts for case, rows in part.top.items()}
    whole.gaps = {metric: why for part in parts for metric, why in part.gaps.items()}
    whole.curves = {
        metric: _mean([(part.rows, part.curves[metric]) for part in parts if metric in part.curves])
        for metric in dict.fromkeys(chain.from_iterable(part.curves for part in parts))
    }


def _join_tasks(whole: TaskRecord, parts: list[TaskRecord]) -> None:
    """Rows that could not be prepared leave the earlier rounds standing."""
    whole.notes += [f"further rows failed: {part.reason}" for part in parts[1:] if part.failed]
    whole.zeros = [value for part in parts for value in part.zeros]
    whole.shareable = [note for part in parts for note in part.shareable]
    whole.cases = {name: case for part in parts for name, case in part.cases.items()}
    whole.procedures = {k: v for part in parts for k, v in part.procedures.items()}
    whole.yardsticks = {k: v for part in parts for k, v in part.yardsticks.items()}


def _values(parts: Sequence[Record]) -> list[Value]:
    """Only costs have the same unit in several rounds."""
    found: dict[tuple[str, str], float] = {}
    for unit, metric, value in chain.from_iterable(part.values for part in parts):
        before = found.get((unit, metric), 0.0)
        found[unit, metric] = max(before, value) if metric in _PEAKS else before + value
    return [(*key, value) for key, value in found.items()]


def _mean(weighted: list[tuple[int, list[float]]]) -> list[float]:
    """Of lists that are as long as the first: texts have features by place, in varying number."""
    alike = [(rows, values) for rows, values in weighted if len(values) == len(weighted[0][1])]
    if not alike:
        return []
    weights, lists = zip(*alike, strict=True)
    return list(np.average(lists, 0, weights).tolist())
