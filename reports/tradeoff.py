"""Quality against cost: labelled points, with the Pareto front."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from bench.ranking.leaderboard import Board

from .charts import LETTER, LINE, Frame, Place, shortened
from .scales import Scale, tick_label
from .series import Style
from .wording import heading, role

WIDE, NARROW = 680, 340  # for a desk or a sheet of A4, and for a phone
CLEAR = 10  # pixels around a point that no label enters
Box = tuple[float, float, float, float]  # left, top, right, bottom


@dataclass(frozen=True)
class Labelled:
    """A method's point. interval: its ends' y. box: the label's. leader: a line's end on it."""

    label: str
    style: Style
    at: Place
    interval: tuple[float, float]
    box: Box
    leader: Place | None
    is_pick: bool


@dataclass(frozen=True)
class Plot:
    """Quality against cost, laid out for one width.

    unlabelled: the points of any methods beyond those that have a look.
    """

    frame: Frame
    front: list[Place]
    points: list[Labelled]
    unlabelled: list[Place]


def points(board: Board) -> dict[str, tuple[float, float]]:
    """(cost, quality) of each ranked method but the control, best first."""
    if board.decider is None:
        return {}
    quality, cost = board.decider.entries, board.costs.amounts
    return {
        name: (cost[name], quality[name].mean)
        for name in board.decider.ranked
        if name != board.control and name in cost
    }


def front(found: dict[str, tuple[float, float]], sign: int) -> list[str]:
    """The methods that no other matches at a lower cost, cheapest first."""
    best, names = -math.inf, []
    for name in sorted(found, key=lambda name: (found[name][0], -sign * found[name][1])):
        if sign * found[name][1] > best:
            best = sign * found[name][1]
            names.append(name)
    return names


def plot(board: Board, looks: dict[str, Style], width: int) -> Plot:
    assert board.decider is not None
    found = points(board)
    intervals = {}
    for name in looks:
        score = board.decider.entries[name]
        half = 0.0 if math.isnan(score.half) else score.half
        intervals[name] = score.mean - half, score.mean + half
    frame = _frame(board, intervals, width)
    places = {name: (frame.x(cost), frame.y(quality)) for name, (cost, quality) in found.items()}

    steps: list[Place] = []
    for name in front(found, board.decider.sign):
        x, y = places[name]
        steps += [(x, steps[-1][1]), (x, y)] if steps else [(x, y)]
    steps.append((frame.right, steps[-1][1]))

    taken = [(x - 6, y - 6, x + 6, y + 6) for x, y in places.values()]
    labelled = []
    for name, style in looks.items():
        is_pick = name == board.verdict.best
        label = shortened(name, 34 if width == WIDE else 20) + (
            f" ({role(board)})" if is_pick else ""
        )
        box, leader = _place(label, places[name], frame, taken)
        taken.append(box)
        low, high = map(frame.y, intervals[name])
        labelled.append(Labelled(label, style, places[name], (low, high), box, leader, is_pick))
    return Plot(frame, steps, labelled, [places[name] for name in found if name not in looks])


def _frame(board: Board, intervals: dict[str, tuple[float, float]], width: int) -> Frame:
    assert board.decider is not None
    costs, qualities = zip(*points(board).values(), strict=True)
    across, up = Scale.around(costs, spread=8), Scale.around(qualities, spread=300)
    if not across.logarithmic:  # from 0, or the clock's noise would look like a difference
        across = Scale.around([0.0, *costs])
    if not up.logarithmic:
        up = Scale.around([*qualities, *(end for ends in intervals.values() for end in ends)])
    height = max(300, 60 + len(intervals) * (18 if width == WIDE else 26))
    ticks = [(value, tick_label(value)) for value in across.ticks() if value >= 0]
    return Frame(width, height, across, up, cost_heading(board), heading(board.decider), ticks)


def cost_heading(board: Board) -> str:
    unit = "seconds" if board.costs.unit == "s" else board.costs.unit
    return f"{unit} for {board.costs.rows} ↓"


def _place(label: str, at: Place, frame: Frame, taken: list[Box]) -> tuple[Box, Place | None]:
    """The nearest free box for a label and, unless it is beside its point, a line's end on it."""
    inside = [
        box
        for box in _boxes(len(label) * LETTER, at, frame)
        if frame.top <= box[1] and box[3] <= frame.bottom
    ]
    free = (box for box in inside if not any(_overlap(box, other) for other in taken))
    box = next(free, inside[0])
    left, top, right, bottom = box
    nearest = min(max(at[0], left), right), min(max(at[1], top), bottom)
    return box, nearest if math.dist(at, nearest) > CLEAR + 1 or nearest[1] != at[1] else None


def _boxes(width: float, at: Place, frame: Frame) -> Iterator[Box]:
    """Ever further from the point: to its right and left, and more and more above and below."""
    x, y = at
    rises = [step * LINE / 2 for step in range(-60, 61)]
    offsets = [(gap, rise) for gap in (CLEAR, 3 * CLEAR, 8 * CLEAR) for rise in rises]
    for gap, rise in sorted(offsets, key=lambda offset: math.hypot(*offset)):
        for wanted in (x + gap, x - gap - width):
            left = max(frame.left + 2, min(wanted, frame.width - width))
            yield left, y + rise - LINE / 2, left + width, y + rise + LINE / 2


def _overlap(one: Box, other: Box) -> bool:
    return one[0] < other[2] and other[0] < one[2] and one[1] < other[3] and other[1] < one[3]
