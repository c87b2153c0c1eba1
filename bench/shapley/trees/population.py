"""A whole background, as the trees need it: tables for shallow trees, and a sample for the rest."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from . import tables, values
from .layout import Layout
from .links import IDENTITY
from .sample import Sample

# How many rows show the spread of values over background rows: fewer where the trees are large.
SPREAD_ROWS = 256, 2048
SPREAD_WORK = 2**30  # those rows times the trees' edges

NumbersOf = Callable[[Tensor], np.ndarray]
"""Some rows -> their numbers (columns, rows)."""


class Population:
    """The rows (n, columns) of a background, worked out once for a layout.

    weights: (outputs, margins); each output is a weighted sum of the margins.
    bases: (outputs,), the trees' mean, which a sample only estimates.
    means: (outputs,), where the values add up from. With a sample, set it to the model's own mean.
    """

    def __init__(
        self,
        layout: Layout,
        rows: Tensor,
        numbers_of: NumbersOf,
        weights: np.ndarray,
    ) -> None:
        self.layout, self.rows, self.weights = layout, rows, weights
        self._spreads: dict[int, np.ndarray] = {}
        self.tables = self.sample = None
        self.notes: list[str] = []
        margins, fitting = layout.intercept.copy(), tables.fitting(layout.trees)
        if fitting.any():
            background = map(numbers_of, rows.split(tables.COUNTED_ROWS))
            self.tables = tables.Tables(layout, layout.trees[fitting], background)
            margins += self.tables.means
        if not fitting.all():
            self.sample = Sample(layout, ~fitting, len(rows), lambda at: numbers_of(rows[at]))
            margins += self.sample.means
            why = "combine categories or " if layout.trees["joint"].any() else ""
            self.notes.append(
                f"{(~fitting).sum():,} of {len(fitting):,} trees {why}are too deep, so they take "
                f"a fixed sample of {self.sample.rows:,} of the {len(rows):,} background rows; "
                "the errors include that"
            )
        self.bases = self.means = weights @ margins

    def values(self, numbers: np.ndarray, output: int) -> tuple[np.ndarray, np.ndarray | float]:
        """(players, rows): the values, which add up from the output's mean, and their variances."""
        weights = self.weights[output]
        if self.tables is None:
            shares = np.zeros((len(self.layout.players), numbers.shape[1]))
        else:
            shares = self.tables.values(numbers, weights)
        if self.sample is None:
            return shares, 0.0
        sampled, variances = self.sample.values(numbers, weights)
        shares += sampled
        # The sample misses the mean by a known amount. The least certain values take most of it.
        doubts = np.where(variances.any(0), variances, np.abs(shares))
        portions = np.divide(doubts, doubts.sum(0), out=np.zeros_like(doubts), where=doubts > 0)
        return shares + portions * (self.bases[output] - self.means[output]), variances

    def sampling_variances(self, output: int, total: int, numbers_of: NumbersOf) -> np.ndarray:
        """(players,): what it adds to a typical row's variances that these are some of `total`."""
        if output not in self._spreads:
            self._spreads[output] = self._spread(self.weights[output], numbers_of)
        return self._spreads[output] * (1 / len(self.rows) - 1 / total)

    def _spread(self, weights: np.ndarray, numbers_of: NumbersOf) -> np.ndarray:
        """The variance of a value between single background rows, averaged over explained rows."""
        count = int(np.clip(SPREAD_WORK // max(1, len(self.layout.edges)), *SPREAD_ROWS))
        drawn = np.random.default_rng(1).integers(len(self.rows), size=(3, count))
        numbers, *two = (numbers_of(self.rows[at]) for at in drawn)
        gaps = np.zeros((len(self.layout.players), count))
        for sign, others in zip((1, -1), two, strict=True):
            reference = values.Reference(others, self.layout.margins(others), each=1)
            for margin in np.flatnonzero(weights).tolist():
                found = values.against(self.layout, numbers, reference, IDENTITY, margin)
                gaps += sign * weights[margin] * found
        return np.square(gaps).mean(1) / 2
