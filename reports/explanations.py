"""An `Explanation` as pictures, for its plot and for a notebook."""

from dataclasses import replace
from typing import Any

import numpy as np

from bench.errors import UsageError, unknown
from bench.explaining import reasons
from bench.explaining.explanation import Explanation

from . import features, rows
from .drawing import Picture, column_name
from .wording import listed

MOST_ROWS = 12  # in a plot of texts, images or series
MOST_TOP = 300


def of_row(explanations: list[Explanation], top: int = rows.TOP) -> Picture:
    """One row, as each of several methods explains it."""
    first, answers = explanations[0], []
    (shown,) = first.shown()
    for one in explanations:
        maps = one.maps(finest=True)
        values = one.values.reshape(-1) if maps is None else maps[0]
        errors = one.errors.reshape(-1) if maps is None else None
        start = float(one.base_value)
        answers.append(
            rows.MethodValues(one.method, values.astype(float), one.returns, start, errors)
        )
    row = rows.Row(
        title=first.titles()[0],
        target=_target(first.target),
        output=float(first.output),
        is_text=first.kind == "text",
        names=list(map(str, shown.names)),
        cells=None if shown.cells is None else list(shown.cells),
        pixels=None if shown.pixels is None else shown.pixels.numpy(force=True),
        numbers=None if shown.numbers is None else shown.numbers.numpy(force=True),
        question=shown.question,
        answer=shown.answer,
        explains=first.explains,
    )
    return rows.draw(row, answers, top)


def pictures(explanation: Explanation, feature: Any, top: int | None) -> tuple[list[Picture], str]:
    """What `Explanation.plot` shows, and a line to end on."""
    every, top = explanation.as_rows(), checked(top)
    if not every:
        raise UsageError("the explanation has no rows to plot")
    ending = basis([every])
    has_columns = every.kind != "text" and every[0].maps() is None
    if feature is None and (len(every) == 1 or not has_columns):
        if len(every) > MOST_ROWS:
            ending = f"The first {MOST_ROWS} of {len(every):,} rows. {ending}"
        return [of_row([one], top) for one in every[:MOST_ROWS]], ending
    if feature is not None and (every.kind != "table" or len(every) == 1):
        raise UsageError("a feature's effect is plotted for several rows of a table")
    values, errors = (part.reshape(len(every), -1) for part in (every.values, every.errors))
    names = list(map(column_name, every.feature_names))
    many = features.Features(every.method, names, values, errors, every.cells())
    if feature is None:
        title, picture = f"{len(every):,} rows", features.beeswarm(many, top)
    elif (title := column_name(str(feature))) in many.names:
        panel = replace(features.effect(many, many.names.index(title)), heading="")
        picture = Picture("", "", [panel], features.effects_key(many, [panel]))
    else:
        raise unknown("feature", str(feature), every.feature_names)
    return [replace(picture, title=title, about=_about(every))], ending


def checked(top: int | None) -> int:
    """How many features to draw."""
    if top is None:
        return rows.TOP
    reasons.check(top, None)
    if top > MOST_TOP:
        raise UsageError(f"a plot shows up to {MOST_TOP} features, and top is {top:,}")
    return top


def _about(every: Explanation) -> str:
    targets = [] if every.target is None else np.unique(every.target).tolist()
    if len(targets) > 1:
        return f"The rows are explained for {len(targets):,} different targets, each for its own."
    return f"The effect on the output{f' for {_target(targets[0])}' if targets else ''}."


def _target(target: Any) -> str:
    return "" if target is None else target if isinstance(target, str) else f"target {target}"


def basis(explanations: list[Explanation]) -> str:
    """What the values explain and, unless they are sensitivities, against what."""
    opening = f"It explains {explanations[0].explains}"
    users: dict[str, list[str]] = {}
    for one in explanations:
        if one.returns != "sensitivities":
            users.setdefault(one.reference, []).append(one.method)
    if [len(methods) for methods in users.values()] == [len(explanations)]:
        return f"{opening}; the reference is {explanations[0].reference}."
    each = (f"For {listed(methods)}, the reference is {about}." for about, methods in users.items())
    return " ".join([f"{opening}.", *each])
