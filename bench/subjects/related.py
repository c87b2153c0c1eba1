"""Sets of related columns: strongly associated, one-hot, or derived from each other.

Removed one at a time, such columns make rows that cannot occur, and get large opposite values.
"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

LEAST_ROWS = 30
MOST_COLUMNS = 5000
STRONG = 0.8  # a rank correlation, or its like for categories
DERIVED = 0.99  # the share of a column's variance that a few others explain
_MOST_ROWS = 2000
_MOST_VALUES = 2**21
_LEAST_UNUSUAL = 10  # cells besides the commonest value; columns with fewer agree by chance
_MOST_LEVELS = 64
_MOST_DERIVED = 10  # columns in one formula; more are a smooth curve, such as a spectrum
_LEAST_MEETINGS = 10  # rows in which independent columns would both be set


def rows_wanted(width: int) -> int:
    return min(_MOST_ROWS, _MOST_VALUES // width)


def sets(rows: np.ndarray, coded: np.ndarray, names: Sequence[str]) -> list[list[int]]:
    """The related columns of `rows` (rows, columns). `coded` marks those that hold categories."""
    one_hot = list(_one_hot(rows, names))
    # A category of a one-hot set must not pull the whole set into the group of another column.
    alone = np.setdiff1d(np.arange(rows.shape[1]), [at for found in one_hot for at in found])
    quantities = alone[~coded[alone]]
    found = [alone[some] for some in _associated(rows[:, alone], coded[alone])]
    numbers = rows[:, quantities]
    with np.errstate(divide="ignore", invalid="ignore"):
        # In logarithms, a product or a ratio is a sum.
        for form in (numbers, np.log(numbers)):
            found += [quantities[some] for some in _derived(form)]
    return _united([*one_hot, *found])


def _united(overlapping: Iterable[Iterable[int]]) -> list[list[int]]:
    """Sets that share a column become one."""
    owners: dict[int, set[int]] = {}
    for some in overlapping:
        members = {int(at) for at in some}
        members = members.union(*(owners[at] for at in members if at in owners))
        owners.update(dict.fromkeys(members, members))
    return [sorted(members) for at, members in sorted(owners.items()) if at == min(members)]


def _one_hot(rows: np.ndarray, names: Sequence[str]) -> Iterator[list[int]]:
    """Columns of two values that are never set together: with one prefix, or else side by side."""
    low, high = rows.min(0), rows.max(0)
    is_set = rows > low
    free = dict.fromkeys(np.flatnonzero(((rows == low) | (rows == high)).all(0)).tolist())
    by_prefix = defaultdict(list)
    for at in free:
        for mark in re.finditer(r"[\W_]", names[at]):
            by_prefix[names[at][: mark.end()]].append(at)
    for prefix in sorted(by_prefix, key=len):
        members = [at for at in by_prefix[prefix] if at in free]
        if len(members) > 1 and _exclude_each_other(is_set[:, members], _LEAST_MEETINGS / 2):
            yield members
            free = {at: None for at in free if at not in members}
    runs: list[list[int]] = []
    taken = np.zeros(len(rows), bool)
    for at in (at for at in free if low[at] < high[at]):
        if not runs or at != runs[-1][-1] + 1 or (taken & is_set[:, at]).any():
            runs.append([])
            taken[:] = False
        runs[-1].append(at)
        taken |= is_set[:, at]
    yield from (run for run in runs if _exclude_each_other(is_set[:, run], _LEAST_MEETINGS))


def _exclude_each_other(is_set: np.ndarray, least_meetings: float) -> bool:
    """Whether no row has two of them set, although independent columns would meet so often."""
    shares = is_set.mean(0)
    meetings = len(is_set) * (shares.sum() ** 2 - np.square(shares).sum()) / 2
    return bool(meetings >= least_meetings and is_set.sum(1).max() == 1)


def _associated(rows: np.ndarray, coded: np.ndarray) -> Iterator[np.ndarray]:
    """Clusters whose columns are strongly associated on average, so that no chain joins them."""
    if rows.shape[1] < 2:
        return
    strengths = _strengths(rows, coded)
    # Few rows and many columns give strong pairs by chance.
    chance = math.tanh((2 * math.sqrt(math.log(len(strengths))) + 2) / math.sqrt(len(rows) - 3))
    least = max(STRONG, chance)
    linked = np.flatnonzero(strengths.max(1) >= least)
    if len(linked) < 2:
        return
    from scipy.cluster import hierarchy

    distances = 1 - strengths[np.ix_(linked, linked)][np.triu_indices(len(linked), 1)]
    tree = hierarchy.linkage(distances.clip(0).astype(float), "average")
    clusters = hierarchy.fcluster(tree, 1 - least, "distance")
    for cluster in np.flatnonzero(np.bincount(clusters) > 1):
        yield linked[clusters == cluster]


def _strengths(rows: np.ndarray, coded: np.ndarray) -> np.ndarray:
    """(columns, columns): the root of the larger share of one's variance that the other explains.

    That is Spearman's correlation for two quantities, the correlation ratio for a category and a
    quantity, and the root of Goodman and Kruskal's tau for two categories.
    """
    levels = max(2, min(_MOST_LEVELS, len(rows) // 10, 1024 // max(1, coded.sum())))
    pairs = [
        _terms(cells, levels if kind else None) for cells, kind in zip(rows.T, coded, strict=True)
    ]
    sizes = np.array([len(basis) for basis, _ in pairs])
    bases, centred = (np.concatenate(parts) for parts in zip(*pairs, strict=True))
    shares = np.square(bases @ centred.T)
    if coded.any():
        starts = sizes.cumsum() - sizes
        shares = np.add.reduceat(np.add.reduceat(shares, starts, 0), starts, 1)
        by_chance = ((sizes - 1) / (len(rows) - 1))[:, None]
        shares = (shares - by_chance) / (1 - by_chance)
    np.fill_diagonal(shares, 0)
    strengths: np.ndarray = np.sqrt(np.maximum(shares, shares.T).clip(0))
    return strengths


def _terms(cells: np.ndarray, levels: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Each (terms, rows): an orthonormal basis of a column, and the column centred, of norm 1.

    levels: for categories, how many of the commonest to tell apart. A quantity becomes its ranks.
    """
    _, owners, counts = np.unique(cells, return_inverse=True, return_counts=True)
    gaps = np.isnan(cells)
    ranks = (counts.cumsum() - counts / 2)[owners]
    filled = counts[:-1] if gaps.any() and levels is None else counts
    if filled.sum() - filled.max(initial=0) < _LEAST_UNUSUAL:
        return np.zeros((1, len(cells)), np.float32), np.zeros((1, len(cells)), np.float32)
    if levels is None:
        basis = centred = np.where(gaps, 0, ranks - ranks[~gaps].mean())[None]
    else:
        places = (-counts).argsort(kind="stable").argsort().clip(max=levels - 1)[owners]
        basis = (places == np.arange(places.max() + 1)[:, None]).astype(float)
        centred = basis - basis.mean(1, keepdims=True)
    basis = basis / np.linalg.norm(basis, axis=1, keepdims=True)
    return basis.astype(np.float32), (centred / np.linalg.norm(centred)).astype(np.float32)


def _derived(rows: np.ndarray) -> list[np.ndarray]:
    """Sets in which each column is nearly a weighted sum of the others."""
    finite = np.isfinite(rows)
    (usable,) = (finite.mean(0) >= 0.75).nonzero()
    rows = rows[finite[:, usable].all(1)][:, usable]
    if len(usable) < 2 or len(rows) < max(LEAST_ROWS, 4 * len(usable)):
        return []
    varies = (rows != np.median(rows, 0)).sum(0) >= _LEAST_UNUSUAL
    if varies.sum() < 2:
        return []
    usable, correlations = usable[varies], np.corrcoef(rows[:, varies].T)
    precision = np.linalg.inv(np.nan_to_num(correlations) + 1e-6 * np.eye(len(usable)))
    scale = precision.diagonal()
    partial = np.abs(precision) / np.sqrt(scale * scale[:, None])
    formulas = (
        (partial[at] >= 0.7).nonzero()[0] for at in np.flatnonzero(1 - 1 / scale >= DERIVED)
    )
    return [usable[found] for found in _united(formulas) if 1 < len(found) <= _MOST_DERIVED]


def shared_start(names: Sequence[str]) -> str:
    return os.path.commonprefix(list(names))  # noqa: RUF071 (these are not paths)


def title(members: Sequence[str]) -> str:
    """A name for a set: the words that its columns all start with, or else the columns."""
    shared = re.fullmatch(r"(.*[^\W_])[\W_].*?", shared_start(members))
    if shared:
        return shared[1].replace("=", " ")
    more = f"+{len(members) - 2}_more" if len(members) > 3 else ""
    return ("+".join(members[:2] if more else members) + more).replace("=", " ")
