"""One row under one method or several: a waterfall or bars, words, heat maps, or channels."""

import math
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from bench.core.declarations import Returns

from .charts import shortened
from .drawing import (
    GREY,
    INTERVAL,
    LOWERS,
    RAISES,
    SIGNS,
    STRONGEST,
    UNSIGNED,
    WHISKERS,
    Bar,
    Chart,
    Image,
    Label,
    Lane,
    Line,
    Mark,
    Panel,
    Picture,
    Ramp,
    Strip,
    Word,
    Words,
    around_zero,
    by_sign,
    column_name,
    from_zero,
    padded,
    upright,
    whisker,
    written,
)
from .scales import Scale
from .wording import number

TOP = 14  # features, channels or sources
WHOLE_CONTEXT, MOST_QUOTED = 2500, 600  # letters; a longer context shows only its top sources
FAINT = 0.05  # of the largest value; a source with less is not among the top ones
MOST_CHANNELS = 32  # a row of two axes with more is drawn as an image, and so is a square one
MOST_STEPS = 500  # of a series; neighbours share a colour beyond that
FULL_COLOUR = 0.98  # the quantile of a map's sizes, so that a few pixels cannot pale the rest
SPECKLED = 0.75  # the correlation of neighbouring pixels, under which a map is hard to read
LEAST_SMOOTHED, SMOOTHING = 64, 1 / 50  # a map's side, and the share of it that is blurred
# For a map without a sign, from its least to its most. One hue would be a wash over the photo.
HEAT = np.array([(50, 15, 95), (45, 105, 145), UNSIGNED, (140, 210, 70), (255, 235, 40)])
GAP = 1e-3  # of the values' sizes: what a sum may miss before a waterfall shows it


@dataclass(frozen=True)
class Row:
    """One row as a person sees it.

    target: the name of the explained output, where the model has several. explains: what that is.
    names, cells, pixels, numbers, question, answer: as in `Shown`.
    """

    title: str
    target: str
    output: float
    is_text: bool
    names: list[str]
    cells: list[str] | None = None
    pixels: np.ndarray | None = None
    numbers: np.ndarray | None = None
    question: str | None = None
    answer: str | None = None
    explains: str = "the output"


@dataclass(frozen=True)
class MethodValues:
    """A method's attributions of a row: (features,), or a map of its pixels or numbers.

    start: the base value, if it is known. errors: standard errors.
    tag: its part in the verdict. score: its score on this row, in words.
    """

    method: str
    values: np.ndarray
    returns: Returns = "contributions"
    start: float | None = None
    errors: np.ndarray | None = None
    tag: str = ""
    score: str = ""

    @property
    def has_sign(self) -> bool:
        """Grad-CAM, attention and masks say how much a place counts, and not which way."""
        return self.returns == "contributions" or bool((self.values < 0).any())

    @property
    def halves(self) -> np.ndarray:
        """Half of each value's interval; 0 where it is unknown."""
        errors = np.zeros_like(self.values) if self.errors is None else self.errors
        return INTERVAL * np.nan_to_num(errors)


def draw(row: Row, answers: list[MethodValues], top: int = TOP) -> Picture:
    """The kind of picture that suits the row. `top`: how many features or channels it shows."""
    if row.pixels is not None:
        return _of_image(row, row.pixels, answers)
    if row.numbers is not None and not _is_series(row.numbers):
        grey = (255 * np.nan_to_num(_stretched(row.numbers))).astype(np.uint8)
        return _of_image(row, grey[..., None].repeat(3, 2), answers)
    key = "The stronger the colour, the larger the value."
    if row.numbers is not None:
        drawn = [_channels(row.numbers, answer, top) for answer in answers]
        key += " Each line is a channel."
    elif row.is_text:
        drawn = [_words(row, answer, top) for answer in answers]
        if any(answer.values.min(initial=0) < 0 for answer in answers):
            key += " What lowers the output is also underlined."
    else:
        return _of_table(row, answers, top)
    return _picture(row, answers, drawn, key, [answer.has_sign for answer in answers])


def _picture(
    row: Row, answers: list[MethodValues], drawn: list[Panel], key: str, signs: list[bool]
) -> Picture:
    """With each method's name, and its base value where they differ."""
    starts = {
        answer.method: "" if answer.start is None else number(answer.start)
        for answer in answers
        if answer.returns == "contributions"  # no other values start anywhere
    }
    shared = min(starts.values()) if len(set(starts.values())) == 1 else ""
    output, quotes = f"The output for {row.target}" if row.target else "The output", []
    if row.answer is not None:
        output, named = "The answer's score", {"Question": row.question, "Answer": row.answer}
        quotes = [(name, shortened(text, MOST_QUOTED)) for name, text in named.items() if text]
    about = f"{output} is {number(row.output)} here"
    about += f", and {shared} on the reference." if shared else "."
    panels = []
    for panel, answer in zip(drawn, answers, strict=True):
        start = starts.get(answer.method)
        own = f"base value {start}" if start and not shared else ""
        caption = "; ".join(filter(None, [answer.score, own, panel.caption]))
        panels.append(replace(panel, heading=answer.method, tag=answer.tag, caption=caption))
    swatches = list(SIGNS) if any(signs) else []
    swatches += [] if all(signs) else [(UNSIGNED, "counts, without a sign")]
    key += " Each explanation has its own scale." if len(answers) > 1 else ""
    return Picture(row.title, about, panels, key.strip(), swatches, quotes)


# A table's row


def _of_table(row: Row, answers: list[MethodValues], top: int) -> Picture:
    """Bars from one axis are easier to compare than waterfalls, and need not add up."""
    shown, first = _leading_features(answers, top), answers[0]
    signs = [answer.returns != "mask" for answer in answers]
    if len(answers) == 1 and first.returns == "contributions" and first.start is not None:
        charts = [_waterfall(row, first, first.start, shown)]
    else:
        label = f"{first.returns} by {first.method}" if len(answers) == 1 else ""
        charts = [_bars(row, answer, shown, label) for answer in answers]
    key = ""
    if any(answer.halves.any() for answer in answers):
        key = WHISKERS
    elif all(answer.errors is not None and not answer.errors.any() for answer in answers):
        key = "The values are exact."
    return replace(_picture(row, answers, [*map(Panel, charts)], key, signs), aligned=True)


def _leading_features(answers: list[MethodValues], top: int) -> list[int]:
    """The first method's top features, then each method's first, each one's second, and so on."""
    orders = np.array([np.argsort(-np.abs(answer.values), kind="stable") for answer in answers])
    wanted = [*orders[0, : top // 2 + 1].tolist(), *orders.T[:top].flatten().tolist()]
    chosen = list(dict.fromkeys(wanted))[:top]
    return sorted(chosen, key=lambda at: -abs(answers[0].values[at]))


def _names(row: Row, at: int) -> tuple[str, str]:
    """A feature's name, and the note that gives its cell."""
    name = row.names[at] if at < len(row.names) else f"feature {at}"
    if row.cells and at < len(row.cells):
        return column_name(name), f"= {row.cells[at]}"
    return name, ""


def _others(others: np.ndarray) -> str:
    return f"the other {len(others):,}, summed"


def _waterfall(row: Row, answer: MethodValues, start: float, shown: list[int]) -> Chart:
    """From the base value at the top, a step for each feature, to the output."""
    values, halves = answer.values, answer.halves
    steps = [(*_names(row, at), values[at], halves[at], by_sign(values[at])) for at in shown]
    if len(others := np.delete(values, shown)):
        steps.append((_others(others), "", others.sum(), 0.0, by_sign(others.sum())))
    gap, largest = row.output - start - values.sum(), float(np.abs(values).max())
    if abs(gap) > GAP * np.abs(values).sum() + 1e-6 * abs(row.output):
        steps.append(("not accounted for", "", gap, 0.0, GREY))
    ends = start + np.cumsum([0.0, *(value for _, _, value, _, _ in steps)])
    reach = np.array([0.0, *(half for _, _, _, half, _ in steps)])
    across = padded([*(ends - reach), *(ends + reach)], 0.12, 0.12)
    largest = max(largest, abs(gap))

    def label(text: str, *taken: float) -> Label:
        """On the side that has more room."""
        if min(taken) - across.low > across.high - max(taken):
            return Label(min(taken), text, "left")
        return Label(max(taken), text, "right")

    def level(name: str, x: float, link: Line) -> Lane:
        return Lane(name, "", [link, upright(x, 0.15, 0.85, 2), label(written(x, largest, "-"), x)])

    lanes = [level("on the reference", start, upright(start, 0, 0.5))]
    for (name, note, value, half, colour), begin, end in zip(steps, ends, ends[1:], strict=False):
        marks: list[Mark] = [upright(begin, 0.5, 1), upright(end, 0, 0.5), Bar(begin, end, colour)]
        marks += [
            *whisker(end, half),
            label(written(value, largest), begin, end - half, end + half),
        ]
        lanes.append(Lane(name, note, marks))
    lanes.append(level("on this row", row.output, upright(ends[-1], 0.5, 1)))
    return Chart(across, row.explains, lanes)


def _bars(row: Row, answer: MethodValues, shown: list[int], label: str) -> Chart:
    values, halves = answer.values, answer.halves
    largest = float((np.abs(values) + halves).max())
    lanes = []
    for at in shown:
        colour = UNSIGNED if answer.returns == "mask" else by_sign(values[at])
        lanes.append(Lane(*_names(row, at), from_zero(values[at], halves[at], largest, colour)))
    if len(others := np.delete(values, shown)):
        # No bar, since a sum may be far longer than any feature's.
        total = Label(0.0, written(others.sum(), largest), "left")
        lanes.append(Lane(_others(others), "", [upright(0), total]))
    return Chart(around_zero(largest), label, lanes)


# Colours on words, steps and pixels


def _tints(answer: MethodValues, shares: np.ndarray, strongest: float) -> np.ndarray:
    """(..., 4) bytes: the colours of `shares`, from -1 to 1, which fade out towards 0."""
    rising = RAISES if answer.has_sign else UNSIGNED
    colours = np.where(shares[..., None] < 0, LOWERS, rising)
    opacity = 255 * strongest * np.abs(shares).clip(max=1)
    return np.concatenate([colours, opacity[..., None].round()], -1).astype(np.uint8)


def _ramp(answer: MethodValues, full: float, strongest: float) -> Ramp:
    """`full`: the value that has the strongest colour."""
    lowest = -1 if answer.has_sign else 0
    colours = _tints(answer, np.linspace(lowest, 1, 9)[None], strongest)
    return Ramp(colours, number(lowest * full + 0.0), number(full))


def _full(values: np.ndarray) -> float:
    sizes = np.abs(values[values != 0])
    return float(np.quantile(sizes, FULL_COLOUR, method="higher")) if len(sizes) else 0.0


def _words(row: Row, answer: MethodValues, top: int) -> Panel:
    largest, found = float(np.abs(answer.values).max(initial=0)), []
    for name, value in zip(row.names, answer.values.tolist(), strict=False):  # padding has no words
        share = value / (largest or 1.0)
        colour = by_sign(value) if answer.has_sign else UNSIGNED
        strength = round(STRONGEST * abs(share), 2)
        found.append(Word(name, written(value, largest), colour, strength, share < -0.1))
    if row.answer is not None and sum(map(len, row.names)) > WHOLE_CONTEXT:
        sizes = np.abs(answer.values[: len(found)])
        leading = np.argsort(-sizes, kind="stable")[:top].tolist()
        found = _only(found, {at for at in leading if sizes[at] >= FAINT * largest})
    return Panel(Words(found), ramp=_ramp(answer, largest, STRONGEST))


def _only(sources: list[Word], kept: set[int]) -> list[Word]:
    """With a count in place of each run of the others."""
    found = []
    for is_kept, run in groupby(range(len(sources)), kept.__contains__):
        some = [sources[at] for at in run]
        if is_kept:
            found += [replace(one, text=shortened(one.text, MOST_QUOTED)) for one in some]
        else:
            found.append(Word(f"[{len(some):,} not shown]"))
    return found


def _is_series(numbers: np.ndarray) -> bool:
    channels, steps = sorted(numbers.shape)
    return channels <= MOST_CHANNELS and channels < steps


def _stretched(numbers: np.ndarray) -> np.ndarray:
    """From 0 to 1. What is missing stays so."""
    known = numbers[np.isfinite(numbers)]
    if not len(known) or known.min() == known.max():
        return numbers * 0 + 0.5
    return np.asarray((numbers - known.min()) / np.ptp(known))


def _channels(numbers: np.ndarray, answer: MethodValues, top: int) -> Panel:
    """Time is the longer axis. Each channel's line has a scale of its own."""
    values = answer.values
    if numbers.shape[0] > numbers.shape[1]:
        numbers, values = numbers.T, values.T
    steps = numbers.shape[1]
    starts = np.linspace(0, steps, min(steps, MOST_STEPS), endpoint=False).astype(int)
    lengths = np.diff(starts, append=steps)
    means = np.add.reduceat(values, starts, 1) / lengths
    full, totals = _full(means), values.sum(1)
    shown = np.sort(np.argsort(-np.abs(values).sum(1), kind="stable")[:top])
    lanes = []
    for at in shown:
        heights = 0.1 + 0.8 * _stretched(numbers[at])
        if steps > MOST_STEPS:  # each stretch's extremes, so that no spike is lost
            extremes = [np.fmin.reduceat(heights, starts), np.fmax.reduceat(heights, starts)]
            line = Line((starts + (lengths - 1) / 2).repeat(2), np.stack(extremes, 1).ravel(), 0.8)
        else:
            line = Line(starts, heights)
        strip = Strip(_tints(answer, means[None, at] / (full or 1.0), STRONGEST))
        total = written(totals[at], float(np.abs(totals).max()))
        lanes.append(Lane(f"channel {at}", f"(sum {total})", [strip, line]))
    label = "step"
    if len(shown) < len(numbers):
        label += f" (the {len(shown)} largest of {len(numbers)} channels)"
    chart = Chart(
        Scale(-0.5, steps - 0.5), label, lanes, height=max(1.6, 5 / math.sqrt(len(lanes)))
    )
    return Panel(chart, ramp=_ramp(answer, full, STRONGEST))


def _of_image(row: Row, pixels: np.ndarray, answers: list[MethodValues]) -> Picture:
    """Specks of both signs are smoothed. One method alone also shows them as they are."""
    drawn = []
    for answer in answers:
        if _is_speckled(answer.values):
            smooth = _heat_map(pixels, answer, _smoothed(answer.values))
            drawn.append(replace(smooth, caption="smoothed"))
        else:
            drawn.append(_heat_map(pixels, answer, answer.values))
    signs = [answer.has_sign for answer in answers]
    key = "The stronger the colour, the larger the value there." if any(signs) else ""
    if not all(signs):
        key += " A map without a sign runs from violet to yellow, which counts most."
    picture = _picture(row, answers, drawn, key, [sign for sign in signs if sign])
    panels = [Panel(Image(pixels, row.title), "the image"), *picture.panels]
    if len(answers) == 1 and _is_speckled(answers[0].values):
        finest = _heat_map(pixels, answers[0], answers[0].values)
        panels.append(replace(finest, heading=answers[0].method, caption="pixel by pixel"))
    return replace(picture, panels=panels)


def _is_speckled(values: np.ndarray) -> bool:
    if min(values.shape) < LEAST_SMOOTHED:
        return False
    centred = values - values.mean()
    return bool((centred[1:] * centred[:-1]).mean() < SPECKLED * np.square(centred).mean())


def _smoothed(values: np.ndarray) -> np.ndarray:
    """By a Gaussian blur."""

    def weights(side: int) -> np.ndarray:
        distances = np.subtract.outer(np.arange(side), np.arange(side)) / (SMOOTHING * side)
        near = np.exp(-np.square(distances) / 2)
        return np.asarray(near / near.sum(1, keepdims=True))

    return np.asarray(weights(values.shape[0]) @ values @ weights(values.shape[1]).T)


def _heat_map(pixels: np.ndarray, answer: MethodValues, values: np.ndarray) -> Panel:
    """Over a grey copy of the image."""
    full, grey = _full(values), pixels.mean(2, keepdims=True)
    shares = values / (full or 1.0)
    if answer.has_sign:
        tints, ramp = _tints(answer, shares, 0.85), _ramp(answer, full, 0.85)
        grey = 110 + 0.56 * grey  # pale, so that both colours show on it
    else:
        tints = _heat(shares, 0.62)
        ramp = Ramp(_heat(np.linspace(0, 1, 9)[None], 1), "0", number(full))
    sizes = zip(values.shape, pixels.shape, strict=False)
    tints = tints[np.ix_(*(np.arange(large) * small // large for small, large in sizes))]
    opacity = tints[..., 3:] / 255
    mixed = ((1 - opacity) * grey + opacity * tints[..., :3]).astype(np.uint8)
    return Panel(Image(mixed, f"Heat map by {answer.method}"), ramp=ramp)


def _heat(shares: np.ndarray, opacity: float) -> np.ndarray:
    """(..., 4) bytes."""
    parts = [np.interp(shares, np.linspace(0, 1, len(HEAT)), part) for part in HEAT.T]
    return np.stack([*parts, np.full_like(shares, 255 * opacity)], -1).astype(np.uint8)
