"""What the page about a model needs from it: a sample of a table's rows, explained, and more."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.core import threads
from bench.core.models import ALL_ROWS
from bench.errors import Skip, UsageError, unknown
from bench.registry.entries import Bound, Method
from bench.running.progress import progress
from bench.shapley import trees, unread
from bench.subjects import features, related
from bench.subjects.files.sample import Sample, draw
from bench.subjects.names import find
from bench.subjects.numbers import Numbers
from bench.subjects.rows import as_array, listing, names_of, take

from . import pieces
from .data_file import DataFile, cores, notes_on
from .engine import Engine, Explained
from .explanation import Explanation
from .pieces import Piece

MOST_COLUMNS = 2000
MOST_VALUES = 2**24  # of the sample, whatever the user asks for
# The model rows to spend on the values and on the pairs, and the bounds on the rows of each.
MODEL_ROWS, LEAST_ROWS, MOST_ROWS = 10**6, 200, 10_000
PAIR_MODEL_ROWS, LEAST_PAIR_ROWS, MOST_PAIR_ROWS = 2 * 10**6, 100, 1000
# Features that are paired, on trees and on other models. The less important ones count as one.
MOST_PAIRED, MOST_ESTIMATED = 30, 12
FIRST_SWAPS = 128  # rows that are tried first, which is enough to see most features move


@dataclass(frozen=True)
class Pairs:
    """Whole interactions (rows, some features, some features), of the sample's first rows."""

    features: list[int]
    values: np.ndarray


@dataclass(frozen=True)
class Summary:
    """A model on a random sample of `total` rows.

    values, errors, cells: (rows, features). outputs: (rows,).
    names: of the features. columns: those that the model takes. codes: those of categories.
    pairs: None where the method has no interactions.
    related: sets of features. unused: the features that never moved the output.
    left_out: the data's columns that the model does not take.
    segment: the name of the column whose groups are compared, and its cells.
    """

    method: str
    explains: str
    reference: str
    total: int
    names: list[str]
    columns: list[str]
    codes: tuple[str, ...]
    values: np.ndarray
    errors: np.ndarray
    cells: np.ndarray
    outputs: np.ndarray
    pairs: Pairs | None
    related: list[list[int]]
    unused: list[int]
    left_out: list[str]
    segment: tuple[str, np.ndarray] | None
    notes: list[str]


def summary(
    data: DataFile,
    method: Bound[Method] | None,
    seed: int,
    jobs: int | None,
    rows: int | None,
    segment: str | None,
    *,
    quiet: bool,
) -> Summary:
    """`rows`: how many to sample; by default as many as the method's cost allows."""
    subject, engine = _table(data, method), Engine(data.subject, method, seed)
    if rows and min(rows, data.total) > (most := MOST_VALUES // subject.shape[0]):
        raise UsageError(f"a page takes up to {most:,} rows of this width; lower --rows")
    usual = pieces.PIECE_NUMBERS // subject.shape[0]
    sample = draw(data.source, lambda _: rows or min(MOST_ROWS, usual))
    by = None if segment is None else _segment(data, sample, segment)
    with threads.pinned(cores(jobs)):
        trial = pieces.first_explained(engine)
        affordable = max(LEAST_ROWS, int(MODEL_ROWS / pieces.passes(engine, trial)))
        count = min(len(sample), rows or affordable)
        sample = Sample(*sample.first(count), None, data.total)
        parts, size = [], pieces.size_for(engine, trial, count)
        with progress(trial.method, count, quiet=quiet, rows=lambda: ALL_ROWS.rows) as advance:
            for start in range(0, count, size):
                parts.append(pieces.explained(engine, Piece.of_sample(sample, start, size)))
                advance(len(parts[-1].outputs))
        explained = [Explanation.of(part) for part in parts]
        values = np.concatenate([part.values for part in explained])
        errors = np.concatenate([part.errors for part in explained])
        inputs = torch.cat([part.case.problem.inputs for part in parts])
        with pieces.failures_named("the sample"):
            unused = _unused(trial, inputs, values, errors)
        pairs = _pairs(engine, sample, values, quiet)
    names, columns = explained[0].feature_names, _columns(sample.rows)
    taken = range(len(columns)) if subject.places is None else subject.places
    return Summary(
        method=trial.method,
        explains=subject.outputs.describe(subject.options.target),
        reference=trial.reference,
        total=data.total,
        names=names,
        columns=list(subject.names or map(str, range(subject.shape[0]))),
        codes=subject.codes,
        values=values.astype(float),
        errors=errors.astype(float),
        cells=as_array(subject.cells(sample.rows)),
        outputs=np.concatenate([part.output for part in explained]).astype(float),
        pairs=pairs,
        related=_related(subject, inputs, names),
        unused=unused,
        left_out=[name for at, name in enumerate(columns) if at not in taken],
        segment=None if by is None else (by[0], by[1][:count]),
        notes=notes_on(trial, [note for part in parts for note in part.warnings]),
    )


def _table(data: DataFile, method: Bound[Method] | None) -> Numbers:
    """The subject, if a page can be made of it."""
    subject, outputs = data.subject, data.subject.outputs
    if not isinstance(subject, Numbers) or len(subject.shape) > 1:
        raise UsageError(
            "the page about a model is for tables; draw a row with --row N --out x.png"
        )
    if (width := subject.shape[0]) > MOST_COLUMNS:
        raise UsageError(f"a page takes up to {MOST_COLUMNS:,} columns, and these are {width:,}")
    if data.total < related.LEAST_ROWS:
        raise UsageError(f"a page takes at least {related.LEAST_ROWS} rows, not {data.total}")
    # Values for different outputs would cancel in every mean.
    if outputs.columns(subject.options.target, 1) is None:
        choices = listing(outputs.names or range(outputs.count))
        raise UsageError(f"a page explains one output; choose it with --target, from {choices}")
    if method is not None and method.entry.returns != "contributions":
        raise UsageError(
            f"a page needs contributions to the output, which {method.label} does not give; "
            "leave --method out"
        )
    return subject


def _columns(rows: Any) -> list[str]:
    return list(names_of(rows) or map(str, range(rows.shape[1])))


def _segment(data: DataFile, sample: Sample, name: str) -> tuple[str, np.ndarray]:
    """The column's name and its cells. The file is read again for one that was dropped."""
    rows, subject = sample.rows, data.subject
    if find([name], _columns(rows)) == [None] and subject.options.dropped:
        options = replace(subject.options, drop=())
        with subject.open(subject.recipe.loaded.model, data.path, options) as source:
            rows = draw(source, lambda _: len(sample)).rows
    columns = _columns(rows)
    (at,) = find([name], columns)
    if at is None:
        raise unknown("column", name, columns)
    return columns[at], as_array(take(rows, (slice(None), [at])))[:, 0]


def _unused(trial: Explained, inputs: Tensor, values: np.ndarray, errors: np.ndarray) -> list[int]:
    """An estimate is seldom exactly 0, so the model is asked, with cells swapped between rows."""
    problem = trial.case.scored_problem
    outputs, others = None, inputs.roll(1, 0)
    first = problem.outputs(inputs[:FIRST_SWAPS])
    rounding, owners = float(unread.tolerance(first)), torch.arange(problem.features)[None]
    owners = problem.take(slice(1)).by_number(owners.to(inputs.device))
    found = []
    for at in range(problem.features):
        if (errors[:, at] == 0).all():
            moves = np.abs(values[:, at]).max() > rounding
        else:
            swapped = torch.where(owners == at, others, inputs)
            moves = (problem.outputs(swapped[:FIRST_SWAPS]) - first).abs().max() > rounding
            if not moves:
                outputs = problem.outputs(inputs) if outputs is None else outputs
                moves = (problem.outputs(swapped) - outputs).abs().max() > rounding
        found += [] if moves else [at]
    return found


def _related(subject: Numbers, inputs: Tensor, names: list[str]) -> list[list[int]]:
    sets = features.related_sets(subject.features, inputs, subject.names, subject.codes)
    return [[names.index(name) for name in members] for members in sets.values()]


def _pairs(engine: Engine, sample: Sample, values: np.ndarray, quiet: bool) -> Pairs | None:
    """The first rows show what a row costs, and so how many more to take."""
    assert engine.method is not None
    if (interactions := engine.method.entry.interactions) is None:
        return None
    most = MOST_PAIRED if interactions is trees.interactions else MOST_ESTIMATED
    chosen = np.sort(np.argsort(-np.abs(values).mean(0), kind="stable")[:most]).tolist()

    def of_rows(start: int, count: int) -> np.ndarray:
        piece = Piece.of_sample(sample, start, count)
        whole = pieces.explained(engine, piece)
        whole = _with_the_rest_as_one(whole, chosen) if len(chosen) < values.shape[1] else whole
        with pieces.failures_named(piece.where):
            return 2 * as_array(engine.interactions(whole))[:, : len(chosen), : len(chosen)]

    step, before = 10, ALL_ROWS.rows
    try:
        found = [of_rows(0, step)]
    except Skip:
        return None
    allowed = step * PAIR_MODEL_ROWS // max(1, ALL_ROWS.rows - before)
    count = min(len(sample), max(LEAST_PAIR_ROWS, min(MOST_PAIR_ROWS, allowed)))
    size = step if allowed < count else count // 4 + 1
    with progress("Pairs", count, done=min(step, count), quiet=quiet) as advance:
        for start in range(step, count, size):
            found.append(of_rows(start, min(size, count - start)))
            advance(len(found[-1]))
    return Pairs(chosen, np.concatenate(found).astype(float))


def _with_the_rest_as_one(whole: Explained, chosen: list[int]) -> Explained:
    problem, values = whole.case.problem, whole.answer.values
    places = torch.full((1, problem.features), len(chosen), device=values.device)
    places[0, chosen] = torch.arange(len(chosen), device=values.device)
    groups = problem.take(slice(1)).by_number(places)
    sums = values.new_zeros(len(values), len(chosen) + 1).index_add_(1, places[0], values)
    case = replace(whole.case, problem=replace(problem, groups=groups, group_count=None))
    return replace(whole, case=case, answer=replace(whole.answer, values=sums))
