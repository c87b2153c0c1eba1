"""The round robin and the information–performance curves: who plays whom, and the playing."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

import torch
from torch import Tensor

from bench.core.threads import pinned
from bench.running.progress import progress
from bench.workers.pools import parallel_map

from . import arena, weights
from .arena import INPUT, RANDOM, Ledger, Pair, Player, Rules

# Results depend on how the openings are cut into parts, so the cut never depends on --jobs.
PART_OPENINGS = 50
CURVE_SHARES = (0.0, 0.1, 0.25, 0.5, 0.75, 1.0)


@dataclass(frozen=True)
class Schedule:
    """Who plays whom in a tournament, and how often.

    methods: their labels, without `input` and `random`, which always play.
    """

    methods: tuple[str, ...]
    agent: str
    games: int
    reveal: float
    curves: bool
    rules: Rules

    def without(self, dropped: dict[str, tuple[str, str]]) -> "Schedule":
        return replace(self, methods=tuple(m for m in self.methods if m not in dropped))

    @property
    def informed(self) -> Player:
        """The player that sees every colour."""
        return Player(self.agent)

    @property
    def entrants(self) -> list[Player]:
        masked = [Player(self.agent, method, self.reveal) for method in (*self.methods, RANDOM)]
        return [self.informed, *masked]

    @property
    def control(self) -> Pair:
        """`random` against itself, which should score 0.5."""
        return self.entrants[-1], replace(self.entrants[-1], twin=True)

    def curve_points(self) -> Iterator[tuple[str, str, float, Pair]]:
        """What a curve varies, its name, a share, and the match that gives its score there."""
        agents = dict.fromkeys((*weights.SHIPPED, self.agent))
        lines = [("method", method, self.agent, method) for method in (*self.methods, RANDOM)]
        lines += [("agent", agent, agent, RANDOM) for agent in agents]
        for by, name, agent, method in lines if self.curves else ():
            for share in CURVE_SHARES:
                # With nothing or everything shown, all methods play alike.
                player = Player(agent, {0.0: RANDOM, 1.0: INPUT}.get(share, method), share)
                yield by, name, share, (self.informed, player)

    @property
    def pairs(self) -> list[Pair]:
        curves = [pair for *_, pair in self.curve_points()]
        return list(dict.fromkeys([*combinations(self.entrants, 2), self.control, *curves]))


@dataclass(frozen=True)
class Played:
    """The schedule without the methods that dropped out, and each match's points."""

    schedule: Schedule
    matches: dict[Pair, Tensor]
    ledger: Ledger

    def points(self, player: Player, opponent: Player) -> Tensor:
        """``(openings, 2)``: the player's points in the two games of each opening."""
        if (player, opponent) in self.matches:
            return self.matches[player, opponent]
        return 1 - self.matches[opponent, player]


def run(schedule: Schedule, jobs: int | None) -> Played:
    pairs, openings = schedule.pairs, schedule.games // 2
    parts = torch.arange(openings).tensor_split(math.ceil(openings / PART_OPENINGS))
    work = [(number, len(part)) for number, part in enumerate(parts)]
    points, ledger = torch.empty(len(pairs), openings, 2), Ledger()
    print(f"Playing {len(pairs):,} matches of {schedule.games:,} games.", file=sys.stderr)
    with progress("openings", openings) as advance:
        playing = partial(_play_part, pairs, schedule.rules)
        for number, (part, spent) in parallel_map(playing, work, jobs=jobs):
            points[:, parts[number]] = part
            ledger.add(spent)
            advance(len(parts[number]))
    return Played(schedule.without(ledger.dropped), dict(zip(pairs, points, strict=True)), ledger)


def _play_part(pairs: list[Pair], rules: Rules, part: tuple[int, int]) -> tuple[Tensor, Ledger]:
    number, openings = part
    with pinned(1):
        return arena.play(pairs, openings, rules, number)
