"""Owen values on a binary tree of the players, within a budget, for many rows at once.

A row's change in output is held as a sum of terms. A term is what one branch of the tree adds to a
coalition, times a weight, and at first the root's is the only one. Splitting a term takes two more
coalitions, and leaves four terms of half its weight: each half of the branch, with and without the
other. When the budget is spent, each term is shared equally by its branch's players.

The largest terms are split first, five in a round and with ties broken at random. That is the rule
of SHAP's PartitionExplainer, so the values are the same.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.core.coalitions import Game

from . import draws

Tree = NDArray[np.float64]
"""As SciPy's linkage: for each join, its two branches, its height and how many players it holds.

Branch i is player i, and the joins are numbered after the players.
"""

Index = NDArray[np.intp]

_SPLITS_IN_A_ROUND = 5
_TERM = np.dtype([("branch", "i4"), ("without", "i4"), ("with", "i4"), ("weight", "f8")])
# The four terms of a split: the half, and its two coalitions among (neither, left, right, both).
_HALF, _WITHOUT, _WITH = [0, 1, 0, 1], [0, 0, 2, 1], [1, 2, 3, 3]
_EMPTY = -1.0


def most_coalitions(tree: Tree) -> int:
    """How many leave no term to split."""
    splits = [0] * (len(tree) + 1)
    for left, right in tree[:, :2].astype(int).tolist():
        splits.append(1 + 2 * (splits[left] + splits[right]))
    return 2 + 2 * splits[-1]


def values(game: Game, trees: list[Tree], count: int) -> Tensor:
    """(rows, players), from at most `count` coalitions for each row, on the row's own tree."""
    forest = _Forest(np.stack(trees))
    height, players, splits = len(trees), game.size, count // 2 - 1
    # Coalitions 0 and 1 are the empty and the full one. Split k adds 2k + 2 and 2k + 3.
    present = np.zeros((height, 2 + 2 * splits, players), np.bool_)
    present[:, 1] = True
    worth = np.zeros(present.shape[:2])
    worth[:, :2] = _worth(game, present[:1, :2])
    # Of equal terms the first is split, so they are stored in a random order. The root's is at 0.
    places = 1 + _shuffled(game, 4 * splits).reshape(height, splits, 4)
    terms = np.zeros((height, 1 + 4 * splits), _TERM)
    terms[:, 0] = (2 * players - 2, 0, 1, 1.0)
    queues, done = _Queues(*terms.shape), np.zeros(height, np.intp)
    queues.put(np.arange(height), np.zeros(height, np.intp), np.zeros(height))

    def effects(rows: Index, some: NDArray[np.void]) -> NDArray[np.float64]:
        return (worth[rows, some["with"]] - worth[rows, some["without"]]) * some["weight"]

    while True:
        picks = []
        for _ in range(_SPLITS_IN_A_ROUND):
            rows, at = queues.pop_largest(np.flatnonzero(done < splits))
            picks.append((rows, at, done[rows]))
            done[rows] += 1
        rows, at, split = map(np.concatenate, zip(*picks, strict=True))
        if not len(rows):
            break
        old, row = terms[rows, at], rows[:, None]
        terms["weight"][rows, at] = 0
        halves, added = forest.halves[rows, old["branch"] - players], 2 * split[:, None] + [2, 3]
        asked = present[rows, old["without"]][:, None] | forest.members(rows, halves)
        present[row, added] = asked
        worth[row, added] = _worth(game.take(torch.from_numpy(rows).to(game.rows.device)), asked)

        corners = np.column_stack([old["without"], added, old["with"]])
        new = np.empty((len(rows), 4), _TERM)
        new["branch"], new["weight"] = halves[:, _HALF], old["weight"][:, None] / 2
        new["without"], new["with"] = corners[:, _WITHOUT], corners[:, _WITH]
        terms[row, places[rows, split]] = new
        joins = new["branch"] >= players  # a single player's term is final
        queues.put(
            rows.repeat(joins.sum(1)), places[rows, split][joins], abs(effects(row, new)[joins])
        )
    return torch.from_numpy(
        forest.shared(terms["branch"], effects(np.arange(height)[:, None], terms))
    )


def _worth(game: Game, present: NDArray[np.bool_]) -> NDArray[np.float64]:
    """(rows, coalitions), where `present` is (1 or rows, coalitions, players)."""
    return game.values(torch.from_numpy(present).squeeze(0)).cpu().double().numpy()


def _shuffled(game: Game, count: int) -> Index:
    """(rows, count): the ranks of the numbers that SHAP draws for ties, from each row's seed."""
    state, ranks = np.random.RandomState(0), np.empty((len(game.rows), count), np.intp)
    for row, key in zip(ranks, draws.row_keys(game).tolist(), strict=True):
        state.seed(key)
        row[state.randn(count).argsort()] = np.arange(count)
    return ranks


class _Forest:
    """A tree for each row. With its players lined up as the leaves are, a branch is a run of them.

    halves: (rows, joins, 2). starts, sizes: (rows, branches), of each run.
    """

    def __init__(self, trees: NDArray[np.float64]) -> None:
        self.halves = trees[..., :2].astype(np.intp)
        self.players = trees.shape[1] + 1
        self.sizes = np.hstack([np.ones((len(trees), self.players)), trees[..., 3]]).astype(np.intp)
        after_left = np.zeros_like(self.sizes)
        rows = np.arange(len(trees))[:, None]
        after_left[rows, self.halves[..., 1]] = self.sizes[rows, self.halves[..., 0]]
        self.starts = self._summed_from_root(after_left)

    def members(self, rows: Index, branches: Index) -> NDArray[np.bool_]:
        """(n, k, players), for `rows` (n,) and `branches` (n, k)."""
        start, size = (of[rows[:, None], branches][..., None] for of in (self.starts, self.sizes))
        place = self.starts[rows, None, : self.players]
        return (start <= place) & (place < start + size)

    def shared(self, branches: NDArray[np.int32], amounts: NDArray[np.float64]) -> NDArray:
        """(rows, players): each of the `amounts` (rows, n), in equal parts for its branch."""
        flat = branches + self.sizes.shape[1] * np.arange(len(branches))[:, None]
        totals = np.bincount(flat.ravel(), amounts.ravel(), self.sizes.size)
        each = totals.reshape(self.sizes.shape) / self.sizes
        return self._summed_from_root(each)[:, : self.players]

    def _summed_from_root(self, amounts: NDArray) -> NDArray:
        """In place: to each branch's amount, add those of the branches that hold it."""
        rows = np.arange(len(amounts))[:, None]
        for join in reversed(range(self.players - 1)):
            amounts[rows, self.halves[:, join]] += amounts[:, self.players + join, None]
        return amounts


class _Queues:
    """A priority queue for each row. Its sizes lie in blocks, whose maxima are kept beside them."""

    def __init__(self, rows: int, places: int) -> None:
        self.width = math.isqrt(places) + 1
        self.sizes = np.full((rows, self.width, self.width), _EMPTY)
        self.maxima = np.full((rows, self.width), _EMPTY)

    def put(self, rows: Index, places: Index, sizes: NDArray[np.float64]) -> None:
        blocks, within = np.divmod(places, self.width)
        self.sizes[rows, blocks, within] = sizes
        np.maximum.at(self.maxima.ravel(), rows * self.width + blocks, sizes)

    def pop_largest(self, rows: Index) -> tuple[Index, Index]:
        """Those of the `rows` that hold any size, and the place of the first largest in each."""
        blocks = self.maxima[rows].argmax(1)
        held = self.maxima[rows, blocks] != _EMPTY
        rows, blocks = rows[held], blocks[held]
        sizes, each = self.sizes[rows, blocks], np.arange(len(rows))
        within = sizes.argmax(1)
        sizes[each, within] = self.sizes[rows, blocks, within] = _EMPTY
        self.maxima[rows, blocks] = sizes[each, sizes.argmax(1)]  # quicker than max on short rows
        return rows, blocks * self.width + within
