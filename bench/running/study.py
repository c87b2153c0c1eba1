"""A user's model and data as tasks, with every check made before any method runs."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from bench.core import coalitions, devices, limits
from bench.core.case import Case, ShapleyPlan, Shareable
from bench.core.models import weights
from bench.core.problem import Problem
from bench.core.seeding import content_digest, digest
from bench.errors import UsageError
from bench.registry import identity
from bench.registry.entries import TASKS, Bound, Task
from bench.storage.rounds import Round
from bench.subjects import checks, reference, setup
from bench.subjects.files.sample import Sample, Size, WithPopulation
from bench.subjects.models import loading
from bench.subjects.options import Options, is_file, is_path
from bench.subjects.rows import take
from bench.subjects.subject import Subject

MOST_ROWS = 1000  # unless they are named; a kind of data may take fewer
BLOCKS = 20  # of named rows. In rounds, each row is a unit.
MAX_VALUES = 50_000_000  # rows explained × numbers in a row


@dataclass(frozen=True)
class Study:
    """One model and one sample of the data, with a subject for each baseline, by its label.

    pass_seconds: what a pass took in the checks of each task that has been made.
    """

    subjects: dict[str, Subject]
    pass_seconds: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, model: Any, data: Any, options: Options, *, frozen: bool = False) -> "Study":
        """Load the model, sample the data and choose the references. Bad input raises UsageError.

        frozen: keep the model as it is now, for an explainer.
        """
        loaded = loading.load(model).frozen() if frozen else loading.load(model)
        each = {label: replace(options, baseline=one) for label, one in _baselines(options).items()}
        (label, first), *others = each.items()

        def size(width: int) -> int:
            # One over the limit is enough to tell whether the data really has that many.
            wanted = min(options.rows or _default_rows(width), MAX_VALUES // width + 1)
            return max(wanted, *(reference.pool_size(one.word, width) for one in each.values()))

        sampled = any(one.word == "sample" and one.wants_population for one in each.values())
        sizes: Size = WithPopulation(size) if sampled and options.background is None else size
        recipe, source, reading = setup.of_sample(loaded, data, first, sizes)
        reading.close()
        _require_size(recipe.sample, options.rows)
        with threadpool_limits(1):  # so that outputs, and what they decide, ignore the cores
            subjects = {label: (subject := recipe.build())}
            for label, one in others:
                read = replace(recipe.options, baseline=one.baseline)
                if one.wants_population and not first.wants_population:  # it needs more rows
                    read = replace(read, background=reference.summarised_rows(one.background))
                subjects[label] = subject.under(subject.with_references(loaded.model, data, read))
        _refuse_column(options.target, source.names, subject)
        return cls(subjects)

    @property
    def first(self) -> Subject:
        return next(iter(self.subjects.values()))

    @property
    def most_rows(self) -> int:
        """The most rows that a run explains, if its limit allows and its verdict stays open."""
        subject, sample = self.first, self.first.recipe.sample
        usual = min(subject.compared_rows, _default_rows(_width(sample)))
        return min(subject.options.rows or usual, sample.total)

    @property
    def checked_rows(self) -> int:
        """How many of them go through the model before the run starts."""
        return min(self.first.options.rows or self.first.checked_rows, self.most_rows)

    def unaimed(self, count: int, label: str) -> Case:
        """The case of the sample's first rows, for the first output, without a pass over them."""
        subject = self.subjects[label]
        case = subject.case(*_first(subject.recipe.sample, count)[:2])
        first = torch.zeros(count, dtype=torch.long, device=case.problem.inputs.device)
        return replace(case, targets=None if subject.outputs.count == 1 else first)

    def case(self, count: int, label: str | None = None) -> tuple[Case, Tensor]:
        """The case of the sample's first rows, in the data's order, and the outputs on them."""
        subject = self.first if label is None else self.subjects[label]
        sample, target = subject.recipe.sample, subject.options.target
        rows, positions, _ = _first(sample, count)
        if subject.outputs.is_per_row(target):
            target = _of_rows(target, sample, positions)
        return subject.aimed(rows, target, positions)

    @devices.arithmetic()
    def tasks(self, count: int, *, travel: bool = True) -> list[Bound[Task]]:
        """A task for each baseline, checked on the first `count` rows.

        travel: they go to worker processes, which build the subjects again.
        """
        sample = self.first.recipe.sample
        # First, since this is what readies an image to travel.
        later = self.first.content(sample.first(self.most_rows)[0])
        packed = self.first.recipe.loaded.packed() if travel else None
        several = len(self.subjects) > 1
        return [
            Bound(
                self._task(label, count, packed, _hash(later)),
                {"baseline": label} if several else {},
            )
            for label in self.subjects
        ]

    def _task(self, label: str, count: int, packed: loading.Packed | None, rows_hash: str) -> Task:
        subject = self.subjects[label]
        options, sample, loaded = subject.options, subject.recipe.sample, subject.recipe.loaded
        with threadpool_limits(1):  # so that the outputs, and their hash, ignore the cores
            case, outputs = self.case(count, label)
            if len(case.problem.baseline) > 1 and not isinstance(options.baseline, str | None):
                rows = len(case.problem.baseline)
                raise UsageError(f"the baseline must be one row, not {rows:,}")
            with limits.within() as meter:
                base = checks.checked(case, outputs)
            second = _second(subject, _first(sample, count)[0])
        problem, name, about = case.problem, _name(loaded), subject.removal.used(True).about
        references = [problem.baseline, problem.background]
        if problem.population is not None and problem.is_sampled:
            references.append(problem.population)
            with threadpool_limits(1), limits.within() as meter:
                whole = replace(case.scored_problem, background=problem.population)
                base = coalitions.base_values(whole)
        self.pass_seconds.append(meter.seconds / meter.passes)
        ours = [
            "intervals are over rows, for this one model",
            f"explains {subject.outputs.describe(options.target)}",
            f"the reference is {about}",
            f"the output averages {_mean(base)} on the reference, and {_mean(outputs)} on the rows",
            *([f"the second removal is {second.removal.about}"] if second else []),
        ]
        notes = [
            *filter(None, [subject.outputs.caveat(options.target)]),
            *map(Shareable, ours),
            *subject.notes,
            *case.notes,
            *sample.notes,
        ]
        if packed is not None and packed.address:
            notes.append("the model cannot be pickled, so each worker runs its file again")
        targets = None if case.targets is None else case.targets.cpu()
        recipe = replace(subject.recipe, options=replace(options, target=None))
        build = (lambda: subject) if packed is None else recipe.packed(packed)
        target = options.target
        if subject.outputs.is_per_row(target):
            target = _of_rows(target, sample, sample.positions)
        function = OnBaseline if len(self.subjects) > 1 else OwnModel
        known = targets, outputs.cpu()
        return Task(
            name,
            function(name, build, target, known, second is not None, tuple(dict.fromkeys(notes))),
            units="blocks of rows" if options.rows else "rows",
            seeds=1,
            shared_units=True,
            fingerprint={
                "model source": _source_hash(loaded),
                "model weights": _hash(*weights(problem.model)),
                "model outputs": _hash(outputs.float()),
                "data": _hash(repr((case.feature_names, sample.total)).encode(), problem.inputs),
                "rows": str(count),
                "all rows": rows_hash,
                **({"precision": "tf32"} if options.precision == "tf32" else {}),
                "shape": str(tuple(problem.inputs.shape[1:])),
                "drop": ",".join(sorted(options.dropped)),
                "features": "none" if problem.groups is None else _hash(problem.groups),
                "target": "none" if targets is None else _hash(targets),
                "baseline": f"{about}, {_hash(*references)}",
            },
        )


@dataclass(eq=False)
class OwnModel:
    """Your model, on a sample of your data."""

    name: str
    build: Callable[[], Subject]
    target: Any  # as the user gave it; if each row has its own, in the sample's order
    known: tuple[Tensor | None, Tensor]  # the targets and outputs of the rows that were checked
    has_second: bool
    notes: tuple[str, ...]

    def __call__(self, seed: int) -> Iterator[Case]:
        """The rows that were checked."""
        yield self._case(Round(start=0, stop=len(self.known[1])), *self._built())

    def case(self, span: Round) -> Case:
        """A round's rows. The model is set up once for all rounds."""
        return self._case(span, *self._kept)

    @cached_property
    def _kept(self) -> tuple[Subject, Subject | None]:
        subject, second = self._built()
        self.build = lambda: subject  # which frees the packed model, a second copy of its weights
        return subject, second

    def _built(self) -> tuple[Subject, Subject | None]:
        """The subject, and the same under its second removal."""
        subject = self.build()
        options = replace(subject.options, baseline=subject.second_baseline)
        return subject, subject.under(options) if self.has_second else None

    def _case(self, span: Round, subject: Subject, second: Subject | None) -> Case:
        sample, target = subject.recipe.sample, self.target
        rows, positions, places = _first(sample, span.stop, span.start)
        if subject.outputs.is_per_row(target):
            target = target[places.numpy()]
        case, _ = subject.aimed(rows, target, positions, self._known(sample, places))
        blocks = places % BLOCKS if subject.options.rows else places
        budget = span.shapley_budget or shapley_budgets(case.problem)[0]
        return replace(
            case,
            name=f"{self.name}, from row {span.start + 1}" if span.start else self.name,
            unit=self.name,
            blocks=blocks.to(case.problem.inputs.device),
            shapley=ShapleyPlan(BLOCKS, budget),
            notes=self.notes,
            second=second.case(rows, positions).problem if second else None,
        )

    def _known(self, sample: Sample, places: Tensor) -> tuple[Tensor | None, Tensor] | None:
        targets, outputs = self.known
        if places.max() >= len(outputs):
            return None
        at = _first(sample, len(outputs))[2].argsort()[places]
        return None if targets is None else targets[at], outputs[at]


class OnBaseline(OwnModel):
    """Your model, on a sample of your data, against one of several baselines."""

    def __call__(self, seed: int, *, baseline: str) -> Iterator[Case]:  # type: ignore[override]
        return super().__call__(seed)


def shapley_budgets(problem: Problem) -> list[int]:
    """For a row's Shapley values: well above any method's default, and a smaller second choice."""
    size = problem.reference.shape[1]
    least = 2**13 if size == 1 else 2**15
    return [max(budget, 16 * size * problem.features) for budget in (least, least // 4)]


def _second(subject: Subject, rows: Any) -> Subject | None:
    """The subject under its second removal, if it has one that the model takes."""
    if subject.second_baseline is None:
        return None
    try:
        second = subject.under(replace(subject.options, baseline=subject.second_baseline))
        second.case(rows)
    except UsageError:
        return None
    return second


def _first(sample: Sample, count: int, start: int = 0) -> tuple[Any, Tensor, Tensor]:
    """The sample's first rows in the data's order, and their indices in the data and the sample."""
    positions, order = sample.positions[start:count].sort()
    return take(sample.rows, start + order), positions, start + order


def _of_rows(targets: Any, sample: Sample, positions: Tensor) -> np.ndarray:
    each = np.asarray(targets.cpu() if isinstance(targets, Tensor) else targets)
    if len(each) != sample.total:
        raise UsageError(f"there are {len(each):,} targets for {sample.total:,} rows")
    return np.asarray(each[positions.numpy()])


def _baselines(options: Options) -> dict[str, Any]:
    """By label. Several are named in a list of texts, or in one with commas between."""
    given = options.baseline
    if isinstance(given, str) and not is_file(given):
        given = [part.strip() for part in given.split(",")]
    several = isinstance(given, list | tuple) and all(map(is_path, given))
    return {str(one): one for one in given} if several and given else {"": given}


def _width(sample: Sample) -> int:
    return int(np.prod(sample.rows.shape[1:]))


def _default_rows(width: int) -> int:
    """Fewer for wide rows, on which methods that remove features cost more."""
    return max(BLOCKS, min(MOST_ROWS, 200_000 // width // BLOCKS * BLOCKS))


def _require_size(sample: Sample, rows: int | None) -> None:
    if sample.total < 2:
        raise UsageError("the data has one row, and comparing methods takes at least 2")
    most = MAX_VALUES // _width(sample)
    if rows and min(rows, sample.total) > most:
        raise UsageError(f"at most {most:,} rows of this width can be explained; ask for fewer")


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


def _mean(outputs: Tensor) -> str:
    return f"{float(outputs.mean(dtype=torch.float64)):.4g}"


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
