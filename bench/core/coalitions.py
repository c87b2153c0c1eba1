"""The model's value on coalitions: features that are present keep the input, the rest the baseline.

Every method, metric and reference that removes features does so here, one batch at a time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .problem import Problem

Draw = Callable[[slice, slice], Tensor]
"""(some rows, some coalitions) -> which features are present, as booleans or integers 0 and 1.

The shape is (those coalitions, features), or (those rows, those coalitions, features).
"""

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def players(problem: Problem) -> Tensor:
    """(rows, features): true where the input differs from the baseline."""
    return (problem.inputs != problem.baseline).flatten(1)


def values(problem: Problem, present: Tensor) -> Tensor:
    """(rows, coalitions): the model on each row with only the `present` features.

    present: booleans, (coalitions, features) for all rows or (rows, coalitions, features).
    """
    return drawn_values(problem, present.shape[-2], _slicer(present))


def drawn_values(problem: Problem, count: int, draw: Draw) -> Tensor:
    """Like `values`, for `count` coalitions that are made a batch at a time, never held whole."""
    inputs = problem.inputs.detach()
    # Selecting on the bit patterns is as exact as torch.where, NaN included, and ten times as fast.
    bits = _BITS[inputs.element_size()]
    kept = inputs.flatten(1).view(bits)[:, None]
    removed = problem.baseline.detach().flatten(1).view(bits)[:, None].expand_as(kept)
    result = inputs.new_empty(len(inputs), count)
    with torch.no_grad():
        for rows, coalitions in _tiles(len(inputs), count, problem.batch_rows):
            present = draw(rows, coalitions).to(inputs.device, bits)
            mixed = (present * (kept[rows] ^ removed[rows])).bitwise_xor_(removed[rows])
            batch = mixed.view(inputs.dtype).reshape(-1, *inputs.shape[1:]).contiguous()
            result[rows, coalitions] = problem.model(batch).reshape(len(mixed), -1)
    return result


def _tiles(rows: int, count: int, batch: int) -> Iterator[tuple[slice, slice]]:
    height = max(1, batch // max(count, 1))
    for top in range(0, rows, height):
        for left in range(0, count, batch):
            yield slice(top, min(top + height, rows)), slice(left, min(left + batch, count))


def _slicer(present: Tensor) -> Draw:
    if present.ndim == 2:
        return lambda rows, coalitions: present[coalitions]
    return lambda rows, coalitions: present[rows, coalitions]


@dataclass(frozen=True)
class Game:
    """Rows of a problem that have the same number of players.

    problem: those rows.
    rows: (rows,), where they are in the whole problem.
    features: (rows, players), the flat index of the feature that each player stands for.
    """

    problem: Problem
    rows: Tensor
    features: Tensor

    @property
    def size(self) -> int:
        """The number of players."""
        return self.features.shape[1]

    def take(self, rows: slice) -> "Game":
        return Game(self.problem.take(rows), self.rows[rows], self.features[rows])

    def reordered(self, order: Tensor) -> "Game":
        """The same game, where player j of a row is its former player order[row, j]."""
        return replace(self, features=self.features.gather(1, order.to(self.features.device)))

    def values(self, present: Tensor) -> Tensor:
        """(rows, coalitions); `present` is (coalitions, players) or (rows, coalitions, players)."""
        return self.drawn_values(present.shape[-2], _slicer(present))

    def drawn_values(self, count: int, draw: Draw) -> Tensor:
        """Like `values`, with `draw` saying a batch at a time which players are present."""
        device = self.features.device
        player_of = self.player_of()[:, None]
        if (player_of == torch.arange(self.problem.features, device=device)).all():
            return drawn_values(self.problem, count, draw)
        bits = _BITS[self.problem.inputs.element_size()]

        def draw_features(rows: slice, coalitions: slice) -> Tensor:
            present = draw(rows, coalitions).to(device, bits)
            index = player_of[rows].expand(-1, present.shape[-2], -1)
            return present.expand(len(index), -1, -1).gather(2, index)

        return drawn_values(self.problem, count, draw_features)

    def player_of(self) -> Tensor:
        """(rows, features). One that equals its baseline follows player 0, to no effect."""
        order = torch.arange(self.size, device=self.features.device)
        return self.spread(order.expand_as(self.features))

    def spread(self, shares: Tensor) -> Tensor:
        """(rows, players) -> (rows, features), with zeros for the features that do not play."""
        blank = shares.new_zeros(len(self.rows), self.problem.features)
        return blank.scatter_(1, self.features, shares)


Solver = Callable[[Game], Tensor]
"""A game -> (rows, players), each player's share, on any device and in any precision."""


def player_counts(problem: Problem) -> Tensor:
    """(rows,): how many players each row has."""
    return torch.cat([players(part).sum(1) for part in problem.chunks()])


def solve(problem: Problem, solver_for: Callable[[int], Solver]) -> Tensor:
    """Attributions of the inputs' shape, with zeros for the features that do not play.

    `solver_for(players)` does the set-up that rows with so many players share. Its solver gets at
    most a batch of rows. The most players come first, so that a refusal comes before any work.
    """
    result = problem.inputs.new_zeros(len(problem.inputs), problem.features)
    counts = player_counts(problem)
    for size in reversed(counts[counts > 0].unique().tolist()):
        solver = solver_for(size)
        for rows in (counts == size).nonzero()[:, 0].split(problem.batch_rows):
            part = problem.take(rows)
            game = Game(part, rows, players(part).nonzero()[:, 1].view(-1, size))
            result[rows] = game.spread(solver(game).to(result))
    return result.view(problem.inputs.shape)


def drops(problem: Problem) -> Tensor:
    """f(x) − f(x without the feature), for every feature, in the inputs' shape."""

    def one_out(game: Game) -> Tensor:
        # Coalition 0 leaves out nobody, and coalition i + 1 leaves out player i.
        absent = torch.arange(-1, game.size, device=game.rows.device, dtype=torch.int32)
        worth = game.drawn_values(game.size + 1, lambda _, some: absent[some, None] != absent[1:])
        return worth[:, :1] - worth[:, 1:]

    return solve(problem, lambda size: one_out)
