"""A file's rows in pieces, each of which is explained in one call."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

from bench.core import coalitions
from bench.core.calling import BadAttribution
from bench.errors import Skip, UsageError
from bench.running import pricing
from bench.subjects.images.photo import Photo
from bench.subjects.rows import take

from .engine import Engine
from .explanation import Explained, Explanation
from .opening import OpenedFile, failures_named

PIECE_BATCHES = 32  # about so many passes of the model make a piece
LEAST_PIECES = 64  # where each still fills a batch, so that every worker has some
PIECE_NUMBERS = 2**21
PIECE_TEXTS = 64  # a piece holds its embeddings, and later texts may be longer


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of the file, from position `start`."""

    start: int
    rows: Any

    def __len__(self) -> int:
        return int(self.rows.shape[0])


@dataclass(frozen=True)
class ExplainedPiece:
    """The lines to write for `count` rows, and the method's caveats."""

    count: int
    frame: pd.DataFrame
    notes: tuple[str, ...]


def explained(engine: Engine, target: Any, piece: Piece) -> Explained:
    last = piece.start + len(piece) - 1
    where = f"row {last}" if len(piece) == 1 else f"rows {piece.start} to {last}"
    try:
        with failures_named(where):
            return engine.explain(piece.rows, target, torch.arange(piece.start, last + 1))
    except (Skip, BadAttribution) as error:
        raise UsageError(f"{error} (in {where}); choose another --method") from None


def lines_of(engine: Engine, target: Any, piece: Piece) -> ExplainedPiece:
    whole = explained(engine, target, piece)
    return ExplainedPiece(len(piece), Explanation.of(whole).to_frame(), whole.answer.notes)


def size_for(engine: Engine, trial: Explained, total: int) -> int:
    """How many rows make a piece.

    It never goes by the clock or the cores, since a method's random draws may depend on its piece.
    """
    assert engine.method is not None
    problem = trial.case.scored_problem
    players = coalitions.player_counts(problem).clamp(min=1).tolist()
    passes = max(1, pricing.Passes(problem, players).of_method(engine.method))
    most = PIECE_TEXTS if problem.kind == "text" else PIECE_NUMBERS // problem.width
    one_batch = problem.batch_rows / passes
    wanted = min(PIECE_BATCHES * one_batch, max(one_batch, total / LEAST_PIECES))
    return max(1, min(most, int(wanted)))


def of_file(data: OpenedFile, size: int) -> Generator[Piece, None, None]:
    with closing(data.chunks()) as chunks:
        for start, chunk in chunks:
            for at in range(0, chunk.shape[0], size):
                rows = take(chunk, slice(at, at + size))
                if data.kind == "images.subject":  # a photo keeps its pixels
                    rows = rows.copy()
                    rows[:] = [Photo(photo.name, photo.source) for photo in rows]
                yield Piece(start + at, rows)
