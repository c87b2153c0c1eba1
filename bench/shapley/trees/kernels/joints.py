"""Values for trees in which one split reads several players, as CatBoost's combinations do.

A pair of a row and a reference row walks the tree. Where a split's result depends on a player that
is not yet settled, the walk forks: once with that player present, and once absent. So each leaf is
reached by the coalitions that hold some players and lack some others, as in an ordinary tree. The
interactions of deep trees take this walk too.
"""

import numpy as np

from .compiling import compiled
from .edges import pair_weights, takes

_OPEN, _PRESENT, _ABSENT = 0, 1, 2


@compiled
def add_values(
    edges: np.ndarray,
    sets: np.ndarray,
    spans: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    members: np.ndarray,
    starts: np.ndarray,
    mixtures: np.ndarray,
    pair_rows: np.ndarray,
    shares: np.ndarray,
    result: np.ndarray,
) -> None:
    """Add these trees' values to `result`.

    members: (columns, most), the players that each column reads, and then -1.
    mixtures: (pairs, entries). Entry starts[column] + s is the column's number where the members
        whose bits are in s come from the row, and the others from the reference row.
    pair_rows, shares: (pairs,), each pair's row and weight.
    """
    players = len(result)
    status = np.zeros(players, np.int8)
    settled, forks = np.empty(players, np.int64), np.empty(players, np.int64)
    # By fork on the current path: what the leaves below give, by how many of the one player or the
    # two are absent.
    sums = np.zeros((players + 1, 3))
    for pair in range(len(pair_rows)):
        row = pair_rows[pair]
        for tree in range(len(spans)):
            at, present, absent = spans[tree, 0], 0, 0
            while True:
                edge = edges[at]
                start = starts[edge.column]
                held = unsettled = 0
                for bit in range(members.shape[1]):
                    player = members[edge.column, bit]
                    if player < 0:
                        break
                    held |= int(status[player] == _PRESENT) << bit
                    unsettled |= int(status[player] == _OPEN) << bit
                taken = takes(edge, sets, mixtures[pair, start + held])
                # Subsets of the unsettled members, ascending: the first that changes the result
                # has no smaller one inside it that does, so each of its members matters.
                subset = unsettled & -unsettled
                while subset and takes(edge, sets, mixtures[pair, start + held + subset]) == taken:
                    subset = (subset - unsettled) & unsettled
                if subset:
                    bit = 0
                    while not subset >> bit & 1:
                        bit += 1
                    player = members[edge.column, bit]
                    settled[present + absent], forks[present + absent] = player, at
                    status[player] = _PRESENT
                    present += 1
                    continue

                if not taken:
                    at = edge.end
                if not edges[at].leaf:
                    at += 1
                    continue

                worth, level = shares[pair] * values[at], present + absent
                if result.ndim == 3:
                    both, one, neither = pair_weights(weights, present, absent)
                    sums[level, 0], sums[level, 1] = worth * both, -worth * one
                    sums[level, 2] = worth * neither
                else:
                    sums[level, 0] = worth * weights[present, absent]
                    sums[level, 1] = -worth * weights[absent, present]

                # Back to the last fork whose other side is still to be walked.
                while level:
                    player = settled[level - 1]
                    gone = int(status[player] == _ABSENT)
                    if result.ndim == 3:
                        for place in range(level - 1):
                            other = settled[place]
                            found = sums[level, gone + int(status[other] == _ABSENT)]
                            result[max(player, other), min(player, other), row] += found
                    else:
                        result[player, row] += sums[level, gone]
                    for kind in range(result.ndim):
                        sums[level - 1, kind] += sums[level, kind]
                        sums[level, kind] = 0
                    if not gone:
                        status[player], at = _ABSENT, forks[level - 1]
                        present, absent = present - 1, absent + 1
                        break
                    status[player] = _OPEN
                    level, absent = level - 1, absent - 1
                if not level:
                    break
