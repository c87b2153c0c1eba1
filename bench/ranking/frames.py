"""Leaderboards and their summary as DataFrames."""

import math
from string import ascii_lowercase
from typing import Any

import pandas as pd

from .leaderboard import Board
from .summary import standings

_FIRST = ("task", "method", "rank", "rows")
_LAST = ("from_best", "from_best_ci95", "bad_rows", "notes")


def wide(boards: list[Board]) -> pd.DataFrame:
    """task, method, rank, rows, then each metric's mean and `_ci95`, its interval's half-width.

    After those come `from_best`, `from_best_ci95`, `bad_rows` and `notes`.
    """
    rows = [_row(board, method) for board in boards for method in board.rows]
    scores = dict.fromkeys(name for row in rows for name in row if name not in _FIRST + _LAST)
    frame = pd.DataFrame(rows, columns=[*_FIRST, *scores, *_LAST])
    return frame.astype({"rank": "Int64", "rows": "Int64"})


def _row(board: Board, method: str) -> dict[str, Any]:
    row: dict[str, Any] = {"task": board.task, "method": method, "rank": board.rank(method)}
    row["rows"] = board.scored_rows(method)
    notes = list(board.gaps.get(method, ()))
    for column in board.columns:
        if (entry := column.entries.get(method)) is None:
            continue
        row[column.label], row[f"{column.label}_ci95"] = entry.mean, entry.half
        if entry.circular:
            notes.append(f"circular on {column.label}")
        if entry.partial:
            notes.append(f"{column.label} on only {entry.units} units")
        if entry.machine:
            notes.append(f"timed on {board.machines[ascii_lowercase.index(entry.machine)]}")
    row["from_best"], row["from_best_ci95"] = board.difference(method) or (math.nan, math.nan)
    row["bad_rows"] = board.bad_rows.get(method, math.nan)
    row["notes"] = "; ".join(dict.fromkeys(notes))
    return row


def summary_frame(boards: list[Board]) -> pd.DataFrame:
    """method, tasks (that rank it), firsts, picks, mean_rank, then its rank on each task."""
    tasks = [board.task for board in boards]
    rows = [
        [
            *(one.method, len(one.ranks), one.firsts, len(one.picks), one.mean_rank),
            *(one.ranks.get(task, math.nan) for task in tasks),
        ]
        for one in standings(boards)
    ]
    return pd.DataFrame(rows, columns=["method", "tasks", "firsts", "picks", "mean_rank", *tasks])
