"""Trees as one array of edges in depth-first order, so that every kernel is a plain loop."""

import numpy as np

from .compiling import compiled, inlined

_SPLIT = [
    ("threshold", "f8"),
    ("column", "i4"),
    ("set_start", "i4"),  # where the categories that go left begin, among all the sets' words
    ("set_words", "i4"),  # 0 for a split on a threshold
    ("missing_left", "?"),
]
NODE = np.dtype([*_SPLIT, ("left", "i8"), ("right", "i8"), ("cover", "f8")], align=True)
EDGE = np.dtype(
    [
        *_SPLIT,
        ("left", "?"),  # whether this is the split's left branch
        ("leaf", "?"),
        ("node", "i4"),  # where it leads, numbered within its tree
        ("depth", "i4"),  # 1 below the root
        ("end", "i4"),  # the first edge that is not below this one
        ("player", "i4"),
        ("earlier", "i4"),  # the depth of the nearest edge above with the same player, or 0
        ("slot", "i4"),  # the player's number among those on the path, in order of appearance
        ("width", "i4"),  # how many players the path has so far
        ("share", "f8"),  # of the training data at the split, how much came this way
    ],
    align=True,
)


@compiled
def lay_out(nodes: np.ndarray, players: np.ndarray, edges: np.ndarray, first: int) -> int:
    """Write one tree's edges from `first` on, and return where they end. `players` is by column."""
    path = np.empty(len(nodes) + 1, np.int64)  # by depth: the edge
    level, at = 0, first
    pending = [(0, False, 1), (0, True, 1)]
    while pending:
        parent, left, depth = pending.pop()
        for closed in range(depth, level + 1):
            edges[path[closed]].end = at
        path[depth], level = at, depth
        split, edge = nodes[parent], edges[at]
        child = split.left if left else split.right
        edge.threshold, edge.missing_left = split.threshold, split.missing_left
        edge.set_start, edge.set_words = split.set_start, split.set_words
        edge.column, edge.player = split.column, players[split.column]
        edge.left, edge.node, edge.depth, edge.leaf = left, child, depth, nodes[child].left < 0
        both = nodes[split.left].cover + nodes[split.right].cover
        edge.share = nodes[child].cover / both if both > 0 else 0.5

        earlier = depth - 1
        while earlier > 0 and edges[path[earlier]].player != edge.player:
            earlier -= 1
        width = edges[path[depth - 1]].width if depth > 1 else 0
        edge.earlier = earlier
        edge.slot = edges[path[earlier]].slot if earlier else width
        edge.width = width if earlier else width + 1
        if not edge.leaf:
            pending.append((child, False, depth + 1))
            pending.append((child, True, depth + 1))
        at += 1
    for closed in range(1, level + 1):
        edges[path[closed]].end = at
    return at


@inlined
def takes(edge: np.record, sets: np.ndarray, number: float) -> bool:
    """Whether a row with this number in the edge's column meets the edge's condition."""
    if edge.set_words == 0 or np.isnan(number):
        return takes_by_threshold(edge, number)
    if not -1 < number < 32 * edge.set_words:
        return not edge.left
    code = int(number)
    return ((sets[edge.set_start + code // 32] >> (code % 32)) & 1 == 1) == edge.left


@inlined
def takes_by_threshold(edge: np.record, number: float) -> bool:
    """`takes` with no branch, and no array, whose references numba would count at each call."""
    return ((number <= edge.threshold) | (np.isnan(number) & edge.missing_left)) == edge.left


@inlined
def pair_weights(weights: np.ndarray, present: int, absent: int) -> tuple[float, float, float]:
    """In a game that pays 1 where so many players are present and so many others absent, the
    interaction of two present ones, of one of each (less its minus sign), and of two absent ones.
    """
    return (
        weights[present - 1, absent] if present else 0.0,
        weights[present, absent - 1] if absent else 0.0,
        weights[absent - 1, present] if absent else 0.0,
    )


@compiled
def fill_taken(edge: np.record, sets: np.ndarray, numbers: np.ndarray, taken: np.ndarray) -> None:
    """`takes` for many rows. A threshold has a loop without branches, which is vectorised."""
    if edge.set_words:
        for row in range(len(numbers)):
            taken[row] = takes(edge, sets, numbers[row])
        return
    threshold, missing_left, left = edge.threshold, edge.missing_left, edge.left
    for row in range(len(numbers)):
        number = numbers[row]
        taken[row] = ((number <= threshold) | (np.isnan(number) & missing_left)) == left


@compiled
def add_leaves(
    edges: np.ndarray,
    sets: np.ndarray,
    spans: np.ndarray,
    values: np.ndarray,
    rows: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add to `sums` the value of each row's leaf in each tree. A span is a tree's edges."""
    places = np.empty(rows.shape[1], np.uint64)  # a left edge, or the edge of the row's leaf
    branches = np.empty(2, np.uint64)
    for tree in range(len(spans)):
        places[:] = spans[tree, 0]
        walking = np.arange(rows.shape[1]).astype(np.uint64)
        count = len(walking)
        # A level at a time, by look-ups in place of jumps, so that the rows' steps overlap.
        while count:
            still = 0
            for row in walking[:count]:
                edge = edges[places[row]]
                number = rows[edge.column, row]
                taken = (
                    takes(edge, sets, number)
                    if edge.set_words
                    else takes_by_threshold(edge, number)
                )
                branches[0], branches[1] = edge.end, places[row]
                at = branches[int(taken)]
                places[row], walking[still] = at + np.uint64(not edges[at].leaf), row
                still += not edges[at].leaf
            count = still
        for row in range(rows.shape[1]):
            sums[row] += values[places[row]]
