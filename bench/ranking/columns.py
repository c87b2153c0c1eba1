"""One metric's column of a leaderboard: means, intervals, and who beats whom."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from . import stats

ByUnit = Mapping[Any, float]


@dataclass
class Entry:
    """A method's score. `half` is the half-width of its 95% interval, NaN with one unit.

    partial: it lacks some of the units that other methods have.
    circular: the method is the procedure that made this metric's reference.
    machine: a letter, where the times of one task come from several machines.
    """

    mean: float
    half: float
    units: int
    rank: int | None = None
    partial: bool = False
    circular: bool = False
    machine: str = ""


@dataclass
class Column:
    """beaten_by_best: the ranked methods that are significantly worse than the best.

    zeros: what attributions of all zeros score, where the metric is an error.
    above_control: those that are significantly better than the control. With none, it is `flagged`.
    """

    label: str
    better: str
    role: str
    summary: str
    shown: bool
    values: Mapping[str, ByUnit]
    zeros: float | None = None
    entries: dict[str, Entry] = field(default_factory=dict)
    beaten_by_best: set[str] = field(default_factory=set)
    above_control: set[str] = field(default_factory=set)
    flagged: bool = False

    @property
    def sign(self) -> int:
        return 1 if self.better == "higher" else -1

    @cached_property
    def largest(self) -> float:
        return max(abs(entry.mean) for entry in self.entries.values())

    @property
    def ranked(self) -> list[str]:
        """Best first."""
        names = [name for name, entry in self.entries.items() if entry.rank is not None]
        return sorted(names, key=lambda name: (-self.sign * self.entries[name].mean, name))

    def score(
        self, circular: Collection[str], unranked: Collection[str], control: str | None
    ) -> "Column":
        """Fill in the entries. A rank is 1 plus the number of significantly better methods."""
        rivals = {name: found for name, found in self.values.items() if name not in unranked}
        units = sorted({unit for found in rivals.values() for unit in found})
        for name, found in self.values.items():
            mean, half = stats.interval([found[unit] for unit in sorted(found)])
            partial = name in rivals and len(found) < len(units)
            self.entries[name] = Entry(mean, half, len(found), None, partial, name in circular)
        names = sorted(n for n in rivals if n not in circular and not self.entries[n].partial)
        if not names or self.role == "cost":
            return self
        scores = np.array([[self.values[name][unit] for name in names] for unit in units])
        beats = stats.beats(self.sign * scores)
        for name, better in zip(names, beats.sum(0).tolist(), strict=True):
            self.entries[name].rank = 1 + better
        self.beaten_by_best = set(compress(names, beats[names.index(self.ranked[0])]))
        if control in names and len(names) > 1:
            self.above_control = set(compress(names, beats[:, names.index(control)]))
            self.flagged = not self.above_control
        return self
