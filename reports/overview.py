"""The tables beside the leaderboards, as text: agreement, and the summary of several tasks."""

from dataclasses import dataclass, field

import pandas as pd

from bench.ranking.agreement import Agreement, between_methods, between_references
from bench.ranking.leaderboard import Board
from bench.ranking.phrases import listed, number, percent
from bench.ranking.summary import Standing, standings

PICK = "•"
_STANDING = ("rank 1 on", "picked", "mean rank")


@dataclass(frozen=True)
class Section:
    """A table of text, with the words around it.

    left: how many columns name its rows.
    split: the column that should begin a second table, where one would be too wide.
    """

    title: str
    about: str
    frame: pd.DataFrame
    left: int = 1
    conclusion: str = ""
    notes: list[str] = field(default_factory=list)
    split: int | None = None


def methods_agreement(board: Board) -> list[Section]:
    found = between_methods(board)
    if found is None:
        return []
    return [_agreement(found, "between methods", "both methods name")]


def references_agreement(boards: list[Board]) -> list[Section]:
    return [
        _agreement(found, "between references", "a method names under both baselines")
        for found in between_references(boards)
    ]


def _agreement(found: Agreement, between: str, who: str) -> Section:
    rows = [
        [method, *(percent(shares[c]) if c in shares else "–" for c in found.columns)]
        for method, shares in found.shares.items()
    ]
    top = "rows whose top feature" if found.top == 1 else f"a row's top {found.top} features that"
    title = f"{found.task}: agreement {between}"
    return Section(title, f"The share of {top} {who}", table(["method", *found.columns], rows))


def summary(boards: list[Board]) -> list[Section]:
    """Methods × tasks, with the longer of the two running down the page. Nothing for one task."""
    if len(boards) < 2:
        return []
    overall = standings(boards)
    title = f"Summary of {len(boards)} tasks"
    notes = [f"{PICK} The task's pick. – Not ranked there."]
    if undecided := [board.task for board in boards if not board.verdict.best]:
        notes.append(f"No verdict, so not counted: {listed(undecided)}.")
    if poor := [b.task for b in boards if b.verdict.best and not b.verdict.good]:
        notes.append(f"No method in this run is good on {listed(poor)}.")
    if len(overall) > len(boards):
        headings = ["method", *_STANDING, *(board.task for board in boards)]
        rows = [[*_standing(one), *(_rank(b, one.method) for b in boards)] for one in overall]
        about = "Each method's standing overall, and its rank on each task"
        return [Section(title, about, table(headings, rows), notes=notes)]
    methods = [one.method for one in overall]
    rows = [
        [board.task, board.decider.label if board.decider else "–"]
        + [_score_and_rank(board, method) for method in methods]
        for board in boards
    ]
    grid = table(["task", "ranked by", *methods], rows)
    standing = table(["method", *_STANDING], [_standing(one) for one in overall])
    return [
        Section(title, "Each method's score, and its rank in brackets", grid, 2, notes=notes),
        Section("Standing overall", "Over the tasks that rank the method", standing),
    ]


def table(headings: list[str], rows: list[list[str]]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=headings, dtype=object)


def _standing(one: Standing) -> list[str]:
    if not one.ranks:
        return [one.method, "–", "–", "–"]
    firsts = f"{one.firsts} of {len(one.ranks)}"
    return [one.method, firsts, str(len(one.picks)), f"{one.mean_rank:.1f}"]


def _rank(board: Board, method: str) -> str:
    mark = PICK if method == board.verdict.best else ""
    return f"{mark}{board.rank(method) or '–'}"


def _score_and_rank(board: Board, method: str) -> str:
    if board.decider is None or board.rank(method) is None:
        return "–"
    mark = PICK if method == board.verdict.best else ""
    return f"{mark}{number(board.decider.entries[method].mean)} ({board.rank(method)})"
