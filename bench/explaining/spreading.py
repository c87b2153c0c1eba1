"""Pieces on worker processes, for a model that would keep to one core."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from bench.core import devices, threads
from bench.errors import UsageError
from bench.registry.entries import Bound, Method
from bench.subjects import checks
from bench.subjects.files.sample import Sample
from bench.subjects.models import boosters, parcel
from bench.subjects.options import Options
from bench.subjects.rows import take
from bench.workers import pools
from bench.workers.jobs import Job, JobResult, Pool
from bench.workers.shipping import Parcel

from . import subjects
from .engine import Engine
from .explanation import Explained
from .opening import OpenedFile
from .pieces import ExplainedPiece, Piece, lines_of


def needs_workers(data: OpenedFile, trial: Explained, count: int) -> bool:
    """Torch, the boosters and treeshap use the cores by themselves, in one process's memory."""
    if count < 2 or data.kind == "images.subject" or devices.used_by(trial.case.problem) == "cuda":
        return False
    is_network = isinstance(trial.case.problem.adapter, nn.Module)
    is_booster = bool(boosters.library_of(data.loaded.model))
    threaded = is_network or is_booster or trial.method.startswith("treeshap")
    return not threaded or threads.usable(count) < count


def packed(data: OpenedFile) -> bytes | None:
    """None for a model that cannot be pickled, which then stays in this process."""
    try:
        return parcel.pack(data.loaded.model, data.loaded.modules)
    except Exception:
        return None


@dataclass(frozen=True)
class Recipe:
    """What a worker builds its engine from. output: ours, on the sample's first row."""

    model: bytes
    kind: str
    sample: Sample
    options: Options
    method: Bound[Method]
    seed: int
    output: torch.Tensor


def recipe_of(model: bytes, data: OpenedFile, engine: Engine, trial: Explained) -> Recipe:
    assert engine.method is not None
    parts = data.kind, data.sample, data.options, engine.method, engine.seed
    return Recipe(model, *parts, trial.outputs.cpu())


def explained_on(
    pool: Pool, recipe: Recipe, pieces: Iterable[Piece], ahead: int
) -> Iterator[ExplainedPiece]:
    """In order, with only so many pieces read `ahead`."""
    shared = pool.share(recipe)
    running: deque[Future[JobResult]] = deque()
    for piece in pieces:
        running.append(pool.submit(Job(partial(_in_worker, shared, piece), group=piece.start)))
        if len(running) >= ahead:
            yield _awaited(running.popleft())
    while running:
        yield _awaited(running.popleft())


def _awaited(future: Future[JobResult]) -> ExplainedPiece:
    while not future.done():
        wait([future], pools.WAKE_SECONDS)
    result = future.result()
    if result.status != "ok":
        raise UsageError(result.reason)
    done: ExplainedPiece = result.value
    return done


_engines: dict[str, tuple[Engine, Any]] = {}  # in a worker: by the recipe's token, with the target


def _in_worker(shared: Parcel[Recipe], piece: Piece) -> ExplainedPiece:
    with threads.pinned(1):
        if shared.token not in _engines:
            _engines[shared.token] = _built(shared.open())
        return lines_of(*_engines[shared.token], piece)


def _built(recipe: Recipe) -> tuple[Engine, Any]:
    model, target = parcel.unpack(recipe.model), recipe.options.target
    subject = subjects.of_sample(recipe.kind, model, recipe.sample, recipe.options, recipe.method)
    _, output = subject.aimed(take(recipe.sample.rows, slice(1)), target)
    if (output.cpu() - recipe.output).abs() > checks.allowance(recipe.output):
        raise UsageError(
            "the model answers differently in a worker process; --jobs 1 keeps it in this one"
        )
    return Engine(subject, recipe.method, recipe.seed), target
