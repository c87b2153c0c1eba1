"""Drawing a figure as a PNG file, with matplotlib. The pages draw their own, which is quicker."""

import io
import math
import textwrap
import warnings
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from bench.core.figures import Figure
from bench.storage import files

from . import series
from .scales import is_logarithmic, tick_label
from .series import Records, Style
from .tiles import draw_tiles
from .wording import number

PANEL = (4.2, 3.0)  # inches
_SETTINGS: Any = {
    "font.size": 9,
    "text.parse_math": False,  # users' text stays text
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "grid.color": "#e8e8e8",
    "axes.axisbelow": True,
}


def save(figure: Figure, path: Path) -> None:
    with mpl.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        canvas = {"heatmap": _heat_map, "tiles": draw_tiles}.get(figure.kind, _panels)(figure)
        canvas.suptitle(textwrap.fill(figure.title, int(11 * canvas.get_figwidth())))
        content = io.BytesIO()
        canvas.savefig(content, format="png", dpi=120)
    files.write(path, content.getvalue())


def _panels(figure: Figure) -> Canvas:
    panels = series.by(figure.records, "panel")
    looks = series.styles(series.by(figure.records, "series"))
    across = 2 if len(panels) == 4 else min(3, max(1, len(panels)))
    down = math.ceil(len(panels) / across)
    width = max(6.0, PANEL[0] * across)
    in_legend = max(1, min(len(looks), int(width * 12 / (8 + max(map(len, looks), default=0)))))
    height = PANEL[1] * down + 0.5 + 0.22 * math.ceil(len(looks) / in_legend)
    canvas = Canvas(figsize=(width, height), layout="constrained")
    for index, (title, records) in enumerate(panels.items(), 1):
        _draw_series(canvas.add_subplot(down, across, index), figure, title, records, looks)
    keys = [Line2D([], [], color=_colour(look), marker=look.marker) for look in looks.values()]
    canvas.legend(keys, list(looks), loc="outside lower center", ncols=in_legend, frameon=False)
    return canvas


def _colour(look: Style) -> str:
    return series.COLOURS[look.colour][0]


def _draw_series(
    axes: Axes, figure: Figure, title: str, records: Records, looks: dict[str, Style]
) -> None:
    every_x = list(dict.fromkeys(record["x"] for record in records))
    named = series.categories(figure, records) is not None
    found = {name: series.points(part) for name, part in series.by(records, "series").items()}
    if not named:
        _scale(axes, "x", every_x, spread=30)
    if figure.kind != "bars":
        _scale(axes, "y", [point.y for points in found.values() for point in points], spread=300)
    for index, (name, points) in enumerate(found.items()):
        placed = sorted((every_x.index(p.x) if named else p.x, p.y, p.low, p.high) for p in points)
        x, y, low, high = np.array(placed, dtype=float).reshape(-1, 4).T
        look = looks[name]
        errors = np.abs([y - low, high - y]) if (high > low).any() else None
        if figure.kind == "bars":
            width = 0.8 / len(found)
            axes.bar(x - 0.4 + width * (index + 0.5), y, width, yerr=errors, color=_colour(look))
            continue
        every = max(1, len(x) // 8)
        axes.plot(x, y, color=_colour(look), marker=look.marker, ms=4, lw=1.3, markevery=every)
        if errors is not None:
            axes.fill_between(x, low, high, color=_colour(look), alpha=0.13, lw=0)
    if named:
        width = max(6, 48 // len(every_x))
        axes.set_xlim(-0.5, len(every_x) - 0.5)
        axes.set_xticks(range(len(every_x)), [textwrap.fill(str(x), width) for x in every_x])
    elif 1 < len(every_x) <= 6:
        axes.set_xticks(every_x)
    axes.grid(axis="y")
    axes.set(title=textwrap.shorten(title, 56), xlabel=figure.x_label, ylabel=figure.y_label)


def _scale(axes: Axes, which: str, values: list[float], *, spread: float) -> None:
    axis = getattr(axes, f"{which}axis")
    if is_logarithmic(values, spread):
        getattr(axes, f"set_{which}scale")("log")
        steps = (1.0,) if max(values) > 100 * min(values) else (1.0, 2.0, 5.0)
        axis.set_major_locator(LogLocator(subs=steps, numticks=7))
        axis.set_minor_locator(NullLocator())
    else:
        whole = bool(values) and all(isinstance(value, int) for value in values)
        axis.set_major_locator(MaxNLocator(5, integer=whole, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: tick_label(round(value, 20))))


def _heat_map(figure: Figure) -> Canvas:
    rows, columns, values = series.grid(figure)
    grid = np.array([[values.get((row, column), np.nan) for column in columns] for row in rows])
    size = (max(5.0, 2.4 + 0.45 * len(columns)), max(3.5, 2.2 + 0.34 * len(rows)))
    canvas = Canvas(figsize=size, layout="constrained")
    axes = canvas.add_subplot()
    shade = mpl.colors.Normalize(np.nanmin(grid), np.nanmax(grid))
    axes.pcolormesh(np.ma.masked_invalid(grid), cmap="RdBu", norm=shade, edgecolors="white", lw=0.5)
    for (down, across), value in np.ndenumerate(grid):
        if not math.isnan(value):
            ink = "white" if abs(shade(value) - 0.5) > 0.32 else "black"
            text = f"{value:.2f}" if abs(value) < 10 else number(value)
            axes.text(across + 0.5, down + 0.5, text, ha="center", va="center", color=ink, size=8)
    axes.set_xticks(np.arange(len(columns)) + 0.5, columns, rotation=40, ha="right")
    axes.set_yticks(np.arange(len(rows)) + 0.5, rows)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set(xlabel=figure.x_label, ylabel=figure.y_label)
    return canvas
