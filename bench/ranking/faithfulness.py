"""The `faithfulness` of runs of formats 1 to 3: their deciding metrics, on one scale."""

import numpy as np

from bench.registry.entries import FAITHFULNESS, YARDSTICK

from . import stats
from .columns import Column
from .phrases import listed

BEST_METHOD = "the run's best method"


def composite(columns: list[Column], control: str | None) -> Column | None:
    """The mean of the deciding metrics, each scaled so that the control is 0 and the yardstick 1.

    No other method has a part in the scale, or in which metrics count. A run that stored no
    yardstick keeps the scale of its time, on which the best method is 1.
    """
    if control is None:
        return None
    deciding = [c for c in columns if c.role == "decides" and control in c.ranked]
    measured = [c for c in deciding if set(c.values.get(YARDSTICK, ())) >= set(c.values[control])]
    if measured:
        parts = [(c, YARDSTICK) for c in measured if _beats_chance(c, control)]
    else:
        parts = [(c, c.ranked[0]) for c in deciding if c.above_control]
    if not parts:
        return None
    names = sorted(set.intersection(*(set(column.ranked) for column, _ in parts)))
    if measured:
        names.append(YARDSTICK)
    units = sorted(set.intersection(*(set(column.values[control]) for column, _ in parts)))
    if not units:
        return None
    scaled = np.mean([_scaled(column, names, control, top, units) for column, top in parts], 0)
    values = {
        name: dict(zip(units, row.tolist(), strict=True))
        for name, row in zip(names, scaled, strict=True)
    }
    summary = f"The mean of {listed([column.label for column, _ in parts])}, scaled so that "
    if measured:
        summary += f"{control} is 0 and the yardstick 1: the scale that this run was stored on."
    else:
        summary += f"{control} is 0 and {BEST_METHOD} 1: the old scale, as no yardstick is stored."
    combined = Column(FAITHFULNESS, "higher", "quality", summary, shown=True, values=values)
    combined.design = parts[0][0].design
    combined.rounding = stats.RELATIVE_NOISE
    combined.top = YARDSTICK if measured else BEST_METHOD
    return combined


def _beats_chance(column: Column, control: str) -> bool:
    """Whether the yardstick does. If not, there is no scale to put the metric on."""
    scores = column.sign * column.scores([control, YARDSTICK])
    if len(scores) < 2:
        return bool(scores[0, 1] > scores[0, 0]) and not column.equal(control, YARDSTICK)
    return bool(stats.paired(scores, column.rounding).beats[1, 0])


def _scaled(
    column: Column, names: list[str], control: str, top: str, units: list[object]
) -> np.ndarray:
    """(methods, units). A row's mean is the method's gain over chance as a share of the top's.

    That is a ratio of two means. The spread around it is the delta method's, so intervals allow
    for the noise in the scale, and not for some units having more to explain than others.
    """

    def gain(name: str) -> np.ndarray:
        return np.array([column.values[name][u] - column.values[control][u] for u in units])

    gains, full = np.array([gain(name) for name in names]), gain(top)
    shares = gains.mean(1, keepdims=True) / full.mean()
    scaled: np.ndarray = shares + (gains - shares * full) / full.mean()
    return scaled
