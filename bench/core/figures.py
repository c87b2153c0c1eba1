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
    boards: `row` and `column` (labels of a small board in a grid), `stones` (a list of lists, top
        line first: 1 for the mover, -1 for the opponent, 0 for none), `saliency` (likewise), and
        optionally `marked` (likewise; true on stones to ring) and `move` (a column).
    """

    name: str
    title: str
    kind: Literal["lines", "bars", "heatmap", "boards"]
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
