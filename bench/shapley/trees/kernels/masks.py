"""Values against a background, leaf by leaf, at a cost of rows plus background rows.

The idea is Woodelf's (Nadel and Wettenstein). A row's mask at a leaf holds the players on the path
whose conditions it fails. A mixture of a row and a background row can reach the leaf only if their
masks are disjoint, and the values then depend on the two masks alone. So each pair of distinct
masks is worked out once, and rows look theirs up.
"""

import numpy as np

from .bits import count_ones, lowest_one
from .compiling import compiled
from .edges import fill_taken

MOST_WIDTH = 20  # players on a path: keys index an array of 2 ** (width + 1) entries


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
    masks = np.zeros((deepest + 1, total), np.uint32)  # by depth on the current path
    players = np.empty(widest, np.int64)  # by slot
    taken, numbers = np.empty(total, np.bool_), np.empty(total, np.uint32)
    places = np.zeros(2 << widest, np.uint32)
    row_keys, other_keys = np.empty(rows, np.uint32), np.empty(total - rows, np.uint32)
    shares, table = np.empty(total - rows), np.empty((widest, rows))
    for tree in range(len(spans)):
        at = spans[tree, 0]
        while at < spans[tree, 1]:
            edge, first = edges[at], at
            # Two leaves of one split share their look-ups, which are most of the work.
            at += 2 if edge.leaf and edge.left and edges[at + 1].leaf else 1
            players[edge.slot] = edge.player
            fill_taken(edge, sets, both[edge.column], taken)
            # At a leaf, failing the last condition sets a bit beyond the mask, which makes a key.
            bit = np.uint32(1 << (edge.width if edge.leaf else edge.slot))
            above, here = masks[edge.depth - 1], masks[edge.depth]
            for row in range(total):
                here[row] = above[row] if taken[row] else above[row] | bit
            if not edge.leaf:
                continue

            kinds = _number(here[:rows], places, row_keys, numbers[:rows])
            other_kinds = _number(here[rows:], places, other_keys, numbers[rows:])
            shares[:other_kinds] = 0
            for row in range(rows, total):
                shares[numbers[row]] += 1 / (total - rows)
            table[: edge.width, :kinds] = 0
            for leaf in range(first, at):
                own = _masks(row_keys[:kinds], edge, leaf > first)
                others = _masks(other_keys[:other_kinds], edge, leaf > first)
                _pair(own, others, shares, values[leaf], weights, table[: edge.width])
            for slot in range(edge.width):
                found, sums = table[slot], result[players[slot]]
                for row in range(rows):
                    sums[row] += found[numbers[row]]


@compiled
def _masks(keys: np.ndarray, edge: np.record, sibling: bool) -> np.ndarray:
    """The masks that these keys stand for, at the edge's leaf or at its sibling."""
    masks = np.empty_like(keys)
    for kind, key in enumerate(keys):
        fails = (key >> edge.width) ^ sibling
        masks[kind] = key & ((1 << edge.width) - 1) | fails << edge.slot
    return masks


@compiled
def _number(keys: np.ndarray, places: np.ndarray, distinct: np.ndarray, numbers: np.ndarray) -> int:
    """Find the distinct keys, and each row's number among them. `places` is left all zero."""
    count = 0
    for row in range(len(keys)):
        key = keys[row]
        if places[key] == 0:
            distinct[count] = key
            count += 1
            places[key] = count
        numbers[row] = places[key] - 1
    for kind in range(count):
        places[distinct[kind]] = 0
    return count


@compiled
def _pair(
    row_masks: np.ndarray,
    other_masks: np.ndarray,
    shares: np.ndarray,
    value: float,
    weights: np.ndarray,
    table: np.ndarray,
) -> None:
    """Add to table[slot, kind of row] the leaf's values, summed over the background's masks."""
    kinds = len(row_masks)
    sizes = np.empty(kinds, np.uint32)
    gains, losses = np.empty(kinds), np.zeros(kinds)
    for kind in range(kinds):
        sizes[kind] = count_ones(row_masks[kind])
    for other in range(len(other_masks)):
        mask = other_masks[other]
        size, share = count_ones(mask), value * shares[other]
        for kind in range(kinds):
            reached = share if row_masks[kind] & mask == 0 else 0.0
            gains[kind] = reached * weights[size, sizes[kind]]
            losses[kind] += reached * weights[sizes[kind], size]
        while mask:
            found = table[lowest_one(mask)]
            for kind in range(kinds):
                found[kind] += gains[kind]
            mask &= mask - 1
    for slot in range(len(table)):
        found = table[slot]
        for kind in range(kinds):
            found[kind] -= losses[kind] * ((row_masks[kind] >> slot) & 1)
