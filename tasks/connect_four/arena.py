"""Matches between masked players, with all games stepped together."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from bench.core.calling import attribute, require
from bench.core.isolation import isolate
from bench.core.models import RowCounter
from bench.core.seeding import generator, stream
from bench.errors import Skip, describe
from bench.registry.entries import METHODS, Bound, Method
from bench.registry.specs import resolve_one

from . import masking, weights
from .game import CELLS, Boards
from .network import best_moves
from .positions import OPENING_MOVES, random_boards

INPUT, RANDOM = "input", "random"


@dataclass(frozen=True)
class Player:
    """An agent that sees only the `share` of the colours that `method` ranks highest.

    `twin` tells apart two players that are otherwise the same, so that each draws its own noise.
    """

    agent: str
    method: str = INPUT
    share: float = 1.0
    twin: bool = False


Pair = tuple[Player, Player]


@dataclass(frozen=True)
class Rules:
    output: masking.Explained = "logit"
    absolute: bool = False
    seed: int = 0


@dataclass
class Ledger:
    """What happened beside the results.

    spent: by player, the `moves` explained and their `seconds` of CPU time and model `rows`.
    seconds: CPU time in the `methods`, in the players' own `network` passes, and in `all`.
    dropped: by method, whether it was `skipped` or `failed`, and why.
    """

    spent: defaultdict[Player, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    seconds: Counter[str] = field(default_factory=Counter)
    dropped: dict[str, tuple[str, str]] = field(default_factory=dict)
    notes: set[tuple[str, str]] = field(default_factory=set)

    def add(self, other: "Ledger") -> None:
        for player, spent in other.spent.items():
            self.spent[player].update(spent)
        self.seconds.update(other.seconds)
        self.dropped = other.dropped | self.dropped
        self.notes |= other.notes


@contextmanager
def _timed(counter: Counter[str], name: str) -> Iterator[None]:
    start = time.process_time()
    yield
    counter.update({name: time.process_time() - start})


class Seat:
    """A player at work: the masker, which sees whole boards, and the mover, which does not."""

    def __init__(self, player: Player, network: nn.Module, rules: Rules, ledger: Ledger) -> None:
        self.player, self.network, self.rules, self.ledger = player, network, rules, ledger
        self.method = None if player.method == INPUT else _bind(player)
        self.model = isolate(masking.explained_model(network, rules.output))

    def move(self, boards: Boards, *turn: int) -> Tensor:
        """A move for each board. `turn` names the random stream."""
        # Games from one opening often meet the same position, and it is explained only once.
        keys, index = boards.key.unique(return_inverse=True)
        distinct = Boards.empty(len(keys))
        distinct[index] = boards
        seen = distinct.observe()
        if self.player.share < 1:
            draws = generator("ties", *self._stream(turn))
            scores = self.scores(seen, *turn) if self.player.share else torch.zeros_like(seen[:, 0])
            seen = masking.reveal_best(seen, scores, self.player.share, draws)
        with _timed(self.ledger.seconds, "network"):
            return best_moves(self.network, seen)[index]

    def scores(self, seen: Tensor, *turn: int) -> Tensor:
        """``(boards, 6, 7)``: the masker's rating of each stone of these whole boards."""
        assert self.method is not None
        spent, rows = self.ledger.spent[self.player], RowCounter()
        with _timed(self.ledger.seconds, "network"):
            targets = masking.targets(self.network, seen, self.rules.output)
        problem = masking.problem(self.model, seen, generator("background", *self._stream(turn)))
        if not spent:
            require(self.method.entry.needs, problem)
        answer = attribute(
            self.method,
            problem,
            targets=targets,
            seed=stream(*self._stream(turn)),
            counter=rows,
            meter=lambda: _timed(spent, "seconds"),
        )
        spent.update(moves=len(seen), rows=rows.rows)
        self.ledger.notes.update((self.player.method, note) for note in answer.notes)
        scores = masking.saliency(answer.values, seen, self.method.entry.returns)
        return scores.abs() if self.rules.absolute else scores

    def _stream(self, turn: tuple[int, ...]) -> tuple[object, ...]:
        return self.player.method.partition("[")[0], self.player.twin, self.rules.seed, *turn


def _bind(player: Player) -> Bound[Method]:
    """A method that returns a mask of some `share` is asked for the share that will be revealed."""
    method = resolve_one(METHODS, player.method)
    if method.entry.returns == "mask" and "share" in method.entry.options:
        return replace(method, given={"share": player.share, **method.given})
    return method


@contextmanager
def excusing(player: Player, ledger: Ledger) -> Iterator[None]:
    """Record a method's skip or failure, so that the others can play on."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if player.method in (INPUT, RANDOM):
            raise
        status = "skipped" if isinstance(error, Skip) else "failed"
        ledger.dropped.setdefault(player.method, (status, describe(error)))


def rehearse(players: list[Player], rules: Rules) -> dict[str, tuple[str, str]]:
    """Try each masker on the fullest board and the emptiest. Returns the methods that drop out.

    This also keeps imports and first-call costs out of the times.
    """
    ledger = Ledger()
    for seat in _seats(players, rules, ledger):
        with excusing(seat.player, ledger):
            for stones in (CELLS - 1, OPENING_MOVES):
                seat.move(random_boards(1, stones, generator("rehearsal")))
    return ledger.dropped


def _seats(players: list[Player], rules: Rules, ledger: Ledger) -> list[Seat]:
    networks = {agent: weights.frozen(agent) for agent in {player.agent for player in players}}
    return [Seat(player, networks[player.agent], rules, ledger) for player in players]


def play(pairs: list[Pair], openings: int, rules: Rules, part: int = 0) -> tuple[Tensor, Ledger]:
    """Every pair plays the same random openings from both sides. Each `part` has its own openings.

    Returns the first player's points ``(pairs, openings, 2)``: 1, ½ or 0, having moved first and
    second; NaN where a method dropped out.
    """
    players = list(dict.fromkeys(player for pair in pairs for player in pair))
    ledger = Ledger()
    ledger.dropped = rehearse(
        list({p.method: p for p in players if 0 < p.share < 1}.values()), rules
    )
    with _timed(ledger.seconds, "all"):
        seats = _seats(players, rules, ledger)
        seated = torch.tensor([[players.index(player) for player in pair] for pair in pairs])
        points = torch.full((len(pairs), openings, 2), torch.nan)
        games = torch.ones_like(points).nonzero()  # a row is (pair, opening, side)
        start = random_boards(openings, OPENING_MOVES, generator("openings", rules.seed, part))
        boards = start[games[:, 1]]
        for stones in range(OPENING_MOVES, CELLS):
            mover = (games[:, 2] + stones) % 2
            to_move = seated[games[:, 0], mover]
            moves = torch.full_like(mover, -1)
            for number in to_move.unique().tolist():
                seat, rows = seats[number], (to_move == number).nonzero()[:, 0]
                if seat.player.method not in ledger.dropped:
                    with excusing(seat.player, ledger):
                        moves[rows] = seat.move(boards[rows], part, stones)
            moved = moves >= 0
            games, boards = games[moved], boards[moved].play(moves[moved])
            over = boards.over
            result = torch.where(boards.lost, 1.0 - mover[moved], 0.5)
            points[games[over].unbind(1)] = result[over]
            games, boards = games[~over], boards[~over]
    ledger.seconds.update(methods=sum(spent["seconds"] for spent in ledger.spent.values()))
    return points, ledger
