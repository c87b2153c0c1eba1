"""One metric's column of a leaderboard: means, intervals, and who beats whom."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, compress
from typing import Any

import numpy as np

from bench.registry.entries import YARDSTICK

from . import stats

ByUnit = Mapping[Any, float]
TieBreak = Callable[[str], tuple[float, ...]]
"""A method -> what places it among methods of equal score, the lowest first."""


@dataclass
class Estimate:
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
    """One metric's scores, by method. `rank` fills in the fields from `ranked` on.

    zeros: what attributions of all zeros score, where the metric is an error.
    rounding: a difference up to this size is none.
    top: on `faithfulness`, what scores 1: the yardstick or, in old runs, the best method.
    ranked: the methods that have a rank, best first.
    beaten_by_best: those that are significantly worse than the best.
    above_control: those that are significantly better than the control. With none, it is `flagged`.
    undecided: how many pairs of methods the tests do not separate.
    """

    label: str
    better: str
    role: str
    summary: str
    shown: bool
    values: Mapping[str, ByUnit]
    zeros: float | None = None
    rounding: float = 0.0
    top: str | None = None
    entries: dict[str, Estimate] = field(init=False, default_factory=dict)
    ranked: list[str] = field(init=False, default_factory=list)
    beaten_by_best: set[str] = field(init=False, default_factory=set)
    above_control: set[str] = field(init=False, default_factory=set)
    flagged: bool = field(init=False, default=False)
    undecided: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        rivals = [found for name, found in self.values.items() if name != YARDSTICK]
        units = len({unit for found in rivals for unit in found})
        for name, found in self.values.items():
            mean, half = stats.interval([found[unit] for unit in sorted(found)])
            partial = name != YARDSTICK and len(found) < units
            self.entries[name] = Estimate(mean, half, len(found), partial=partial)

    @property
    def sign(self) -> int:
        return 1 if self.better == "higher" else -1

    @cached_property
    def largest(self) -> float:
        return max(abs(entry.mean) for entry in self.entries.values())

    def scores(self, names: list[str]) -> np.ndarray:
        """(units, methods), on the first method's units."""
        units = sorted(self.values[names[0]])
        return np.array([[self.values[name][unit] for name in names] for unit in units])

    def equal(self, one: str, other: str) -> bool:
        """Whether two methods' means differ by no more than rounding."""
        a, b = self.entries[one].mean, self.entries[other].mean
        return abs(a - b) <= self.rounding + stats.RELATIVE_NOISE * min(abs(a), abs(b))

    def rank(self, control: str | None, tiebreak: TieBreak = lambda _: ()) -> "Column":
        """A rank is 1 plus the number of significantly better methods, or the rank above if worse.

        Without that second part, a noisy method would outrank the steady ones above it.
        """
        names = [
            name
            for name, entry in self.entries.items()
            if name != YARDSTICK and not entry.circular and not entry.partial
        ]
        if not names or self.role == "cost":
            return self
        self.ranked = names = self._in_order(names, tiebreak)
        beats = stats.beats(self.sign * self.scores(names), self.rounding)
        for name, better in zip(names, accumulate(beats.sum(0).tolist(), max), strict=True):
            self.entries[name].rank = 1 + better
        self.beaten_by_best = set(compress(names, beats[0]))
        self.undecided = len(names) * (len(names) - 1) // 2 - int(beats.sum())
        if control in names and len(names) > 1:
            self.above_control = set(compress(names, beats[:, names.index(control)]))
            self.flagged = not self.above_control
        return self

    def _in_order(self, names: list[str], tiebreak: TieBreak) -> list[str]:
        groups: list[list[str]] = []
        for name in sorted(names, key=lambda name: -self.sign * self.entries[name].mean):
            if groups and self.equal(groups[-1][0], name):
                groups[-1].append(name)
            else:
                groups.append([name])
        return [name for group in groups for name in sorted(group, key=lambda n: (tiebreak(n), n))]

    def difference(self, method: str) -> tuple[float, float] | None:
        """A ranked method's score less the best's, and the half-width of its paired interval.

        The interval has the width of Holm's last step, so it leaves out 0 exactly where the
        tests behind the ranks find a difference.
        """
        if method not in self.entries or self.entries[method].rank is None:
            return None
        best, own = self.scores([self.ranked[0], method]).T
        if np.allclose(own, best, rtol=stats.RELATIVE_NOISE, atol=self.rounding):
            return 0.0, 0.0
        return stats.interval(own - best, max(1, self.undecided))
