"""Trees that get no tables, explained against a fixed sample of the background.

Values are sums over trees, so the trees need not share their rows. They are cut into batches, and
each batch draws its own. The errors of the batches then cancel, and the sample is far larger than
what any one tree pays for. Each batch draws several times, which shows its error.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from . import values
from .kernels import edges as edge_kernels
from .kernels import pairs
from .layout import Layout, Part

PAIRS = 4096  # of a tree and a background row, for each margin
ROWS = 32, 512  # the least and the most for a tree
MOST_BATCHES = 64
LEAST_DRAWS = 32  # over all batches, for errors that are themselves reliable


@dataclass(frozen=True)
class Batch:
    """Some trees, by margin, and their background rows.

    others: (columns, draws × size), one draw after another.
    """

    plain: list[Part]
    joint: list[Part]
    others: np.ndarray
    size: int


class Sample:
    """The `chosen` of a layout's trees, with rows that are drawn from the background's `count`.

    numbers_of: some rows' positions -> their numbers (columns, rows).
    rows: how many different rows were drawn.
    means: (margins,), the sample's mean of what these trees add.
    """

    def __init__(
        self,
        layout: Layout,
        chosen: np.ndarray,
        count: int,
        numbers_of: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self.layout = layout
        # A tree's share of the rows follows its leaves' spread, so boosting's first trees get most.
        spreads = np.array([_spread(layout, tree) for tree in layout.trees])
        budget = PAIRS * len(np.unique(layout.trees["margin"]))
        trees, wanted = layout.trees[chosen], budget * spreads[chosen] / spreads.sum()
        batch_of = (wanted.cumsum() - wanted) * MOST_BATCHES // wanted.sum()
        members = [batch_of == batch for batch in np.unique(batch_of)]
        each = np.clip([wanted[own].mean() for own in members], *ROWS)
        # A walk takes two draws, since it costs little more for twice the rows.
        least = math.ceil(LEAST_DRAWS / 2 / len(members))
        walks = (
            least
            if each.max() <= least * pairs.WORD
            else max(2, math.ceil(LEAST_DRAWS / len(members)))
        )
        self.draws = 2 * walks
        sizes = np.ceil(each / self.draws).clip(max=pairs.WORD // 2).astype(int)

        drawn = np.random.default_rng(0).integers(count, size=self.draws * sizes.sum())
        self.rows = len(np.unique(drawn))
        others = np.split(numbers_of(drawn), self.draws * sizes.cumsum()[:-1], axis=1)
        self.words = np.zeros((walks, len(layout.edges)), np.uint64)
        self.means = np.zeros(len(layout.parts))
        self.batches = [
            self._batch(trees[own], np.ascontiguousarray(numbers))
            for own, numbers in zip(members, others, strict=True)
        ]

    def _batch(self, trees: np.ndarray, others: np.ndarray) -> Batch:
        """Also sets these trees' words, and adds their means."""
        layout = self.layout
        for words, own in zip(self.words, np.split(others, len(self.words), axis=1), strict=True):
            own = np.ascontiguousarray(own)
            for span in _spans(trees[~trees["joint"]]):
                words[span] = pairs.passing(layout.edges[span], layout.sets, layout.depth, own)
        parts = [part.among(trees) for part in layout.parts]
        for margin, part in enumerate(parts):
            sums = np.zeros(others.shape[1])
            edge_kernels.add_leaves(*part.arrays, others, sums)
            self.means[margin] += sums.mean()
        plain = [part.take(~part.trees["joint"]) for part in parts]
        joint = [part.take(part.trees["joint"]) for part in parts]
        return Batch(plain, joint, others, others.shape[1] // self.draws)

    def values(self, numbers: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(players, rows) each: the values of a weighted sum of margins, and their variances."""
        shape = len(self.layout.players), numbers.shape[1]
        total, variance = np.zeros(shape), np.zeros(shape)
        step = max(1, values.MIXTURES // (self.draws * shape[0]))
        for first in range(0, shape[1], step):
            some = slice(first, first + step)
            rows = np.ascontiguousarray(numbers[:, some])
            for batch in self.batches:
                found = self._by_draw(batch, rows, weights)
                mean = found.mean(0)
                total[:, some] += mean
                variance[:, some] += np.square(found - mean).sum(0)
        return total, variance / (self.draws * (self.draws - 1))

    def _by_draw(self, batch: Batch, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """(draws, players, rows)."""
        layout, count = self.layout, rows.shape[1]
        # A walk's first draw is the real part, and its second the imaginary part.
        walked = np.zeros((len(self.words), len(layout.players), count), complex)
        partners = np.full(count, 2 ** (2 * batch.size) - 1, np.uint64)
        joint = []
        for margin in np.flatnonzero(weights):
            share = weights[margin] / batch.size
            if len(batch.plain[margin]):
                trees = *batch.plain[margin].arrays, layout.weights, layout.depth
                shares = np.tile(np.repeat([share, share * 1j], batch.size), (count, 1))
                for words, own in zip(self.words, walked, strict=True):
                    pairs.add_values(*trees, rows, words, partners, shares, own)
            if len(batch.joint[margin]):
                shares = np.broadcast_to(share, (count, batch.others.shape[1]))
                joint.append((batch.joint[margin], shares))
        found = np.stack([walked.real, walked.imag], 1).reshape(self.draws, -1, count)
        if joint:
            own, other = np.divmod(np.arange(count * batch.others.shape[1]), batch.others.shape[1])
            paired = values.Pairs(own, other, other // batch.size * count + own)
            sums = np.zeros((len(layout.players), self.draws * count))
            values.add_by_joints(layout, joint, rows, batch.others, paired, sums)
            found += sums.reshape(-1, self.draws, count).swapaxes(0, 1)
        return found


def _spans(trees: np.ndarray) -> list[slice]:
    return [slice(tree["first"], tree["last"]) for tree in trees]


def _spread(layout: Layout, tree: np.void) -> float:
    """The standard deviation of a tree's leaves, and never 0."""
    span = slice(tree["first"], tree["last"])
    leaves = layout.values[:, span][:, layout.edges["leaf"][span]]
    return max(float(leaves.std(1).mean()), 1e-30)
