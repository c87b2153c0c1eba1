"""One row's top reasons under several methods, side by side."""

import numpy as np

import bench

from .overview import Section, table
from .tables import sections_text

TOP = 5  # of each method


def render(explanations: list[bench.Explanation], skipped: list[str]) -> str:
    """`explanations` are of one row. A feature is shown if any method has it among its top."""
    first = explanations[0]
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
    notes = [f"{one.method}: {note}" for one in explanations for note in one.whole.answer.notes]
    section = Section(
        _title(first),
        f"Attributions and their ranks; the reference is {first.whole.subject.reference}",
        table([*labels, *(one.method for one in explanations)], rows),
        left=2,
        notes=[*first.whole.subject.notes, *notes, *skipped],
    )
    return sections_text([section], "table")


def _title(one: bench.Explanation) -> str:
    case = one.whole.case
    name = f" ({case.row_names[int(one.index)]})" if case.row_names else ""
    about = one.whole.subject.outputs.describe(one.target)
    return f"Row {one.part_of(case.row_numbers)}{name}: {about} is {one.output:.4g}"


def _ranked(value: float, rank: int) -> str:
    return f"({rank}) {value:+#.4g}" if rank <= TOP else f"{value:+#.4g}"
