"""The parts of a picture of attributions, whatever shows it.

`rows.py` and `features.py` draw each kind of picture once, from these parts. `plots.py` turns them
into a matplotlib figure, and drawing.html.jinja into HTML, which is quicker and suits any width.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .scales import Scale

Colour = tuple[int, int, int]

# Each shows on white and on black.
RAISES, LOWERS, UNSIGNED = (226, 74, 51), (42, 125, 225), (0, 158, 115)
LOW, HIGH, GREY = (116, 72, 214), (240, 160, 20), (140, 140, 140)
STRONGEST = 0.7  # the opacity of a colour behind text or a line
INTERVAL = 1.96  # standard errors on each side of a 95% interval
WHISKERS = "Whiskers are 95% intervals."
SIGNS = ((RAISES, "raises the output"), (LOWERS, "lowers it"))


@dataclass(frozen=True)
class Bar:
    start: float
    end: float
    colour: Colour


@dataclass(frozen=True)
class Line:
    """It breaks at a NaN. Without a colour, it has that of the text."""

    x: Sequence[float] | np.ndarray
    y: Sequence[float] | np.ndarray
    width: float = 1.0
    colour: Colour | None = None


@dataclass(frozen=True)
class Dots:
    """colours: (dots, 3)."""

    x: np.ndarray
    y: np.ndarray
    colours: np.ndarray


@dataclass(frozen=True)
class Label:
    """Text on one side of a place."""

    x: float
    text: str
    side: Literal["left", "right"]


@dataclass(frozen=True)
class Strip:
    """Colours behind a whole lane. pixels: (1, steps, 4) bytes."""

    pixels: np.ndarray


Mark = Bar | Line | Dots | Label | Strip


@dataclass(frozen=True)
class Lane:
    """A named stripe of a chart, in which y runs from 0 at the bottom to 1.

    note: follows the name, in a softer colour.
    """

    name: str
    note: str
    marks: list[Mark]


@dataclass(frozen=True)
class Chart:
    """Lanes over one axis, which has ticks only if it has a label.

    height: of a lane, in lines of text.
    up: for a chart of one lane, a scale for y.
    """

    across: Scale
    label: str
    lanes: list[Lane]
    height: float = 1.0
    up: Scale | None = None
    up_label: str = ""


@dataclass(frozen=True)
class Word:
    """A word or a longer piece of a text. strength: the opacity of its colour."""

    text: str
    value: str = ""
    colour: Colour = GREY
    strength: float = 0.0
    underlined: bool = False


@dataclass(frozen=True)
class Words:
    words: list[Word]


@dataclass(frozen=True)
class Image:
    """pixels: (height, width, 3) bytes."""

    pixels: np.ndarray
    description: str


@dataclass(frozen=True)
class Ramp:
    """The key of a scale of colours. colours: (1, steps, 4) bytes. low, high: name its ends."""

    colours: np.ndarray
    low: str
    high: str


@dataclass(frozen=True)
class Panel:
    """tag: follows the heading. caption: a line under it."""

    body: Chart | Words | Image
    heading: str = ""
    tag: str = ""
    caption: str = ""
    ramp: Ramp | None = None


@dataclass(frozen=True)
class Picture:
    """Panels under one title.

    about: a sentence on what is shown. key, swatches: how to read it.
    quotes: named texts that stand before the panels.
    aligned: the panels are charts with the same lanes, which stand side by side.
    """

    title: str
    about: str
    panels: list[Panel]
    key: str = ""
    swatches: Sequence[tuple[Colour, str]] = ()
    quotes: Sequence[tuple[str, str]] = ()
    aligned: bool = False


def by_sign(value: float) -> Colour:
    return RAISES if value > 0 else LOWERS


def column_name(name: str) -> str:
    """A column of a file without a header goes by its number, which alone would read as a value."""
    return f"column {name}" if name.isdecimal() else name


def written(value: float, largest: float, sign: Literal["+", "-"] = "+") -> str:
    """To three digits of the largest, so that a column reads evenly."""
    if 0.01 <= largest < 1e7:
        places = max(0, 2 - math.floor(math.log10(largest)))
        return f"{value:{sign},.{places}f}" if round(value, places) else "0"
    return f"{value:{sign}.1e}".replace("e-0", "e-").replace("e+0", "e") if value else "0"


def upright(x: float, bottom: float = 0.0, top: float = 1.0, width: float = 0.7) -> Line:
    return Line([x, x], [bottom, top], width, GREY if width < 1 else None)


def whisker(middle: float, half: float) -> list[Mark]:
    """An interval with a stroke at each end; nothing where it is unknown or has no length."""
    if not half > 0:
        return []
    low, high = middle - half, middle + half
    x = [low, low, math.nan, low, high, math.nan, high, high]
    return [Line(x, [0.35, 0.65, math.nan, 0.5, 0.5, math.nan, 0.35, 0.65])]


def from_zero(value: float, half: float, largest: float, colour: Colour) -> list[Mark]:
    """A bar with its interval, and its number across the axis from it."""
    text = written(value, largest)
    if value < 0:
        label = Label(max(0.0, value + half), text, "right")
    else:
        label = Label(min(0.0, value - half), text, "left")
    return [upright(0), Bar(0.0, value, colour), *whisker(value, half), label]


def size_bar(size: float, half: float, largest: float) -> list[Mark]:
    """The same for what has no sign. The number follows it."""
    label = Label(size + half, written(size, largest, "-"), "right")
    return [Bar(0.0, size, LOW), *whisker(size, half), label]


def around_zero(largest: float) -> Scale:
    return Scale.around([-(largest or 1.0), largest or 1.0])


def padded(values: Sequence[float] | np.ndarray, left: float, right: float) -> Scale:
    """A scale around the values, with room for labels, in shares of its length."""
    scale = Scale.around([float(np.min(values)), float(np.max(values))])
    length = scale.high - scale.low
    return Scale(scale.low - left * length, scale.high + right * length)
