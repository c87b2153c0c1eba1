"""The shipped agents' strength, and where a tournament's time goes."""

import time

import pyspiel
import pytest
import torch

import bench
from bench.tasks.connect_four import arena, summary, tactics, weights
from bench.tasks.connect_four.arena import Player, Rules
from bench.tasks.connect_four.game import Boards, pick
from bench.tasks.connect_four.network import best_moves

GAMES = 400
PEER = pyspiel.load_game("connect_four")


def against_mcts(network, simulations=100):
    """The share of games won, moving first in half of them, and every position of those games."""
    evaluator = pyspiel.RandomRolloutEvaluator(n_rollouts=1, seed=1)
    bot = pyspiel.MCTSBot(
        PEER, evaluator, 2.0, simulations, max_memory_mb=1000, solve=True, seed=1, verbose=False
    )
    states = [PEER.new_initial_state() for _ in range(GAMES)]
    boards, live, met = Boards.empty(GAMES), torch.arange(GAMES), []
    while len(live):
        met.append(boards)
        moves = best_moves(network, boards.observe())
        for row, game in enumerate(live.tolist()):
            if states[game].current_player() != game % 2:
                moves[row] = bot.step(states[game])
            states[game].apply_action(int(moves[row]))
        boards = boards.play(moves)
        boards, live = boards[~boards.over], live[~boards.over]
    return sum(state.returns()[game % 2] == 1 for game, state in enumerate(states)) / GAMES, met


def random_play(games):
    generator, boards, met = torch.Generator().manual_seed(1), Boards.empty(games), []
    while len(boards):
        met.append(boards)
        boards = boards.play(pick(boards.legal, generator))
        boards = boards[~boards.over]
    return met


@pytest.mark.parametrize("agent", weights.SHIPPED)
def test_strength(benchmark, ratio, agent):
    network = weights.frozen(agent)
    won, met = benchmark.pedantic(against_mcts, (network,), rounds=1)
    ratio("wins against MCTS(100)", won, at_least=0.6)
    least_wins = 0.99 if agent == "pi-50" else 0.98
    for source, positions in {"those games": met, "random games": random_play(2000)}.items():
        boards = Boards.join(positions)
        moves = best_moves(network, boards.observe())[:, None]
        wins, blocks = tactics.winning_moves(boards), tactics.blocking_moves(boards)
        forced = (blocks.sum(1) == 1) & ~wins.any(1)
        for what, right, least in (
            ("immediate wins", wins.gather(1, moves)[wins.any(1)], least_wins),
            ("forced blocks", blocks.gather(1, moves)[forced], 0.96),
        ):
            share = float(right.float().mean())
            ratio(f"{what} in {source}", share, at_least=least)


@pytest.mark.parametrize("agent", ["pi-50", "pi-100"])
def test_pi_agents_beat_fi_with_half_the_colours_hidden(benchmark, ratio, agent):
    pair = Player(agent, "random", 0.5), Player("fi", "random", 0.5, twin=True)
    points, _ = benchmark.pedantic(arena.play, ([pair], GAMES // 2, Rules()), rounds=1)
    for name, value in summary.score(points[0]).items():
        ratio(f"{name} against FI", value, at_least=0.5)


def test_a_tournaments_time_goes_to_the_network_and_the_methods(benchmark, ratio):
    """With cheap methods, which leave the bookkeeping its largest share."""
    players = [Player("pi-50", method, 0.5) for method in ("deeplift", "ig[steps=4]", "random")]
    pairs = [(Player("pi-50"), player) for player in players] + [(players[0], players[1])]
    _, ledger = benchmark.pedantic(arena.play, (pairs, 100, Rules()), rounds=1)
    seconds = ledger.seconds
    ratio("share", (seconds["network"] + seconds["methods"]) / seconds["all"], at_least=0.8)


def test_the_task_adds_little_to_a_run(benchmark, ratio, tmp_path, monkeypatch, torch_import):
    def run(task, out):
        start = time.process_time()
        results = bench.run(task, "deeplift,ig", out=tmp_path / out, jobs=0, quiet=True)
        assert not results.failed
        return time.process_time() - start

    monkeypatch.setenv("BENCH_CACHE_DIR", str(tmp_path / "cache"))
    run("connect-four[games=4]", "imports")  # which any other task would pay for too
    cold = benchmark.pedantic(run, ("connect-four", "cold"), rounds=1)
    for cache, seconds in (("an empty", cold), ("a warm", run("connect-four", "warm"))):
        what = f"({seconds:.1f} s) torch imports, with {cache} cache"
        ratio(what, seconds / torch_import, at_most=10)
