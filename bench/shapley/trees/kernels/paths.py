"""Values without a background: an absent player sends a row both ways, as the training data went.

At a leaf, let a be 1 if the row meets a player's conditions and 0 if not, z the share of the
training data that does, and F(t) = z + t·(a − z). The player's value is the leaf's value times the
integral over [0, 1] of (a − z) / F · ΠF, the product being over the path's players. That is a
polynomial, so Gauss–Legendre quadrature is exact. Products are passed down the tree, and sums over
leaves back up.
"""

import numpy as np

from .compiling import compiled
from .edges import fill_taken

BLOCK = 256  # rows whose products stay in the processor's cache


@compiled
def add_values(
    edges: np.ndarray,
    sets: np.ndarray,
    spans: np.ndarray,
    values: np.ndarray,
    deepest: int,
    points: np.ndarray,
    point_weights: np.ndarray,
    rows: np.ndarray,
    result: np.ndarray,
) -> None:
    """Add these trees' values to `result`, with the given quadrature rule on [0, 1]."""
    block = min(BLOCK, rows.shape[1])
    # By depth on the current path:
    path = np.zeros(deepest + 1, np.int64)
    covers = np.ones(deepest + 1)  # z of the edge's player
    meets = np.ones((deepest + 1, block), np.bool_)  # a of the edge's player
    products = np.ones((deepest + 1, len(points), block))
    sums = np.zeros((deepest + 1, len(points), block))

    for first in range(0, rows.shape[1], block):
        count = min(block, rows.shape[1] - first)
        for tree in range(len(spans)):
            at, end, level = spans[tree, 0], spans[tree, 1], 0
            while at < end or level > 0:
                down = at < end and edges[at].depth > level
                if down:
                    level += 1
                    path[level] = at
                    at += 1
                edge = edges[path[level]]
                now, before = meets[level], meets[edge.earlier]
                old = covers[edge.earlier]
                new = covers[level] = old * edge.share
                if down:
                    fill_taken(edge, sets, rows[edge.column, first : first + count], now)
                    for row in range(count):
                        now[row] &= before[row]
                    worth, share = values[path[level]], edge.share
                    for point, t in enumerate(points):
                        # The player's earlier factor is divided out.
                        met = (new + t * (1 - new)) / (old + t * (1 - old))
                        missed = new * (1 - t) / (old + t * (1 - old))
                        above, here = products[level - 1, point], products[level, point]
                        below = sums[level, point]
                        for row in range(count):
                            unmet = missed if before[row] else share
                            here[row] = above[row] * (met if now[row] else unmet)
                            below[row] = worth * here[row]
                    continue

                found = result[edge.player, first : first + count]
                for point, t in enumerate(points):
                    # The player's earlier edge counts these leaves too, with its own (a − z) / F.
                    counted = (1 - old) / (old + t * (1 - old))
                    met = point_weights[point] * ((1 - new) / (new + t * (1 - new)) - counted)
                    missed = point_weights[point] * (-1 / (1 - t) - counted)
                    above, below = sums[level - 1, point], sums[level, point]
                    for row in range(count):
                        unmet = missed if before[row] else 0.0
                        found[row] += below[row] * (met if now[row] else unmet)
                        above[row] += below[row]
                level -= 1


@compiled
def mean(edges: np.ndarray, spans: np.ndarray, values: np.ndarray, deepest: int) -> float:
    """The sum of these trees with every player absent."""
    total, reach = 0.0, np.ones(deepest + 1)
    for tree in range(len(spans)):
        for at in range(spans[tree, 0], spans[tree, 1]):
            edge = edges[at]
            reach[edge.depth] = reach[edge.depth - 1] * edge.share
            total += reach[edge.depth] * values[at]
    return total
