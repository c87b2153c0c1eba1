"""A file's rows in pieces, each of which is explained in one call, here or in a worker process."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from bench.core import threads
from bench.core.calling import BadAttribution
from bench.errors import Skip, UsageError
from bench.registry import plugins
from bench.running.prices import of_method
from bench.subjects.files.sample import Sample
from bench.subjects.files.source import Source
from bench.subjects.rows import take
from bench.workers import pools
from bench.workers.jobs import Job, JobResult, Pool
from bench.workers.shipping import Parcel

from .engine import Engine, Explained, Known
from .explanation import Explanation
from .reasons import Layout

PIECE_BATCHES = 32  # about so many passes of the model make a piece
LEAST_PIECES = 64  # so that every worker gets some, as long as each still fills a batch
PIECE_NUMBERS = 2**21
PRICED_ROWS = 1000


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of the file, from position `start`, or else those at `places`."""

    start: int
    rows: Any
    known: Known | None = None
    places: Tensor | None = None

    @classmethod
    def of_sample(cls, sample: Sample, start: int, count: int) -> "Piece":
        """At most `count` of its rows, from its own row `start`."""
        part = slice(start, start + count)
        places = sample.positions[part]
        return cls(int(places[0]), take(sample.rows, part), places=places)

    def __len__(self) -> int:
        return int(self.rows.shape[0])

    def part(self, start: int, count: int) -> "Piece":
        """At most `count` of its rows, from the file's row `start`."""
        at = start - self.start
        return Piece(start, take(self.rows, slice(at, at + count)))

    @property
    def positions(self) -> Tensor:
        if self.places is not None:
            return self.places
        return torch.arange(self.start, self.start + len(self))

    @property
    def where(self) -> str:
        if len(self) == 1:
            return f"row {self.start}"
        if self.places is not None:
            return f"{len(self):,} sampled rows"
        return f"rows {self.start} to {self.start + len(self) - 1}"


@dataclass(frozen=True)
class Lines:
    """What to write for `count` rows, and the notes on them."""

    count: int
    frame: pd.DataFrame
    notes: list[str]


def size_for(engine: Engine, trial: Explained, total: int) -> int:
    """How many rows make a piece.

    It never goes by the clock or the cores, since a method's random draws may depend on its piece.
    """
    one_batch = trial.case.problem.batch_rows / passes(engine, trial)
    wanted = min(PIECE_BATCHES * one_batch, max(one_batch, total / LEAST_PIECES))
    return max(1, min(most_rows(trial), int(wanted)))


def passes(engine: Engine, trial: Explained) -> float:
    """What the method says that a row costs, in model rows, where many share any set-up."""
    assert engine.method is not None
    copies = trial.case.problem.inputs.new_zeros(
        min(PRICED_ROWS, most_rows(trial)), dtype=torch.long
    )
    return max(1, of_method(engine.method, trial.case.scored_problem.take(copies)))


def most_rows(trial: Explained) -> int:
    """How many rows one call may hold."""
    return trial.subject.most_in_call or max(1, PIECE_NUMBERS // trial.case.problem.width)


def of_source(source: Source, size: int, total: int) -> Iterator[Piece]:
    start = 0
    for chunk in source.chunks():
        whole = Piece(start, chunk)
        yield from (whole.part(at, size) for at in range(start, start + len(whole), size))
        start += len(whole)
    if start != total:
        raise UsageError("the data changed while it was being read")


@contextmanager
def failures_named(where: str) -> Iterator[None]:
    """An error in a user's model or method becomes one line, as all of the command's errors are."""
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"explaining {where} failed: {plugins.cause(error)}") from error


def explained(engine: Engine, piece: Piece) -> Explained:
    target = engine.subject.options.target
    try:
        with failures_named(piece.where):
            return engine.explain(piece.rows, target, piece.positions, piece.known)
    except (Skip, BadAttribution) as error:
        raise UsageError(f"{error} (in {piece.where}); choose another --method") from None


def first_explained(engine: Engine) -> Explained:
    """A row of the sample settles the method, and shows what a row costs."""
    return explained(engine, Piece.of_sample(engine.subject.recipe.sample, 0, 1))


def lines_of(engine: Engine, piece: Piece, layout: Layout) -> Lines:
    whole = explained(engine, piece)
    explanation = Explanation.of(whole)
    if layout.top is None:
        frame = explanation.to_frame(errors=layout.errors)
    else:
        frame = explanation.reasons(layout.top, layout.sign, errors=layout.errors, as_text=True)
    return Lines(len(piece), frame, whole.warnings)


def lines_from_workers(
    pool: Pool, build: Callable[[], Engine], pieces: Iterable[Piece], layout: Layout, ahead: int
) -> Iterator[Lines]:
    """In order, with only so many pieces read `ahead`. Each worker builds its engine once."""
    shared = pool.share(build)
    running: deque[Future[JobResult]] = deque()
    for piece in pieces:
        job = Job(partial(_in_worker, shared, piece, layout), group=piece.start)
        running.append(pool.submit(job))
        if len(running) >= ahead:
            yield _awaited(running.popleft())
    while running:
        yield _awaited(running.popleft())


def _awaited(future: Future[JobResult]) -> Lines:
    while not future.done():
        wait([future], pools.WAKE_SECONDS)
    result = future.result()
    if result.status != "ok":
        raise UsageError(f"{result.reason}; --jobs 1 keeps the work in this process")
    lines: Lines = result.value
    return lines


_engines: dict[str, Engine] = {}  # in a worker, by the parcel's token


def _in_worker(shared: Parcel[Callable[[], Engine]], piece: Piece, layout: Layout) -> Lines:
    with threads.pinned(1):
        if shared.token not in _engines:
            _engines[shared.token] = shared.open()()
        return lines_of(_engines[shared.token], piece, layout)
