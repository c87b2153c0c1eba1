"""What drawing.html.jinja needs of a chart or an image: places, SVG paths and data addresses.

A lane's SVG is `SIDE` units wide and high, and is stretched to whatever room the page has.
"""

import base64
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from .charts import shortened as shortened
from .drawing import Chart, Dots, Line, Picture
from .scales import Scale, tick_label

SIDE = 999
LAYER = 125  # dots; within a layer, one colour lies over another
PHOTO = 64 * 64  # pixels; a smaller image is kept without loss
MOST_COLUMNS = 4  # charts side by side, which still fit a phone


def kind(part: Any) -> str:
    return type(part).__name__


def percent(scale: Scale, value: float) -> float:
    return round(100 * scale.share(value), 2)


def ticks(scale: Scale) -> list[tuple[float, str]]:
    """Every second one, if their labels are long. One at the very end would meet its neighbour."""
    found = [(percent(scale, value), tick_label(value)) for value in scale.ticks()]
    if len(found) > 3 and found[-1][0] > 95:
        found.pop()
    return found[::2] if sum(len(label) + 1 for _, label in found) > 30 else found


def names_width(chart: Chart) -> float:
    """In em."""
    return min(16.0, 1 + 0.56 * max(len(lane.name) + len(lane.note) for lane in chart.lanes))


def side_by_side(picture: Picture) -> list[list[Any]]:
    """Its panels, in lines of about equal length."""
    count = len(picture.panels)
    parts = np.array_split(np.arange(count), -(-count // MOST_COLUMNS))
    return [[picture.panels[at] for at in part] for part in parts]


def _points(chart: Chart, mark: Line | Dots) -> list[str | None]:
    """None for a point that is missing."""
    up = chart.up or Scale(0.0, 1.0)
    return [
        f"{SIDE * chart.across.share(x):.0f} {SIDE * (1 - up.share(y)):.0f}" if y == y else None
        for x, y in zip(np.asarray(mark.x).tolist(), np.asarray(mark.y).tolist(), strict=True)
    ]


def path(chart: Chart, line: Line) -> str:
    points = _points(chart, line)
    pairs = zip([None, *points], points, strict=False)
    return "".join(f"{'L' if before else 'M'}{point}" for before, point in pairs if point)


def dots(chart: Chart, mark: Dots) -> Iterator[tuple[tuple[int, ...], str]]:
    """Colours and their paths. A stroke without length stays round however it is stretched."""
    points = list(zip(map(tuple, mark.colours.tolist()), _points(chart, mark), strict=True))
    for start in range(0, len(points), LAYER):
        paths: dict[tuple[int, ...], str] = {}
        for colour, point in points[start : start + LAYER]:
            paths[colour] = f"{paths.get(colour, '')}M{point}h0"
        yield from paths.items()


def address(pixels: np.ndarray) -> str:
    """Of an image of (height, width, 3 or 4) bytes."""
    from PIL import Image

    is_photo = pixels.shape[2] == 3 and pixels[..., 0].size > PHOTO
    content, kind = io.BytesIO(), "jpeg" if is_photo else "png"
    # By default JPEG would halve the colours' resolution, and the colours are the map.
    Image.fromarray(pixels).save(content, kind, quality=85, subsampling=0)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
