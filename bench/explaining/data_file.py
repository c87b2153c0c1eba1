"""What the command `explain` does with a file: every row by one method, or one row by several."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import pandas as pd
import torch
from loky import cpu_count

from bench.core import devices, threads
from bench.core.models import ALL_ROWS
from bench.errors import Skip, UsageError
from bench.registry import plugins
from bench.registry.entries import METHODS, Bound, Method
from bench.registry.specs import resolve
from bench.running import own
from bench.running.progress import progress
from bench.subjects import reference, setup
from bench.subjects.files.source import Source
from bench.subjects.models import loading
from bench.subjects.options import Options, is_file
from bench.subjects.subject import Subject
from bench.workers import pools
from bench.workers.jobs import Pool
from bench.workers.supervisor import default_jobs

from . import pieces
from .engine import Engine, Explained, Known
from .pieces import Lines, Piece
from .reasons import Layout

DEFAULT_METHODS = 4  # for one row
WORTH_WORKERS = 10.0  # seconds of work; they take about half as long to start


@dataclass(frozen=True)
class DataFile:
    """An open file, and a model that is set up on a sample of it."""

    path: Path
    source: Source
    subject: Subject

    @property
    def total(self) -> int:
        return self.subject.recipe.sample.total

    def pieces(self, size: int) -> Iterator[Piece]:
        return pieces.of_source(self.source, size, self.total)


def methods(specs: Sequence[str], plugin: Sequence[str]) -> list[Bound[Method]]:
    plugins.load(plugin)
    return resolve(METHODS, specs)


@contextmanager
def opened(given: dict[str, Any], named: list[Bound[Method]]) -> Iterator[DataFile]:
    """With the reference that `run` takes for the same file."""
    model, path = given.pop("model"), Path(given.pop("data"))
    if "," in given.get("baseline", "") and not is_file(given["baseline"]):
        raise UsageError("explain takes one baseline; run compares several")
    loaded, options = loading.load(model), Options.of(given)
    needed = len(named) != 1 or named[0].entry.reads_reference(**named[0].resolved)
    size = partial(reference.pool_size, options.word)
    recipe, source, reading = setup.of_sample(loaded, path, options, size, reference=needed)
    with closing(reading):
        with threads.pinned(1):  # so that the choice of the reference does not depend on the cores
            subject = recipe.build()
        yield DataFile(path, source, subject)


def one_row(
    data: DataFile,
    row: int,
    named: Sequence[Bound[Method] | None],
    seed: int,
    jobs: int | None,
    *,
    quiet: bool,
) -> tuple[list[Explained], list[str]]:
    """The row's explanation by each method that takes it, and the reasons of the others.

    None stands for the method that suits the model. If none is named, a few are compared.
    """
    if row >= data.total:
        raise UsageError(f"there is no row {row}: the rows are 0 to {data.total - 1}")
    holding = next(piece for piece in data.pieces(2**16) if row < piece.start + len(piece))
    piece, target = holding.part(row, 1), data.subject.options.target
    explanations, skipped = [], []
    with threads.pinned(cores(jobs)), pieces.failures_named(piece.where):
        case, _ = data.subject.aimed(piece.rows, target, piece.positions)
        for method in (
            named or own.default_methods(data.subject, case.scored_problem)[:DEFAULT_METHODS]
        ):
            try:
                engine = Engine(data.subject, method, seed)
                if not quiet:
                    _announce(engine.forecast(piece.rows))
                explanations.append(engine.explain(piece.rows, target, piece.positions))
            except Skip as reason:
                skipped.append(str(reason))
    if not explanations:
        raise UsageError("; ".join(skipped))
    return explanations, skipped


def every_row(
    data: DataFile,
    method: Bound[Method] | None,
    seed: int,
    jobs: int | None,
    write: Callable[[pd.DataFrame], None],
    layout: Layout,
    *,
    quiet: bool,
) -> list[str]:
    """Write each piece's lines in the file's order, and return the notes."""
    engine = Engine(data.subject, method, seed)
    notes: dict[str, None] = {}
    with ExitStack() as stack:
        stack.enter_context(threads.pinned(cores(jobs)))
        if not quiet:
            _announce(engine.forecast(data.subject.recipe.sample.rows, data.total))
        trial = pieces.first_explained(engine)
        known = stack.enter_context(_checked(data, engine, pieces.most_rows(trial), quiet))
        size = pieces.size_for(engine, trial, data.total)
        waiting = (replace(piece, known=known(len(piece))) for piece in data.pieces(size))
        started: list[Pool] = []

        def model_rows() -> int:
            return ALL_ROWS.rows + sum(pool.model_rows() for pool in started)

        bar = progress(trial.method, data.total, quiet=quiet, rows=model_rows)
        advance = stack.enter_context(bar)

        def keep(done: Lines) -> None:
            write(done.frame)
            notes.update(dict.fromkeys(done.notes))
            advance(done.count)

        began, first = time.monotonic(), next(waiting)
        keep(pieces.lines_of(engine, first, layout))
        seconds_left = (time.monotonic() - began) * (data.total / len(first) - 1)
        wanted = seconds_left > (WORTH_WORKERS if jobs is None else 0)
        if wanted and (build := _for_workers(engine, trial, cores(jobs))):
            count = cores(jobs or default_jobs(1))
            started.append(stack.enter_context(closing(pools.open_pool(count))))
            rest = pieces.lines_from_workers(started[0], build, waiting, layout, ahead=2 * count)
        else:
            rest = (pieces.lines_of(engine, piece, layout) for piece in waiting)
        for done in rest:
            keep(done)
    return notes_on(trial, notes)


def notes_on(trial: Explained, of_rows: Iterable[str]) -> list[str]:
    """What is explained, against what, and all that was left out or assumed."""
    subject = trial.subject
    every = [
        trial.caveat,
        f"{trial.method} explains {subject.outputs.describe(subject.options.target)}",
        f"the reference is {trial.reference}",
        *subject.notes,
        *subject.recipe.sample.notes,
        *of_rows,
    ]
    return list(dict.fromkeys(filter(None, every)))


def _announce(forecast: str | None) -> None:
    if forecast:
        print(f"Note: {forecast}.", flush=True)


@contextmanager
def _checked(
    data: DataFile, engine: Engine, size: int, quiet: bool
) -> Iterator[Callable[[int], Known]]:
    """Pass every row through the model first, so that a bad cell costs no work.

    Yields a function of a count: the next rows' targets and outputs, kept in a temporary file.
    """
    target = data.subject.options.target
    with TemporaryFile() as file:
        with progress("Checking", data.total, quiet=quiet or data.total <= size) as advance:
            for piece in data.pieces(size):
                with pieces.failures_named(piece.where):
                    targets, outputs = engine.outputs(piece.rows, target, piece.positions)
                targets = torch.zeros(len(outputs)) if targets is None else targets
                file.write(torch.stack([targets.double(), outputs.double()], 1).numpy().tobytes())
                advance(len(piece))
        file.seek(0)

        def following(count: int) -> Known:
            pairs = torch.from_numpy(np.frombuffer(file.read(16 * count)).reshape(-1, 2).copy())
            return pairs[:, 0].long(), pairs[:, 1].to(outputs.dtype)

        yield following


def _for_workers(engine: Engine, trial: Explained, count: int) -> Callable[[], Engine] | None:
    """What builds the engine in a worker; None if the work is better kept in this process."""
    assert engine.method is not None
    if count < 2 or not engine.subject.travels or devices.used_by(trial.case.problem) == "cuda":
        return None
    threaded = engine.subject.threaded or engine.method.entry.threaded
    if threaded and threads.usable(count) == count:
        return None
    recipe = engine.subject.recipe
    try:
        return partial(_engine, recipe.packed(recipe.loaded.packed()), engine.method, engine.seed)
    except UsageError:  # the model cannot be pickled
        return None


def _engine(build: Callable[[], Subject], method: Bound[Method], seed: int) -> Engine:
    return Engine(build(), method, seed)


def cores(jobs: int | None) -> int:
    return int(cpu_count()) if jobs is None else max(1, min(jobs, 1024))
