"""The commands `train` and `tournament`. They import late, so that `--help` needs no torch."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from bench.errors import UsageError

# The slides' entrants, IG, Shapley sampling and our own two, on budgets that suit 100,000 moves.
ENTRANTS = (
    "deepliftshap[baselines=4],guided-backprop,frank-wolfe[steps=16],gradient,lrp,deeplift,"
    "deep-taylor,smoothgrad[samples=8],ig[steps=16],shapley-sampling[permutations=4],"
    "shapley-gp[budget=96],deeplift-complete"
)
MOST_METHODS, MOST_GAMES = 64, 20_000


def train(
    *,
    out: Path,
    hide: float = 0.5,
    updates: int = 3000,
    seed: int = 0,
    device: str = "cpu",
    bfloat16: bool = False,
    resume: bool = False,
) -> None:
    """Train a Connect Four agent by PPO self-play, with some stones' colours hidden.

    Parameters
    ----------
    out
        The safetensors file to write. Until it is done, a checkpoint lies beside it.
    hide
        The largest share of colours hidden on a turn: 0 for FI, 0.5 for PI-50, 1 for PI-100.
    updates
        How long to train. Each update plays 4,096 moves and learns from them.
    seed
        Seeds the first weights, the games and the hiding.
    device
        Where the network runs, such as cpu or cuda.
    bfloat16
        Compute in bfloat16: faster on hardware that has it, and much slower elsewhere.
    resume
        Carry on from the checkpoint of an interrupted training with the same options.
    """
    _within("hide", hide, 0, 1)
    _within("updates", updates, 1, 10**9)
    _within("seed", seed, 0, 2**32 - 1)

    from . import training
    from .ppo import Recipe

    training.run(Recipe(float(hide), updates, seed, bfloat16), out, device, resume)
    print(out)


def tournament(
    *,
    methods: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    games: int = 400,
    reveal: float = 0.5,
    agent: str = "pi-50",
    output: Literal["logit", "policy", "value"] = "logit",
    rank: Literal["signed", "absolute"] = "signed",
    curves: Annotated[bool, Parameter(negative="--no-curves")] = True,
    seed: int = 0,
    plugin: list[str] | None = None,
    jobs: int | None = None,
    out: Path | None = None,
    format: Literal["table", "markdown", "csv", "json", "latex"] = "table",
) -> int:
    """Let methods play Connect Four: each picks the colours that its player is shown.

    Parameters
    ----------
    methods
        Specs, as in 'deeplift,ig[steps=16]'. By default twelve, which take minutes.
        input (nothing hidden) and random always play.
    games
        Games for each pair: an even number, since each opening is played from both sides.
    reveal
        The share of the colours that a player is shown.
    agent
        fi, pi-50, pi-100, or a file that train wrote.
    output
        What methods explain: the best move's logit, its probability, or the position's value.
    rank
        Rank stones by signed or by absolute attributions.
    curves
        Also play the information-performance curves.
    seed
        Seeds the openings and the methods.
    plugin
        A Python file or module that registers methods. It will be run.
    jobs
        Worker processes; by default one a core. 0 runs in this process, for debuggers.
    out
        A new folder for the results; by default a dated one in runs/.
    format
        How to print the standings.
    """
    _within("games", games, 4, MOST_GAMES)
    if games % 2:
        raise UsageError("--games must be even, since each opening is played from both sides")
    if not 0 < reveal < 1:
        raise UsageError(f"--reveal must be a share above 0 and below 1, not {reveal}")
    _within("jobs", jobs or 0, 0, 4096)

    from bench.registry import plugins
    from bench.storage import files

    from . import arena, summary, weights
    from . import tournament as playing

    plugins.load(plugin or ())
    labels = _labels(methods or [ENTRANTS])
    agent = weights.checked(agent)
    rules = arena.Rules(output, rank == "absolute", seed)
    schedule = playing.Schedule(labels, agent, games, reveal, curves, rules)
    folder = files.new_folder(out, *summary.OUTPUTS)

    played = playing.run(schedule, jobs)
    table = summary.standings(played)
    summary.write(played, table, folder)
    shown = table if format in ("csv", "json") else summary.readable(table)
    print(plugins.by_name("bench.reports.tables:frame_text")(shown, format))
    for remark in (*summary.remarks(played), f"Results: {folder}"):
        print(remark, file=sys.stderr)
    return int(any(status == "failed" for status, _ in played.ledger.dropped.values()))


def _labels(specs: list[str]) -> tuple[str, ...]:
    """The methods that the specs name, but for the two that always play."""
    from bench.registry.entries import METHODS, Method, Registry
    from bench.registry.specs import resolve

    from .arena import INPUT, RANDOM

    if INPUT in METHODS.all():
        raise UsageError(f"{INPUT!r} names the player that sees everything; rename that method")
    # `input` is no method, but it may be named like one.
    known = Registry[Method](METHODS.kind, METHODS.package)
    known.entries = {INPUT: Method(INPUT, lambda: None), **METHODS.all()}
    labels = tuple(m.label for m in resolve(known, specs) if m.label not in (INPUT, RANDOM))
    if len(labels) > MOST_METHODS:
        raise UsageError(f"{len(labels):,} methods are too many; the limit is {MOST_METHODS}")
    return labels


def _within(option: str, value: float, least: int, most: int) -> None:
    if not least <= value <= most:
        raise UsageError(f"--{option} must lie between {least:,} and {most:,}, not {value}")
