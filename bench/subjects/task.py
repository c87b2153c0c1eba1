"""From a user's model and data to a task, with every check made before any method runs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from bench.core import devices
from bench.core.case import Case, ShapleyPlan
from bench.core.models import weights
from bench.core.problem import Problem
from bench.core.seeding import content_digest, digest
from bench.errors import UsageError, describe
from bench.registry import identity
from bench.registry.entries import TASKS, Bound, Task

from . import checks, kinds
from .files.sample import Sample, draw
from .models import loading, parcel
from .options import Options
from .rows import take
from .subject import Subject

ROWS = 200
BLOCKS = 20
MAX_VALUES = 50_000_000  # rows explained × numbers in a row
_RECHECKED = 4  # rows whose outputs a worker compares with ours


@dataclass(frozen=True)
class Study:
    """A user's model and a sample of their data, with a subject for each baseline to compare.

    notes: what reading the data left out or assumed.
    """

    loaded: loading.Loaded
    kind: str
    sample: Sample
    notes: list[str]
    options: dict[str, Options]
    subjects: dict[str, Subject]

    @property
    def first(self) -> tuple[Subject, Options]:
        return next(iter(self.subjects.values())), next(iter(self.options.values()))

    @property
    def most_rows(self) -> int:
        """How many rows to explain where time allows."""
        width = int(np.prod(self.sample.rows.shape[1:]))
        return min(self.first[1].rows or _default_rows(width), self.sample.total)

    def unaimed(self, count: int) -> Case:
        """The case of the sample's first rows, for the first output, without a pass over them."""
        subject = self.first[0]
        case = subject.case(*_first(self.sample, count)[:2])
        first = torch.zeros(count, dtype=torch.long, device=case.problem.inputs.device)
        return replace(case, targets=None if subject.outputs.count == 1 else first)

    def case(self, count: int, label: str | None = None) -> tuple[Case, Tensor]:
        """The case of the sample's first rows, in the data's order, and the outputs on them."""
        subject, options = (
            self.first if label is None else (self.subjects[label], self.options[label])
        )
        rows, positions, _ = _first(self.sample, count)
        target = options.target
        if subject.outputs.is_per_row(target):
            each = np.asarray(target.cpu() if isinstance(target, Tensor) else target)
            if len(each) != self.sample.total:
                raise UsageError(f"there are {len(each):,} targets for {self.sample.total:,} rows")
            target = each[positions.numpy()]
        return subject.aimed(rows, target, positions)


def study(model: Any, data: Any, options: Options) -> Study:
    """Load the model, sample the data and choose the references. Bad input raises UsageError."""
    loaded = loading.load(model)
    options = loaded.completed(options)
    kind = kinds.kind_of(loaded.model, data, options)
    each = {label: replace(options, baseline=one) for label, one in _baselines(options).items()}

    def size_for(width: int) -> int:
        # One over the limit is enough to tell whether the data really has that many.
        wanted = min(options.rows or _default_rows(width), MAX_VALUES // width + 1)
        return max(wanted, *(kinds.pool_size(one)(width) for one in each.values()))

    with kinds.open_data(kind, data, options) as source:
        sample = draw(source, size_for)
    if sample.total < 2:
        raise UsageError("the data has one row, and comparing methods takes at least 2")
    most = MAX_VALUES // int(np.prod(sample.rows.shape[1:]))
    if options.rows and min(options.rows, sample.total) > most:
        raise UsageError(f"at most {most:,} rows of this width can be explained; ask for fewer")
    subjects = {}
    for label, one in each.items():
        one = kinds.read_references(kind, data, one)
        with threadpool_limits(1):  # so that outputs, and what they decide, ignore the cores
            subjects[label] = kinds.build(kind, loaded.model, sample, one, command=True)
        each[label] = replace(one, picks=subjects[label].picks)
    _refuse_column(options.target, source.names, next(iter(subjects.values())))
    return Study(loaded, kind, sample, source.notes, each, subjects)


@devices.arithmetic()
def tasks(
    found: Study, count: int, notes: Sequence[str] = (), **declared: Any
) -> list[Bound[Task]]:
    """A task for each baseline, on `count` rows. `declared` are fields of `Task` to replace."""
    notes = list(notes)
    packed = _packed(found.loaded, notes)
    made = []
    for label in found.subjects:
        task = replace(_task(found, label, count, packed, notes), **declared)
        made.append(Bound(task, {"baseline": label} if len(found.subjects) > 1 else {}))
    return made


@dataclass(frozen=True)
class OwnModel:
    """Your model, on a sample of your data."""

    name: str
    model: bytes | str  # a parcel or, for a model that is not packed, its address
    kind: str
    sample: Sample
    options: Options
    targets: Tensor | None
    outputs: Tensor
    notes: tuple[str, ...]

    def __call__(self, seed: int) -> Iterator[Case]:
        if isinstance(self.model, bytes):
            model, options = parcel.unpack(self.model), self.options
        else:
            loaded = loading.load(self.model)
            model, options = loaded.model, loaded.completed(self.options)
        subject = kinds.build(self.kind, model, self.sample, options, command=True)
        rows, positions, order = _first(self.sample, len(self.outputs))
        case = subject.case(rows, positions)
        device = case.problem.inputs.device
        case = replace(
            case,
            name=self.name,
            targets=None if self.targets is None else self.targets.to(device),
            target_names=subject.outputs.names,
            blocks=(order % BLOCKS).to(device),
            shapley=shapley_plan(case.problem),
            notes=self.notes,
            row_numbers=positions.to(device),
        )
        few = case.scored_problem.take(slice(_RECHECKED))
        gaps = few.outputs(few.inputs).cpu() - self.outputs[:_RECHECKED]
        if not (gaps.abs() <= checks.allowance(self.outputs)).all():
            raise UsageError(
                "the model answers differently in the worker process; it may depend on a file, "
                "a library version or some state that did not travel with it"
            )
        yield case


class OnBaseline(OwnModel):
    """Your model, on a sample of your data, against one of several baselines."""

    def __call__(self, seed: int, *, baseline: str) -> Iterator[Case]:  # type: ignore[override]
        return super().__call__(seed)


def _task(found: Study, label: str, count: int, packed: bytes | str, more: list[str]) -> Task:
    subject, options, sample = found.subjects[label], found.options[label], found.sample
    with threadpool_limits(1):  # so that the outputs, and their hash, do not depend on the cores
        case, outputs = found.case(count, label)
        if len(case.problem.baseline) > 1 and not isinstance(options.baseline, str | None):
            raise UsageError(f"the baseline must be one row, not {len(case.problem.baseline):,}")
        base = checks.checked(case, outputs)
    problem, name = case.problem, _name(found.loaded)
    notes = [
        f"explains {count:,} of {sample.total:,} rows; intervals are over rows, for this one model",
        f"explains {subject.outputs.describe(options.target)}",
        f"the reference is {subject.reference}",
        f"the output averages {_number(base)} on the reference, and {_number(outputs)} on the rows",
        *subject.notes,
        *found.notes,
        *more,
    ]
    targets = None if case.targets is None else case.targets.cpu()
    # A worker that loads the model itself gets its tokenizer or processor with it.
    own: dict[str, Any] = dict.fromkeys(found.loaded.options if isinstance(packed, str) else ())
    function = OnBaseline if len(found.subjects) > 1 else OwnModel
    settled = replace(options, target=None, **own)
    return Task(
        name,
        function(name, packed, found.kind, sample, settled, targets, outputs.cpu(), tuple(notes)),
        units="blocks of rows",
        seeds=1,
        shared_units=True,
        fingerprint={
            "model source": _source_hash(found.loaded),
            "model weights": _hash(*weights(problem.model)),
            "model outputs": _hash(outputs.float()),
            "data": _hash(repr((case.feature_names, sample.total)).encode(), problem.inputs),
            "rows": str(count),
            **({"precision": "tf32"} if options.precision == "tf32" else {}),
            "shape": str(tuple(problem.inputs.shape[1:])),
            "drop": ",".join(sorted(options.dropped)),
            "features": "none" if problem.groups is None else _hash(problem.groups),
            "target": "none" if targets is None else _hash(targets),
            "baseline": f"{subject.reference}, {_hash(problem.baseline, problem.background)}",
        },
    )


def _first(sample: Sample, count: int) -> tuple[Any, Tensor, Tensor]:
    """The sample's first rows in the data's order, their positions there, and their places here."""
    positions, order = sample.positions[:count].sort()
    return take(sample.rows, order), positions, order


def _baselines(options: Options) -> dict[str, Any]:
    """By label. Several are named in a list of texts, or in one with commas between."""
    given = options.baseline
    if isinstance(given, str) and not kinds.is_file(given):
        given = [part.strip() for part in given.split(",")]
    several = isinstance(given, list | tuple) and all(map(kinds.is_path, given))
    return {str(one): one for one in given} if several and given else {"": given}


def shapley_plan(problem: Problem) -> ShapleyPlan:
    """A row from each block, on a budget well above any method's default."""
    size = problem.reference.shape[1]
    least = 2**13 if size == 1 else 2**15
    return ShapleyPlan(rows=BLOCKS, budget=max(least, 16 * size * problem.features))


def _default_rows(width: int) -> int:
    """Fewer for wide rows, on which methods that remove features cost more."""
    return max(BLOCKS, min(ROWS, 40_000 // width // BLOCKS * BLOCKS))


def _refuse_column(target: Any, names: tuple[str, ...] | None, subject: Subject) -> None:
    is_name = isinstance(target, str) and not target.isdecimal()
    if is_name and target in (names or ()) and target not in (subject.outputs.names or ()):
        raise UsageError(
            f"{target!r} is a column, and the target chooses one of the model's outputs; "
            f"to leave the column out, use --drop {target}"
        )


def _name(loaded: loading.Loaded) -> str:
    name = re.sub(r"[^\w.-]+", "-", loaded.name).strip("-")[:40].rstrip("-") or "model"
    # Under another task's name, its cells would be taken for that task's.
    return f"my-{name}" if name in (*TASKS.all(), "all") else name


def _number(outputs: Tensor) -> str:
    return f"{float(outputs.mean(dtype=torch.float64)):.4g}"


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


def _source_hash(loaded: loading.Loaded) -> str:
    """Of the model's files and all that they import or, without a file, of its own code."""
    if loaded.files:
        parts = identity.of(files=loaded.files)
    else:
        layers = loaded.model.modules() if isinstance(loaded.model, torch.nn.Module) else ()
        parts = identity.of((loaded.model, *map(type, layers)), state=False)
    # A library's part shows in the outputs, which are hashed too.
    return digest(sorted(v for k, v in parts.items() if not k.startswith("library ")))[:16]


def _hash(*parts: bytes | Tensor) -> str:
    return content_digest(parts)[:16] if parts else "none"
