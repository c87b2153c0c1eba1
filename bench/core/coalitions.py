"""The model's value on coalitions of features.

Features that are present keep the input. The rest take their values from each row of the reference
in turn, and the outputs are averaged.

Every method, metric and reference that removes features does so here, one batch at a time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from . import sparse
from .models import Output, call, for_rows, held_per_row
from .problem import Problem
from .removal import BITS, selected

Draw = Callable[[slice, slice], Tensor]
"""(some rows, some coalitions) -> which features are present, as booleans or integers 0 and 1.

The shape is (those coalitions, features), or (those rows, those coalitions, features).
"""

_COMPARED = 2**22  # numbers compared with the reference at a time


def players(problem: Problem) -> Tensor:
    """(rows, features): true where the input differs from any row of the reference."""
    inputs = problem.inputs
    differs = torch.zeros_like(inputs, dtype=torch.bool)
    step = max(1, _COMPARED // inputs.numel())
    for some in problem.reference.split(step, 1):
        unequal = inputs[:, None] != some
        if (missing := some.isnan()).any():
            unequal &= ~(missing & inputs.isnan()[:, None])
        differs |= unequal.any(1) if some.shape[1] > 1 else unequal[:, 0]
    if problem.groups is None:
        return differs.flatten(1)
    return problem.by_feature(differs.float()) > 0


def base_values(problem: Problem) -> Tensor:
    """(rows,): the mean output on the reference, which is the worth of the empty coalition."""
    model, reference, count = problem.model, problem.reference, len(problem.inputs)
    if len(reference) == 1 and not held_per_row(model):
        return problem.outputs(reference[0]).double().mean().to(reference).expand(count)
    if len(reference) == 1 and isinstance(model, Output) and not held_per_row(model.model):
        # Only the targets differ between rows, so one pass serves them all.
        model.count(reference.shape[1])
        every = Problem(partial(call, model.model), reference[0], batch=problem.batch)
        return every.outputs(every.inputs).double().mean(0).to(reference)[problem.targets]
    return values(problem, torch.zeros(1, problem.features, dtype=torch.bool))[:, 0]


def values(problem: Problem, present: Tensor) -> Tensor:
    """(rows, coalitions): the model on each row with only the `present` features.

    present: booleans, (coalitions, features) for all rows or (rows, coalitions, features).
    """
    return drawn_values(problem, present.shape[-2], _slicer(present.to(problem.inputs.device)))


def drawn_values(problem: Problem, count: int, draw: Draw) -> Tensor:
    """Like `values`, for `count` coalitions that are made a batch at a time, never held whole."""
    if sparse.applies(problem):
        problem = sparse.narrowed(problem)
    inputs, reference = problem.inputs.detach(), problem.reference.detach()
    bits = BITS[inputs.element_size()]
    kept = inputs[:, None, None]
    removed = reference[:, None].expand(len(inputs), *[-1] * reference.ndim)
    size = reference.shape[1]
    per_row = bool(held_per_row(problem.model))

    def outputs(rows: slice, present: Tensor, removed: Tensor) -> Tensor:
        """(rows, coalitions, those rows of the reference)."""
        mixed = selected(present, kept[rows], removed)
        batch = mixed.reshape(-1, *inputs.shape[1:]).contiguous()
        model = problem.model
        if per_row:
            owners = torch.arange(rows.start, rows.stop, device=inputs.device)
            model = for_rows(model, owners[:, None].expand(-1, len(batch) // len(owners)).flatten())
        return model(batch).reshape(mixed.shape[:3])

    result = inputs.new_empty(len(inputs), count)
    with torch.no_grad():
        for rows, coalitions in _tiles(len(inputs), count, max(1, problem.batch_rows // size)):
            present = _on_numbers(problem, rows, draw(rows, coalitions).to(inputs.device, bits))
            if size == 1:
                result[rows, coalitions] = outputs(rows, present, removed[rows])[..., 0]
                continue
            parts = removed[rows].split(problem.batch_rows, 2)
            found = torch.cat([outputs(rows, present, part) for part in parts], 2)
            result[rows, coalitions] = found.mean(2, dtype=torch.float64)
    return result


def _on_numbers(problem: Problem, rows: slice, present: Tensor) -> Tensor:
    """Which numbers are present, in a shape that broadcasts to (rows, coalitions, n, ...)."""
    present = present if present.ndim == 3 else present[None]
    groups = problem.groups
    if groups is None:
        return present.reshape(*present.shape[:2], 1, *problem.inputs.shape[1:])
    # A number outside every feature equals its reference, so it may follow feature 0.
    places = (groups[rows] if len(groups) > 1 else groups).flatten(1).clamp(min=0)
    if len(places) == 1:
        spread = present.index_select(2, places[0])
    else:
        index = places[:, None].expand(-1, present.shape[1], -1)
        spread = present.expand(len(places), -1, -1).gather(2, index)
    return spread.view(*spread.shape[:2], 1, *groups.shape[1:])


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

    def take(self, rows: slice | Tensor) -> "Game":
        return Game(self.problem.take(rows), self.rows[rows], self.features[rows])

    def reordered(self, order: Tensor) -> "Game":
        """The same game, where player j of a row is its former player order[row, j]."""
        return replace(self, features=self.features.gather(1, order.to(self.features.device)))

    def values(self, present: Tensor) -> Tensor:
        """(rows, coalitions); `present` is (coalitions, players) or (rows, coalitions, players)."""
        return self.drawn_values(present.shape[-2], _slicer(present.to(self.features.device)))

    def drawn_values(self, count: int, draw: Draw) -> Tensor:
        """Like `values`, with `draw` saying a batch at a time which players are present."""
        device = self.features.device
        player_of = self.player_of()[:, None]
        if (player_of == torch.arange(self.problem.features, device=device)).all():
            return drawn_values(self.problem, count, draw)
        if sparse.applies(self.problem):  # with players as its groups, no draw is as wide as a row
            groups = self.problem.by_number(player_of[:, 0])
            return drawn_values(
                replace(self.problem, groups=groups, group_count=self.size), count, draw
            )
        bits = BITS[self.problem.inputs.element_size()]

        def draw_features(rows: slice, coalitions: slice) -> Tensor:
            present = draw(rows, coalitions).to(device, bits)
            index = player_of[rows].expand(-1, present.shape[-2], -1)
            return present.expand(len(index), -1, -1).gather(2, index)

        return drawn_values(self.problem, count, draw_features)

    def player_of(self) -> Tensor:
        """(rows, features). One that equals its reference follows player 0, to no effect."""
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
    """Attributions (rows, *feature_shape), with zeros for the features that do not play.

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
    return result.view(-1, *problem.feature_shape)


def drops(problem: Problem) -> Tensor:
    """f(x) − f(x without the feature), for every feature: (rows, *feature_shape)."""

    def one_out(game: Game) -> Tensor:
        # Coalition 0 leaves out nobody, and coalition i + 1 leaves out player i.
        absent = torch.arange(-1, game.size, device=game.rows.device, dtype=torch.int32)
        worth = game.drawn_values(game.size + 1, lambda _, some: absent[some, None] != absent[1:])
        return worth[:, :1] - worth[:, 1:]

    return solve(problem, lambda size: one_out)
