"""Which coalitions to evaluate: complementary pairs, in fixed numbers for each size.

Leverage SHAP (Musco and Witter 2025) gives every size the same share. Here size k of d gets a share
in proportion to k(d − k): a fit learns little from the extremes beyond what single players show.
A pair is written as its smaller side; (none, all) has size 0.
"""

import itertools
import math

import numpy as np
from numpy.typing import NDArray


def pairs_of_size(players: int, size: int) -> int:
    """How many pairs there are whose smaller side has this size."""
    return math.comb(players, size) // (2 if 2 * size == players else 1)


def draw_pairs(players: int, count: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """(count, players): distinct pairs in order of size, where players < count ≤ 2^(players − 1).

    They start with (none, all) and every single player. That gives each design full rank, and on a
    tight budget it is far better conditioned than a random one.
    """
    drawn = [np.eye(players + 1, players, -1, dtype=bool)]
    left = count - players - 1
    sizes = np.arange(2, players // 2 + 1)
    # A pair covers two sizes, except in the middle.
    shares = sizes * (players - sizes) * np.where(2 * sizes == players, 1, 2)
    owed = 0.0  # what rounding has kept from the smaller sizes
    for place, size in enumerate(sizes.tolist()):
        due = owed + (left - owed) * shares[place] / shares[place:].sum()
        wanted = min(round(due), pairs_of_size(players, size))
        owed = due - round(due)
        if wanted:
            drawn.append(_draw_size(players, size, wanted, rng))
            left -= wanted
    return np.concatenate(drawn)


def _draw_size(players: int, size: int, wanted: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    # Of two equal halves, the one without the last player stands for the pair.
    free = players - (2 * size == players)
    if math.comb(free, size) <= 3 * wanted:
        listed = itertools.chain.from_iterable(itertools.combinations(range(free), size))
        members = rng.permutation(np.fromiter(listed, int).reshape(-1, size))[:wanted]
        present = np.zeros((wanted, players), bool)
        np.put_along_axis(present, members, True, 1)
        return present
    found: dict[bytes, None] = {}
    while len(found) < wanted:
        present = np.zeros((wanted - len(found), players), bool)
        present[:, :size] = True
        rng.permuted(present[:, :free], axis=1, out=present[:, :free])
        found.update(dict.fromkeys(present.view(f"V{players}").ravel().tolist()))
    return np.frombuffer(b"".join(found), bool).reshape(wanted, players)
