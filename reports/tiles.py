"""A figure of tiles: small shaded maps, such as a game's positions, with dots and rings."""

import math
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure as Canvas

from bench.core.figures import Figure

ACROSS = 5  # tiles in a line
INCHES = 0.19  # a square's side
DOTS = {1: "#111111", -1: "#ffffff"}
_SQUARE = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])


def draw_tiles(figure: Figure) -> Canvas:
    """All on one pair of axes, which is many times quicker than a pair for each tile."""
    tiles = {(str(record["row"]), str(record["column"])): record for record in figure.records}
    rows, columns = (list(dict.fromkeys(key[part] for key in tiles)) for part in (0, 1))
    height, width = np.shape(figure.records[0]["dots"])
    across = min(ACROSS, len(columns))
    step = np.array([width + 1, height + 2.6])
    band = math.ceil(len(columns) / across) * step[1] + 1.4
    size = (max(across * step[0], 24), len(rows) * band + 1.5)
    canvas = Canvas(figsize=(size[0] * INCHES + 0.1, size[1] * INCHES + 0.4), layout="constrained")
    axes = canvas.add_subplot()
    squares: list[dict[str, Any]] = []
    for index, row in enumerate(rows):
        axes.text(-0.5, index * band - 2.7, row, weight="bold", va="bottom")
    for (row, column), record in tiles.items():
        line, place = divmod(columns.index(column), across)
        corner = np.array([place, line]) * step + (0, rows.index(row) * band)
        parts = column.replace("[", "\n[", 1).split("\n") if len(column) > 20 else [column]
        label = "\n".join(part if len(part) <= 24 else f"{part[:23]}…" for part in parts)
        axes.text(
            corner[0] + (width - 1) / 2, corner[1] - 0.7, label, ha="center", va="bottom", size=7.5
        )
        if record.get("arrow") is not None:
            axes.plot(
                corner[0] + record["arrow"], corner[1] + height - 0.1, "^", color="#333", ms=4
            )
        squares += _squares(record, corner)
    _draw_squares(axes, squares)
    axes.set(xlim=(-0.8, size[0] - 0.8), ylim=(size[1] - 4.2, -4.2), aspect="equal")
    axes.axis("off")
    return canvas


def _squares(record: dict[str, Any], corner: np.ndarray) -> list[dict[str, Any]]:
    dots, values = np.array(record["dots"]), np.array(record["values"], dtype=float)
    rings = np.array(record.get("rings") or np.zeros_like(dots), dtype=bool)
    shades = mpl.colormaps["RdBu_r"](0.5 + 0.42 * values / (np.abs(values).max() or 1))
    return [
        {
            "at": corner + np.array([x, y]),
            "dot": dot,
            "shade": shades[y, x],
            "ring": rings[y, x],
        }
        for (y, x), dot in np.ndenumerate(dots)
    ]


def _draw_squares(axes: Axes, squares: list[dict[str, Any]]) -> None:
    corners = [square["at"] + _SQUARE for square in squares]
    shades = [square["shade"] for square in squares]
    axes.add_collection(PolyCollection(corners, facecolors=shades, edgecolors="#cccccc", lw=0.4))

    def circles(places: list[np.ndarray], **look: Any) -> None:
        axes.plot(*np.reshape(places, (-1, 2)).T, "o", **look)

    for side, colour in DOTS.items():
        dotted = [square["at"] for square in squares if square["dot"] == side]
        circles(dotted, ms=5.5, mfc=colour, mec="#111111", mew=0.6)
    ringed = [square["at"] for square in squares if square["ring"]]
    circles(ringed, ms=10.5, mfc="none", mec="#ffd400", mew=1.6)
