"""An estimator, or a function of tables, which gets its columns in their own types."""

import warnings
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.core.case import Case
from bench.subjects.files.opening import BINARY_FILES
from bench.subjects.files.sample import Sample, Size
from bench.subjects.files.source import INDEX_COLUMN, Reading, Source
from bench.subjects.models import boosters, networks
from bench.subjects.models.estimators import boosted_margin, estimator_of, is_estimator
from bench.subjects.models.fitted import inputs_of, refuse_if_final
from bench.subjects.models.wrappers import Function, as_outputs
from bench.subjects.numbers import Numbers
from bench.subjects.options import Options, is_path
from bench.subjects.rows import EXACT, as_tensor, is_pandas, is_sparse, listing, probe_size, take
from bench.subjects.subject import Recipe, Subject
from bench.subjects.targets import Outputs
from bench.subjects.tensors.arrays import Array

BATCH_VALUES = 2**21  # each call of an estimator costs milliseconds, so its batches are large
BATCH_ROWS = 2**15
_COMPARED_ROWS = 31


class Table(Numbers):
    judged_rows = 1000

    @classmethod
    def recognises(cls, model: Any, data: Any, options: Options) -> bool:
        """An estimator that was fitted on columns takes nothing else."""
        return hasattr(estimator_of(model), "n_features_in_") and options.processor is None

    @classmethod
    def reading(cls, model: Any, options: Options) -> Reading:
        return replace(super().reading(model, options), keeps_index=_uses_index(model))

    @classmethod
    def read(
        cls, model: Any, data: Any, reading: Reading, what: str, size: Size, stack: ExitStack
    ) -> tuple[Source, Sample]:
        """A file without types is read again, if the model takes some of its columns as text."""
        plain = partial(super().read, model, data, what=what, size=size)
        source, sample = plain(reading, stack=stack)
        if not is_path(data) or str(data).lower().endswith(BINARY_FILES):
            return source, sample
        from .doubts import text_columns

        @cache
        def with_text(names: frozenset[str]) -> tuple[Source, Sample]:
            with ExitStack() as opened:  # of its own, or an error would name the file twice
                found = plain(
                    replace(reading, as_text=[*reading.as_text, *sorted(names)]), stack=opened
                )
                stack.callback(opened.pop_all().close)
            return found

        names = text_columns(
            model, sample.rows, source.doubts, lambda names: with_text(frozenset(names))[1].rows
        )
        return with_text(frozenset(names)) if names else (source, sample)

    @classmethod
    def kind_for(cls, recipe: Recipe) -> type[Subject]:
        model, rows = recipe.loaded.model, recipe.sample.rows
        if rows.ndim != 2 or recipe.options.shape is not None:
            return Array
        if is_estimator(model) or is_sparse(rows) or _takes_polars(model, rows, recipe.polars):
            return cls
        return cls if is_pandas(rows) and _needs_frames(model, rows) else Array

    def __init__(self, recipe: Recipe) -> None:
        from .adapting import adapt  # it needs pandas, which plain tensors do without

        super().__init__(recipe)
        model, sample, options = recipe.loaded.model, recipe.sample, recipe.options
        options.refuse("tables and arrays", "tokenizer", "processor")
        options.refuse("an estimator or a function of tables", "precision")
        options.refuse_gpu("an estimator or a function of tables")
        self.model = self.table = table = adapt(
            model,
            _typed_as_background(recipe),
            options.output,
            sample.positions,
            from_file=recipe.from_file,
            schema=recipe.polars,
        )
        if options.output is None and options.defaults is None:
            trial = table.encode(take(sample.rows, slice(_COMPARED_ROWS)))
            table.predictor = boosted_margin(
                model, table.predictor, lambda one: replace(table, predictor=one)(trial)
            )
        count, width = table(table.accepted).shape[1], table.accepted.shape[1]
        self.outputs = Outputs((count,), table.about, table.classes, table.predictor.default)
        self.shape, self.names, self.codes = (width,), table.names, tuple(table.codes)
        self.places = tuple(table.positions) if width < sample.rows.shape[1] else None
        self.by_position, self.may_wait = table.by_position, recipe.use == "explainer"
        self.batch = max(32, min(BATCH_ROWS, BATCH_VALUES // width))
        self.judged_rows = min(self.judged_rows, self.batch)
        self.notes = list(table.notes)
        if recipe.use == "explainer" and (names := list(table.unseen())):
            self.notes.append(
                f"the background has values that the model was not fitted on, in {listing(names)}"
            )
        self.choose_features()

    def case(self, rows: Any, positions: Tensor | None = None) -> Case:
        case = super().case(rows, positions)
        if self.recipe.use == "command":  # every piece of the file is to give the same note
            notes = self.table.unseen_notes(most=1)
        else:
            notes = self.table.unseen_notes(case.problem.inputs)
        return replace(case, notes=(*case.notes, *notes)) if notes else case

    def encode(self, rows: Any, what: str = "the data", positions: Any = None) -> Tensor:
        return self.table.encode(rows, what, positions)

    def check(self, inputs: Tensor, positions: Any, what: str) -> None:
        self.table.check(inputs, positions, what)

    def check_baseline(self, baseline: Any, *, made_up: bool) -> None:
        self.table.require_categories(baseline, made_up=made_up)

    def own_answer(self, rows: Any) -> Tensor:
        return self.table.own_answer(rows)

    @property
    def is_real_table(self) -> bool:
        return super().is_real_table or is_estimator(self.recipe.loaded.model)

    @property
    def threaded(self) -> bool:
        return bool(boosters.library_of(self.recipe.loaded.model))

    def in_form_of(self, rows: Any, values: Tensor) -> Tensor:
        """With zeros for the columns that the model does not use, to stay in line with the rows."""
        if self.places is None:
            return values
        columns = list(getattr(rows, "columns", range(np.shape(rows)[1])))
        unused = [name for at, name in enumerate(columns) if at not in self.places]
        warnings.warn(f"the model does not use the columns {listing(unused, 20)}", stacklevel=3)
        if self.features.groups is not None:
            return values
        spread = values.new_zeros(len(values), len(columns))
        return spread.index_copy_(1, torch.tensor(self.places), values)


def _uses_index(model: Any) -> bool:
    """Whether the model was fitted on the index column that pandas writes."""
    if (estimator := estimator_of(model)) is None:
        return False
    inputs = inputs_of(estimator)
    used = (name for place, name in enumerate(inputs.names or ()) if place not in inputs.unused)
    return any(name.replace("_", " ") == INDEX_COLUMN for name in used)


def _typed_as_background(recipe: Recipe) -> Any:
    """The sample's rows. A few postcodes read as numbers, where the background shows them text."""
    from .cells import as_text

    rows = recipe.sample.rows
    background: Any = getattr(recipe.options.background, "rows", None)
    if not (recipe.from_file and is_pandas(rows) and is_pandas(background)):
        return rows
    shared = (name for name in rows if name in background and rows[name].dtype.kind in "iuf")
    if texts := [name for name in shared if background[name].map(type).eq(str).any()]:
        rows = rows.copy()
        rows[texts] = rows[texts].map(as_text, na_action="ignore")
    return rows


def _takes_polars(function: Any, frame: Any, schema: Any) -> bool:
    if schema is not None:
        from .converter import in_form

        with suppress(Exception):
            function(in_form(take(frame, slice(probe_size(frame.shape[1]))), "polars", schema))
            return True
    return False


def _needs_frames(function: Any, frame: Any) -> bool:
    """A function gets DataFrames unless tensors or arrays serve it just as well."""
    if any(dtype.kind not in "biuf" for dtype in frame.dtypes):
        return True
    if any(cells.dtype.kind in "iu" and (cells.abs() > EXACT).any() for _, cells in frame.items()):
        return True
    # Two rows may agree by chance, and many may hold one that the function rejects.
    sizes = (probe_size(frame.shape[1]), _COMPARED_ROWS)
    spreads = (np.linspace(0, len(frame) - 1, size).astype(int) for size in sizes)
    with torch.no_grad():
        return any(_differs_on_arrays(function, take(frame, spread)) for spread in spreads)


def _differs_on_arrays(function: Any, frame: Any) -> bool:
    numbers = as_tensor(frame, "the data")
    try:
        expected = as_outputs(function(frame.reset_index(drop=True).copy()), numbers)
    except Exception as error:
        refuse_if_final(error, named=True)
        expected = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = Function(function, "array")(numbers)
        except Exception:
            found = None
    if any("feature names" in str(warning.message) for warning in caught):
        return True  # it calls an estimator that can check its columns' order only by name
    if expected is None:
        return False
    return found is None or not networks.same(found, expected)
