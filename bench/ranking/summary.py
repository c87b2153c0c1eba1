"""Each method's standing over several tasks."""

import math
from dataclasses import dataclass
from statistics import fmean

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
