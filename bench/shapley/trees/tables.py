"""Trees that are shallow enough to be explained exactly against any number of rows."""

from collections.abc import Iterable

import numpy as np

from .kernels import tables as kernels
from .layout import Layout

MOST_ENTRIES = 2**24  # of 16 bytes each
MOST_WIDTH = 18  # players on a path
COUNTED_ROWS = 16_000  # background rows at a time; a power of two would crowd the cache
MOST_BITS = 2**28  # of splits times rows, at a time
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
        sizes = int(trees["depth"].max()), int(trees["width"].max())
        splits, split_of = _distinct_splits(layout.edges, spans)
        count, step = 0, max(kernels.WORD, MOST_BITS // len(splits))
        for numbers in background:
            for first in range(0, numbers.shape[1], step):
                some = np.ascontiguousarray(numbers[:, first : first + step])
                bits = split_of, kernels.going_left(splits, layout.sets, some), some.shape[1]
                kernels.add_counts(layout.edges, spans, starts, *sizes, *bits, self.tables)
            count += numbers.shape[1]
        reached = np.zeros(len(layout.edges))
        kernels.finish(layout.edges, spans, starts, layout.weights, count, self.tables, reached)

        self.parts = [part.among(trees) for part in layout.parts]
        self.starts = [starts[trees["first"].searchsorted(p.trees["first"])] for p in self.parts]
        self.means = np.array(
            [kernels.mean(layout.edges, *part.arrays[2:], reached) for part in self.parts]
        )

    def values(self, numbers: np.ndarray, weights: np.ndarray, order: int = 1) -> np.ndarray:
        """(players, rows): these trees' Shapley values of a weighted sum of the margins.

        order: 2 for interactions (players, players, rows), as the kernels give them.
        """
        layout = self.layout
        result = np.zeros((*[len(layout.players)] * order, numbers.shape[1]))
        for margin in np.flatnonzero(weights).tolist():
            trees = *self.parts[margin].arrays, self.starts[margin], layout.weights, layout.depth
            kernels.add_values(*trees, self.tables, weights[margin], numbers, result)
        result[np.abs(result) < ROUNDING * layout.reach] = 0
        return result


def _distinct_splits(edges: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One left edge for each condition in these trees, and each edge's place among them.

    They are sorted by column and threshold, as `going_left` takes them.
    """
    own = np.concatenate([np.arange(*span) for span in spans])
    lefts = own[edges["left"][own]]
    names = "set_words", "set_start", "missing_left", "threshold", "column"
    keys = np.array([edges[name][lefts] for name in names])
    order = np.lexsort(keys)
    is_new = np.ones(len(order), bool)
    is_new[1:] = (keys[:, order[1:]] != keys[:, order[:-1]]).any(0)
    split_of = np.zeros(len(edges), np.int64)
    split_of[lefts[order]] = is_new.cumsum() - 1
    return edges[lefts[order][is_new]], split_of
