"""A leaderboard's numbers and notes as plain text, the same in every format."""

from collections import defaultdict
from collections.abc import Container, Iterator
from statistics import fmean
from string import ascii_lowercase

from bench.ranking.columns import Column, Estimate
from bench.ranking.leaderboard import Board
from bench.ranking.phrases import change, percent
from bench.ranking.phrases import listed as listed
from bench.ranking.phrases import number as number
from bench.ranking.phrases import with_interval as with_interval
from bench.registry.entries import YARDSTICK

ARROWS = {"higher": "↑", "lower": "↓"}
ARROWS_KEY = "↑ higher is better, ↓ lower is better."


def score(column: Column, entry: Estimate | None) -> str:
    if entry is None:
        return "–"
    marks = _marks(entry)
    if column.role == "cost":
        return number(entry.mean) + marks
    # Where higher is better, a score near 0 needs no more places than the good ones have.
    at_least = min(column.largest, 1.0) if column.better == "higher" else 0.0
    return with_interval(entry.mean, entry.half, at_least) + marks


def _marks(entry: Estimate) -> str:
    """What follows a score. `marks` explains each mark."""
    marks = ""
    if entry.circular:
        marks += "*"
    if entry.partial:
        marks += "†"
    if entry.machine:
        marks += f" ({entry.machine})"
    return marks


def heading(column: Column) -> str:
    flag = "‡" if column.flagged else ""
    return f"{column.label}{flag} {ARROWS[column.better]}"


def rank(board: Board, method: str) -> str:
    """A method in doubt could be first, whatever the ranks of the steadier ones above it."""
    found = board.rank(method)
    return f"1–{found}" if method in board.verdict.in_doubt and found != 1 else str(found or "–")


def from_best(board: Board, method: str) -> str:
    """The method's difference from the best, with its paired interval."""
    difference = board.difference(method)
    if difference is None or board.decider is None:
        return "–"
    if method == board.decider.ranked[0]:
        return "best"
    if board.decider.is_faithfulness and difference[1] > 1:  # wider than the scale
        return "unknown"
    return signed(*difference) if any(difference) else "equal"


def signed(mean: float, half: float) -> str:
    """A change with its interval, as in "+0.012±0.004"."""
    return ("+" if mean > 0 else "") + change(mean, half)


def bad_rows(board: Board, method: str) -> str:
    return percent(board.bad_rows[method]) if method in board.bad_rows else "–"


def role(board: Board) -> str:
    """What to call the verdict's method."""
    return "pick" if board.verdict.is_firm else "leads"


def rows(board: Board, method: str) -> str:
    count = board.scored_rows(method)
    return f"{count:,}" if count else "–"


def basis(board: Board) -> str:
    """What the scores are means of."""
    info = board.source.info
    if not board.columns:
        return "No scores"
    if board.units < 2:
        return "One unit, so no intervals"
    fewer = "up to " if board.source.in_rounds else ""
    return f"Means ± 95% intervals over {fewer}{board.units:,} {info.units}"


def status(board: Board, method: str) -> str:
    """Why a method has no score at all, such as "skipped". Empty if it ran on any seed."""
    cells = board.source.cells.get(method, {}).values()
    statuses = {cell.status if cell else board.source.missing for cell in cells}
    return "" if "ok" in statuses else ", ".join(sorted(statuses))


def notes(board: Board, columns: list[Column]) -> list[str]:
    """How to read a table of these columns, and what the task says of itself."""
    records = board.source.prepared.values()
    return [
        *_legend(board),
        *_on_few_rows(board, columns),
        *marks(board, columns),
        *_yardsticks(board, columns),
        *dict.fromkeys(note for record in records for note in record.notes),
        *([f"Facts: {'; '.join(facts)}"] if (facts := _facts(board)) else []),
    ]


def _legend(board: Board) -> Iterator[str]:
    if decider := board.decider:
        yield (
            f"{ARROWS_KEY} Rank: 1 + the number of methods significantly better on "
            f"{decider.label}, and never better than the rank above. From best: the difference on "
            "the same units. It is significant if its interval leaves out 0, or if the method "
            "loses on many units and wins on none."
        )
        if decider.tied:
            yield "Methods that are shown to be equally good share rank 1."
        if decider.is_faithfulness and decider.top is None:
            yield f"{decider.label}: {decider.summary}"
    if board.bad_rows:
        cells = [cell for name in board.source.cells for cell in board.source.finished(name)]
        chance = ", or no better than chance" if any(cell.chance_rows for cell in cells) else ""
        yield f"Bad rows: the share whose attributions are all zeros{chance}."


def _on_few_rows(board: Board, columns: list[Column]) -> list[str]:
    """On a user's model, the costly metrics that decide nothing score only some of the rows."""
    by_count: dict[int, list[str]] = defaultdict(list)
    for column in columns if board.source.info.rows else ():
        units = max(entry.units for entry in column.entries.values())
        if column.role != "cost" and units < board.units:
            by_count[units].append(column.label)
    return [f"On {count} of the rows: {listed(names)}." for count, names in by_count.items()]


def marks(board: Board, columns: list[Column]) -> Iterator[str]:
    """What the marks in these columns mean, and any scale of an earlier release."""
    entries = [entry for column in columns for entry in column.entries.values()]
    if board.decider and board.decider.top:
        yield f"{board.decider.label}: {board.decider.summary}"
    if any(rank(board, name).startswith("1–") for name in board.rows):
        yield "A rank such as 1–3: it is not shown to be worse than the leader."
    if any(entry.circular for entry in entries):
        yield "* The reference's own procedure, so not ranked on this metric."
    if any(entry.partial for entry in entries):
        yield "† On only some of the units, so not ranked on this metric."
    if any(column.flagged for column in columns):
        yield f"‡ Separates no method from {board.control}."
    if len(board.machines) > 1:
        lettered = zip(ascii_lowercase, board.machines, strict=False)
        named = "; ".join(f"({letter}) {machine}" for letter, machine in lettered)
        yield f"Times come from different machines and are not compared: {named}."
    if any(board.source.methods[name].options.get("stock") for name in board.source.cells):
        yield "stock=true is the library as shipped; without it, the call is tuned."


def _yardsticks(board: Board, columns: list[Column]) -> list[str]:
    labels = {column.label for column in columns}
    scaled = board.decider if board.decider and board.decider.top == YARDSTICK else None
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for record in board.source.prepared.values():
        for metric, what in record.yardsticks.items():
            if scaled and board.source.metrics[metric].role == "decides":
                found[what][scaled.label] = None
            if metric in labels:
                found[what][metric] = None
    return [f"{YARDSTICK} on {listed(list(on))}: {what}" for what, on in found.items()]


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


def gaps(board: Board, among: Container[str] | None = None) -> list[str]:
    """Skips, failures and methods' own notes, each once with the methods that it concerns."""
    methods: dict[str, list[str]] = defaultdict(list)
    for method in (name for name in board.rows if among is None or name in among):
        for line in board.gaps.get(method, ()):
            methods[line].append(method)
    return [
        f"{'Every method' if 1 < len(names) == len(board.gaps) else listed(names, 12)}: {line}"
        for line, names in methods.items()
    ]
