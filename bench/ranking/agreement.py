"""How far each row's top features agree: between methods, between references, between runs."""

import json
from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations

from bench.registry.options import spell
from bench.storage.records import same_cases

from .leaderboard import Board

MOST_METHODS = 6  # in the table between methods


@dataclass(frozen=True)
class Agreement:
    """A table whose rows are methods.

    top: how many of a row's features are compared, at most.
    shares: by method and column, the mean share of those that both sides name.
    """

    task: str
    top: int
    columns: list[str]
    shares: dict[str, dict[str, float]]


def between_methods(board: Board) -> Agreement | None:
    """The leading methods against each other, with the control to show what chance gives."""
    explained = [name for name in board.methods if _top_size([board], [name])]
    leaders = explained[:MOST_METHODS]
    if len(leaders) < 2:
        return None
    shares = {}
    for method in [*leaders, *([board.control] if board.control else [])]:
        found = {other: board.source.agreement(method, other) for other in leaders}
        shares[method] = {k: v for k, v in found.items() if v is not None and k != method}
    return Agreement(board.task, _top_size([board], leaders), leaders, shares)


def between_references(boards: list[Board]) -> list[Agreement]:
    """A table for each set of tasks that differ only in `baseline`, with a column for each pair."""
    tables = []
    for family in families(boards):
        pairs = {
            f"{baseline_of(one)} and {baseline_of(other)}": (one.source, other.source)
            for one, other in combinations(family, 2)
            if baseline_of(one) != baseline_of(other) and _same_rows(one, other)
        }
        shares = {}
        for method in family[0].methods:
            found = {name: a.agreement(method, method, b) for name, (a, b) in pairs.items()}
            if known := {name: share for name, share in found.items() if share is not None}:
                shares[method] = known
        if shares:
            top = _top_size(family, list(shares))
            tables.append(Agreement(_family_name(family), top, list(pairs), shares))
    return tables


def families(boards: list[Board]) -> list[list[Board]]:
    """The sets of tasks that differ only in `baseline`."""
    found = defaultdict(list)
    for board in boards:
        info = board.source.info
        if "baseline" in info.options:
            others = {name: value for name, value in info.options.items() if name != "baseline"}
            found[info.name, json.dumps(others, sort_keys=True)].append(board)
    return list(found.values())


def _family_name(family: list[Board]) -> str:
    """The tasks' label without the baseline."""
    label, setting = family[0].task, f"baseline={baseline_of(family[0])}"
    return label.replace(f"{setting},", "").replace(f",{setting}", "").replace(f"[{setting}]", "")


def baseline_of(board: Board) -> str:
    return spell(board.source.info.options["baseline"])


def _same_rows(one: Board, other: Board) -> bool:
    """Merged runs may hold another model, or other rows, under the same name."""
    mine, theirs = one.source.prepared, other.source.prepared
    return all(same_cases(mine[seed].probe, theirs[seed].probe) for seed in mine.keys() & theirs)


def _top_size(boards: list[Board], methods: list[str]) -> int:
    cases = [rows for b in boards for name in methods for rows in b.source.tops(name).values()]
    return max((len(row) for rows in cases for row in rows), default=0)
