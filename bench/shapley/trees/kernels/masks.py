"""Values against a background, leaf by leaf, at a cost of rows plus background rows.

The idea is Woodelf's (Nadel and Wettenstein). A row's mask at a leaf holds the players on the path
whose conditions it fails. A mixture of a row and a background row can reach the leaf only if their
masks are disjoint, and the values then depend on the two masks alone. So each pair of distinct
masks is worked out once, and rows look theirs up.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from .compiling import compiled
from .edges import fill_taken

MOST_WIDTH = 20  # players on a path: masks index an array of 2 ** width entries


@compiled
def add_values(
    edges: np.ndarray,
    sets: np.ndarray,
    spans: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    deepest: int,
    widest: int,
    both: np.ndarray,
    result: np.ndarray,
) -> None:
    """Add these trees' values to `result`. `both` holds the rows, and then the background."""
    total, rows = both.shape[1], result.shape[1]
    masks = np.zeros((deepest + 1, total), np.uint32)
    taken = np.empty(total, np.bool_)
    players = np.empty(widest, np.int64)
    places = np.zeros(1 << widest, np.uint32)
    numbers = np.empty(total, np.uint32)
    row_masks, other_masks = np.empty(rows + 1, np.uint32), np.empty(total - rows + 1, np.uint32)
    shares = np.empty(total - rows + 1)
    table = np.empty((widest, rows + 1))
    for tree in range(len(spans)):
        for at in range(spans[tree, 0], spans[tree, 1]):
            edge = edges[at]
            if edge.leaf and values[at] == 0:
                continue
            players[edge.slot] = edge.player
            fill_taken(edge, sets, both[edge.column], taken)
            above, here, bit = masks[edge.depth - 1], masks[edge.depth], np.uint32(1 << edge.slot)
            for row in range(total):
                here[row] = above[row] if taken[row] else above[row] | bit
            if not edge.leaf:
                continue

            kinds = _number(here[:rows], places, row_masks, numbers[:rows])
            other_kinds = _number(here[rows:], places, other_masks, numbers[rows:])
            shares[:other_kinds] = 0
            for row in range(rows, total):
                shares[numbers[row]] += values[at] / (total - rows)
            _pair(row_masks[:kinds], other_masks[:other_kinds], shares, weights, edge.width, table)
            for slot in range(edge.width):
                found, sums = table[slot], result[players[slot]]
                for row in range(rows):
                    sums[row] += found[numbers[row]]


@compiled
def _number(
    masks: np.ndarray, places: np.ndarray, distinct: np.ndarray, numbers: np.ndarray
) -> int:
    """Find the distinct masks, and each row's number among them. `places` is left all zero."""
    count = 0
    for row in range(len(masks)):
        mask = masks[row]
        if places[mask] == 0:
            distinct[count] = mask
            count += 1
            places[mask] = count
        numbers[row] = places[mask] - 1
    for kind in range(count):
        places[distinct[kind]] = 0
    return count


@compiled
def _pair(
    row_masks: np.ndarray,
    other_masks: np.ndarray,
    shares: np.ndarray,
    weights: np.ndarray,
    width: int,
    table: np.ndarray,
) -> None:
    """Fill table[slot, kind of row] with the leaf's values, summed over the background's masks."""
    kinds = len(row_masks)
    sizes = np.empty(kinds, np.uint32)
    gains, losses = np.empty(kinds), np.zeros(kinds)
    for kind in range(kinds):
        sizes[kind] = _size(row_masks[kind])
    for slot in range(width):
        table[slot, :kinds] = 0
    for other in range(len(other_masks)):
        mask = other_masks[other]
        size, share = _size(mask), shares[other]
        for kind in range(kinds):
            reached = share if row_masks[kind] & mask == 0 else 0.0
            gains[kind] = reached * weights[size, sizes[kind]]
            losses[kind] += reached * weights[sizes[kind], size]
        while mask:
            found = table[trailing_zeros(mask)]
            for kind in range(kinds):
                found[kind] += gains[kind]
            mask &= mask - 1
    for slot in range(width):
        found = table[slot]
        for kind in range(kinds):
            found[kind] -= losses[kind] * ((row_masks[kind] >> slot) & 1)


@compiled
def _size(mask: int) -> int:
    count = 0
    while mask:
        mask &= mask - 1
        count += 1
    return count
