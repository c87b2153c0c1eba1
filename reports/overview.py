"""The tables beside the leaderboards, as text: agreement, and the summary of several tasks."""

from collections import Counter
from dataclasses import dataclass, field

import pandas as pd

from bench.ranking.agreement import (
    Agreement,
    baseline_of,
    between_methods,
    between_references,
    families,
)
from bench.ranking.leaderboard import Board
from bench.ranking.phrases import listed, number, percent
from bench.ranking.summary import Standing, standings
from bench.ranking.verdict import SAME_REASONS

PICK, LEADER = "•", "○"
_STANDING = ("rank 1 on", "picked", "mean rank")


@dataclass(frozen=True)
class Section:
    """A table of text, with the words around it.

    left: how many columns name its rows.
    split: the column that should begin a second table, where one would be too wide.
    command: what the conclusion leads up to.
    """

    title: str
    about: str
    frame: pd.DataFrame
    left: int = 1
    conclusion: str = ""
    notes: list[str] = field(default_factory=list)
    split: int | None = None
    command: str = ""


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


def summary(boards: list[Board]) -> Section | None:
    """Methods × tasks, with the longer of the two running down the page. Nothing for one task."""
    if len(boards) < 2:
        return None
    overall = standings(boards)
    title = f"Summary of {len(boards)} tasks"
    notes = [f"{PICK} The task's pick. – Not ranked there."]
    if undecided := [board.task for board in boards if not board.verdict.best]:
        notes.append(f"No verdict, so not counted: {listed(undecided)}.")
    if unsure := [b.task for b in boards if b.verdict.best and b.verdict.state == "open"]:
        notes.append(f"{LEADER} It leads, and that is not settled on {listed(unsure)}.")
    if poor := [b.task for b in boards if b.verdict.best and not b.verdict.good]:
        notes.append(f"No method in this run is good on {listed(poor)}, so {LEADER} only leads.")
    if len(overall) > len(boards):
        headings = ["method", *_STANDING, *(board.task for board in boards)]
        rows = [
            [one.method, *_standing(one), *(_rank(b, one.method) for b in boards)]
            for one in overall
        ]
        about = "Each method's standing overall, and its rank on each task"
        return Section(title, about, table(headings, rows), 1, headline(boards), notes)
    methods = [one.method for one in overall]
    rows = [
        [board.task, board.decider.label if board.decider else "–"]
        + [_score_and_rank(board, method) for method in methods]
        for board in boards
    ]
    totals = zip(_STANDING, *map(_standing, overall), strict=True)
    rows += [["overall", *total] for total in totals]
    about = "Each method's score, and its rank in brackets"
    return Section(title, about, table(["task", "by", *methods], rows), 2, headline(boards), notes)


def headline(boards: list[Board]) -> str:
    """Of several tasks: which method wins and, if they are baselines of one model, which to use."""
    if are_baselines(boards):
        return _of_baselines(boards)
    overall = standings(boards)
    most = max((len(one.picks) for one in overall), default=0)
    if not most:
        return f"No method wins: none of the {len(boards)} tasks has a verdict."
    winners = [one for one in overall if len(one.picks) == most]
    names, tasks = listed([one.method for one in winners]), f"{most} of the {len(boards)} tasks"
    if winners[1:]:
        return f"{names} come first equally often, each on {tasks}."
    firm = sum(board.verdict.is_firm for board in boards if board.task in winners[0].picks)
    if firm == most:
        return f"{names} wins on {tasks}."
    if firm:
        return (
            f"{names} wins on {firm} of the {len(boards)} tasks, and leads on {most - firm} more."
        )
    return f"{names} leads on {tasks}, but is not shown to win any."


def is_firm(boards: list[Board]) -> bool:
    """Whether the `headline` can be acted on."""
    if are_baselines(boards):
        return leading(boards).verdict.is_firm
    picks = Counter(board.verdict.best for board in boards if board.verdict.best).most_common(2)
    is_alone = len(picks) == 1 or (len(picks) == 2 and picks[0][1] > picks[1][1])
    return is_alone and all(b.verdict.is_firm for b in boards if b.verdict.best == picks[0][0])


def are_baselines(boards: list[Board]) -> bool:
    is_own = all(board.source.info.is_own_model for board in boards)
    return is_own and [len(family) for family in families(boards)] == [len(boards)]


def leading(boards: list[Board]) -> Board:
    """The baseline to use: the data's own rows, or else the first that makes sense.

    Scores cannot choose, as each baseline's are under that baseline.
    """

    def flaws(board: Board) -> tuple[bool, ...]:
        is_sample = baseline_of(board).startswith("sample")
        return board.verdict.best is None, board.source.senseless_share > 0, not is_sample

    return min(boards, key=flaws)


def _of_baselines(boards: list[Board]) -> str:
    first = leading(boards)
    best, baseline = first.verdict.best, baseline_of(first)
    if best is None:
        return "No verdict under any baseline."
    text = f"Use {best} with --baseline {baseline}."
    if not first.verdict.is_firm:
        text = f"{first.verdict.headline} That is with --baseline {baseline}."
    shares = {
        baseline_of(b): first.source.agreement(best, best, b.source)
        for b in boards
        if b is not first
    }
    changes = {name: 1 - share for name, share in shares.items() if share is not None}
    if not changes:
        return text
    much = "matters" if max(changes.values()) > 1 - SAME_REASONS else "matters little"
    each = listed([f"{name} changes {percent(share)}" for name, share in changes.items()])
    return f"{text} The baseline {much}: {each} of a row's top features."


def table(headings: list[str], rows: list[list[str]]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=headings, dtype=object)


def _standing(one: Standing) -> list[str]:
    if not one.ranks:
        return ["–", "–", "–"]
    return [f"{one.firsts} of {len(one.ranks)}", str(len(one.picks)), f"{one.mean_rank:.1f}"]


def _mark(board: Board, method: str) -> str:
    if method != board.verdict.best:
        return ""
    return PICK if board.verdict.is_firm else LEADER


def _rank(board: Board, method: str) -> str:
    mark = _mark(board, method)
    return f"{mark}{board.rank(method) or '–'}"


def _score_and_rank(board: Board, method: str) -> str:
    if board.decider is None or board.rank(method) is None:
        return "–"
    mark = _mark(board, method)
    return f"{mark}{number(board.decider.entries[method].mean)} ({board.rank(method)})"
