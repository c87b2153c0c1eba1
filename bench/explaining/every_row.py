"""Every row of a file, a piece at a time, on threads or on worker processes."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing

import pandas as pd

from bench.core import threads
from bench.core.models import ALL_ROWS
from bench.registry.entries import Bound, Method
from bench.running.progress import progress
from bench.subjects.rows import take
from bench.workers import pools
from bench.workers.jobs import Pool
from bench.workers.supervisor import default_jobs

from . import spreading
from .engine import Engine
from .opening import OpenedFile, cores
from .pieces import ExplainedPiece, Piece, explained, lines_of, of_file, size_for

WORTH_WORKERS = 10.0  # seconds of work; they take about half as long to start


def explain(
    data: OpenedFile,
    method: Bound[Method] | None,
    seed: int,
    jobs: int | None,
    write: Callable[[pd.DataFrame], None],
    *,
    quiet: bool,
) -> list[str]:
    """Write each piece's lines in the file's order, and return the notes."""
    engine, target = Engine(data.subject, method, seed), data.options.target
    notes: dict[str, None] = {}
    with ExitStack() as stack:
        stack.enter_context(threads.pinned(cores(jobs)))
        # A row of the sample settles the method, and shows what a row costs.
        one = Piece(int(data.sample.positions[0]), take(data.sample.rows, slice(1)))
        trial = explained(engine, target, one)
        size = size_for(engine, trial, data.sample.total)
        pieces = stack.enter_context(closing(of_file(data, size)))
        opened: list[Pool] = []

        def model_rows() -> int:
            return ALL_ROWS.rows + sum(pool.model_rows() for pool in opened)

        bar = progress(trial.method, data.sample.total, quiet=quiet, rows=model_rows)
        advance = stack.enter_context(bar)

        def keep(done: ExplainedPiece) -> None:
            write(done.frame)
            notes.update(dict.fromkeys(f"{trial.method}: {note}" for note in done.notes))
            advance(done.count)

        began, first = time.monotonic(), next(pieces)
        keep(lines_of(engine, target, first))
        seconds_left = (time.monotonic() - began) * (data.sample.total / len(first) - 1)
        wanted = seconds_left > (WORTH_WORKERS if jobs is None else 0)
        wanted = wanted and spreading.needs_workers(data, trial, cores(jobs))
        if wanted and (model := spreading.packed(data)):
            count = cores(jobs or default_jobs(1))
            opened.append(stack.enter_context(closing(pools.open_pool(count))))
            recipe = spreading.recipe_of(model, data, engine, trial)
            rest = spreading.explained_on(opened[0], recipe, pieces, ahead=2 * count)
        else:
            rest = (lines_of(engine, target, piece) for piece in pieces)
        for done in rest:
            keep(done)
    about = f"{trial.method} explains {data.subject.outputs.describe(target)}"
    reference = f"the reference is {data.subject.reference}"
    return [about, reference, *data.subject.notes, *data.notes, *notes]
