"""A played tournament as tables, figures and files."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import permutations
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from bench.core.figures import Figure, merge
from bench.core.seeding import generator
from bench.errors import Skip
from bench.ranking.stats import interval
from bench.storage import figures, files, provenance

from . import masking, positions, ratings, weights
from .arena import INPUT, RANDOM, Ledger, Seat, excusing
from .tournament import Played

FORMAT = 1
_IN_A_PANEL = 4
TABLES = ("tournament.csv", "standings.csv", "curves.csv", "tournament.json")
_FIGURES = ("tournament", "curves-by-method", "curves-by-agent", masking.BOARDS)
OUTPUTS = (*TABLES, *(name + ending for name in _FIGURES for ending in (".png", ".figure.json")))


def score(points: Tensor) -> dict[str, float]:
    """The mean of ``(openings, 2)`` points, with its 95% interval over the openings."""
    means = points.double().mean(1)
    # With one more opening won and one lost, as in Agresti and Coull's interval, a short run of
    # equal results is not taken for certainty.
    centre, half = interval([*means.tolist(), 0.0, 1.0])
    low, high = max(centre - half, 0.0), min(centre + half, 1.0)
    return {"score": float(means.mean()), "low": low, "high": high}


def matches(played: Played) -> pd.DataFrame:
    """Each pair in both directions."""
    rows = []
    for player, opponent in permutations(played.schedule.entrants, 2):
        points = played.points(player, opponent)
        losses, draws, wins = (2 * points).long().flatten().bincount(minlength=3).tolist()
        names = {"method": player.method, "opponent": opponent.method}
        rows.append(names | {"wins": wins, "draws": draws, "losses": losses} | score(points))
    return pd.DataFrame(rows)


def standings(played: Played) -> pd.DataFrame:
    """One row for each entrant, the highest rating first."""
    entrants = played.schedule.entrants
    points = torch.zeros(played.schedule.games // 2, len(entrants), len(entrants))
    for (i, player), (j, opponent) in permutations(enumerate(entrants), 2):
        points[:, i, j] = played.points(player, opponent).sum(1)
    rated = ratings.with_intervals(points, generator("ratings", played.schedule.rules.seed))
    rows = []
    for player, (rating, low, high) in zip(entrants, rated.T.tolist(), strict=True):
        pair = played.schedule.control if player == entrants[-1] else (player, entrants[-1])
        versus = score(played.points(*pair))
        spent = played.ledger.spent[player]
        moves = max(spent["moves"], 1)
        rows.append(
            {"method": player.method, "rating": rating, "rating_low": low, "rating_high": high}
            | {f"against_random_{name}": value for name, value in versus.items()}
            | {"cpu_ms": 1000 * spent["seconds"] / moves, "model_rows": spent["rows"] / moves}
        )
    return pd.DataFrame(rows).sort_values("rating", ascending=False, kind="stable")


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """The standings with each interval beside its figure."""
    return pd.DataFrame(
        {
            "method": row.method,
            "rating (95%)": f"{row.rating:.0f} ({row.rating_low:.0f} to {row.rating_high:.0f})",
            "score against random (95%)": f"{row.against_random_score:.3f} "
            f"({row.against_random_low:.3f} to {row.against_random_high:.3f})",
            "CPU ms a move": f"{row.cpu_ms:.3f}",
            "model rows a move": f"{row.model_rows:,.0f}",
        }
        for row in table.itertuples()
    )


def remarks(played: Played) -> Iterator[str]:
    """What a reader of the standings should know."""
    schedule, ledger = played.schedule, played.ledger
    yield (
        f"{schedule.games:,} games a pair, with {schedule.reveal:.0%} of the colours revealed. "
        f"Intervals are over the openings of one agent, {schedule.agent}."
    )
    useful = (ledger.seconds["methods"] + ledger.seconds["network"]) / ledger.seconds["all"]
    yield f"Play took {ledger.seconds['all']:.0f} CPU s, {useful:.0%} in the network and methods."
    yield from (f"{method}: {note}" for method, note in sorted(ledger.notes))
    yield from (f"{method} {status}: {why}" for method, (status, why) in ledger.dropped.items())


def curves(played: Played) -> pd.DataFrame:
    return pd.DataFrame(
        {"by": by, "name": name, "share": share} | score(1 - played.points(*pair))
        for by, name, share, pair in played.schedule.curve_points()
    )


def write(played: Played, table: pd.DataFrame, folder: Path) -> None:
    """The tables come first, so that a fault in drawing loses no result."""
    scores, lines, ledger = matches(played), curves(played), played.ledger
    for name, frame in zip(TABLES, (scores, table, lines), strict=False):
        if not frame.empty:
            files.write(folder / name, files.csv_text(frame))
    record = {
        "format": FORMAT,
        "options": asdict(played.schedule),
        "agent": weights.read(weights.locate(played.schedule.agent)).recipe,
        "cpu_seconds": dict(ledger.seconds),
        "remarks": list(remarks(played)),
        "versions": provenance.versions(),
        "processor": provenance.machine(1, "cpu").processor,
    }
    files.write_json(folder / TABLES[-1], record)
    order = list(table.method)
    drawn = [_heat_map(scores, order), *_curve_figures(lines, order), *_boards(played)]
    for figure in merge(drawn):
        figures.write(figure, folder)


def _heat_map(scores: pd.DataFrame, order: list[str]) -> Figure:
    known = scores.set_index(["method", "opponent"]).score.to_dict()
    records = [{"row": a, "column": b, "value": known.get((a, b))} for a in order for b in order]
    title = "Each method's score against each opponent"
    return Figure("tournament", title, "heatmap", records, "opponent", "method")


def _curve_figures(lines: pd.DataFrame, order: list[str]) -> Iterator[Figure]:
    """Methods go four to a panel in the order of their ratings, each time beside `random`."""
    if lines.empty:
        return
    points = lines.rename(columns={"name": "series", "share": "x", "score": "y"})
    by_method, by_agent = (points[points.by == by].drop(columns="by") for by in ("method", "agent"))
    methods = [method for method in order if method not in (INPUT, RANDOM)]
    panels = []
    for start in range(0, len(methods) or 1, _IN_A_PANEL):
        some = methods[start : start + _IN_A_PANEL]
        title = f"Methods {start + 1} to {start + len(some)} by rating" if some != methods else ""
        panels += [by_method[by_method.series == m].assign(panel=title) for m in (RANDOM, *some)]
    axes = "share of colours revealed", "score against full information"
    for name, title, frame in (
        ("curves-by-method", "Information and performance, by method", pd.concat(panels)),
        ("curves-by-agent", "Information and performance, by agent (random masker)", by_agent),
    ):
        yield Figure(name, title, "lines", frame.to_dict("records"), *axes)


def _boards(played: Played) -> Iterator[Figure]:
    rules, network = played.schedule.rules, weights.frozen(played.schedule.agent)
    try:
        sample = positions.sample(network, masking.PICTURED, generator("pictured", rules.seed))
    except Skip as reason:
        played.ledger.notes.add(("boards", str(reason)))
        return
    seen = sample.final.observe()
    for player in played.schedule.entrants[1:]:
        with excusing(player, played.ledger):
            scores = Seat(player, network, rules, Ledger()).scores(seen)
            yield masking.board_figure(player.method, seen, scores, sample.moves, sample.line)
