"""A figure's records as series and grids, and how each series looks, whatever draws them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from bench.core.figures import Figure

Records = list[dict[str, Any]]

# Each on white paper, and on a dark screen.
COLOURS = (
    ("#0072b2", "#5ab0f0"),
    ("#d55e00", "#ff8f4d"),
    ("#009e73", "#3fd0a4"),
    ("#c0609a", "#eb9cc8"),
    ("#b98000", "#f0c040"),
    ("#6a3d9a", "#b692e6"),
    ("#8c564b", "#cf9a8c"),
    ("#7f7f00", "#c4c95a"),
    ("#222222", "#e6e6e6"),
    ("#1f8fc6", "#a5dcff"),
)
MARKERS = ("o", "s", "^", "D", "v")
DASHES = ("none", "7 3", "2 3", "9 3 2 3")  # so that a line shows through those that cover it


@dataclass(frozen=True)
class Style:
    """How a series looks. `colour` is a place in COLOURS."""

    colour: int
    marker: str
    dashes: str


@dataclass(frozen=True)
class Point:
    x: Any
    y: float
    low: float
    high: float


def styles(names: Iterable[str], order: Sequence[str] = ()) -> dict[str, Style]:
    """By series. Where all are in `order`, each looks the same in every figure."""
    names = list(dict.fromkeys(names))
    among = order if set(names) <= set(order) else names
    return {name: _style(among.index(name)) for name in names}


def _style(place: int) -> Style:
    turn, colour = divmod(place, len(COLOURS))
    return Style(colour, MARKERS[(place + turn) % len(MARKERS)], DASHES[place % len(DASHES)])


def by(records: Records, key: str) -> dict[str, Records]:
    groups: dict[str, Records] = defaultdict(list)
    for record in records:
        groups[str(record.get(key, ""))].append(record)
    return groups


def points(records: Records) -> list[Point]:
    """One for each distinct x, with the means of its records."""
    at: dict[Any, Records] = defaultdict(list)
    for record in records:
        if record["y"] is not None:
            at[record["x"]].append(record)

    def mean(same: Records, key: str) -> float:
        return fmean([r["y"] if r.get(key) is None else r[key] for r in same])

    return [Point(x, *(mean(same, key) for key in ("y", "low", "high"))) for x, same in at.items()]


def categories(figure: Figure, records: Records) -> list[Any] | None:
    """The values of x in order, where they are names and not places on a scale."""
    every_x = list(dict.fromkeys(record["x"] for record in records))
    named = figure.kind == "bars" or any(type(x) not in (int, float) for x in every_x)
    return every_x if named else None


def grid(figure: Figure) -> tuple[list[str], list[str], dict[tuple[str, str], float]]:
    """A heat map's rows, its columns, and the mean value where they meet."""
    values = {}
    for row, records in by(figure.records, "row").items():
        for column, same in by(records, "column").items():
            if known := [record["value"] for record in same if record["value"] is not None]:
                values[row, column] = fmean(known)
    return list(by(figure.records, "row")), list(by(figure.records, "column")), values
