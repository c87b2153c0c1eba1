"""Figures as data. Tasks and commands describe them; only `reports/` draws."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Figure:
    """A picture's content, as records of plain JSON values.

    lines, bars: `series`, `x`, `y`, and optionally `panel` (its title), `low` and `high`. Records
        that share panel, series and x (from several seeds, say) are averaged.
    heatmap: `row`, `column`, `value`, in the order to draw them.
    tiles: small maps side by side, a record for each. `row` and `column` label it. `values` shade
        its squares, as a list of lists with the top line first. `dots` are likewise: 1 for a black
        dot, -1 for a white one, 0 for none. Optional are `rings` (likewise, true or false) and
        `arrow` (the number of a column to point at).
    """

    name: str
    title: str
    kind: Literal["lines", "bars", "heatmap", "tiles"]
    records: list[dict[str, Any]]
    x_label: str = ""
    y_label: str = ""
    caption: str = ""


def merge(figures: Iterable[Figure]) -> list[Figure]:
    """Join the records of figures that share a name."""
    merged: dict[str, Figure] = {}
    for figure in figures:
        first = merged.setdefault(figure.name, replace(figure, records=[]))
        first.records.extend(figure.records)
    return list(merged.values())
