"""Quality against cost, with the Pareto front."""

import math

from bench.ranking.leaderboard import Board

from . import figures
from .wording import heading


def points(board: Board) -> dict[str, tuple[float, float]]:
    """(cost, quality) of each ranked method but the control, best first."""
    if board.decider is None or board.cost is None:
        return {}
    quality, cost = board.decider.entries, board.cost.entries
    return {
        name: (cost[name].mean, quality[name].mean)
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


def draw(board: Board, looks: dict[str, figures.Style]) -> str:
    """Methods without a look are small grey dots."""
    assert board.decider is not None and board.cost is not None
    found, axes = points(board), figures.panel()
    costs, qualities = (list(values) for values in zip(*found.values(), strict=True))
    figures.scale(axes, "x", costs, spread=8)
    figures.scale(axes, "y", qualities, spread=300)
    steps = [found[name] for name in front(found, board.decider.sign)]
    steps.append((max(costs), steps[-1][1]))
    axes.step(*zip(*steps, strict=True), where="post", color="#999999", lw=1, ls="--")
    axes.plot(costs, qualities, ".", color="#bbbbbb", ms=3)
    for name, look in looks.items():
        (cost, quality), half = found[name], board.decider.entries[name].half
        axes.plot(
            [cost, cost], [quality - half, quality + half], color=look.colour, lw=1, alpha=0.5
        )
        axes.plot(cost, quality, look.marker, color=look.colour, ms=6)
    axes.grid()
    axes.set(xlabel=heading(board.cost), ylabel=heading(board.decider))
    return figures.svg(axes)
