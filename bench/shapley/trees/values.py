"""The values of a laid-out forest's margins, by whichever kernel is quickest for each tree.

Numbers are (columns, rows), and values (players, rows), both as the layout numbers them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from .kernels import joints, masks, pairs, paths
from .layout import Layout, Part
from .links import IDENTITY, Link

KEPT_WORDS = 2**24  # a reference keeps its words between calls if they are no more than this
MIXTURES = 2**21  # numbers of mixed rows that are held at once


@dataclass(frozen=True)
class Reference:
    """Reference rows: one set for all rows, or one set for each row in turn.

    each: how many of them a row is compared with.
    margins: (reference rows, margins).
    """

    numbers: np.ndarray
    margins: np.ndarray
    each: int
    words: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def shared(self) -> bool:
        return len(self.margins) == self.each

    def of(self, rows: np.ndarray) -> "Reference":
        """The reference of some of the rows."""
        if self.shared:
            return self
        own = (rows[:, None] * self.each + np.arange(self.each)).ravel()
        return Reference(self.numbers.take(own, axis=1), self.margins[own], self.each)


@dataclass(frozen=True)
class Block:
    """At most a word of reference rows, from `first` on, and the rows that are compared with them.

    shares: (those rows, those reference rows), each pair's weight in its row's mean; 0 if no pair.
    """

    rows: slice
    first: int
    others: np.ndarray
    shares: np.ndarray


class Pairs(NamedTuple):
    """For each pair: its row, its reference row, and the column of the result that it adds to."""

    rows: np.ndarray
    others: np.ndarray
    places: np.ndarray


def against(
    layout: Layout, numbers: np.ndarray, reference: Reference, link: Link, output: int
) -> np.ndarray:
    """Shapley values of a margin. Through a link, each pair's values are rescaled to its output."""
    result = np.zeros((len(layout.players), numbers.shape[1]))
    if link is IDENTITY:
        part = layout.parts[output]
        if reference.shared:
            by_masks = _masks_are_quicker(part.trees, numbers.shape[1], reference.each)
            _add_by_masks(layout, part.take(by_masks), numbers, reference, result)
            part = part.take(~by_masks)
        if len(part):
            for block in _blocks(numbers.shape[1], reference):
                _add_by_pairs(layout, [(part, block.shares)], numbers, reference, block, result)
        return result

    margins = layout.margins(numbers)
    for block in _blocks(numbers.shape[1], reference):
        start = reference.margins[block.first : block.first + pairs.WORD]
        slopes = link.slopes(start, margins[block.rows, None], output)
        weighted = [(layout.parts[m], block.shares * slope) for m, slope in slopes.items()]
        _add_by_pairs(layout, weighted, numbers, reference, block, result)
    return result


def against_own(
    layout: Layout, numbers: np.ndarray, reference: Reference, margins: np.ndarray
) -> np.ndarray:
    """Shapley values of each row's own margin, in one call. The trees hold no joint columns."""
    result = np.zeros((len(layout.players), numbers.shape[1]))
    trees = layout.edges, layout.sets, *layout.spans_by_margin, layout.values
    for block in _blocks(numbers.shape[1], reference):
        *paired, found = _paired(layout, numbers, reference, block)
        own = margins[block.rows], layout.weights, layout.depth
        pairs.add_own_values(*trees, *own, *paired, block.shares, found)
        result[:, block.rows] += found
    return result


def mean_margins(layout: Layout) -> np.ndarray:
    """(margins,): with every player absent, by the training data's paths."""
    sums = [paths.mean(layout.edges, *part.arrays[2:], part.depth) for part in layout.parts]
    return layout.intercept + sums


def by_paths(
    layout: Layout, numbers: np.ndarray, start: np.ndarray, link: Link, output: int
) -> np.ndarray:
    """Path-dependent values. Through a link, they are rescaled from the mean margins `start`."""
    slopes = {output: np.ones(1)}
    if link is not IDENTITY:
        slopes = link.slopes(start, layout.margins(numbers), output)
    result = np.zeros((len(layout.players), numbers.shape[1]))
    for margin, slope in slopes.items():
        part, found = layout.parts[margin], np.zeros_like(result)
        points = (part.trees["width"] + 1) // 2
        for count in np.unique(points).tolist():
            some = part.take(points == count)
            paths.add_values(*some.arrays, some.depth, *_quadrature(count), numbers, found)
        result += slope * found
    return result


@cache
def _quadrature(count: int) -> tuple[np.ndarray, np.ndarray]:
    points, weights = np.polynomial.legendre.leggauss(count)
    return (points + 1) / 2, weights / 2


def _masks_are_quicker(trees: np.ndarray, rows: int, others: int) -> np.ndarray:
    """For each tree, from rough costs in nanoseconds. Both kernels give the same values."""
    leaves = (trees["last"] - trees["first"]) / 2 + 1
    width = np.minimum(trees["width"], masks.MOST_WIDTH)
    kinds = np.minimum(rows, 1.8**width) * np.minimum(others, 1.7**width)
    by_masks = leaves * (200 + 1.5 * (rows + others) + 0.4 * rows * width + 2 * kinds)
    reached = leaves**0.45  # by one pair
    visited = np.minimum(2 * leaves, 3 * reached * math.sqrt(min(others, pairs.WORD)))
    by_pairs = rows * (18 * visited * math.ceil(others / pairs.WORD) + 3 * reached * others)
    return (by_masks < by_pairs) & (trees["width"] <= masks.MOST_WIDTH) & ~trees["joint"]


def _add_by_masks(
    layout: Layout, part: Part, numbers: np.ndarray, reference: Reference, result: np.ndarray
) -> None:
    if len(part):
        both = np.concatenate([numbers, reference.numbers], axis=1)
        masks.add_values(*part.arrays, layout.weights, part.depth, part.width, both, result)


def _blocks(rows: int, reference: Reference) -> Iterator[Block]:
    for first in range(0, len(reference.margins), pairs.WORD):
        others = np.ascontiguousarray(reference.numbers[:, first : first + pairs.WORD])
        if reference.shared:
            some, paired = slice(0, rows), np.ones((rows, others.shape[1]))
        else:
            owners = np.arange(first, first + others.shape[1]) // reference.each
            some = slice(owners[0], owners[-1] + 1)
            paired = np.arange(some.start, some.stop)[:, None] == owners
        yield Block(some, first, others, paired / reference.each)


def _add_by_pairs(
    layout: Layout,
    weighted: list[tuple[Part, np.ndarray]],
    numbers: np.ndarray,
    reference: Reference,
    block: Block,
    result: np.ndarray,
) -> None:
    """`weighted` holds trees, and the weights of the block's pairs in them."""
    rows, words, partners, found = _paired(layout, numbers, reference, block)
    for part, shares in weighted:
        plain = part.take(~part.trees["joint"])
        pairs.add_values(
            *plain.arrays, layout.weights, plain.depth, rows, words, partners, shares, found
        )
    if any(part.trees["joint"].any() for part, _ in weighted):
        joint = [(part.take(part.trees["joint"]), shares) for part, shares in weighted]
        own, other = block.shares.nonzero()
        add_by_joints(layout, joint, rows, block.others, Pairs(own, other, own), found)
    result[:, block.rows] += found


def _paired(
    layout: Layout, numbers: np.ndarray, reference: Reference, block: Block
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The block's rows, words and partners as the pair kernel takes them, and an empty result."""
    words = reference.words.get(block.first)
    if words is None:
        words = pairs.passing(layout.edges, layout.sets, layout.depth, block.others)
        if reference.shared and (len(reference.words) + 1) * len(words) <= KEPT_WORDS:
            reference.words[block.first] = words
    rows = np.ascontiguousarray(numbers[:, block.rows])
    partners = (block.shares > 0) @ (1 << np.arange(block.others.shape[1], dtype=np.uint64))
    found = np.zeros((len(layout.players), rows.shape[1]))
    return rows, words, partners, found


def add_by_joints(
    layout: Layout,
    weighted: list[tuple[Part, np.ndarray]],
    rows: np.ndarray,
    others: np.ndarray,
    paired: Pairs,
    result: np.ndarray,
) -> None:
    """Add the values of trees that may have joint splits."""
    columns = np.unique(np.concatenate([part.columns for part, _ in weighted]))
    sizes = np.zeros(len(layout.members) + 1, np.int64)
    sizes[columns + 1] = 2 ** (layout.member_table[columns] >= 0).sum(1)
    starts = sizes.cumsum()
    step = max(1, MIXTURES // starts[-1])
    for first in range(0, len(paired.rows), step):
        own, other, places = (np.ascontiguousarray(each[first : first + step]) for each in paired)
        mixtures = _mixtures(layout, columns, rows, others, Pairs(own, other, places))
        for part, shares in weighted:
            arrays = *part.arrays, layout.weights, layout.member_table
            joints.add_values(*arrays, starts, mixtures, places, shares[own, other], result)


def _mixtures(
    layout: Layout, columns: np.ndarray, rows: np.ndarray, others: np.ndarray, paired: Pairs
) -> np.ndarray:
    """(pairs, entries): each column for each subset of its players, as the joint kernel has it."""
    entries = []
    for column in columns.tolist():
        members = layout.members[column]
        entries.append(others[column, paired.others])
        if len(members) > 1:
            joint = layout.joints[column - len(layout.plain)]
            subsets = np.arange(1, 2 ** len(members) - 1)[:, None]
            parts = []
            for part in layout.place[list(joint.parts)]:
                present = subsets >> members.index(layout.player_of[part]) & 1
                parts.append(
                    np.where(present, rows[part, paired.rows], others[part, paired.others])
                )
            entries.extend(joint.combine(parts))
        entries.append(rows[column, paired.rows])
    return np.column_stack(entries)
