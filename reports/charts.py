"""Where each line, mark and label of a chart goes, in pixels. charts.html.jinja draws them."""

import math
import textwrap
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from bench.core.figures import Figure

from . import series
from .scales import Scale, tick_label
from .series import Point, Records, Style
from .wording import number

WIDTH, HEIGHT = 340, 220  # one fits a phone, and two a sheet of A4
LETTER, LINE = 7, 14  # the room for a label's character, and for its line
LEFT, RIGHT, TOP, BOTTOM = 62, 16, 8, 40  # around the plot
MOST_MARKS = 6  # on a line of many points
FAR = 1.0  # by how many times its length a control or an interval may stretch an axis
Place = tuple[float, float]


@dataclass(frozen=True)
class Frame:
    """A chart's size and axes. Ticks are (pixel, label)."""

    width: int
    height: int
    across: Scale
    up: Scale
    x_label: str
    y_label: str
    x_values: list[tuple[float, str]]

    left, top = LEFT, TOP

    @property
    def right(self) -> int:
        return self.width - RIGHT

    @property
    def bottom(self) -> int:
        return self.height - BOTTOM

    def x(self, value: float) -> float:
        return round(self.left + self.across.share(value) * (self.right - self.left), 1)

    def y(self, value: float) -> float:
        return round(self.bottom - self.up.share(value) * (self.bottom - self.top), 1)

    @property
    def y_ticks(self) -> list[tuple[float, str]]:
        return [(self.y(value), tick_label(value)) for value in self.up.ticks()]

    @property
    def x_ticks(self) -> list[tuple[float, str]]:
        """Within the chart, and less any that would run into the one before."""
        ticks, taken = [], -math.inf
        for value, label in self.x_values:
            half = len(label) * LETTER / 2
            middle = min(self.x(value), self.width - half)
            if middle - half >= taken:
                ticks.append((middle, label))
                taken = middle + half + 2
        return ticks


@dataclass
class Drawn:
    """One series. whiskers: (x, y, y) of intervals. bars: (x, y, width, height)."""

    name: str
    style: Style
    line: list[Place] = field(default_factory=list)
    band: list[Place] = field(default_factory=list)
    marks: list[Place] = field(default_factory=list)
    whiskers: list[tuple[float, float, float]] = field(default_factory=list)
    bars: list[tuple[float, float, float, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Chart:
    """One panel of a figure.

    note: what is not drawn, and why.
    """

    title: str
    frame: Frame
    drawn: list[Drawn]
    note: str


def panels(figure: Figure, looks: dict[str, Style], controls: Collection[str] = ()) -> list[Chart]:
    """`controls` are the series that stand for chance, which may not set an axis."""
    charts = []
    for title, records in series.by(figure.records, "panel").items():
        if any(record["y"] is not None for record in records):
            charts.append(_chart(figure, title, records, looks, controls))
    return charts


def _chart(
    figure: Figure, title: str, records: Records, looks: dict[str, Style], controls: Collection[str]
) -> Chart:
    found = {name: series.points(part) for name, part in series.by(records, "series").items()}
    found = {name: points for name, points in found.items() if points}
    far = [name for name in found if name in controls and _is_far(name, found, controls)]
    note = " ".join(f"{name} is off the scale, at {_extent(found.pop(name))}." for name in far)
    names = series.categories(figure, records)
    frame = _frame(figure, [point for points in found.values() for point in points], names)
    drawn = []
    for index, (name, points) in enumerate(found.items()):
        if names:
            points = [Point(names.index(p.x), p.y, p.low, p.high) for p in points]
        draw = _bars if figure.kind == "bars" else _line
        one = Drawn(name, looks[name])
        draw(one, frame, sorted(points, key=lambda point: point.x), index, len(found))
        drawn.append(one)
    return Chart(title, frame, drawn, note)


def _is_far(control: str, found: dict[str, list[Point]], controls: Collection[str]) -> bool:
    others = [point.y for name in found if name not in controls for point in found[name]]
    if not others:
        return False
    every = [*others, *(point.y for point in found[control])]
    return max(every) - min(every) > (1 + FAR) * (max(others) - min(others))


def _extent(points: list[Point]) -> str:
    heights = [point.y for point in points]
    return " to ".join(dict.fromkeys([number(min(heights)), number(max(heights))]))


def _frame(figure: Figure, points: list[Point], names: list[Any] | None) -> Frame:
    up = _heights(points, from_zero=figure.kind == "bars")
    if names:
        across = Scale(-0.5, len(names) - 0.5)
        room = max(6, (WIDTH - LEFT - RIGHT) // (LETTER * len(names)) - 1)
        labelled = [(float(at), shortened(str(name), room)) for at, name in enumerate(names)]
    else:
        every_x = sorted({point.x for point in points})
        across = Scale.around(every_x, spread=30)
        values = every_x if len(every_x) <= 10 else across.ticks()
        labelled = [(value, tick_label(value)) for value in values]
    y_label = textwrap.shorten(figure.y_label, 32, placeholder="…")
    return Frame(WIDTH, HEIGHT, across, up, figure.x_label, y_label, labelled)


def _heights(points: list[Point], *, from_zero: bool) -> Scale:
    """Intervals may stretch the axis only so far, or wide ones would flatten the lines."""
    heights = [point.y for point in points]
    ends = [end for point in points for end in (point.low, point.high)]
    if from_zero:
        return Scale.around([0.0, *heights, *ends])
    scale = Scale.around(heights, spread=300)
    if scale.logarithmic:
        return scale
    room = FAR * (scale.high - scale.low) / 2
    lowest, highest = max(min(ends), scale.low - room), min(max(ends), scale.high + room)
    return Scale.around([*heights, lowest, highest])


def _line(drawn: Drawn, frame: Frame, points: list[Point], index: int, count: int) -> None:
    # Each series has its marks in other places, so that they show where lines coincide.
    step = max(1, len(points) // MOST_MARKS)
    aside = (index - (count - 1) / 2) * min(6, 26 / count) if step == 1 else 0
    drawn.line = [(round(frame.x(point.x) + aside, 1), frame.y(point.y)) for point in points]
    drawn.marks = drawn.line[index * step // count :: step]
    if step == 1:  # a bar at each mark, since bands would blend into one another
        ends = [(frame.y(point.low), frame.y(point.high)) for point in points]
        drawn.whiskers = [
            (x, *end) for (x, _), end in zip(drawn.line, ends, strict=True) if end[0] != end[1]
        ]
    elif any(point.high > point.low for point in points):
        drawn.band = [(frame.x(point.x), frame.y(point.low)) for point in points]
        drawn.band += [(frame.x(point.x), frame.y(point.high)) for point in reversed(points)]


def _bars(drawn: Drawn, frame: Frame, points: list[Point], index: int, count: int) -> None:
    for point in points:
        left, right = (frame.x(point.x - 0.4 + 0.8 * at / count) for at in (index, index + 1))
        top, bottom = sorted([frame.y(0), frame.y(point.y)])
        drawn.bars.append((left, top, right - left, bottom - top))
        if point.high > point.low:
            drawn.whiskers.append(((left + right) / 2, frame.y(point.low), frame.y(point.high)))


def shortened(name: str, most: int) -> str:
    """Without its middle, since methods' names begin alike and differ in their options."""
    if len(name) <= most:
        return name
    return f"{name[: most // 2]}…{name[len(name) - (most - 1) // 2 :]}"
