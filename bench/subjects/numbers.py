"""What tables, arrays and images share: rows of one shape, and a reference of such rows."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.core import batching
from bench.core.case import Case, Shareable, Shown
from bench.core.models import Model
from bench.core.problem import Kind, Problem
from bench.core.removal import UNREAD, FromRows, Removal
from bench.errors import UsageError

from . import features, lineups, reference, related
from .files.opening import BINARY_FILES, open_file
from .files.sample import Sample, Size, WithPopulation, draw
from .files.source import Reading, Source, from_object
from .names import columns_in
from .options import Options, is_file, is_path
from .rows import Names, as_array, is_pandas, is_sparse, names_of, take
from .subject import Subject


class Numbers(Subject):
    """A subclass sets the attributes of `reference.Encoding`, and then calls `choose_features`."""

    compared_rows = 1000
    checked_rows = 200
    model: Model
    shape: tuple[int, ...]
    names: Names | None
    codes: tuple[str, ...] = ()
    places: tuple[int, ...] | None = None
    by_position: bool = False
    batch: int | None = None
    may_wait: bool = False  # whether choosing the reference's rows waits for `with_reference`
    _reference_notes: tuple[str, ...] = ()  # which another baseline does not share

    @classmethod
    def reading(cls, model: Any, options: Options) -> Reading:
        return Reading(
            options.dropped,
            options.id_column,
            options.text_columns,
            encoding=options.encoding,
            decimal=options.decimal,
        )

    @classmethod
    def open(cls, model: Any, data: Any, options: Options) -> AbstractContextManager[Source]:
        return opened(data, cls.reading(model, options), "the data")

    @classmethod
    def sampled(
        cls, model: Any, data: Any, options: Options, size: Size, stack: ExitStack
    ) -> tuple[Source, Sample]:
        if options.background is None and options.wants_population:
            size = WithPopulation(size)
        return cls.read(model, data, cls.reading(model, options), "the data", size, stack)

    @classmethod
    def read(
        cls, model: Any, data: Any, reading: Reading, what: str, size: Size, stack: ExitStack
    ) -> tuple[Source, Sample]:
        """As `sampled`, for the data, the background or the baseline."""
        source = stack.enter_context(opened(data, reading, what))
        return source, draw(source, size)

    @classmethod
    def whole(cls, model: Any, data: Any, options: Options) -> Any:
        return _in_memory(data, cls.reading(model, options))

    @classmethod
    def with_references(cls, model: Any, data: Any, options: Options) -> Options:
        baseline, background = options.baseline, options.background
        files = [str(given).lower() for given in (data, baseline, background) if is_file(given)]
        if all(name.endswith(BINARY_FILES) for name in files):
            options.refuse("data that is not a text file or a sheet", "encoding", "decimal")
        selects = options.dropped or options.id_column is not None
        optional = replace(cls.reading(model, options), optional=True)

        def sample_of(given: Any, what: str, size: Size, reading: Reading) -> Sample:
            with ExitStack() as stack:
                return cls.read(model, given, reading, what, size, stack)[1].in_order()

        if is_pandas(baseline, "Series"):
            baseline = reference.as_row(baseline)
        if is_pandas(baseline) and selects:
            baseline = optional.of_frame(baseline)
        elif is_file(baseline) and options.word not in reference.WORDS:
            found = sample_of(
                baseline, "the baseline", lambda _: 1, replace(optional, one_row=True)
            )
            if found.total > 1:
                raise UsageError(
                    f"the baseline must be one row, not {found.total:,}; give rows as --background"
                )
            baseline = found
        if is_path(background) or (selects and len(getattr(background, "shape", ())) == 2):
            size: Size = partial(reference.pool_size, options.word, least=reference.USED_WHOLE)
            size = WithPopulation(size) if options.wants_population else size
            background = sample_of(background, "the background", size, optional)
        return replace(options, baseline=baseline, background=background)

    @abstractmethod
    def encode(self, rows: Any, what: str = "the data", positions: Any = None) -> Tensor:
        """The user's rows as the model's inputs. `what` and `positions` name them in an error."""

    @abstractmethod
    def check(self, inputs: Tensor, positions: Any, what: str) -> None:
        """Refuse, by its row and column, a cell that the model rejects."""

    def check_baseline(self, baseline: Any, *, made_up: bool) -> None:
        """Refuse a number that is no category. made_up: the row is one number everywhere."""
        return None

    def choose_features(self, by: str | None = None) -> None:
        """by: what a feature is where the options do not say."""
        options = self.options
        if by and options.by is None and options.groups is None and not options.group:
            options = replace(options, by=by)
        self.features = features.choose(options, self.shape, self.names)
        if options.groups_related:
            self.features = self._with_related_sets()
        self.batch = options.batch or self.batch
        self.batch_fitted = self.batch is None
        if self.features.note:
            self.notes.insert(0, self.features.note)

    def _with_related_sets(self) -> features.Features:
        recipe, options, width = self.recipe, self.options, self.shape[0]
        if len(self.shape) > 1 or width > related.MOST_COLUMNS:
            raise UsageError(
                f"the group auto is for tables of up to {related.MOST_COLUMNS:,} columns, "
                f"and a row has shape {self.shape}"
            )
        if recipe.use == "explainer" and options.background is None:
            raise UsageError("the group auto finds related columns in the background; give one")
        rows = reference.some_rows(self, recipe.sample, options, related.rows_wanted(width))
        if len(rows) < related.LEAST_ROWS:
            raise UsageError(
                f"the group auto takes at least {related.LEAST_ROWS} rows to find related columns, "
                f"not {len(rows)}; give a larger background, or name the groups"
            )
        sets = features.related_sets(self.features, rows, self.names, self.codes)
        return features.with_sets(options, sets, width, self.names)

    def _notes_on(self, removal: FromRows, options: Options) -> Iterator[str]:
        if options.sample_size:
            yield reference.rows_note(removal)
        # One call of `bench.explain` has no notes to show.
        if removal.population is None or options.groups_related or self.recipe.use == "call":
            return
        rows = removal.population.rows
        can_tell = len(rows) >= related.LEAST_ROWS and rows.shape[1] <= related.MOST_COLUMNS
        if can_tell and (
            sets := features.related_sets(self.features, rows, self.names, self.codes)
        ):
            yield Shareable(features.related_note(sets, rows.shape[1], self.names))

    @property
    def kind(self) -> Kind:
        if len(self.shape) == 1:
            return "table"
        return "image" if features.is_large_image(self.shape) else "array"

    def removal_of(self, options: Options) -> Removal:
        recipe = self.recipe
        self._bases: Tensor | None = None  # by target, and NaN until it is known
        if options.baseline is None and options.background is None and not recipe.needs_reference:
            # A problem must have a baseline, even where its method will not read it.
            stand_in = self.encode(take(recipe.sample.rows, slice(1))).clone()
            return FromRows(UNREAD, stand_in)
        default, groups = self.default_baseline(options), self.features.groups
        data, options = self.reference_sources(options)
        removal, chosen = reference.removal_of(
            self, data, options, default, groups, recipe.reference_rows, may_wait=self.may_wait
        )
        self.recipe = replace(recipe, reference_rows=chosen)
        others = [note for note in self.notes if note not in self._reference_notes]
        notes = self._notes_on(removal, options) if isinstance(removal, FromRows) else ()
        self._reference_notes = tuple(notes)
        self.notes = [*others, *self._reference_notes]
        return removal

    def with_reference(self, case: Case) -> Case:
        if isinstance(self.removal, reference.Unchosen):
            self.removal, chosen = self.removal.choose(self)
            self.recipe, self._bases = replace(self.recipe, reference_rows=chosen), None
        return replace(case, problem=self.removal.applied(case.problem)) if self.may_wait else case

    def reference_sources(self, options: Options) -> tuple[Sample, Options]:
        """The sample and the options, with their rows in a form that can be averaged."""
        return self.recipe.sample, options

    def default_baseline(self, options: Options) -> str:
        rows, flat = self.recipe.sample.rows, len(self.shape) == 1
        if is_sparse(rows):
            return "zero"
        if self.recipe.use == "command":
            return "sample" if flat else "mean"
        if not flat or options.baseline is not None:
            return "zero"
        if self.recipe.use == "explainer" and options.background is None:
            raise reference.not_fixed("on a table it needs a background, such as the training rows")
        return "sample" if self.is_real_table else "zero"

    @property
    def is_real_table(self) -> bool:
        """Whether zeros would be no sensible reference for its flat rows."""
        return is_pandas(self.recipe.sample.rows)

    def prepared(self, rows: Any) -> Any:
        """They need not hold the columns to drop."""
        if is_pandas(rows, "Series") or isinstance(rows, dict):
            rows = reference.as_row(rows)
        reading = self._later_reading
        if reading.drop and not names_of(rows):
            is_narrowed = np.shape(rows)[1:] == (int(np.prod(self.shape)),)
            reading = replace(reading, drop=() if is_narrowed else reading.drop)
        return _in_memory(rows, reading)

    @cached_property
    def _later_reading(self) -> Reading:
        return replace(self.reading(self.recipe.loaded.model, self.options), optional=True)

    def answer(self, rows: Any, positions: Tensor) -> Tensor:
        return self.outputs_on(self.model, self.encode(rows, "the data", positions), positions)

    def case(self, rows: Any, positions: Tensor | None = None) -> Case:
        problem = Problem(
            self.model,
            self.encode(rows, "the data", positions),
            groups=self.features.groups,
            codes=self.codes,
            batch=self.batch,
            batch_fitted=self.batch_fitted,
            kind=self.kind,
        )
        problem = self.removal.applied(problem)
        if self.batch is None:
            self.batch = batching.fitted(problem).batch_rows
            problem = replace(problem, batch=self.batch)
        return Case(
            "rows",
            problem,
            feature_names=self.features.names,
            players_only=is_sparse(self.recipe.sample.rows),
            show=partial(self.shown, rows, problem),
        )

    @property
    def lineup(self) -> lineups.Lineup:
        return lineups.IMAGES if self.kind == "image" else lineups.NUMBERS

    def content(self, rows: Any) -> Tensor:
        return self.encode(rows)

    @property
    def second_baseline(self) -> str | None:
        if self.kind != "image":
            return None
        return "zero" if self.options.word == "blur" else "blur"

    def base_values(self, case: Case) -> Tensor:
        """Where all rows share their reference, its output is kept for each target."""
        problem = case.problem
        if not isinstance(self.removal, FromRows) or len(problem.reference) > 1:
            return super().base_values(case)
        if self._bases is None:
            self._bases = problem.inputs.new_full((self.outputs.count,), torch.nan)
        first = torch.zeros(len(problem.inputs), dtype=torch.long, device=self._bases.device)
        targets = first if case.targets is None else case.targets
        if self._bases[targets].isnan().any():
            self._bases[targets] = super().base_values(case)
        return self._bases[targets]

    def name_rejected_cell(self, inputs: Tensor, positions: Tensor) -> None:
        self.check(inputs, positions.tolist(), "the data")

    def cells(self, rows: Any) -> Any:
        if len(self.shape) > 1:
            return None
        if is_pandas(rows):
            table = self._used_columns(rows)
        else:
            table = as_array(rows).reshape(rows.shape[0], -1)
            if self.places and table.shape[1] > self.shape[0]:
                table = table[:, list(self.places)]
        groups = self.features.groups
        return table if groups is None else features.cells_of_groups(table, groups, self.names)

    def _used_columns(self, frame: Any) -> Any:
        if self.names and (own := names_of(frame)):
            return frame.iloc[:, columns_in(self.names, own, "the data")]
        if self.places and frame.shape[1] > self.shape[0]:
            return frame.iloc[:, list(self.places)]
        return frame

    def shown(self, rows: Any, problem: Problem, row: int) -> Shown:
        names = self.features.names or tuple(map(str, range(problem.features)))
        if len(self.shape) == 2:
            return Shown(names, numbers=problem.inputs[row].to("cpu", torch.float64, copy=True))
        if len(self.shape) > 1:
            return Shown(names, pixels=self.pixels(problem.inputs[row]))
        return Shown.of_cells(names, as_array(self.cells(take(rows, [row])))[0])

    def pixels(self, inputs: Tensor) -> Tensor | None:
        """(height, width, 3) bytes, where one row's inputs are an image."""
        return features.pixels_of(inputs)


def opened(data: Any, reading: Reading, what: str) -> AbstractContextManager[Source]:
    if is_path(data):
        return open_file(Path(data), reading)
    return nullcontext(from_object(data, reading, what))


def _in_memory(data: Any, reading: Reading) -> Any:
    """A DataFrame, array, tensor or CSR matrix of all the rows, copied only if need be."""
    if isinstance(data, tuple) and any(np.ndim(part) > 1 for part in data):
        raise UsageError("give several inputs as tensors or arrays, not as lists or tables")
    usable = is_pandas(data) or isinstance(data, Tensor) or type(data) is np.ndarray
    if usable and data.ndim >= 2 and 0 not in data.shape:
        if not (reading.drop or reading.as_text or reading.id is not None):
            return data
        if is_pandas(data):
            return reading.of_frame(data)
    with opened(data, reading, "the inputs") as source:
        return source.whole()
