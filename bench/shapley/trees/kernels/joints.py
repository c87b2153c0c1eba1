"""Values for trees in which one split reads several players, as CatBoost's combinations do.

A pair of a row and a reference row walks the tree. Where a split's result depends on a player that
is not yet settled, the walk forks: once with that player present, and once absent. So each leaf is
reached by the coalitions that hold some players and lack some others, as in an ordinary tree.
"""

import numpy as np

from .compiling import compiled
from .edges import takes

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

                worth = shares[pair] * values[at]
                gain, loss = worth * weights[present, absent], worth * weights[absent, present]
                for place in range(present + absent):
                    player = settled[place]
                    result[player, row] += gain if status[player] == _PRESENT else -loss
                if present == 0:
                    break
                # Back to the last fork whose other side is still to be walked.
                while status[settled[present + absent - 1]] == _ABSENT:
                    status[settled[present + absent - 1]] = _OPEN
                    absent -= 1
                last = present + absent - 1
                status[settled[last]], at = _ABSENT, forks[last]
                present, absent = present - 1, absent + 1
            for place in range(absent):
                status[settled[place]] = _OPEN
