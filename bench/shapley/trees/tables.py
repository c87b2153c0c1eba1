"""Trees that are shallow enough to be explained exactly against any number of rows."""

from collections.abc import Iterable

import numpy as np

from .kernels import tables as kernels
from .layout import Layout

MOST_ENTRIES = 2**24  # of 16 bytes each
MOST_WIDTH = 18  # players on a path
COUNTED_ROWS = 2**14  # background rows at a time
# Relative to the largest margin. A value below this is what rounding leaves of an exact 0.
ROUNDING = 1e-14


def fitting(trees: np.ndarray) -> np.ndarray:
    """Which trees get tables: the smallest, as far as there is room."""
    entries = np.where(trees["joint"] | (trees["width"] > MOST_WIDTH), np.inf, trees["entries"])
    order = entries.argsort(stable=True)
    chosen = np.zeros(len(trees), bool)
    chosen[order] = entries[order].cumsum() <= MOST_ENTRIES
    # A few trees of a deep forest would fill the room, and take little off the error.
    if 2 * chosen.sum() < (~trees["joint"]).sum():
        chosen[:] = False
    return chosen


class Tables:
    """Some of a layout's trees, with all that their values need of the background.

    background: its numbers (columns, rows), some rows at a time.
    means: (margins,), the background's mean of what these trees add.
    """

    def __init__(self, layout: Layout, trees: np.ndarray, background: Iterable[np.ndarray]) -> None:
        self.layout = layout
        entries = trees["entries"].astype(np.int64)
        spans, starts = np.column_stack([trees["first"], trees["last"]]), entries.cumsum() - entries
        self.tables = np.zeros((entries.sum(), 2))
        sizes = int(trees["depth"].max(initial=0)), int(trees["width"].max(initial=0))
        count = 0
        for numbers in background:
            arrays = layout.edges, layout.sets, spans, starts
            kernels.add_counts(*arrays, *sizes, numbers, self.tables)
            count += numbers.shape[1]
        reached = np.zeros(len(layout.edges))
        kernels.finish(layout.edges, spans, starts, layout.weights, count, self.tables, reached)

        self.parts = [part.among(trees) for part in layout.parts]
        self.starts = [starts[trees["first"].searchsorted(p.trees["first"])] for p in self.parts]
        self.means = np.array(
            [kernels.mean(layout.edges, *part.arrays[2:], reached) for part in self.parts]
        )

    def values(self, numbers: np.ndarray, margin: int) -> np.ndarray:
        """(players, rows): these trees' Shapley values of one margin."""
        part, starts = self.parts[margin], self.starts[margin]
        result = np.zeros((len(self.layout.players), numbers.shape[1]))
        kernels.add_values(*part.arrays, starts, self.layout.depth, self.tables, numbers, result)
        result[np.abs(result) < ROUNDING * self.layout.reach] = 0
        return result
