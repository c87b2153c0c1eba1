"""One row's top reasons under several methods, side by side."""

import numpy as np
import pandas as pd

from bench.explaining.engine import Explained
from bench.explaining.explanation import Explanation
from bench.explaining.reasons import Layout

from .overview import Section, table
from .tables import sections_text

TOP = 5  # of each method


def render(calls: list[Explained], skipped: list[str]) -> str:
    """`calls` are of one row. A feature is shown if any method has it among its top."""
    explanations = [Explanation.of(call)[0] for call in calls]
    first, subject = explanations[0], calls[0].subject
    (shown,) = first.shown()
    values = np.stack([one.values.reshape(-1) for one in explanations])
    orders = np.argsort(-np.abs(values), axis=1, kind="stable")
    ranks = orders.argsort(1) + 1
    top = [at for at in orders[0] if (ranks[:, at] <= TOP).any()]
    labels = ["feature", "value"] if shown.cells else ["feature", "position"]
    rows = []
    for at in top:
        numbers = [_ranked(*pair) for pair in zip(values[:, at], ranks[:, at], strict=True)]
        cell = shown.cells[at] if shown.cells else str(at)
        rows.append([shown.names[at], cell, *numbers])
    if others := values.shape[1] - len(top):
        rest = np.delete(values, top, axis=1).sum(1)
        rows.append([f"{others:,} more", "", *(f"{total:+#.4g}" for total in rest)])
    rows.append(["base value", "", *(f"{one.base_value:#.4g}" for one in explanations)])
    totals = [one.base_value + one.values.sum() for one in explanations]
    rows.append(["sum", "", *(f"{total:#.4g}" for total in totals)])
    differing = [call for call in calls if call.reference != calls[0].reference]
    notes = [*subject.notes, *(note for call in calls for note in call.warnings), *skipped]
    notes += [f"{call.method}: the reference is {call.reference}" for call in differing]
    section = Section(
        _title(calls[0], first),
        f"Attributions and their ranks; the reference is {calls[0].reference}",
        table([*labels, *(one.method for one in explanations)], rows),
        left=2,
        notes=list(dict.fromkeys(notes)),
    )
    return sections_text([section], "table")


def render_top(calls: list[Explained], skipped: list[str], layout: Layout) -> str:
    """The row's reason codes, under each method."""
    assert layout.top is not None
    sections = []
    for call in calls:
        one = Explanation.of(call)[0]
        frame = one.reasons(layout.top, layout.sign, errors=layout.errors, as_text=True).iloc[:, 1:]
        rows = [[_shown(cell) for cell in line] for line in frame.astype(object).to_numpy()]
        notes = [*call.warnings, *([*call.subject.notes, *skipped] if call is calls[-1] else [])]
        about = f"Reasons by {call.method}; the reference is {call.reference}"
        sections.append(
            Section(_title(call, one), about, table(list(frame), rows), left=3, notes=notes)
        )
    return sections_text(sections, "table")


def _shown(cell: object) -> str:
    if isinstance(cell, float):
        return "unknown" if np.isnan(cell) else f"{cell:#.4g}"
    return "" if cell is pd.NA else str(cell)


def _title(call: Explained, one: Explanation) -> str:
    (_, number), *others = ((name, column[0]) for name, column in call.case.labels().items())
    names = ", ".join(str(value) if name == "name" else f"{name} {value}" for name, value in others)
    about = call.subject.outputs.describe(one.target)
    return f"Row {number}{f' ({names})' if names else ''}: {about} is {one.output:.4g}"


def _ranked(value: float, rank: int) -> str:
    return f"({rank}) {value:+#.4g}" if rank <= TOP else f"{value:+#.4g}"
