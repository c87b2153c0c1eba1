"""One row's explanations side by side: signed bars, coloured words or heat maps."""

import base64
import io
import math
from dataclasses import dataclass, field, replace

import numpy as np

from bench.storage.examples import Row

from .wording import number

RAISES, LOWERS = (226, 74, 51), (42, 125, 225)  # either shows on white and on black
MOST_FEATURES, OF_FIRST = 14, 8  # bars for a row, and how many of them the first method chooses


@dataclass(frozen=True)
class MethodValues:
    """A method's attributions of a row: (features,), or (height, width) for an image.

    tag: its part in the verdict. score: its score on this row, in words.
    """

    method: str
    values: np.ndarray
    tag: str = ""
    score: str = ""


@dataclass(frozen=True)
class Mark:
    """A bar or a word. share: its value, from -1 to 1 of the answer's largest."""

    name: str
    cell: str
    value: str
    share: float

    @property
    def colour(self) -> str:
        """As "red,green,blue"."""
        return ",".join(map(str, RAISES if self.share > 0 else LOWERS))


@dataclass(frozen=True)
class Panel:
    """One answer, with marks or a picture. largest: the value that fills a bar or a colour."""

    answer: MethodValues
    largest: str
    marks: list[Mark] = field(default_factory=list)
    picture: str = ""


@dataclass(frozen=True)
class Drawing:
    """One row, with a panel for each method.

    kind: "bars", "words" or "maps".
    picture: an image as it is, as a data address.
    """

    row: Row
    kind: str
    panels: list[Panel]
    picture: str = ""

    raises, lowers = (",".join(map(str, colour)) for colour in (RAISES, LOWERS))


def draw(row: Row, answers: list[MethodValues], *, is_text: bool) -> Drawing:
    if row.picture is not None:
        panels = [
            Panel(answer, number(_largest(answer)), picture=_picture(row.picture, answer))
            for answer in answers
        ]
        return Drawing(row, "maps", panels, _picture(row.picture, None))
    if is_text:
        return Drawing(row, "words", [_words(row, answer) for answer in answers])
    shown = _leading_features(answers)
    return Drawing(row, "bars", [_bars(row, answer, shown) for answer in answers])


def _largest(answer: MethodValues) -> float:
    return float(np.abs(answer.values).max())


def _mark(name: str, cell: str, value: float, largest: float) -> Mark:
    """Its value is written to three digits of the largest, so that a column reads evenly."""
    if 0.01 <= largest < 1e5:
        places = max(0, 2 - math.floor(math.log10(largest)))
        text = f"{value:+,.{places}f}" if round(value, places) else "0"
    else:
        text = f"{value:+.1e}".replace("e-0", "e-").replace("e+0", "e") if value else "0"
    return Mark(name, cell, text, round(value / (largest or 1.0), 3))


def _words(row: Row, answer: MethodValues) -> Panel:
    largest = _largest(answer)
    pairs = zip(row.names, answer.values.tolist(), strict=False)  # padding has no words
    return Panel(answer, number(largest), [_mark(word, "", v, largest) for word, v in pairs])


def _leading_features(answers: list[MethodValues]) -> list[int]:
    """The first method's top features, then each method's first, each one's second, and so on."""
    orders = np.array([np.argsort(-np.abs(answer.values), kind="stable") for answer in answers])
    wanted = [*orders[0, :OF_FIRST].tolist(), *orders.T[:MOST_FEATURES].flatten().tolist()]
    chosen = list(dict.fromkeys(wanted))[:MOST_FEATURES]
    return sorted(chosen, key=lambda at: -abs(answers[0].values[at]))


def _bars(row: Row, answer: MethodValues, shown: list[int]) -> Panel:
    largest, marks = _largest(answer), []
    for at in shown:
        name = row.names[at] if at < len(row.names) else f"feature {at}"
        cell = row.cells[at] if row.cells and at < len(row.cells) else ""
        marks.append(_mark(name, cell, float(answer.values[at]), largest))
    if len(others := np.delete(answer.values, shown)):
        # No bar, since a sum may be far longer than any feature's.
        rest = _mark(f"the other {len(others):,}, summed", "", float(others.sum()), largest)
        marks.append(replace(rest, share=0.0))
    return Panel(answer, number(largest), marks)


def _picture(file: bytes, answer: MethodValues | None) -> str:
    """The image or, with an answer, its heat map over a pale grey copy of it."""
    from PIL import Image

    image = Image.open(io.BytesIO(file), formats=["PNG", "JPEG"])
    kind, size = str(image.format), image.size
    pixels = np.asarray(image.convert("RGB"))
    if answer is not None:
        shares = (answer.values / (_largest(answer) or 1.0)).astype(np.float32)
        heat = np.asarray(Image.fromarray(shares).resize(size, Image.Resampling.NEAREST))[..., None]
        pale = 150 + 0.4 * pixels.mean(2, keepdims=True)
        strength = 0.9 * np.abs(heat)
        pixels = (1 - strength) * pale + strength * np.where(heat > 0, RAISES, LOWERS)
    content = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(content, kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(content.getvalue()).decode()}"
