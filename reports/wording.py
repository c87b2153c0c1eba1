"""A leaderboard's numbers and notes as plain text, the same in every format."""

import math
from collections import defaultdict
from statistics import fmean
from string import ascii_lowercase

from bench.ranking.columns import Column, Entry
from bench.ranking.leaderboard import Board
from bench.ranking.verdict import listed
from bench.registry.entries import YARDSTICK

ARROWS = {"higher": "↑", "lower": "↓"}


def number(value: float) -> str:
    """About three significant digits, in at most eight characters."""
    size = abs(value)
    if size and (size < 1e-4 or size >= 1e6):
        return _scientific(value, 1)
    return f"{value:,.0f}" if size >= 100 else f"{value:.3g}"


def _scientific(value: float, places: int) -> str:
    mantissa, _, exponent = f"{value:.{places}e}".partition("e")
    return f"{mantissa}e{int(exponent)}" if value else "0"


def with_interval(mean: float, half: float, at_least: float = 0.0) -> str:
    """Both to the same place: two digits of the larger, or of `at_least`, or whole numbers."""
    if math.isnan(half):
        return number(mean)
    size = max(abs(mean), half, at_least)
    if size == 0:
        return "0±0"
    exponent = math.floor(math.log10(size))
    if not -2 <= exponent <= 3:
        return f"{_scientific(mean, 1)}±{_scientific(half, 0)}"
    places = max(0, 1 - exponent + (exponent == 0))
    return f"{round(mean, places) + 0:.{places}f}±{half:.{places}f}"


def score(column: Column, entry: Entry | None) -> str:
    if entry is None:
        return "–"
    marks = "*" * entry.circular + "†" * entry.partial + f" ({entry.machine})" * bool(entry.machine)
    if column.role == "cost":
        return number(entry.mean) + marks
    # Where higher is better, a score near 0 needs no more places than the good ones have.
    at_least = min(column.largest, 1.0) if column.better == "higher" else 0.0
    return with_interval(entry.mean, entry.half, at_least) + marks


def heading(column: Column) -> str:
    return f"{column.label}{'‡' * column.flagged} {ARROWS[column.better]}"


def rank(board: Board, method: str) -> str:
    return str(board.rank(method) or "–")


def basis(board: Board) -> str:
    """What the scores are means of."""
    info = board.source.info
    if not board.columns:
        return "No scores"
    if board.units < 2:
        return "One unit, so no intervals"
    return f"Means ± 95% intervals over {board.units} {info.units}"


def notes(board: Board, columns: list[Column]) -> list[str]:
    """What the marks in these columns mean, and what the task says of itself."""
    entries = [entry for column in columns for entry in column.entries.values()]
    records = board.source.prepared.values()
    lines = []
    if board.decider:
        lines.append(
            "↑ higher is better, ↓ lower is better. "
            f"Rank: 1 + the number of methods significantly better on {board.decider.label}."
        )
        if board.decider.label not in board.source.metrics:
            lines.append(f"{board.decider.label}: {board.decider.summary}")
    if any(entry.circular for entry in entries):
        lines.append("* The reference's own procedure, so not ranked on this metric.")
    if any(entry.partial for entry in entries):
        lines.append("† On only some of the units, so not ranked on this metric.")
    if any(column.flagged for column in columns):
        lines.append(f"‡ Separates no method from {board.control}, so kept out of the verdict.")
    if len(board.machines) > 1:
        named = "; ".join(
            f"({a}) {m}" for a, m in zip(ascii_lowercase, board.machines, strict=False)
        )
        lines.append(f"Times come from different machines and are not compared: {named}.")
    if any(board.source.methods[name].options.get("stock") for name in board.source.cells):
        lines.append("stock=true is the library as shipped; without it, the call is tuned.")
    labels = {column.label for column in columns}
    yardsticks: dict[str, dict[str, None]] = defaultdict(dict)
    for record in records:
        for metric, what in record.yardsticks.items():
            if metric in labels:
                yardsticks[what][metric] = None
    lines += [f"{YARDSTICK} on {listed(list(on))}: {what}" for what, on in yardsticks.items()]
    lines += list({note: None for record in records for note in record.notes})
    return lines + ([f"Facts: {'; '.join(facts)}"] if (facts := _facts(board)) else [])


def _facts(board: Board) -> list[str]:
    """Each fact's mean over the units, and its range."""
    found: dict[str, list[float]] = defaultdict(list)
    for record in board.source.prepared.values():
        for _, name, value in record.facts:
            found[name].append(value)
    return [
        f"{name} {number(fmean(values))}"
        + (f" ({number(min(values))} to {number(max(values))})" if len(set(values)) > 1 else "")
        for name, values in found.items()
    ]


def gaps(board: Board) -> list[str]:
    """Skips, failures and methods' own notes, each once with the methods that it concerns."""
    methods: dict[str, list[str]] = defaultdict(list)
    for method in board.rows:
        for line in board.gaps.get(method, ()):
            methods[line].append(method)
    return [
        f"{'Every method' if 1 < len(names) == len(board.gaps) else listed(names, 12)}: {line}"
        for line, names in methods.items()
    ]
