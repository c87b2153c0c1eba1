"""The features of many rows: their importance, a beeswarm, and a feature's effect by its value."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .cells import Column
from .drawing import (
    GREY,
    HIGH,
    INTERVAL,
    LOW,
    LOWERS,
    RAISES,
    Chart,
    Dots,
    Label,
    Lane,
    Line,
    Mark,
    Panel,
    Picture,
    Ramp,
    padded,
    size_bar,
    upright,
    written,
)
from .scales import Scale
from .wording import number

MOST_DOTS = 1000  # rows; more would only hide each other
SHADES = 9
FEW_VALUES = 8  # a column with more distinct numbers is drawn along an axis
MOST_CATEGORIES = 12
LEAST_ROWS = 5  # for a level's mean to be named
_SHADES = np.linspace(LOW, HIGH, SHADES).round().astype(np.uint8)


@dataclass(frozen=True)
class Features:
    """A method's values for many rows.

    values, errors: (rows, features). cells: the same, where the rows are a table's.
    codes: the names of the features whose numbers stand for categories.
    """

    method: str
    names: list[str]
    values: np.ndarray
    errors: np.ndarray
    cells: np.ndarray | None
    codes: tuple[str, ...] = ()

    @cached_property
    def sizes(self) -> np.ndarray:
        """(features,): the mean size of each one's values, which is its importance."""
        return np.asarray(np.abs(self.values).mean(0, dtype=float))

    @cached_property
    def halves(self) -> np.ndarray:
        """Of the importances' intervals. A reference's error is in every row, so it stays whole."""
        of_rows = np.abs(self.values).std(0) / np.sqrt(max(1, len(self.values) - 1))
        return np.asarray(INTERVAL * np.hypot(of_rows, np.nan_to_num(self.errors).mean(0)))

    @cached_property
    def order(self) -> list[int]:
        """The most important first."""
        return list(np.argsort(-self.sizes, kind="stable").tolist())

    @cached_property
    def dotted(self) -> np.ndarray:
        """The rows that are drawn, in random order."""
        return np.random.default_rng(0).permutation(len(self.values))[:MOST_DOTS]

    @property
    def dots_key(self) -> str:
        total = len(self.values)
        return "A dot is a row" + (f", {MOST_DOTS:,} of {total:,}." if total > MOST_DOTS else ".")

    def column(self, at: int, rows: int | None = None) -> Column:
        """A feature's cells, in all the rows or the first so many."""
        cells = np.full(len(self.values), None) if self.cells is None else self.cells[:, at]
        return Column(self.names[at], cells[:rows], self.names[at] in self.codes)

    def extremes(self, at: int) -> list[tuple[str, float]]:
        """The levels of a feature with its lowest and highest mean value; none if it has one."""
        column = self.column(at)
        levels = column.levels(MOST_CATEGORIES if column.numbers is None else 5)
        return levels.extremes(self.values[:, at], LEAST_ROWS)


def importance(features: Features, top: int) -> Picture:
    sizes, halves, shown = features.sizes, features.halves, features.order[:top]
    largest = float(sizes.max())
    lanes = [Lane(features.names[at], "", size_bar(sizes[at], halves[at], largest)) for at in shown]
    if len(others := np.delete(sizes, shown)):
        total = Label(0.0, written(others.sum(), largest, "-"), "right")
        lanes.append(Lane(f"the other {len(others):,}, summed", "", [total]))
    across = Scale(0.0, 1.25 * float((sizes + halves).max() or 1.0))
    chart = Chart(across, f"mean size of the value by {features.method}", lanes)
    key = "Whiskers are 95% intervals, for other rows like these and for the method's errors."
    return Picture("", "", [Panel(chart)], key, aligned=True)


def beeswarm(features: Features, top: int) -> Picture:
    shown, rows, sizes = features.order[:top], features.dotted, features.sizes
    swarms = []
    for at in shown:
        column = features.column(at)
        ends = [name for name, _ in features.extremes(at)] if column.numbers is None else []
        note = " … ".join(name if len(name) <= 16 else f"{name[:15]}…" for name in ends)
        swarms.append((column.name, note and f"({note})", features.values[:, at], column.ranks))
    if len(shown) < len(sizes):
        total = features.values.sum(1) - features.values[:, shown].sum(1)
        name = f"the other {len(sizes) - len(shown):,}, summed"
        swarms.append((name, "", total, np.full(len(total), np.nan)))
    across = padded([np.r_[0, values[rows]] for _, _, values, _ in swarms], 0, 0.14)
    lanes = []
    for name, note, values, ranks in swarms:
        size = Label(across.high, written(np.abs(values).mean(), sizes.max(), "-"), "left")
        dots = _swarm(values[rows], _shades(ranks[rows]), across)
        lanes.append(Lane(name, note, [upright(0), dots, size]))
    key, ramp = f"{features.dots_key} On the right is the values' mean size.", None
    if any(np.isfinite(ranks).any() for *_, ranks in swarms):
        ramp = Ramp(np.insert(_SHADES, 3, 255, 1)[None], "a low number", "a high one")
    if any(note for _, note, *_ in swarms):
        key += " In brackets are the categories with the lowest and the highest values."
    grey = features.cells is not None and any(np.isnan(s[3]).any() for s in swarms[: len(shown)])
    swatches = [(GREY, "a category or a missing cell")] if grey else []
    chart = Chart(across, f"value by {features.method}", lanes, height=1.5)
    return Picture("", "", [Panel(chart, ramp=ramp)], key, swatches, aligned=True)


def _shades(ranks: np.ndarray) -> np.ndarray:
    shades = _SHADES[(np.nan_to_num(ranks) * (SHADES - 1)).round().astype(int)]
    return np.where(np.isnan(ranks)[:, None], GREY, shades)


def _signs(values: np.ndarray) -> np.ndarray:
    return np.array([LOWERS, GREY, RAISES])[np.sign(values).astype(int) + 1]


def _swarm(values: np.ndarray, colours: np.ndarray, across: Scale) -> Dots:
    """Dots that would meet stand above and below each other, so thickness shows density."""
    bins = ((values - across.low) / (across.high - across.low) * 100).astype(int)
    order = bins.argsort(kind="stable")
    turns = np.empty(len(values))
    turns[order] = np.arange(len(values)) - np.searchsorted(bins[order], bins[order])
    offsets = np.ceil(turns / 2) * (-1) ** turns
    return Dots(values, 0.5 + 0.38 * offsets / np.abs(offsets).max(initial=4), colours)


def effect(features: Features, at: int) -> Panel:
    """A feature's values against its cells."""
    column, label = features.column(at), f"value by {features.method}"
    if column.numbers is None or column.distinct <= FEW_VALUES:
        return Panel(_by_level(column, features.values[:, at], features.dotted, label), column.name)
    numbers, values = column.numbers, features.values[:, at]
    known, notes = ~np.isnan(numbers), []
    if not known.all():
        mean = number(values[~known].mean())
        notes.append(f"Missing in {(~known).sum():,} rows, where its value averages {mean}.")
    across, inside = _axis_of(numbers)
    if (far := (known & ~inside).sum()) > 0:
        notes.append(f"Rows that lie far off the axis: {far:,}.")
    rows = features.dotted[inside[features.dotted]]
    levels = Column("", numbers[inside]).levels(int(np.clip(inside.sum() // 20, 3, 25)))
    trend = Line(levels.means(numbers[inside]), levels.means(values[inside]), 1.6)
    zero = Line([np.min(numbers[inside]), np.max(numbers[inside])], [0, 0], 0.7, GREY)
    lane = Lane("", "", [zero, Dots(numbers[rows], values[rows], _signs(values[rows])), trend])
    up = padded(np.r_[0, values[rows], trend.y], 0, 0)
    name = column.name + (" (log scale)" if across.logarithmic else "")
    chart = Chart(across, name, [lane], 9, up, label)
    return Panel(chart, column.name, caption=" ".join(notes))


def _axis_of(numbers: np.ndarray) -> tuple[Scale, np.ndarray]:
    """A scale that a few outliers do not stretch, and which of the numbers lie on it."""
    finite = np.isfinite(numbers)
    low, high = np.quantile(numbers[finite], [0.005, 0.995], method="nearest")
    room = (high - low) / 2 or np.inf
    inside = finite & (numbers >= low - room) & (numbers <= high + room)
    least, middle, most = np.quantile(numbers[inside], [0, 0.5, 1]).tolist()
    is_skewed = middle < most / 8
    return Scale.around([least, most], spread=100 if is_skewed else np.inf), inside


def _by_level(column: Column, values: np.ndarray, rows: np.ndarray, label: str) -> Chart:
    levels = column.levels(MOST_CATEGORIES)
    means = levels.means(values)
    across, lanes = padded(np.r_[0, values[rows], means], 0, 0), []
    for level in np.argsort(-means) if column.numbers is None else range(len(means)):
        own = values[rows[levels.owners[rows] == level]]
        marks: list[Mark] = [upright(0), _swarm(own, _signs(own), across)]
        marks.append(upright(means[level], 0.1, 0.9, 1.6))
        lanes.append(Lane(levels.names[level], f"({levels.counts[level]:,})", marks))
    return Chart(across, label, lanes, height=1.3)


def effects_key(features: Features, panels: list[Panel]) -> str:
    has_levels = any(isinstance(one.body, Chart) and one.body.up is None for one in panels)
    brackets = ", and brackets count the rows" if has_levels else ""
    return f"{features.dots_key} Lines are means{brackets}."
