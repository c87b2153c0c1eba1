"""Numbers and lists, as sentences and tables give them."""

import math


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
    places = 2 if exponent == 0 else max(0, 1 - exponent)
    return _to_places(mean, half, places)


def change(mean: float, half: float) -> str:
    """A difference with its interval. Small ones keep their decimals, so a column reads evenly."""
    size = max(abs(mean), half)
    if math.isnan(half) or not 1e-4 <= size < 0.1:
        return with_interval(mean, half)
    if size >= 0.002:
        return _to_places(mean, half, 3)
    return _to_places(mean, half, 4 if size >= 0.0002 else 5)


def _to_places(mean: float, half: float, places: int) -> str:
    return f"{mean:z.{places}f}±{half:.{places}f}"  # with z, a mean that rounds to 0 has no sign


def percent(share: float) -> str:
    """In whole percent, where only none is 0%."""
    return "<1%" if 0 < share < 0.01 else f"{share:.0%}"


def duration(seconds: float) -> str:
    if seconds < 180:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def listed(names: list[str] | tuple[str, ...], most: int = 6) -> str:
    """As in "a, b and c", cut short where there are many."""
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} and {names[-1]}"
