"""From a user's model and data to a task, with every check made before any method runs."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits
from torch import Tensor

import bench
from bench.core.case import ShapleyPlan
from bench.core.models import weights
from bench.core.problem import Problem
from bench.core.seeding import content_digest
from bench.errors import UsageError, describe
from bench.registry.entries import TASKS, Task

from . import baseline as baselines
from . import foreign, loading, parcel
from .adapt import NotFinite, Unfit, as_problem
from .checks import checked_outputs, close, outputs_of
from .reading.files import open_file
from .reading.sample import Sample, draw
from .reading.source import Drop, from_object
from .rows import Names

ROWS = 200
BLOCKS = 20
BACKGROUND = 100
MAX_VALUES = 50_000_000  # rows explained × features
SHAPLEY_FEATURES = 256  # beyond this the reference would take longer than the methods
_POOL_VALUES = 2**21  # held for the median and the background


@dataclass(frozen=True)
class OwnModel:
    """Your model, on a sample of your data."""

    name: str
    model: bytes | str  # a parcel or, for a model that cannot be packed, its address
    inputs: Tensor | np.ndarray  # an array unless given as a tensor: functions tell them apart
    baseline: Tensor
    background: Tensor
    target: Any
    positions: Tensor
    blocks: Tensor
    names: Names | None
    notes: tuple[str, ...] = ()
    outputs: Tensor | None = None

    def __call__(self, seed: int) -> Iterator[bench.Case]:
        packed = self.model
        model = parcel.unpack(packed) if isinstance(packed, bytes) else loading.load(packed).model
        problem, targets = self.problem(model)
        if self.outputs is not None and not close(outputs_of(problem), self.outputs):
            raise UsageError(
                "the model answers differently in the worker process; it may depend on a file, "
                "a library version or some state that did not travel with it"
            )
        yield bench.Case(
            self.name,
            problem,
            targets=targets,
            blocks=self.blocks.to(problem.inputs.device),
            feature_names=self.names or foreign.fitted_names(model),
            shapley=ShapleyPlan(rows=BLOCKS, budget=2**13),
            notes=self.notes,
            row_numbers=self.positions.to(problem.inputs.device),
        )

    def problem(self, model: Any) -> tuple[Problem, Tensor | None]:
        names = self.names if self.inputs.ndim == 2 else None
        return as_problem(
            model, self.inputs, self.baseline, self.background, self.target, names=names
        )


def make_task(
    model: Any,
    data: Any,
    *,
    target: Any = None,
    baseline: Any = None,
    drop: str | Sequence[Any] = (),
    rows: int | None = None,
    shape: str | Sequence[int] | None = None,
) -> Task:
    """The task of explaining `model` on a sample of `data`. Raises UsageError for bad input.

    model: "FILE.py:NAME", a .pt2 file, or whatever `bench.explain` takes.
    data: a CSV, TSV, Parquet or NPY file, or a DataFrame, array or tensor.
    target: an output's position or a class label, or one for each row of the data.
    baseline: "mean" (the default), "median", "zero", a number, or one row, perhaps in a file.
    drop: columns that are not features.
    rows: how many to explain.
    shape: of one row, where a table holds images: "1,8,8".
    """
    if rows is not None and (not isinstance(rows, int | np.integer) or rows < 2):
        raise UsageError(f"rows must be a whole number, at least 2, not {rows!r}")
    dropped = Drop([str(name) for name in ([drop] if isinstance(drop, str) else drop)])
    sample, names, notes = _read(data, dropped, rows)
    row = _row_shape(shape, sample)
    features = math.prod(row)
    count = min(rows or _default_rows(features), sample.total)
    start, about_baseline = baselines.choose(baseline, sample, names, dropped)
    positions, order = sample.positions[:count].sort()
    inputs = sample.rows[order].reshape(count, *row)
    loaded = loading.load(model)
    _refuse_column(target, names, loaded.model)
    task = OwnModel(
        _name(loaded),
        b"",
        inputs if isinstance(data, Tensor) else inputs.numpy(),
        start.reshape(1, *row),
        sample.rows[: _background_rows(features)].reshape(-1, *row).clone(),
        _sampled_targets(target, positions, sample.total),
        positions,
        order % BLOCKS,
        names,
    )
    with threadpool_limits(1):  # so that the outputs, and their hash, do not depend on the cores
        problem, targets, outputs = _checked(task, loaded.model)
    notes = [
        f"explains {count:,} of {sample.total:,} rows; intervals are over rows, for this one model",
        f"explains {_about_output(loaded.model, problem, targets, target)}",
        f"the baseline is {about_baseline}",
        *notes,
    ]
    packed = _packed(loaded, notes)
    return Task(
        task.name,
        replace(task, model=packed, notes=tuple(notes), outputs=outputs),
        metrics=(
            "deletion",
            *["shapley_error"] * (features <= SHAPLEY_FEATURES),
            "local_accuracy",
        ),
        extra_metrics=("infidelity", "sparseness"),
        units="blocks of rows",
        seeds=1,
        shared_units=True,
        fingerprint={
            "model source": _hash(*(file.read_bytes() for file in loaded.files)),
            "model weights": _hash(*weights(problem.model)),
            "model outputs": _hash(outputs.float()),
            "data": _hash(repr((names, sample.total)).encode(), problem.inputs, problem.background),
            "rows": str(count),
            "shape": str(row),
            "drop": ",".join(sorted(dropped.names)),
            "target": "none" if targets is None else _hash(targets),
            "baseline": f"{about_baseline}, {_hash(problem.baseline.float())}",
        },
    )


def _default_rows(features: int) -> int:
    """Fewer for wide rows, on which methods that remove features cost more."""
    return max(BLOCKS, min(ROWS, 40_000 // features // BLOCKS * BLOCKS))


def _background_rows(features: int) -> int:
    return max(BLOCKS, min(BACKGROUND, _POOL_VALUES // features))


def _read(data: Any, drop: Drop, rows: int | None) -> tuple[Sample, Names | None, list[str]]:
    def size_for(features: int) -> int:
        # One over the limit is enough to tell whether the data really has that many.
        wanted = min(rows or _default_rows(features), MAX_VALUES // features + 1)
        return max(wanted, _background_rows(features), min(10_000, _POOL_VALUES // features))

    is_file = isinstance(data, str | os.PathLike)
    with (
        open_file(Path(data), drop) if is_file else nullcontext(from_object(data, drop, "the data"))
    ) as source:
        sample = draw(source, size_for)
    if sample.total < 2:
        raise UsageError("the data has one row, and comparing methods takes at least 2")
    if rows and min(rows, sample.total) > (most := MAX_VALUES // sample.mean.numel()):
        raise UsageError(f"at most {most:,} rows of this width can be explained; ask for fewer")
    return sample, source.names, source.notes


def _row_shape(shape: str | Sequence[int] | None, sample: Sample) -> tuple[int, ...]:
    if shape is None:
        return tuple(sample.mean.shape)
    text = shape if isinstance(shape, str) else ",".join(map(str, shape))
    parts = re.split(r"\s*[,x×]\s*", text.strip("()[], "))
    if not all(part.isdecimal() for part in parts):
        raise UsageError(f"shape must be whole numbers, such as 1,8,8, not {shape!r}")
    row = tuple(map(int, parts))
    if math.prod(row) != sample.mean.numel():
        raise UsageError(
            f"shape {row} holds {math.prod(row):,} numbers, but a row has {sample.mean.numel():,}; "
            "drop any column that is not a feature"
        )
    return row


def _refuse_column(target: Any, names: Names | None, model: Any) -> None:
    labels = map(str, foreign.classes_of(model) or ())
    is_name = isinstance(target, str) and not target.isdecimal() and target not in labels
    if is_name and target in (names or ()):
        raise UsageError(
            f"{target!r} is a column, and the target chooses one of the model's outputs; "
            f"to leave the column out, use --drop {target}"
        )


def _sampled_targets(target: Any, positions: Tensor, total: int) -> Any:
    if np.ndim(target) == 0:
        return target
    each = np.asarray(target.cpu() if isinstance(target, Tensor) else target).reshape(-1)
    if len(each) != total:
        raise UsageError(f"there are {len(each):,} targets for {total:,} rows")
    return each[positions.numpy()]


def _checked(task: OwnModel, model: Any) -> tuple[Problem, Tensor | None, Tensor]:
    """The problem, its targets and its outputs, with any fault in the user's terms."""
    try:
        problem, targets = task.problem(model)
        return problem, targets, checked_outputs(problem)
    except Unfit as error:
        raise UsageError(f"{error}; --drop leaves out columns, and --shape makes images") from error
    except NotFinite as error:
        raise NotFinite(int(task.positions[error.row])) from None
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"the model fails on the data: {describe(error)}") from error


def _name(loaded: loading.Loaded) -> str:
    name = re.sub(r"[^\w.-]+", "-", loaded.name).strip("-")[:40] or "model"
    # Under another task's name, its cells would be taken for that task's.
    return f"my-{name}" if name in (*TASKS.all(), "all") else name


def _about_output(model: Any, problem: Problem, targets: Tensor | None, target: Any) -> str:
    way = problem.model
    what = "the output"
    if isinstance(way, foreign.Function):
        estimator = foreign.estimator_of(model) is not None
        what = way.function.__name__ if estimator else f"the output (of a function of {way.form}s)"
    if targets is None:
        return what
    if target is None:
        return f"{what} for each row's predicted class"
    return f"{what} for " + ("each row's given target" if np.ndim(target) else f"target {target}")


def _packed(loaded: loading.Loaded, notes: list[str]) -> bytes | str:
    try:
        return parcel.pack(loaded.model, loaded.modules)
    except Exception as error:
        if loaded.address is None:
            raise UsageError(
                f"the model cannot be sent to a worker process ({describe(error)}); build it in "
                "a file, and give FILE.py:NAME"
            ) from error
        notes.append("the model cannot be pickled, so each worker runs its file again")
        return loaded.address


def _hash(*parts: bytes | Tensor) -> str:
    return content_digest(parts)[:16] if parts else "none"
