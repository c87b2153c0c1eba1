"""Values for pairs of a row and a reference row, at any depth and with a weight for each pair.

A row walks each tree together with up to 64 reference rows, held as the bits of a word. Where the
row fails a player's conditions, only the reference rows that meet them go on, and a branch that
none of them takes is left out.
"""

import numpy as np

from .bits import lowest_one
from .compiling import compiled
from .edges import fill_taken, takes, takes_by_threshold

WORD = 64
_NONE, _ONE, _ALL = np.uint64(0), np.uint64(1), np.uint64(2**WORD - 1)


@compiled
def passing(edges: np.ndarray, sets: np.ndarray, deepest: int, others: np.ndarray) -> np.ndarray:
    """For each edge, which of `others` meet its player's conditions on the path so far."""
    words = np.empty(len(edges), np.uint64)
    by_depth = np.full(deepest + 1, _ALL)
    taken = np.empty(others.shape[1], np.bool_)
    for at in range(len(edges)):
        edge = edges[at]
        fill_taken(edge, sets, others[edge.column], taken)
        word = _NONE
        for other in range(len(taken)):
            word |= np.uint64(taken[other]) << np.uint64(other)
        words[at] = by_depth[edge.depth] = word & by_depth[edge.earlier]
    return words


@compiled
def add_values(
    edges: np.ndarray,
    sets: np.ndarray,
    spans: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    deepest: int,
    rows: np.ndarray,
    words: np.ndarray,
    partners: np.ndarray,
    shares: np.ndarray,
    result: np.ndarray,
) -> None:
    """Add these trees' values to `result`.

    words: what `passing` gave. partners: (rows,), the bits of each row's reference rows.
    shares: (rows, reference rows), each pair's weight. With complex weights and a complex result,
        one walk gives two weighted sums.
    """
    # By depth on the current path:
    path = np.zeros(deepest + 1, np.int64)
    alive = np.zeros(deepest + 1, np.uint64)  # reference rows with which the row can get here
    passed = np.full(deepest + 1, _ALL)  # those that meet this edge's player
    parted = np.zeros(deepest + 1, np.uint64)  # those that fail it here for the first time
    failed = np.zeros(deepest + 1, np.bool_)  # whether the row fails it
    failures = np.zeros(deepest + 1, np.int64)  # how many players the row fails
    # The leaves' gains and losses are summed on the way up. An edge where a player first fails sets
    # the running sum aside, so that on the way back the sum is that of the leaves below it.
    gains, gains_aside = np.zeros(WORD, result.dtype), np.zeros((deepest + 1, WORD), result.dtype)
    loss, loss_aside = 0.0, np.zeros(deepest + 1, result.dtype)
    other_failures = np.zeros(WORD, np.int64)

    for tree in range(len(spans)):
        for row in range(rows.shape[1]):
            at, end, level = spans[tree, 0], spans[tree, 1], 0
            alive[0] = partners[row]
            while at < end or level > 0:
                if at == end or edges[at].depth <= level:  # back up one edge
                    value = 0.0
                    if failures[level] > failures[level - 1]:
                        value = -loss
                        loss += loss_aside[level]
                    bits = parted[level]
                    while bits:
                        other = lowest_one(bits)
                        bits &= bits - _ONE
                        value += gains[other]
                        gains[other] += gains_aside[level, other]
                        other_failures[other] -= 1
                    result[edges[path[level]].player, row] += value
                    level -= 1
                    continue

                edge = edges[at]
                number = rows[edge.column, row]
                taken = (
                    takes(edge, sets, number)
                    if edge.set_words
                    else takes_by_threshold(edge, number)
                )
                fails = failed[edge.earlier] | (not taken)
                going = alive[level] & words[at] if fails else alive[level]
                if not going or (edge.leaf and values[at] == 0):
                    at = edge.end
                    continue
                level += 1
                path[level], alive[level], passed[level], failed[level] = (
                    at,
                    going,
                    words[at],
                    fails,
                )
                failures[level] = failures[level - 1]
                if fails and not failed[edge.earlier]:
                    failures[level] += 1
                    loss_aside[level], loss = loss, 0.0
                bits = parted[level] = going & passed[edge.earlier] & ~words[at]
                while bits:
                    other = lowest_one(bits)
                    bits &= bits - _ONE
                    gains_aside[level, other], gains[other] = gains[other], 0.0
                    other_failures[other] += 1
                if edge.leaf:
                    own, worth = failures[level], values[at]
                    while going:
                        other = lowest_one(going)
                        going &= going - _ONE
                        share = worth * shares[row, other]
                        gains[other] += share * weights[other_failures[other], own]
                        loss += share * weights[own, other_failures[other]]
                at += 1


@compiled
def add_own_values(
    edges: np.ndarray,
    sets: np.ndarray,
    spans: np.ndarray,
    starts: np.ndarray,
    values: np.ndarray,
    margins: np.ndarray,
    weights: np.ndarray,
    deepest: int,
    rows: np.ndarray,
    words: np.ndarray,
    partners: np.ndarray,
    shares: np.ndarray,
    result: np.ndarray,
) -> None:
    """`add_values` for each row on its own margin, whose trees begin at starts[margin]."""
    for row, margin in enumerate(margins):
        trees, leaves = spans[starts[margin] : starts[margin + 1]], values[margin % len(values)]
        one, found = rows[:, row : row + 1].copy(), np.zeros((len(result), 1))
        paired, weighed = partners[row : row + 1], shares[row : row + 1]
        add_values(edges, sets, trees, leaves, weights, deepest, one, words, paired, weighed, found)
        for player in range(len(result)):
            result[player, row] += found[player, 0]
