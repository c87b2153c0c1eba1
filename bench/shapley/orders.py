"""Shapley values as mean marginal contributions over orders of the players."""

import math
import sys
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from bench.core.coalitions import Game, Solver
from bench.errors import Skip

from . import draws, solvers

MOST_ORDERS = 10_000_000


def sampler(players: int, count: int, *, paired: bool = False) -> Solver:
    """The solver that takes `count` orders, at 2 + count · (players − 1) coalitions for each row.

    paired: half of the orders are the others reversed, which is exact on interactions of two.
    """
    _check_count(count)

    def shares(game: Game) -> Tensor:
        rng = draws.design_generator(draws.seed_of(game.problem), players)
        total = torch.zeros_like(game.features, dtype=torch.float64)
        for places in _places(rng, players, count, paired):
            marginals, ends = _marginals(game, places)
            total += marginals.sum(1)
        return solvers.adding_up(game, total / count, *ends.unbind(1))

    return solvers.in_parts(draws.shuffling(shares), players * count)


def hoeffding_count(width: float, epsilon: float, delta: float) -> int:
    """Orders that bring a value within epsilon with probability 1 − delta.

    width: of the interval in which a player's marginal contributions lie.
    """
    steps = width / epsilon
    needed = max(1, steps * steps * math.log(2 / delta) / 2)
    return math.ceil(min(needed, sys.maxsize))


def sampler_within(players: int, width: float, epsilon: float, delta: float) -> Solver:
    """The solver that takes `hoeffding_count` orders, and more where it sees `width` exceeded."""

    def shares(game: Game) -> Tensor:
        rng = draws.design_generator(draws.seed_of(game.problem), players)
        total = torch.zeros_like(game.features, dtype=torch.float64)
        lowest, highest = torch.full_like(total, math.inf), torch.full_like(total, -math.inf)
        done, assumed = 0, width
        while (needed := hoeffding_count(assumed, epsilon, delta)) > done:
            _check_count(needed)
            for places in _places(rng, players, needed - done, paired=False):
                marginals, ends = _marginals(game, places)
                total += marginals.sum(1)
                lowest = torch.minimum(lowest, marginals.amin(1))
                highest = torch.maximum(highest, marginals.amax(1))
            done, seen = needed, float((highest - lowest).max())
            # In steps, and with slack, so that the model's rounding does not change the count.
            while 1.001 * assumed < seen < math.inf:
                assumed *= math.sqrt(2)
        return solvers.adding_up(game, total / done, *ends.unbind(1))

    return solvers.row_by_row(draws.shuffling(shares))


def _check_count(count: int) -> None:
    if count > MOST_ORDERS:
        raise Skip(f"{count:,} permutations are too many; the limit is {MOST_ORDERS:,}")


def _places(rng: np.random.Generator, players: int, count: int, paired: bool) -> Iterator[Tensor]:
    """Each player's place in `count` orders, as several (orders, players) of bounded size."""
    step = max(1, solvers.TABLE_VALUES // players)
    distinct = count // 2 if paired else count
    for done in range(0, distinct, step):
        ordered = np.tile(np.arange(players), (min(step, distinct - done), 1))
        places = torch.from_numpy(rng.permuted(ordered, axis=1))
        yield torch.cat([places, players - 1 - places]) if paired else places


def _marginals(game: Game, places: Tensor) -> tuple[Tensor, Tensor]:
    """What each player adds to those before it, (rows, orders, players), and v(none), v(all)."""
    rows, (count, players) = len(game.rows), places.shape
    inner, device = players - 1, game.rows.device
    places = places.to(device)
    narrow = places.int()
    # Each coalition is an order up to some last place. The first two are nobody and everybody.
    steps = torch.arange(-2, count * inner, dtype=torch.int32, device=device).clamp_(min=0)
    order_of, last_of = steps // max(inner, 1), (steps % max(inner, 1))[:, None]
    last_of[0], last_of[1] = -1, inner

    def prefixes(_: slice, some: slice) -> Tensor:
        # 1 where place ≤ last. Integer arithmetic is several times as fast as a comparison.
        return narrow.index_select(0, order_of[some]).sub_(last_of[some] + 1).clamp_(-1, 0).neg_()

    worth = game.drawn_values(len(steps), prefixes).double()
    ends, between = worth[:, :2], worth[:, 2:].view(rows, count, inner)
    none, everyone = ends[:, None].expand(rows, count, 2).chunk(2, 2)
    gains = torch.cat([none, between, everyone], 2).diff()
    return gains.gather(2, places.expand(rows, -1, -1)), ends
