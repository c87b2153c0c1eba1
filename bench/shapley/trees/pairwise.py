"""The trees' Shapley interaction values, against the same rows as their Shapley values."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bench.core.problem import Problem
from bench.errors import Skip

from . import tables, values
from .explaining import CHUNK_NUMBERS, CHUNK_ROWS, FEW_OTHERS, on_threads, targets_of
from .layout import Layout, Part
from .reading import Reading, reading_of

WALK_ENTRIES = 10  # of a table, which take as long to make as one pair takes to walk its tree


class Walk(NamedTuple):
    """Trees without tables, by margin, and the rows (columns, n) that each row walks them with.

    each: how many of those are a row's; they are shared, or else one set for each row in turn.
    """

    parts: list[Part]
    others: np.ndarray
    each: int


def of_pairs(problem: Problem) -> Tensor:
    """(rows, features, features), with zeros on the diagonal."""
    reading = reading_of(problem)
    if reading.rescaled:
        raise Skip(
            f"its values are rescaled to the {problem.adapter.output}, and so have no "
            "interactions; set output=margin, or leave the method out"
        )
    if problem.groups is not None and len(problem.groups) > 1:
        raise Skip("needs the same groups for all rows to give interactions")
    groups = torch.arange(problem.width) if problem.groups is None else problem.groups[0]
    layout = reading.layout(groups.expand(problem.width).cpu().numpy())
    tabled, walks = _sources(reading, layout, problem)
    count, players = len(problem.inputs), len(layout.players)
    named = np.flatnonzero(layout.players >= 0)  # numbers of no feature equal their reference
    result = np.zeros((count, problem.features, problem.features))
    high, low = named[np.array(np.tril_indices(len(named), -1))]
    first, second = layout.players[high], layout.players[low]

    def fill(weights: np.ndarray, rows: np.ndarray) -> None:
        numbers = reading.numbers(layout, problem.inputs[rows])
        if tabled is None:
            found = np.zeros((players, players, len(rows)))
        else:
            found = tabled.values(numbers, weights, order=2)
        for walk in walks:
            _add_walk(layout, walk, weights, numbers, rows, found)
        halves = found[high, low].T / 2
        result[rows[:, None], first, second] = result[rows[:, None], second, first] = halves

    widest = max(players**2, len(reading.origins), problem.width)
    step, targets = max(1, min(CHUNK_ROWS, CHUNK_NUMBERS // widest)), targets_of(problem)
    for output in np.unique(targets).tolist():
        rows = np.flatnonzero(targets == output)
        for start in range(0, len(rows), step):
            on_threads(partial(fill, reading.weights[output]), rows[start : start + step])
    return torch.from_numpy(result)


def _sources(
    reading: Reading, layout: Layout, problem: Problem
) -> tuple[tables.Tables | None, list[Walk]]:
    """The tables of the trees that have some, and walks for the rest."""
    whole = problem.population
    if whole is not None and len(whole) > FEW_OTHERS:
        population = reading.population(layout, whole)
        batches = [] if population.sample is None else population.sample.batches
        return population.tables, [
            Walk(parts, batch.others, batch.others.shape[1])
            for batch in batches
            for parts in (batch.plain, batch.joint)
        ]
    reference = reading.reference(layout, problem.reference if whole is None else whole[None])
    worth_tables = layout.trees["entries"] <= WALK_ENTRIES * len(problem.inputs) * reference.each
    fitting = tables.fitting(layout.trees) & worth_tables & reference.shared
    rest = [part.among(layout.trees[~fitting]) for part in layout.parts]
    tabled = None
    if fitting.any():
        tabled = tables.Tables(layout, layout.trees[fitting], [reference.numbers])
    return tabled, [Walk(rest, reference.numbers, reference.each)]


def _add_walk(
    layout: Layout,
    walk: Walk,
    weights: np.ndarray,
    numbers: np.ndarray,
    rows: np.ndarray,
    result: np.ndarray,
) -> None:
    """`numbers` are those of the problem's `rows`."""
    weighted = [
        (part, np.broadcast_to(weight / walk.each, (len(rows), walk.others.shape[1])))
        for part, weight in zip(walk.parts, weights, strict=True)
        if weight and len(part)
    ]
    if not weighted:
        return
    own, other = np.divmod(np.arange(len(rows) * walk.each), walk.each)
    if walk.each < walk.others.shape[1]:
        other += rows[own] * walk.each
    paired = values.Pairs(own, other, own)
    values.add_by_joints(layout, weighted, numbers, walk.others, paired, result)
