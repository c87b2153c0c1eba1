"""A user's model, set up once to explain any rows of one kind, and the recipe for it.

Each kind of data is a subclass of `Subject`. `setup.py` chooses one, and nothing else asks which.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor

from bench.core import coalitions, devices
from bench.core.case import Case
from bench.core.models import call
from bench.core.problem import Problem
from bench.core.removal import Removal
from bench.errors import UsageError, describe

from . import checks, lineups
from .files.sample import Sample, Size, draw
from .files.source import Source
from .models import loading
from .options import Options
from .rows import LINE, Unfit, labels_of
from .targets import Outputs

if TYPE_CHECKING:
    from .text.functions import Asked

REMEMBERED_ROWS = 8


@dataclass(frozen=True)
class Recipe:
    """All that a subject is built from. It gives the same subject in any process.

    options: with any baseline or background that was a file read into a `Sample`.
    use: who asks, which sets the defaults. A "command" (`run` or `explain`) takes its reference
        from the data, and so does one "call" of `bench.explain` on a table. An "explainer" never
        takes it from the rows that it explains.
    needs_reference: the method reads one.
    from_file: the sample was read from a file, which has no types of its own.
    polars: the schema of the user's table, if that was a Polars frame.
    reference_rows: cached row numbers of the reference, once it has been chosen.
    first_outputs: (rows, outputs), what the model gave for the sample's first rows at set-up.
    """

    kind: type["Subject"]
    loaded: loading.Loaded
    sample: Sample
    options: Options
    use: Literal["command", "call", "explainer"]
    needs_reference: bool = True
    from_file: bool = False
    polars: Any = None
    reference_rows: tuple[int, ...] | None = None
    first_outputs: Tensor | None = None

    def build(self) -> "Subject":
        """The subject, once it is seen to give the model's own answers."""
        devices.require(self.options.device)
        on_gpu = self.options.device == "cuda" or torch.cuda.is_initialized()
        with torch.inference_mode(False), devices.arithmetic(on_gpu=on_gpu), torch.no_grad():
            subject = self._adapted()
            subject.removal = subject.removal_of(self.options)
            if self.first_outputs is None:
                subject.require_own_answer()
            elif subject.has_changed():
                raise UsageError(
                    "the model answers differently in the worker or process that it was sent to; "
                    "it may depend on a file, a library version or some state that did not travel "
                    "with it"
                )
        subject.notes += self.loaded.notes(self.options)
        return subject

    def _adapted(self) -> "Subject":
        try:
            return self.kind(self)
        except Unfit as error:
            if self.use != "command":
                raise
            advice = "--drop leaves out columns, and --shape makes images"
            raise UsageError(f"{error}; {advice}") from error

    def packed(self, model: loading.Packed) -> Callable[[], "Subject"]:
        """What builds the subject in another process. `model` is from `loaded.packed()`."""
        # A model that is loaded again brings its own tokenizer or processor.
        brought: dict[str, Any] = dict.fromkeys(self.loaded.options if model.address else ())
        options = replace(self.options, **brought)
        return partial(_rebuilt, replace(self, loaded=self.loaded.empty(), options=options), model)


def _rebuilt(recipe: Recipe, model: loading.Packed) -> "Subject":
    loaded = model.opened()
    return replace(recipe, loaded=loaded, options=loaded.completed(recipe.options)).build()


class Subject(ABC):
    """A subclass adapts the model in `__init__`. `Recipe.build` then adds the removal.

    recipe: builds this subject again.
    outputs: what the model returns.
    notes: what was left out or assumed, for reports.
    judged_rows: how many of the sample's rows are compared with the model's own answer.
    most_in_call: how many rows of a file to explain at once, where later rows may be larger.
    asked: for a function whose calls may be paid for, the answers that it has given.
    compared_rows: the most rows that a run takes, unless it is told how many.
    checked_rows: how many of those it passes through the model before it starts.
    travels: a run may send the model to worker processes.
    """

    judged_rows = 2
    most_in_call: ClassVar[int | None] = None
    compared_rows = 200
    checked_rows = 8
    travels = True
    asked: "Asked | None" = None
    outputs: Outputs
    removal: Removal

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.notes: list[str] = []

    # Before there is a subject: reading the data.

    @classmethod
    @abstractmethod
    def recognises(cls, model: Any, data: Any, options: Options) -> bool:
        """Whether the model and the data are of this kind. It is quick, and imports little."""

    @classmethod
    @abstractmethod
    def open(cls, model: Any, data: Any, options: Options) -> AbstractContextManager[Source]:
        """The user's data, as chunks of the rows that `case` takes."""

    @classmethod
    def sampled(
        cls, model: Any, data: Any, options: Options, size: Size, stack: ExitStack
    ) -> tuple[Source, Sample]:
        """The data, which stays open until `stack` closes, and a sample of it."""
        source = stack.enter_context(cls.open(model, data, options))
        return source, draw(source, size)

    @classmethod
    def whole(cls, model: Any, data: Any, options: Options) -> Any:
        """All the rows that a user gives in Python, in the form that `case` takes."""
        with cls.open(model, data, options) as source:
            return source.whole()

    @classmethod
    def with_references(cls, model: Any, data: Any, options: Options) -> Options:
        """The same options, with any file that they name for the reference read."""
        return options

    @classmethod
    def kind_for(cls, recipe: Recipe) -> type["Subject"]:
        """This kind, unless the model's answers on real rows show that another suits it."""
        return cls

    # What a kind provides.

    @abstractmethod
    def removal_of(self, options: Options) -> Removal:
        """What a removed feature becomes under these options' baseline and background."""

    @abstractmethod
    def case(self, rows: Any, positions: Tensor | None = None) -> Case:
        """The user's `rows` as a case without targets, whose model returns (rows, outputs).

        The model is the subject's own, never copied here. `positions` are the rows' places in the
        user's data, for messages. The case's notes are about these rows.
        """

    @abstractmethod
    def own_answer(self, rows: Any) -> Tensor:
        """(rows, outputs): the untouched model, called as its library calls it, on our scale."""

    def answer(self, rows: Any, positions: Tensor) -> Tensor:
        """(rows, outputs): the model as it is explained."""
        return torch.cat(list(self._answers(self.case(rows, positions), positions)))

    def prepared(self, rows: Any) -> Any:
        """Like `whole`, for the rows of a later call."""
        return self.whole(self.recipe.loaded.model, rows, self.options)

    def cells(self, rows: Any) -> Any:
        """For a table, an array or a DataFrame (rows, features) of the user's own values."""
        return None

    @property
    def lineup(self) -> lineups.Lineup:
        """What a run compares by default."""
        return lineups.NUMBERS

    def content(self, rows: Any) -> bytes | Tensor:
        """What tells these rows from any others. It takes no pass of the model."""
        return repr(np.asarray(rows, dtype=object).tolist()).encode()

    @property
    def second_baseline(self) -> str | None:
        """A baseline that no method sees, under which a run checks its pick."""
        return None

    def with_reference(self, case: Case) -> Case:
        """For a method that reads `Problem.reference`, which a kind may leave until then."""
        return case

    def base_values(self, case: Case) -> Tensor:
        """(rows,): the output on the reference. A kind may keep it for later calls."""
        return coalitions.base_values(case.scored_problem)

    def errors(self, case: Case) -> Tensor | None:
        """(rows, features), for a method that has just run on the case and gave no errors."""
        return None

    def targets(self, case: Case) -> np.ndarray | None:
        """(rows,): what each row is explained for, as the user would name it."""
        return self.outputs.labels(case.targets, len(case.problem.inputs))

    def parts(self, case: Case, row: int) -> tuple[list[str], Problem | None]:
        """The sentences of a row's answer and, if it has several, a problem with a row for each."""
        return [], None

    def in_form_of(self, rows: Any, values: Tensor) -> Any:
        """Attributions (rows, *feature_shape) as `bench.explain` returns them for these rows."""
        return values

    def name_rejected_cell(self, inputs: Tensor, positions: Tensor) -> None:
        """The model fails on these inputs. Raise an error that names the cell, if possible."""
        return None

    @property
    def threaded(self) -> bool:
        """Whether the model uses several cores by itself."""
        return isinstance(self.recipe.loaded.model, torch.nn.Module)

    # What all kinds share.

    @property
    def options(self) -> Options:
        return self.recipe.options

    def under(self, options: Options) -> Self:
        """The same model with another removal. `options` differ only in their reference."""
        other = copy.copy(self)
        other.recipe = replace(self.recipe, options=options, reference_rows=None)
        other.notes = list(self.notes)
        with torch.inference_mode(False), torch.no_grad():
            other.removal = other.removal_of(options)
        return other

    def require_own_answer(self) -> None:
        """Refuse a model that, as we call it, does not give what it gives its user."""
        rows, positions = self.recipe.sample.first(self.judged_rows)
        found = self.answer(rows, positions).cpu()
        checks.require_own_answer(
            found,
            lambda: self.own_answer(rows),
            positions,
            self.recipe.loaded.model,
            self.options.precision,
        )
        self.outputs = self.outputs.seen(found)
        self.recipe = replace(self.recipe, first_outputs=found[:REMEMBERED_ROWS].clone())

    def has_changed(self) -> bool:
        """Whether the model no longer gives what it gave at set-up."""
        if self.asked is not None and self.asked.has_changed():
            return True
        before = self.recipe.first_outputs
        assert before is not None
        with torch.no_grad():
            now = self.answer(*self.recipe.sample.first(len(before))).cpu()
        model, precision = self.recipe.loaded.model, self.options.precision
        return checks.first_mismatch(now, before, model, precision) is not None

    def aimed(
        self,
        rows: Any,
        target: Any,
        positions: Tensor | None = None,
        known: tuple[Tensor | None, Tensor] | None = None,
    ) -> tuple[Case, Tensor]:
        """The case with each row's target, and the model's output (rows,) for it.

        known: the targets and the outputs that an earlier call gave for the same rows.
        """
        case = self.case(rows, positions)
        count, device = len(case.problem.inputs), case.problem.inputs.device
        positions = torch.arange(count) if positions is None else positions
        targets, outputs = known or self._targeted(case, target, positions)
        case = replace(
            case,
            targets=None if targets is None or self.outputs.count == 1 else targets.to(device),
            target_names=self.outputs.names,
            row_numbers=positions.to(device),
        )
        for label, values in labels_of(rows).items():
            if label == LINE:
                case = replace(case, row_lines=values)
            else:
                case = replace(case, row_names=values, id_name=label.name)
        return case, outputs.to(device)

    def _targeted(self, case: Case, target: Any, positions: Tensor) -> tuple[Tensor, Tensor]:
        named = self.outputs.columns(target, len(positions))
        columns, values, start = [], [], 0
        for outputs in self._answers(case, positions):
            if named is None:
                value, column = outputs.max(1)
            else:
                column = named[start : start + len(outputs)].to(outputs.device)
                value = outputs.gather(1, column[:, None])[:, 0]
            columns.append(column)
            values.append(value)
            start += len(outputs)
        found = torch.cat(values)
        if not found.isfinite().all():
            row = int(found.isfinite().logical_not().nonzero()[0])
            self.name_rejected_cell(case.problem.inputs[row : row + 1], positions[row : row + 1])
            raise UsageError(
                f"the model returns NaN or infinity for row {int(positions[row])} (counting from 0)"
            )
        return torch.cat(columns), found

    def _answers(self, case: Case, positions: Tensor) -> Iterator[Tensor]:
        """(some rows, outputs), a batch at a time."""
        problem = case.problem
        for part, where in zip(problem.chunks(), positions.split(problem.batch_rows), strict=True):
            yield self.outputs_on(part.model, part.inputs, where)

    def outputs_on(self, model: Any, inputs: Tensor, positions: Tensor) -> Tensor:
        """(rows, outputs) for one batch, or an error that names the cause."""
        try:
            with torch.no_grad():
                outputs: Tensor = call(model, inputs.clone())
        except UsageError:
            raise
        except Exception as error:
            self.name_rejected_cell(inputs, positions)
            raise UsageError(f"the model fails on the data: {describe(error)}") from error
        return outputs.reshape(len(inputs), -1)
