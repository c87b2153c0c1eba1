"""The page about a model: what it relies on, and how. It shows the user's data."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from bench.explaining.summary import Pairs, Summary

from . import features, segments, templating
from .cells import Column
from .drawing import STRONGEST, Word, by_sign, column_name, written
from .features import Features

RANKED, SWARMED, EFFECTS, PAIRS = 20, 12, 12, 6  # how many features or pairs each part shows
MAIN = 0.01  # of the largest importance: the least of a feature or a pair that is drawn
STRONG = 0.05  # of the same: the least of a pair that the opening names
HARDLY = 0.01  # of all importance, which the hardly used features hold together
LEAST_ROWS = 3  # in a square of a pair's table


@dataclass(frozen=True)
class Pair:
    """Two features, and their mean interaction where their levels meet.

    size: the mean size of the interaction. means: by level of the first and of the second.
    """

    names: tuple[str, str]
    size: float
    levels: tuple[list[str], list[str]]
    means: np.ndarray


@dataclass(frozen=True)
class Related:
    """apart: the sum of their importances. together: the importance of their sum."""

    names: list[str]
    apart: float
    together: float


def render(summary: Summary, model: str, data: str) -> str:
    """`model` and `data` are as the command named them."""
    names, codes = list(map(column_name, summary.names)), tuple(map(column_name, summary.codes))
    many = Features(summary.method, names, summary.values, summary.errors, summary.cells, codes)
    sizes = many.sizes
    used = [at for at in many.order if at not in summary.unused]
    main = [at for at in used if sizes[at] >= MAIN * sizes.max()]
    varied = [at for at in main[: 2 * EFFECTS] if many.column(at).distinct > 1]
    effects = [features.effect(many, at) for at in varied[:EFFECTS]]
    constant = [at for at in summary.unused if _is_constant(summary, at)]
    smallest = zip(used[::-1], sizes[used[::-1]].cumsum(), strict=True)
    pairs = [] if summary.pairs is None else _pairs(many, summary.pairs)
    means = [np.nanmax(np.abs(pair.means), initial=0) for pair in pairs]
    compared = None
    if summary.segment is not None:
        name, cells = column_name(summary.segment[0]), summary.segment[1]
        compared = segments.compare(many, Column(name, cells, name in codes), summary.outputs)
    return templating.render(
        "model",
        model=Path(model).name,
        data=Path(data).name,
        summary=summary,
        spread=np.quantile(summary.outputs, [0.05, 0.95]),
        many=many,
        leading=[at for at in main[:3] if sizes[at] >= 10 * MAIN * sizes.max()],
        importance=features.importance(many, RANKED),
        swarm=features.beeswarm(many, SWARMED),
        effects=effects,
        effects_key=features.effects_key(many, effects),
        pairs=pairs,
        square=partial(_square, largest=max(means, default=0.0)),
        strong_pair=pairs[0] if pairs and pairs[0].size >= STRONG * sizes.max() else None,
        related=sorted((_related(many, some) for some in summary.related), key=lambda r: -r.apart),
        left_out=list(map(column_name, summary.left_out)),
        unused=[names[at] for at in summary.unused if at not in constant],
        constant=[names[at] for at in constant],
        hardly=[names[at] for at, total in smallest if total <= HARDLY * sizes.sum()],
        segments=compared,
    )


def _is_constant(summary: Summary, at: int) -> bool:
    """Never true of a group of columns, whose one shown cell says nothing of its values."""
    return summary.names[at] in summary.columns and Column("", summary.cells[:, at]).distinct == 1


def _related(many: Features, members: list[int]) -> Related:
    together = np.abs(many.values[:, members].sum(1)).mean()
    return Related([many.names[at] for at in members], many.sizes[members].sum(), together)


def _pairs(many: Features, pairs: Pairs) -> list[Pair]:
    """The strongest first."""
    sizes = np.triu(np.abs(pairs.values).mean(0), 1)
    strongest = np.unravel_index(np.argsort(-sizes, axis=None, kind="stable")[:PAIRS], sizes.shape)
    found = []
    for one, other in zip(*strongest, strict=True):
        if sizes[one, other] > MAIN * many.sizes.max():
            places = sorted([pairs.features[one], pairs.features[other]], key=many.order.index)
            found.append(_pair(many, places, pairs.values[:, one, other]))
    return found


def _pair(many: Features, places: list[int], values: np.ndarray) -> Pair:
    first, second = (many.column(at, len(values)) for at in places)
    down, across = (one.levels(4 if len(values) >= 300 else 3) for one in (first, second))
    counts, sums = np.zeros((2, len(down.names), len(across.names)))
    np.add.at(counts, (down.owners, across.owners), 1)
    np.add.at(sums, (down.owners, across.owners), values)
    enough = counts >= LEAST_ROWS
    lines, columns = np.flatnonzero(enough.any(1)), np.flatnonzero(enough.any(0))
    means = np.where(enough, sums / counts.clip(1), np.nan)[np.ix_(lines, columns)]
    levels = [down.names[at] for at in lines], [across.names[at] for at in columns]
    return Pair((first.name, second.name), float(np.abs(values).mean()), levels, means)


def _square(mean: float, largest: float) -> Word:
    if np.isnan(mean):
        return Word("–")
    strength = round(STRONGEST * abs(mean) / (largest or 1.0), 2)
    return Word(written(mean, largest), colour=by_sign(mean), strength=strength)
