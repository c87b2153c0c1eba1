"""An axis: where a value lies on it, and which values it labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .wording import number

MARGIN = 0.06  # of an axis, left free at each end
MOST_TICKS = 6


@dataclass(frozen=True)
class Scale:
    """The range of an axis.

    low, high: the values at its ends or, if it is logarithmic, their logarithms.
    """

    low: float
    high: float
    logarithmic: bool = False

    @classmethod
    def around(cls, values: Sequence[float], *, spread: float = math.inf) -> "Scale":
        """Logarithmic where the values are positive and differ by more than `spread` times."""
        logarithmic = is_logarithmic(values, spread)
        low, high = min(values), max(values)
        if logarithmic:
            low, high = math.log10(low), math.log10(high)
        size = max(abs(low), abs(high))
        # Values that differ by rounding alone are one value, and not a slope.
        margin = MARGIN * (high - low if high - low > 1e-5 * size else size or 1.0)
        return cls(low - margin, high + margin, logarithmic)

    def share(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1. One beyond an end lies on that end."""
        if self.logarithmic:
            value = math.log10(value) if value > 0 else self.low
        return min(1.0, max(0.0, (value - self.low) / (self.high - self.low)))

    def ticks(self) -> list[float]:
        """Round values."""
        if not self.logarithmic:
            return _multiples(self.low, self.high)
        if self.high - self.low > 2.2:
            return [10.0**power for power in _multiples(self.low, self.high) if power % 1 == 0]
        powers = range(math.floor(self.low), math.ceil(self.high) + 1)
        rounds = [digit * 10.0**power for power in powers for digit in (1, 2, 5)]
        return [value for value in rounds if self.low <= math.log10(value) <= self.high]


def is_logarithmic(values: Sequence[float], spread: float) -> bool:
    return bool(values) and min(values) > 0 and max(values) > spread * min(values)


def _multiples(low: float, high: float) -> list[float]:
    """Those of the least step of 1, 2 or 5 times a power of ten that gives few enough."""
    least = (high - low) / MOST_TICKS
    power = 10.0 ** math.floor(math.log10(least))
    step = next(digit * power for digit in (1, 2, 5, 10) if digit * power >= least)
    return [count * step for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def tick_label(value: float) -> str:
    if 1e-3 <= abs(value) < 1e6:
        return f"{value:,.6g}"
    return number(value).replace(".0e", "e")
