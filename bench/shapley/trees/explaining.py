"""From a problem to the trees' values: in chunks, by grouping and by target, and checked."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bench.core.problem import Attribution, Problem
from bench.errors import Skip

from . import tables, values
from .layout import Layout
from .links import IDENTITY, centred
from .population import Population
from .reading import Reading, reading_of

# A power of two would put a row's numbers, which lie this far apart, in one set of the cache.
CHUNK_ROWS = 4000
CHUNK_NUMBERS = 2**22
THREAD_ROWS = 250  # fewer are not worth a thread
FEW_ROWS = 8  # for each output; with fewer, a call for each output costs more than its work
FEW_OTHERS = 128  # so few background rows cost less pair by pair than tables take to make

BY_PATHS = "a removed feature follows the training data's paths, and the reference is not used"


class Found(NamedTuple):
    """Some rows' values (players, rows) and base values, and the variances of a sample's values."""

    shares: np.ndarray
    bases: np.ndarray
    variances: np.ndarray | None = None


def attribution(problem: Problem, paths: bool, known: Tensor | None = None) -> Attribution:
    """The values, checked against the model's outputs, which the caller may have as `known`."""
    reading = reading_of(problem)
    if known is not None and len(known) != len(problem.inputs):
        known = None
    whole = None if paths or reading.rescaled else problem.population
    if whole is not None and len(whole) <= FEW_OTHERS:
        problem = replace(problem, background=whole)
    found = problem.inputs.new_zeros(len(problem.inputs), problem.features)
    errors, bases = None, problem.inputs.new_empty(len(problem.inputs))
    notes = [BY_PATHS] if paths else []
    for features, rows in _chunks(problem, len(reading.origins) + len(reading.forest.joints)):
        part, layout = problem.take(rows), reading.layout(features)
        if whole is None or (len(whole) <= FEW_OTHERS and not problem.population_total):
            shares, base, variances = _explained(reading, layout, part, paths)
        else:
            population = reading.population(layout, whole)
            shares, base, variances = _on_population(reading, population, part)
            notes = population.notes or notes
        totals = base + shares.sum(0)
        if known is None or reading.mismatch(totals, known[rows].cpu().double().numpy()):
            with torch.no_grad():
                reading.check(totals, part.model(part.inputs).cpu().double().numpy())
        found[rows] = _by_feature(layout, shares, problem.features).to(found)
        bases[rows] = torch.from_numpy(base).to(found)
        if variances is not None:
            errors = torch.zeros_like(found) if errors is None else errors
            errors[rows] = _by_feature(layout, np.sqrt(variances), problem.features).to(found)
    if reading.rescaled:
        return Attribution(found, bases, (*notes, rescaling_note(problem)))
    if errors is None:
        errors = found.new_zeros(()).expand_as(found)
    return Attribution(found, bases, tuple(notes), errors=errors, on_population=whole is not None)


def takes_sample(problem: Problem) -> bool:
    """Whether the population is too large for some of the trees."""
    if problem.population is None or len(problem.population) <= FEW_OTHERS:
        return False
    reading = reading_of(problem)
    layouts = (reading.layout(features) for features, _ in _chunks(problem, 1))
    return not all(tables.fitting(layout.trees).all() for layout in layouts)


def _by_feature(layout: Layout, shares: np.ndarray, features: int) -> Tensor:
    """(rows, features), from (players, rows)."""
    # Numbers of no feature equal their reference, so their player's values are zeros.
    named = layout.players >= 0
    by_feature = np.zeros((shares.shape[1], features))
    by_feature[:, layout.players[named]] = shares[named].T
    return torch.from_numpy(by_feature)


def rescaling_note(problem: Problem) -> str:
    output = problem.adapter.output
    return (
        f"the margin's values are rescaled to the {output}: they add up, but are not exact; "
        "with output=margin they are"
    )


def _chunks(problem: Problem, columns: int) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Each column's feature, and some rows that are grouped so."""
    each = problem.reference.shape[1] if len(problem.reference) > 1 else 1
    widest = max(columns, problem.width)
    size = max(1, min(CHUNK_ROWS * torch.get_num_threads(), CHUNK_NUMBERS // (widest * each)))
    count, device = len(problem.inputs), problem.inputs.device
    groups = torch.arange(problem.width)[None] if problem.groups is None else problem.groups
    groupings, of_row = groups.expand(-1, problem.width).unique(dim=0, return_inverse=True)
    for index, features in enumerate(groupings.cpu().numpy()):
        rows = (of_row == index).expand(count).nonzero()[:, 0].to(device)
        for some in rows.split(size):
            yield features, some


def targets_of(problem: Problem) -> np.ndarray:
    if problem.targets is None:
        return np.zeros(len(problem.inputs), int)
    return problem.targets.cpu().numpy()


def _on_population(reading: Reading, population: Population, problem: Problem) -> Found:
    numbers_of = partial(reading.numbers, population.layout)
    targets, numbers = targets_of(problem), numbers_of(problem.inputs)
    shares = np.empty((len(population.layout.players), len(targets)))
    variances = np.zeros_like(shares)

    def fill(output: int, rows: np.ndarray) -> None:
        shares[:, rows], variances[:, rows] = population.values(numbers.take(rows, axis=1), output)

    for output in np.unique(targets).tolist():
        rows = np.flatnonzero(targets == output)
        on_threads(partial(fill, output), rows)
        if total := problem.population_total:
            variances[:, rows] += population.sampling_variances(output, total, numbers_of)[:, None]
    return Found(shares, population.means[targets], variances if variances.any() else None)


def _explained(reading: Reading, layout: Layout, problem: Problem, paths: bool) -> Found:
    """By paths, or against the problem's reference."""
    count, targets = len(problem.inputs), targets_of(problem)
    numbers = reading.numbers(layout, problem.inputs)
    if paths:
        _require_paths(layout)
        start = values.mean_margins(layout)
        bases = reading.outputs(start[None])
    else:
        reference = reading.reference(layout, problem.reference)
        bases = reading.outputs(reference.margins)
        bases = bases.reshape(-1, reference.each, bases.shape[1]).mean(1)
    bases = np.broadcast_to(bases, (count, bases.shape[1]))[np.arange(count), targets]

    shares = np.empty((len(layout.players), count))

    def of_output(output: int, rows: np.ndarray, own: np.ndarray) -> np.ndarray:
        if paths:
            return values.by_paths(layout, own, start, reading.link, output)
        return values.against(layout, own, reference.of(rows), reading.link, output)

    def fill(output: int, rows: np.ndarray) -> None:
        shares[:, rows] = of_output(output, rows, numbers.take(rows, axis=1))

    def fill_centred(rows: np.ndarray) -> None:
        """Centring is linear, so the values are those of every class's trees, weighted."""
        own, weights = numbers.take(rows, axis=1), centred(np.eye(len(layout.parts)))
        shares[:, rows] = sum(
            weight[targets[rows]] * of_output(margin, rows, own)
            for margin, weight in enumerate(weights)
        )

    outputs = np.zeros_like(targets) if reading.mirrored else targets
    distinct = np.unique(outputs).tolist()
    scattered = len(distinct) > 1 and count < FEW_ROWS * len(distinct)
    if reading.centred:
        on_threads(fill_centred, np.arange(count))
    elif scattered and not paths and reading.link is IDENTITY and not layout.joints:
        shares = values.against_own(layout, numbers, reference, outputs)
    else:
        for output in distinct:
            on_threads(partial(fill, output), np.flatnonzero(outputs == output))
    if reading.mirrored:
        shares[:, targets == 0] *= -1
    return Found(shares, bases)


def on_threads(work: Callable[[np.ndarray], None], rows: np.ndarray) -> None:
    """Share the rows among as many threads as torch may use. The kernels release the GIL."""
    threads = min(torch.get_num_threads(), len(rows) // THREAD_ROWS)
    if threads < 2:
        work(rows)
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, np.array_split(rows, threads)))


def _require_paths(layout: Layout) -> None:
    if any(len(members) > 1 for members in layout.members):
        raise Skip(
            "paths=true needs splits on one feature each, and this CatBoost model combines "
            "categories; leave the option out, or train with max_ctr_complexity=1"
        )
    if (layout.players < 0).any():
        raise Skip("paths=true needs every column that the trees read to belong to a feature")
    if not layout.covered:
        raise Skip("paths=true needs the training data's counts, which this model does not hold")
