"""Pictures as a matplotlib figure, in the colours of the user's own matplotlib style.

It runs inside other people's programs, so it uses no pyplot and sets no rcParams.
"""

import io
import re
import textwrap
import unicodedata
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.text import Text
from matplotlib.textpath import TextToPath
from matplotlib.ticker import FuncFormatter, MaxNLocator

from bench.errors import UsageError
from bench.explaining.engine import Explained
from bench.explaining.explanation import Explanation

from . import explanations
from .charts import shortened
from .drawing import (
    Bar,
    Chart,
    Colour,
    Dots,
    Image,
    Label,
    Line,
    Mark,
    Panel,
    Picture,
    Ramp,
    Strip,
    Word,
    Words,
)
from .scales import Scale, tick_label

# In inches.
WIDTH, MARGIN, LANE, NAMES, COLUMN = 8.0, 0.2, 0.25, 3.4, 2.0
SIZE, SMALL = 9.5, 8.0  # in points
SOFT = 0.7  # the opacity of lesser text
DPI = 130
MOST_WORDS = 10_000
MOST_LETTERS = 1000  # in a paragraph
NAME_LINES = 3  # a longer name loses its middle


class Plot(Figure):
    """A notebook shows it, although pyplot does not know it."""

    def _repr_png_(self) -> bytes:
        return self.encoded("png")

    def encoded(self, kind: str) -> bytes:
        content = io.BytesIO()
        self.savefig(content, format=kind)
        return content.getvalue()


def plot(explanation: Explanation, feature: Any, top: int | None) -> Plot:
    return figure(*explanations.pictures(explanation, feature, top))


def file_of_row(calls: list[Explained], top: int | None, kind: str) -> tuple[bytes, list[str]]:
    """For the command: one row under each method as a file of this kind, and notes on it."""
    each = [Explanation.of(call)[0] for call in calls]
    picture = explanations.of_row(each, explanations.checked(top))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        content = figure([picture], explanations.basis(each)).encoded(kind)
    lacking = any("Glyph" in str(warning.message) for warning in caught)
    note = "some characters show as boxes, as no installed font has them"
    return content, [note] if lacking else []


def figure(pictures: list[Picture], ending: str) -> Plot:
    bodies = [panel.body for picture in pictures for panel in picture.panels]
    words = [word for body in bodies if isinstance(body, Words) for word in body.words]
    if (count := sum(len(word.text.split()) for word in words)) > MOST_WORDS:
        raise UsageError(
            f"a plot holds {MOST_WORDS:,} words, and these are {count:,}; plot fewer rows, or "
            "show the explanation in a notebook"
        )
    columns = max(len(picture.panels) if picture.aligned else 1 for picture in pictures)
    sheet = _Sheet(max(WIDTH, NAMES + COLUMN * columns))
    for picture in pictures:
        sheet.paragraph(picture.title, size=12, weight="bold")
        sheet.paragraph(picture.about)
        for name, text in picture.quotes:
            sheet.paragraph(f"{name}: {text}", size=10)
        sheet.y += 0.08
        _draw_panels(sheet, picture)
    swatches = dict.fromkeys(swatch for picture in pictures for swatch in picture.swatches)
    _draw_swatches(sheet, list(swatches))
    sheet.paragraph(
        f"{max((one.key for one in pictures), key=len)} {ending}", size=SMALL, alpha=SOFT
    )
    return sheet.finished()


class _Sheet:
    """A figure that is filled from the top. Places are in inches from its top left corner.

    y: how far it is filled.
    """

    def __init__(self, width: float) -> None:
        self.figure = Plot(dpi=DPI)
        self.figure.set_layout_engine("none")
        self.width, self.y = width, MARGIN
        self.ink = mpl.rcParams["text.color"]
        self._usual = _characters(font_manager.findfont(font_manager.FontProperties()))
        self._axes: list[tuple[Axes, tuple[float, float, float, float]]] = []
        self._texts: list[Text] = []
        self._ruler = TextToPath()

    def font(self, text: str, size: float = SIZE, weight: str = "normal") -> dict[str, Any]:
        """Properties under which it stays text, with any installed fonts that it needs."""
        others = list(
            dict.fromkeys(filter(None, map(_family_with, sorted(set(text) - self._usual))))
        )
        family = [*mpl.rcParams["font.family"], *others]
        weight = "normal" if others else weight  # which they may lack
        return {
            "family": family,
            "size": size,
            "weight": weight,
            "parse_math": False,
            "usetex": False,
        }

    def length(self, text: str, size: float = SIZE, weight: str = "normal") -> float:
        look = self.font(text, size, weight)
        font = font_manager.FontProperties(family=look["family"], size=size, weight=look["weight"])
        return float(self._ruler.get_text_width_height_descent(text, font, False)[0] / 72)

    def cut(self, text: str, room: float, size: float = SIZE, weight: str = "normal") -> str:
        """On one line, and without its middle if it is too long."""
        whole = text = shortened(" ".join(text.split()), 200)
        while len(text) > 3 and (length := self.length(text, size, weight)) > room:
            text = shortened(whole, max(3, min(len(text) - 1, int(len(text) * room / length))))
        return text

    def wrapped(
        self, text: str, room: float, size: float = SIZE, weight: str = "normal"
    ) -> list[str]:
        """In lines, which break after a space or "_" where they can."""
        lines = [""]
        for part in re.findall(r"[^ _]{1,20}[ _]?|.", " ".join(text.split())):
            if self.length(lines[-1] + part, size, weight) > room:
                lines.append("")
            lines[-1] += part
        return [line.strip() for line in lines]

    def write(
        self, x: float, y: float, text: str, size: float = SIZE, weight: str = "normal", **look: Any
    ) -> None:
        """`y` is its baseline."""
        self._texts.append(self.figure.text(x, y, text, **self.font(text, size, weight), **look))

    def paragraph(self, text: str, size: float = SIZE, weight: str = "normal", **look: Any) -> None:
        room = 0.97 * (self.width - 2 * MARGIN)  # hinting may widen what was measured
        for line in filter(None, self.wrapped(shortened(text, MOST_LETTERS), room, size, weight)):
            self.y += 1.45 * size / 72
            self.write(MARGIN, self.y - 0.3 * size / 72, line, size, weight=weight, **look)

    def axes(self, x: float, width: float, height: float, *, bare: bool = False) -> Axes:
        axes = self.figure.add_axes((0, 0, 1, 1))
        self._axes.append((axes, (x, self.y, width, height)))
        if bare:
            axes.set_axis_off()
        return axes

    def finished(self) -> Plot:
        across, down = self.width, self.y + MARGIN
        self.figure.set_size_inches(across, down)
        for axes, (x, y, width, height) in self._axes:
            axes.set_position((x / across, 1 - (y + height) / down, width / across, height / down))
        for text in self._texts:
            x, y = text.get_position()
            text.set_position((x / across, 1 - y / down))
        return self.figure


@cache
def _family_with(character: str) -> str | None:
    """The first installed font that has it. matplotlib's own last resort has only boxes."""
    fonts = sorted((font.name, font.fname) for font in font_manager.fontManager.ttflist)
    real = (font for font in fonts if not font[0].startswith("Last Resort"))
    return next((name for name, file in real if character in _characters(file)), None)


@cache
def _characters(font_file: str) -> frozenset[str]:
    try:
        return frozenset(map(chr, font_manager.get_font(font_file).get_charmap()))
    except (OSError, RuntimeError):  # matplotlib's list of fonts outlives their files
        return frozenset()


def _rgb(colour: Colour | np.ndarray) -> Any:
    return np.asarray(colour) / 255


def _draw_panels(sheet: _Sheet, picture: Picture) -> None:
    panels, first = picture.panels, picture.panels[0].body
    left = MARGIN + (_room_for_names(sheet, panels) if isinstance(first, Chart) else 0)
    count = len(panels) if picture.aligned else 1
    if isinstance(first, Image):
        count = 2 if len(panels) in (2, 4) else 3
    step = (sheet.width - left) / count
    for start in range(0, len(panels), count):
        top, bottoms = sheet.y, []
        line = panels[start : start + count]
        for place, panel in enumerate(line):
            x, width, sheet.y = left + place * step, step - MARGIN, top
            if any(one.heading for one in line):
                sheet.y += 0.2
                heading = sheet.cut(panel.heading, width, weight="bold")
                sheet.write(x, sheet.y - 0.06, heading, weight="bold")
            if any(one.caption for one in line):
                sheet.y += 0.17
                caption = sheet.cut(panel.caption, width, SMALL)
                sheet.write(x, sheet.y - 0.07, caption, SMALL, alpha=SOFT)
            if isinstance(panel.body, Chart):
                _draw_chart(sheet, panel.body, x, width, named=place == 0)
            elif isinstance(panel.body, Words):
                _draw_words(sheet, panel.body.words, x, width)
            else:
                _draw_image(sheet, panel.body.pixels, x, width)
            if panel.ramp is not None:
                _draw_ramp(sheet, panel.ramp, x)
            bottoms.append(sheet.y)
        sheet.y = max(bottoms) + 0.15


def _names(sheet: _Sheet, chart: Chart) -> list[str]:
    """Each lane's name and note. Long ones wrap, since a cut may lose what tells them apart."""
    names = []
    for lane in chart.lanes:
        note = sheet.cut(lane.note, 0.8 * NAMES)
        name = sheet.cut(lane.name, (NAME_LINES - 0.5) * NAMES - sheet.length(note))
        *lines, last = sheet.wrapped(name, NAMES)
        fits = sheet.length(f"{last} {note}") <= NAMES
        lines += [f"{last} {note}"] if fits else [last, note]
        names.append("\n".join(lines).strip())
    return names


def _room_for_names(sheet: _Sheet, panels: list[Panel]) -> float:
    charts = [panel.body for panel in panels if isinstance(panel.body, Chart)]
    if (up := charts[0].up) is not None:
        return 0.5 + _tick_length(sheet, up)
    names = (name for chart in charts for name in _names(sheet, chart))
    return 0.12 + max(sheet.length(line) for name in names for line in name.split("\n"))


def _tick_length(sheet: _Sheet, scale: Scale) -> float:
    return max(sheet.length(tick_label(value), SMALL + 0.5) for value in [0, *scale.ticks()])


def _draw_chart(sheet: _Sheet, chart: Chart, x: float, width: float, *, named: bool) -> None:
    count, names = len(chart.lanes), _names(sheet, chart)
    lines = 1 + max(name.count("\n") for name in names)
    height = LANE * max(chart.height, 0.3 + 0.65 * lines) * (count if chart.up is None else 1.5)
    axes = sheet.axes(x, width, height)
    sheet.y += height + (0.45 if chart.label else 0)
    for place, lane in enumerate(chart.lanes):
        for mark in lane.marks:
            _draw_mark(sheet, axes, chart, mark, floor=count - 1 - place)
    ends = np.array([chart.across.low, chart.across.high])
    if chart.across.logarithmic:
        axes.set_xscale("log")
        axes.minorticks_off()
    else:
        fitting = int(width / (_tick_length(sheet, chart.across) + 0.2))
        axes.xaxis.set_major_locator(MaxNLocator(max(2, min(7, fitting)), steps=[1, 2, 5, 10]))
    axes.set_xlim(*(10**ends if chart.across.logarithmic else ends))
    ticks = FuncFormatter(lambda value, _: tick_label(round(value, 15) + 0.0))
    axes.xaxis.set_major_formatter(ticks)
    axes.tick_params(labelsize=SMALL + 0.5)
    axes.grid(False)
    axes.spines[["top", "right"]].set_visible(False)
    label = sheet.cut(chart.label, width)
    axes.set_xlabel(label, **sheet.font(label))
    if not chart.label:
        axes.set_xticks([])
        axes.spines["bottom"].set_visible(False)
    if chart.up is not None:
        axes.set_ylim(chart.up.low, chart.up.high)
        axes.yaxis.set_major_formatter(ticks)
        axes.set_ylabel(chart.up_label, **sheet.font(chart.up_label))
        return
    names = names if named else []
    axes.set_yticks(count - 0.5 - np.arange(len(names)), names, **sheet.font("".join(names)))
    axes.set_ylim(0, count)
    axes.tick_params("y", length=0)
    axes.spines["left"].set_visible(False)
    axes.hlines(range(1, count), *axes.get_xlim(), sheet.ink, alpha=0.12, linewidth=0.6, zorder=1)


def _draw_mark(sheet: _Sheet, axes: Axes, chart: Chart, mark: Mark, floor: int) -> None:
    """`floor` is where its lane begins."""
    match mark:
        case Bar(start, end, colour):
            bar = Rectangle((start, floor + 0.18), end - start, 0.64, color=_rgb(colour), zorder=3)
            axes.add_patch(bar).set_linewidth(0)
        case Line(x, y, width, colour):
            ink, order = (sheet.ink, 4) if colour is None else (_rgb(colour), 2)
            axes.plot(x, np.add(y, floor), color=ink, linewidth=0.8 * width, zorder=order)
        case Dots(x, y, colours):
            axes.scatter(x, y + floor, 9, _rgb(colours), alpha=0.75, linewidths=0, zorder=3)
        case Label(x, text, side):
            shift, align = (-3, "right") if side == "left" else (3, "left")
            place: dict[str, Any] = {
                "textcoords": "offset points",
                "ha": align,
                "va": "center_baseline",
            }
            font = sheet.font(text, SMALL + 0.5)
            axes.annotate(
                text, (x, floor + 0.5), (shift, 0), annotation_clip=False, **place, **font
            )
        case Strip(pixels):
            extent = chart.across.low, chart.across.high, floor, floor + 1
            axes.imshow(pixels, extent=extent, aspect="auto", interpolation="nearest")


def _draw_image(sheet: _Sheet, pixels: np.ndarray, x: float, width: float) -> None:
    height = width * float(np.clip(pixels.shape[0] / pixels.shape[1], 0.3, 2))
    sheet.axes(x, width, height, bare=True).imshow(pixels, aspect="auto", interpolation="nearest")
    sheet.y += height


def _draw_ramp(sheet: _Sheet, ramp: Ramp, x: float) -> None:
    sheet.y += 0.08
    left = x + sheet.length(ramp.low, SMALL) + 0.06
    sheet.axes(left, 1.0, 0.1, bare=True).imshow(
        ramp.colours, aspect="auto", interpolation="bilinear"
    )
    sheet.y += 0.1
    sheet.write(x, sheet.y - 0.01, ramp.low, SMALL, alpha=SOFT)
    sheet.write(left + 1.06, sheet.y - 0.01, ramp.high, SMALL, alpha=SOFT)


def _draw_swatches(sheet: _Sheet, swatches: list[tuple[Colour, str]]) -> None:
    x, sheet.y = MARGIN, sheet.y + (0.12 if swatches else 0)
    for colour, meaning in swatches:
        sheet.write(x, sheet.y - 0.02, "■", SMALL, color=_rgb(colour))
        sheet.write(x + 0.14, sheet.y - 0.02, meaning, SMALL, alpha=SOFT)
        x += 0.35 + sheet.length(meaning, SMALL)


def _draw_words(sheet: _Sheet, words: list[Word], x: float, width: float) -> None:
    lines = list(_lines(sheet, words, width))
    height = LANE * max(1, len(lines))
    axes = sheet.axes(x, width, height, bare=True)
    sheet.y += height
    from_right = _is_right_to_left("".join(word.text for word in words)) or False
    boxes, colours = [], []
    for number, line in enumerate(lines):
        top, left = LANE * number, width - sum(room for _, room in line) if from_right else 0.0
        for word, room in _from_the_left(line, from_right):
            right = left + room
            boxes.append([(left, top), (right, top), (right, top + 0.22), (left, top + 0.22)])
            colours.append((*_rgb(word.colour), word.strength))
            axes.text(
                left + room / 2, top + 0.16, word.text, ha="center", **sheet.font(word.text, 10)
            )
            if word.underlined:
                axes.plot([left + 0.03, right - 0.03], [top + 0.2] * 2, color=sheet.ink, lw=0.6)
            left = right
    axes.add_collection(PolyCollection(boxes, facecolors=colours, linewidths=0, snap=True))
    axes.set(xlim=(0, width), ylim=(height, 0))


_Placed = list[tuple[Word, float]]  # each with the room that it takes


def _lines(sheet: _Sheet, words: list[Word], width: float) -> Iterator[_Placed]:
    line: _Placed = []
    for word in words:
        for part in word.text.split():
            for piece in textwrap.wrap(part, 24):  # some scripts have no spaces
                room = sheet.length(piece, 10) + 0.06
                if sum(taken for _, taken in line) + room > width:
                    yield line
                    line = []
                line.append((replace(word, text=piece), room))
    yield line


def _is_right_to_left(text: str) -> bool | None:
    """By its first letter that has a direction."""
    kinds = (unicodedata.bidirectional(letter) for letter in text)
    return next((kind != "L" for kind in kinds if kind in ("L", "R", "AL")), None)


def _from_the_left(line: _Placed, from_right: bool) -> _Placed:
    """The words as they stand. Those in a run of the other direction keep their own order."""
    ordered: _Placed = []
    other = not from_right
    for is_other, run in groupby(line, lambda pair: _is_right_to_left(pair[0].text) is other):
        ordered += list(run)[:: -1 if is_other else 1]
    return ordered[::-1] if from_right else ordered
