"""Each method's standing over several tasks."""

import math
from dataclasses import dataclass
from statistics import fmean

import pandas as pd

from .leaderboard import Board


@dataclass(frozen=True)
class Standing:
    """One method over the tasks that have a verdict. Elsewhere, ranks say nothing.

    ranks: by task, where it is ranked.
    picks: the tasks on which it is the pick.
    """

    method: str
    ranks: dict[str, int]
    picks: tuple[str, ...]

    @property
    def firsts(self) -> int:
        """On how many tasks it has rank 1."""
        return sum(rank == 1 for rank in self.ranks.values())

    @property
    def mean_rank(self) -> float:
        return fmean(self.ranks.values()) if self.ranks else math.nan


def standings(boards: list[Board]) -> list[Standing]:
    """Best first: by first ranks, then mean rank. So a method gains nothing by skipping a task."""
    decided = [board for board in boards if board.verdict.best]
    found = [
        Standing(
            method,
            {board.task: rank for board in decided if (rank := board.rank(method))},
            tuple(board.task for board in decided if board.verdict.best == method),
        )
        for method in {name for board in boards for name in board.source.cells}
    ]

    def place(one: Standing) -> tuple[int, float, int, str]:
        return -one.firsts, one.mean_rank if one.ranks else math.inf, -len(one.picks), one.method

    return sorted(found, key=place)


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
