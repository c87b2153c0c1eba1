"""Drawing figures with matplotlib: whole as a PNG file, or panel by panel as SVG for the page."""

import io
import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from bench.core.figures import Figure
from bench.storage import files

from .boards import draw_boards
from .wording import number

PANEL = (4.2, 3.0)  # inches
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#6a3d9a", "#8c564b", "#7f7f00", "#222222"),
)
MARKERS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼"}
_SETTINGS: Any = {
    "font.size": 9,
    "text.parse_math": False,  # users' text stays text
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "bench",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "grid.color": "#e8e8e8",
    "axes.axisbelow": True,
}
Records = list[dict[str, Any]]


@dataclass(frozen=True)
class Style:
    colour: str
    marker: str

    @property
    def symbol(self) -> str:
        return MARKERS[self.marker]


def styles(figure: Figure, order: tuple[str, ...] = ()) -> dict[str, Style]:
    """By series. Those in `order` look the same in every figure."""
    names = dict.fromkeys(str(record["series"]) for record in figure.records if "series" in record)
    place = {name: index for index, name in enumerate({**dict.fromkeys(order), **names})}
    if not all(name in order for name in names):
        place = {name: index for index, name in enumerate(names)}
    markers = list(MARKERS)
    return {
        name: Style(COLOURS[place[name] % 10], markers[(place[name] + place[name] // 10) % 5])
        for name in names
    }


@contextmanager
def drawing() -> Iterator[None]:
    with mpl.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has its own fonts
        yield


def panel() -> Axes:
    """With fixed margins, since fitting them would double the time."""
    return Canvas(figsize=PANEL).add_axes((0.17, 0.16, 0.8, 0.74))


def svg(axes: Axes) -> str:
    text = io.StringIO()
    canvas: Any = axes.figure
    canvas.savefig(
        text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
    )
    return text.getvalue()


def svgs(figure: Figure, looks: dict[str, Style]) -> Iterator[tuple[str, str]]:
    """Each panel's title and picture."""
    if figure.kind in ("heatmap", "boards"):
        yield figure.title, svg(_grid(figure))
        return
    for title, records in _by(figure.records, "panel").items():
        axes = panel()
        _draw_series(axes, figure, title, records, looks)
        yield title or figure.title, svg(axes)


def save(figure: Figure, path: Path) -> None:
    with drawing():
        canvas: Any = _grid(figure).figure if figure.kind in ("heatmap", "boards") else _all(figure)
        canvas.suptitle(textwrap.fill(figure.title, int(11 * canvas.get_figwidth())))
        content = io.BytesIO()
        canvas.savefig(content, format="png", dpi=120)
    files.write(path, content.getvalue())


def _all(figure: Figure) -> Canvas:
    panels, looks = _by(figure.records, "panel"), styles(figure)
    across = 2 if len(panels) == 4 else min(3, max(1, len(panels)))
    down = math.ceil(len(panels) / across)
    width = max(6.0, PANEL[0] * across)
    in_legend = max(1, min(len(looks), int(width * 12 / (8 + max(map(len, looks), default=0)))))
    height = PANEL[1] * down + 0.5 + 0.22 * math.ceil(len(looks) / in_legend)
    canvas = Canvas(figsize=(width, height), layout="constrained")
    for index, (title, records) in enumerate(panels.items(), 1):
        _draw_series(canvas.add_subplot(down, across, index), figure, title, records, looks)
    keys = [Line2D([], [], color=look.colour, marker=look.marker) for look in looks.values()]
    canvas.legend(keys, list(looks), loc="outside lower center", ncols=in_legend, frameon=False)
    return canvas


def _by(records: Records, key: str) -> dict[str, Records]:
    groups: dict[str, Records] = defaultdict(list)
    for record in records:
        groups[str(record.get(key, ""))].append(record)
    return groups


def _points(records: Records) -> tuple[list[Any], np.ndarray]:
    """The distinct x, and for each the mean y, low and high, as (3, x)."""
    at: dict[Any, Records] = defaultdict(list)
    for record in records:
        if record["y"] is not None:
            at[record["x"]].append(record)

    def mean(same: Records, key: str) -> float:
        return fmean(r["y"] if r.get(key) is None else r[key] for r in same)

    return list(at), np.array([[mean(at[x], key) for x in at] for key in ("y", "low", "high")])


def _draw_series(
    axes: Axes, figure: Figure, title: str, records: Records, looks: dict[str, Style]
) -> None:
    every_x = list(dict.fromkeys(record["x"] for record in records))
    named = figure.kind == "bars" or any(type(x) not in (int, float) for x in every_x)
    series = {name: _points(part) for name, part in _by(records, "series").items()}
    if not named:
        scale(axes, "x", every_x, spread=30)
    if figure.kind != "bars":
        scale(axes, "y", [y for _, points in series.values() for y in points[0]], spread=300)
    for index, (name, (xs, points)) in enumerate(series.items()):
        x = np.array([every_x.index(value) for value in xs] if named else xs, dtype=float)
        x, (y, low, high), look = np.sort(x), points[:, x.argsort()], looks[name]
        errors = np.abs([y - low, high - y]) if (high > low).any() else None
        if figure.kind == "bars":
            width = 0.8 / len(series)
            axes.bar(x - 0.4 + width * (index + 0.5), y, width, yerr=errors, color=look.colour)
            continue
        every = max(1, len(x) // 8)
        axes.plot(x, y, color=look.colour, marker=look.marker, ms=4, lw=1.3, markevery=every)
        if errors is not None:
            axes.fill_between(x, low, high, color=look.colour, alpha=0.13, lw=0)
    if named:
        width = max(6, 48 // len(every_x))
        axes.set_xlim(-0.5, len(every_x) - 0.5)
        axes.set_xticks(range(len(every_x)), [textwrap.fill(str(x), width) for x in every_x])
    elif 1 < len(every_x) <= 6:
        axes.set_xticks(every_x)
    axes.grid(axis="y")
    axes.set(title=textwrap.shorten(title, 56), xlabel=figure.x_label, ylabel=figure.y_label)


def scale(axes: Axes, which: str, values: list[float], *, spread: float) -> None:
    """Logarithmic where the values are positive and differ by more than `spread` times."""
    axis = getattr(axes, f"{which}axis")
    if values and min(values) > 0 and max(values) > spread * min(values):
        getattr(axes, f"set_{which}scale")("log")
        steps = (1.0,) if max(values) > 100 * min(values) else (1.0, 2.0, 5.0)
        axis.set_major_locator(LogLocator(subs=steps, numticks=7))
        axis.set_minor_locator(NullLocator())
    else:
        whole = bool(values) and all(isinstance(value, int) for value in values)
        axis.set_major_locator(MaxNLocator(5, integer=whole, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: _tick(value)))


def _tick(value: float) -> str:
    return f"{value:,.6g}" if 1e-3 <= abs(value) < 1e6 else number(round(value, 20))


def _grid(figure: Figure) -> Axes:
    if figure.kind == "boards":
        return draw_boards(figure)
    rows, columns = (list(_by(figure.records, key)) for key in ("row", "column"))
    grid = np.full((len(rows), len(columns)), np.nan)
    for row, records in _by(figure.records, "row").items():
        for column, same in _by(records, "column").items():
            if known := [record["value"] for record in same if record["value"] is not None]:
                grid[rows.index(row), columns.index(column)] = fmean(known)
    size = (max(5.0, 2.4 + 0.45 * len(columns)), max(3.5, 2.2 + 0.34 * len(rows)))
    axes = Canvas(figsize=size, layout="constrained").add_subplot()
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
    return axes
