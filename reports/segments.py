"""How a model treats groups of rows: where a feature's values differ from the other rows'."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np

from .cells import Column, Levels
from .drawing import (
    INTERVAL,
    SIGNS,
    WHISKERS,
    Bar,
    Chart,
    Label,
    Lane,
    Panel,
    Picture,
    by_sign,
    size_bar,
    upright,
    whisker,
    written,
)
from .features import Features
from .scales import Scale
from .wording import number

MOST_GROUPS, RANGES = 8, 4  # of categories, and of numbers with more values than that
LEAST_ROWS = 20  # in a group, and outside it, for a difference to be named
MATTERS = 0.1  # of the largest importance
TOP = 10  # features

Kind = Literal["mean", "size", "direction"]


@dataclass(frozen=True)
class Difference:
    """A feature's mean value, mean size or trend, in a group and in the other rows."""

    group: str
    feature: int
    kind: Kind
    inside: float
    outside: float

    @property
    def size(self) -> float:
        return abs(self.inside - self.outside)


@dataclass(frozen=True)
class Segments:
    """The groups of rows by one column.

    own: the column's place among the features, if it is one. differences: the largest first.
    ends: the groups with the lowest and the highest mean output, if two are large enough to name.
    """

    name: str
    own: int | None
    differences: list[Difference]
    ends: list[tuple[str, float]]
    means: Picture
    sizes: Picture


def compare(features: Features, column: Column, outputs: np.ndarray) -> Segments:
    is_ranged = column.numbers is not None and column.distinct > MOST_GROUPS
    groups = column.levels(RANGES if is_ranged else MOST_GROUPS)
    own = features.names.index(column.name) if column.name in features.names else None
    found = sorted(_differences(features, groups, own), key=lambda one: -one.size)
    wanted = [*(one.feature for one in found[:TOP]), *features.order[:TOP]]
    shown = sorted(list(dict.fromkeys(wanted))[:TOP], key=features.order.index)
    names, values = [features.names[at] for at in shown], features.values[:, shown]
    means, sizes = _means(names, values, groups, outputs), _sizes(names, values, groups)
    ends = groups.extremes(outputs, LEAST_ROWS)
    return Segments(column.name, own, found[:TOP], ends, means, sizes)


def _mean(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean, and its standard error."""
    return rows.mean(0), rows.std(0) / np.sqrt(max(1, len(rows) - 1))


def _differences(features: Features, groups: Levels, own: int | None) -> list[Difference]:
    """Those that matter and that chance would give on 1% of pages. Each feature's largest.

    One group that stands out makes every other differ from the rest too, which is no news.
    """
    least = MATTERS * features.sizes.max()
    places = [at for at in features.order if at != own and np.ptp(features.values[:, at]) > least]
    if not places:
        return []
    values = features.values[:, places]
    ranks = np.stack([np.nan_to_num(features.column(at).ranks, nan=0.5) for at in places], 1)
    sure = NormalDist().inv_cdf(1 - 0.005 / (3 * len(places) * len(groups.names)))

    def trends(rows: np.ndarray) -> np.ndarray:
        """Their mean is half of what the value rises by from the lowest cell to the highest."""
        return np.asarray(
            6 * (ranks[rows] - ranks[rows].mean(0)) * (values[rows] - values[rows].mean(0))
        )

    largest: dict[int, Difference] = {}
    for level, group in enumerate(groups.names):
        inside = groups.owners == level
        if min(inside.sum(), (~inside).sum()) < LEAST_ROWS:
            continue
        measures: dict[Kind, list[np.ndarray]] = {
            "size": [np.abs(values[inside]), np.abs(values[~inside])],
            "mean": [values[inside], values[~inside]],
            "direction": [trends(inside), trends(~inside)],
        }
        for kind, parts in measures.items():
            (here, error), (there, other) = map(_mean, parts)
            # A small group that misses a long tail has too small an error of its own.
            pooled = np.concatenate(parts).std(0) * np.sqrt(sum(1 / len(part) for part in parts))
            doubt = np.maximum(pooled, np.hypot(error, other))
            clear = abs(here - there) > np.maximum(least, sure * doubt)
            if kind == "direction":  # a trend that is only steeper is a difference in size
                clear &= (
                    (here * there < 0) & (abs(here) > sure * error) & (abs(there) > sure * other)
                )
                clear &= np.minimum(abs(here), abs(there)) > least / 2
            for at in np.flatnonzero(clear).tolist():
                one = Difference(group, places[at], kind, here[at], there[at])
                largest[at] = max(one, largest.get(at, one), key=lambda each: each.size)
    return list(largest.values())


def _by_group(values: np.ndarray, groups: Levels) -> tuple[np.ndarray, np.ndarray]:
    """Each (groups, features): the means, and half of their intervals."""
    found = np.array([_mean(values[groups.owners == level]) for level in range(len(groups.names))])
    return found[:, 0], INTERVAL * found[:, 1]


def _means(names: list[str], values: np.ndarray, groups: Levels, outputs: np.ndarray) -> Picture:
    """On a scale as wide as the importances, so that small differences look small."""
    means, halves = _by_group(values, groups)
    largest = float(max((abs(means) + halves).max(), np.abs(values).mean(0).max()))
    reach = largest or 1.0
    # The numbers have a column of their own, or on a phone a whisker would push them into the next.
    across, panels = Scale(-reach, reach * (2 if len(groups.names) < 3 else 3.4)), []

    def lane(name: str, mean: float, half: float) -> Lane:
        label = Label(reach, written(mean, largest), "right")
        bar = Bar(0.0, mean, by_sign(mean))
        return Lane(name, "", [upright(0), bar, *whisker(mean, half), label])

    for level, (group, output) in enumerate(zip(groups.names, groups.means(outputs), strict=True)):
        chart = Chart(across, "", list(map(lane, names, means[level], halves[level])))
        panels.append(Panel(chart, group, caption=f"output {number(output)}"))
    return Picture("", "", panels, WHISKERS, SIGNS, aligned=True)


def _sizes(names: list[str], values: np.ndarray, groups: Levels) -> Picture:
    sizes, halves = _by_group(np.abs(values), groups)
    largest = float((sizes + halves).max()) or 1.0
    across, panels = Scale(0.0, largest * (1.4 if len(groups.names) < 3 else 2.2)), []
    for level, (group, count) in enumerate(zip(groups.names, groups.counts, strict=True)):
        lanes = [
            Lane(name, "", size_bar(size, half, largest))
            for name, size, half in zip(names, sizes[level], halves[level], strict=True)
        ]
        rows = "1 row" if count == 1 else f"{count:,} rows"
        panels.append(Panel(Chart(across, "", lanes), group, caption=rows))
    return Picture("", "", panels, WHISKERS, aligned=True)
