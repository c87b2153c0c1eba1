"""One metric's column of a leaderboard: means, intervals, and who beats whom."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from bench.registry.entries import FAITHFULNESS, YARDSTICK

from . import stats

ByUnit = Mapping[Any, float]
TieBreak = Callable[[str], tuple[float, ...]]
"""A method -> what places it among methods of equal score, the lowest first."""


@dataclass(frozen=True)
class Difference:
    """One method's score less another's, on the `units` that both have.

    half: the half-width of its interval, which has the width of Holm's last step. So it leaves
        out 0 where the t-tests behind the ranks find a difference.
    """

    mean: float
    half: float
    units: int


@dataclass
class Estimate:
    """A method's score. `half` is the half-width of its 95% interval, NaN with one unit.

    partial: it lacks some of the units that other methods have, and not because it was stopped.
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
    top: on the `faithfulness` of formats 1 to 3, what scores 1: the yardstick or the best method.
    stoppable: the methods that may have fewer units than others, as the rounds stopped them.
    ranked: the methods that have a rank, best first.
    beaten: those that are significantly worse than another.
    tied: the best and those that are shown to be as good, if there are any.
    above_control: those that are significantly better than the control. With none, it is `flagged`.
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
    design: stats.Design = field(default_factory=stats.Design)
    stoppable: Collection[str] = ()
    entries: dict[str, Estimate] = field(init=False, default_factory=dict)
    ranked: list[str] = field(init=False, default_factory=list)
    beaten: set[str] = field(init=False, default_factory=set)
    tied: list[str] = field(init=False, default_factory=list)
    above_control: set[str] = field(init=False, default_factory=set)
    flagged: bool = field(init=False, default=False)
    _pairs: stats.Pairs = field(init=False, repr=False)
    _tested: dict[str, int] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        rivals = [found for name, found in self.values.items() if name != YARDSTICK]
        units = len({unit for found in rivals for unit in found})
        for name, found in self.values.items():
            mean, half = stats.interval([found[unit] for unit in sorted(found)])
            partial = name not in (YARDSTICK, *self.stoppable) and len(found) < units
            self.entries[name] = Estimate(mean, half, len(found), partial=partial)

    @property
    def sign(self) -> int:
        return 1 if self.better == "higher" else -1

    @property
    def is_faithfulness(self) -> bool:
        return self.label.partition("[")[0].partition(" ")[0] == FAITHFULNESS

    @property
    def is_blank(self) -> bool:
        """Whether faithfulness found nothing to judge: even the control scores 0 on every unit."""
        return self.is_faithfulness and not any(any(own.values()) for own in self.values.values())

    @cached_property
    def largest(self) -> float:
        return max(abs(entry.mean) for entry in self.entries.values())

    def scores(self, names: list[str]) -> np.ndarray:
        """(units, methods), on the first method's units, with NaN where another lacks one."""
        units = sorted(self.values[names[0]])
        return np.array([[self.values[name].get(unit, np.nan) for name in names] for unit in units])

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
        if names in ([], [control]) or self.role == "cost":
            return self
        names.sort(key=lambda name: -self.entries[name].units)
        self._tested = {name: at for at, name in enumerate(names)}
        self._pairs = stats.paired(self.sign * self.scores(names), self.rounding, self.design)
        self.beaten = {name for name in names if self.better_than(name)}
        self.ranked = self._in_order(names, tiebreak)
        if control in names:
            self.above_control = set(self.better_than(control))
            self.flagged = not self.above_control
        self._give_ranks()
        return self

    def tie(self, others: list[str]) -> None:
        """These are as good as the best, so they share its rank whatever the tests can tell."""
        self.tied = [self.ranked[0], *others] if others else []
        self.ranked = list(dict.fromkeys([*self.tied, *self.ranked]))
        self._give_ranks()

    def _give_ranks(self) -> None:
        rank = 1
        for name in self.ranked:
            if name not in self.tied:
                rank = max(rank, 1 + len(self.better_than(name)))
            self.entries[name].rank = rank

    def better_than(self, method: str) -> list[str]:
        """The methods that are significantly better than a ranked one."""
        beats = self._pairs.beats[:, self._tested[method]]
        return [name for name, better in zip(self._tested, beats.tolist(), strict=True) if better]

    def _in_order(self, names: list[str], tiebreak: TieBreak) -> list[str]:
        """By how many methods score higher on the same units. On equal units, that is by mean."""
        behind = dict(zip(names, (self._pairs.gap > 0).sum(0).tolist(), strict=True))
        groups: list[list[str]] = []
        for name in sorted(names, key=lambda n: (behind[n], -self.sign * self.entries[n].mean)):
            if groups and self.equal(groups[-1][0], name):
                groups[-1].append(name)
            else:
                groups.append([name])
        order = [name for group in groups for name in sorted(group, key=lambda n: (tiebreak(n), n))]
        # One that stopped early cannot lead on its few rows, unless just the last round was cut.
        units = {name: self.entries[name].units for name in order if name not in self.beaten}
        best = next((name for name in units if 2 * units[name] >= max(units.values())), order[0])
        return list(dict.fromkeys([best, *order])) if self.stoppable else order

    def difference(self, method: str, other: str | None = None) -> Difference | None:
        """A ranked method's score less another's, which by default is the best."""
        if method not in self._tested:
            return None
        other = other or self.ranked[0]
        at = self._tested[method], self._tested[other]
        mean, half = self.sign * float(self._pairs.gap[at]), float(self._pairs.half[at])
        own, theirs = self.scores([method, other]).T
        if not (abs(own - theirs) > self.rounding + stats.RELATIVE_NOISE * abs(theirs)).any():
            mean = half = 0.0
        return Difference(mean, half, int(self._pairs.units[at]))
