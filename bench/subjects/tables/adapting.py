"""Finding how a user's estimator, or function of tables, takes a sample of their rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bench.errors import UsageError, describe
from bench.subjects.models import boosters
from bench.subjects.models.estimators import Predictor, estimator_of, own_margin, predictor_of
from bench.subjects.models.fitted import (
    Inputs,
    inputs_of,
    refuse_if_final,
    takes_floats,
    unwrapped,
)
from bench.subjects.models.wrappers import as_outputs

from ..rows import BY_POSITION, Unfit, is_sparse, listing, probe_size, take
from .cells import BLANKS, as_truth, distinct
from .columns import (
    Coded,
    Column,
    Quantity,
    catboost_text,
    column_for,
    hashed,
    is_spelt,
    with_lost_type,
)
from .converter import (
    Converter,
    Form,
    Layout,
    are_names,
    as_frame,
    as_rows,
    described,
    header_of,
    in_form,
    inferred,
    layout_of,
)
from .model import PASS_CELLS, TableModel
from .usage import ColumnUsage, usages_of

# How many rows are used to find out how the model takes them.
TRIAL_ROWS = 64
# Rows for each value of a column. With fewer it may hold names or ids, all of them new.
_REPEATS = 5
_NO_CATEGORY = "no category is spelt like this"


def adapt(
    model: Any,
    rows: Any,
    output: str | None = None,
    positions: Sequence[int] | Tensor | None = None,
    *,
    from_file: bool = False,
    schema: Mapping[str, Any] | None = None,
) -> TableModel:
    """`model` as a function of float64 rows, once it is known to take all of `rows`.

    Rows that the model takes as they are reach it so. Otherwise, and from a file, a cell is
    retyped where the model's own types or categories show what it must be.

    rows: a sample of the user's data, as a DataFrame, an array, a tensor or a sparse matrix.
    output: "probability" or "margin"; see `predictor_of`.
    positions: the rows' numbers in the user's data, for errors.
    schema: of the user's table, if that was a Polars frame.
    """
    sample = Sample.of(model, rows, output, positions, from_file=from_file, schema=schema)
    own = None if from_file else sample.answer_as_given()
    table = typed_model(sample, verbatim=own is not None)
    spell_for_catboost(table, sample)
    _check_all(table, sample)
    trial = sample.trial(table.converter)
    if own is not None:
        _require_own_answer(table, sample, own, trial)
    if is_sparse(sample.rows):
        _require_no_stored_zeros(table, sample.rows)
    table.predictor = own_margin(table.predictor, lambda one: replace(table, predictor=one)(trial))
    # Code of which nothing is known gets the data's names in a DataFrame, and may go by them.
    told = sample.inputs.width is not None or hasattr(estimator_of(model), "n_features_in_")
    by_order = told or table.converter.form not in ("frame", "polars")
    named = are_names(header_of(sample.rows))
    table.by_position = by_order and named and not sample.layout.by_name
    table.notes = tuple(_notes(table, sample))
    return table


@dataclass(frozen=True)
class Sample:
    """A model, and some of the user's rows with the cells of each column that it uses.

    A sparse matrix, which may be very wide, has no cells.

    schema: as for `adapt`.
    """

    model: Any
    predictor: Predictor
    inputs: Inputs
    rows: Any
    positions: Sequence[int]
    layout: Layout
    cells: list[pd.Series]
    from_file: bool
    schema: Mapping[str, Any] | None

    @classmethod
    def of(
        cls,
        model: Any,
        rows: Any,
        output: str | None = None,
        positions: Sequence[int] | Tensor | None = None,
        *,
        from_file: bool = True,
        schema: Mapping[str, Any] | None = None,
    ) -> "Sample":
        rows, estimator = as_rows(rows, "the data"), estimator_of(model)
        inputs = Inputs() if estimator is None else inputs_of(estimator)
        predictor = predictor_of(model, output)
        layout = layout_of(inputs, header_of(rows), rows.shape[1])
        numbers = range(rows.shape[0]) if positions is None else np.asarray(positions).tolist()
        cells = []
        if not is_sparse(rows):
            frame = as_frame(rows)
            cells = [inferred(frame.iloc[:, at]) for at in layout.positions]
        return cls(model, predictor, inputs, rows, numbers, layout, cells, from_file, schema)

    @cached_property
    def estimator(self) -> Any:
        return unwrapped(estimator_of(self.model))

    @cached_property
    def labels(self) -> dict[Any, int]:
        """Each column, by the model's label for it, in the model's order."""
        return dict(zip(self.layout.fitted, self.layout.order, strict=True))

    @cached_property
    def usages(self) -> list[ColumnUsage]:
        return usages_of(self.estimator, self.cells, self.labels)

    @cached_property
    def forms(self) -> list[Form]:
        """The forms in which the model may want its rows, the likeliest first."""
        rows, estimator = self.rows, self.estimator
        if is_sparse(rows):
            return ["csr_array" if type(rows).__name__ == "csr_array" else "csr_matrix"]
        is_frame, library = isinstance(rows, pd.DataFrame), boosters.library_of(estimator)
        unknown_code = any(usage.unknown_code for usage in self.usages)
        first: list[Form] = ["polars"] if self.schema is not None and unknown_code else []
        if estimator is None:
            return [*first, "frame", "array"] if is_frame else ["array"]
        if library in ("xgboost", "lightgbm") and takes_floats(estimator):
            return ["codes", "frame"]  # both take a DataFrame apart slowly, to reach this array
        if library == "catboost" and all(usage.numbers for usage in self.usages):
            return ["array"]
        if self.inputs.names is not None:
            return [*first, "frame"]
        # scikit-learn keeps no names from a DataFrame whose labels are numbers, and code that tells
        # nothing of its columns may go by their names.
        labelled = is_frame and (self.inputs.width is None or not are_names(header_of(rows)))
        mixed = any(cells.dtype.kind not in "biuf" for cells in self.cells)
        if mixed or (labelled and not takes_floats(estimator)):
            return [*first, "frame", "array"]
        return [*first, "array", "frame"]

    def own_form(self, form: Form) -> Form:
        """What a user would pass, where we pass `form`."""
        if form not in ("array", "codes"):
            return form
        return "array" if self.inputs.names is None else "frame"

    def answer_as_given(self) -> Tensor | None:
        """The model's answer on the trial rows as they are, or None if it rejects them."""
        if is_sparse(self.rows):
            return None
        frame = self.layout.in_model_order(take(self.rows, slice(TRIAL_ROWS)), "the data")
        for form in dict.fromkeys(map(self.own_form, self.forms)):
            with suppress(Exception):
                return self.answer(in_form(frame.copy(), form, self.schema or {}))
        return None

    def answer(self, given: Any) -> Tensor:
        like = torch.empty(len(given), dtype=torch.float64)
        return self.predictor.finished(as_outputs(self.predictor(given), like))

    def trial(self, converter: Converter) -> Tensor:
        """The first rows, encoded."""
        return next(self.parts(converter, TRIAL_ROWS))[0]

    def parts(self, converter: Converter, most: int) -> Iterator[tuple[Tensor, Sequence[int]]]:
        """The rows encoded, a pass at a time, with their positions."""
        step = max(TRIAL_ROWS, min(most, PASS_CELLS // self.layout.width))
        for start in range(0, len(self.positions), step):
            part = slice(start, start + step)
            positions = self.positions[part]
            yield converter.encode(take(self.rows, part), "the data", positions), positions


def typed_model(sample: Sample, *, verbatim: bool) -> TableModel:
    """The model with its rows in a form and in types that it is seen to take."""
    errors: list[Exception] = []
    pairs = list(zip(sample.cells, sample.usages, strict=True))
    casts = takes_floats(sample.estimator)
    usual = [column_for(*pair, verbatim=verbatim, casts=casts) for pair in pairs]
    if is_sparse(sample.rows):
        usual = [Quantity()] * sample.layout.width
    lost: dict[int, Column] = {}

    @cache
    def attempt(retyped: tuple[int, ...]) -> TableModel | None:
        columns = [lost[at] if at in retyped else column for at, column in enumerate(usual)]
        return _first_that_works(sample, columns, verbatim, errors)

    table = attempt(())
    if table is None and not verbatim:
        for at, pair in enumerate(pairs):
            if column := with_lost_type(*pair):
                lost[at] = column
        table = attempt(fewest(tuple(lost), attempt))
    if table is None:
        raise _failure(sample, errors)
    _code_booleans(table)
    return table


def fewest(changes: tuple[Any, ...], works: Callable[[tuple[Any, ...]], Any]) -> tuple[Any, ...]:
    """The changes without which `works` gives None. It starts from none, all, or a single one."""
    starts = ((), changes, *((change,) for change in changes))
    needed = next((start for start in starts if works(start) is not None), ())
    for change in needed:
        rest = tuple(other for other in needed if other != change)
        if works(rest) is not None:
            needed = rest
    return needed


def _first_that_works(
    sample: Sample, columns: list[Column], verbatim: bool, errors: list[Exception]
) -> TableModel | None:
    """Try a few single rows, in each form. What goes wrong is added to `errors`."""
    try:
        rows = _ordinary(sample.trial(Converter(sample.layout, columns, "frame")), columns)
    except UsageError as error:
        errors.append(error)
        return None
    chosen = rows[torch.linspace(0, len(rows) - 1, min(len(rows), 5)).long()]
    for row, single, form in product(chosen, (False, True), sample.forms):
        converter = Converter(sample.layout, columns, form, single, sample.schema or {})
        probe = row.repeat(probe_size(len(row)), 1)
        try:
            answer = sample.predictor(converter.given(probe))
            sample.predictor.finished(as_outputs(answer, probe))
        except Exception as error:
            refuse_if_final(error, named=form == "frame")
            errors.append(error)
            continue
        own_form = sample.own_form(form)
        table = TableModel(sample.model, converter, sample.predictor, probe[:1], own_form, verbatim)
        if getattr(answer, "dtype", None) in (np.float32, torch.float32):
            table.precision = torch.float32
        return table
    return None


def _ordinary(rows: Tensor, columns: Sequence[Column]) -> Tensor:
    """The rows without missing cells or unseen categories. If none is, such cells are replaced."""
    odd = ~rows.isfinite()
    for at, column in enumerate(columns):
        if isinstance(column, Coded):
            odd[:, at] |= torch.from_numpy(column.unseen(rows[:, at].numpy()))
    if not odd.any(1).all():
        return rows[~odd.any(1)]
    rows = rows.clone()
    for at in odd.any(0).nonzero()[:, 0].tolist():
        column, usual = columns[at], rows[~odd[:, at], at]
        if len(usual) or isinstance(column, Quantity) or column.values:
            rows[odd[:, at], at] = usual[0] if len(usual) else 0.0
    return rows


def _failure(sample: Sample, errors: list[Exception]) -> UsageError:
    if ours := [error for error in errors if isinstance(error, UsageError)]:
        return ours[0]
    given = described(header_of(sample.rows), sample.layout.width)
    message = f"the model fails on the data's {given}: {describe(errors[0])}"
    pairs = zip(sample.cells, sample.usages, strict=True)
    untold = [
        cells.name for cells, usage in pairs if usage.unknown_code and cells.dtype.kind == "i"
    ]
    if sample.from_file and untold:
        message += f"; if it takes {listing(untold)} as text, say which with --as-text"
    failure = Unfit(message)
    failure.__cause__ = errors[0]
    return failure


def _code_booleans(table: TableModel) -> None:
    """Truth values are quantities only for a model that takes a half in their place."""
    columns = list(table.converter.columns)
    dtypes = {at: one.dtype for at, one in enumerate(columns) if isinstance(one, Quantity)}
    booleans = [at for at, dtype in dtypes.items() if dtype is not None and dtype.kind == "b"]
    if not booleans:
        return
    halves = table.accepted.clone()
    halves[:, booleans] = 0.5
    try:
        table.check(halves)
    except UsageError:
        for at in booleans:
            columns[at] = Coded([False, True], as_truth, dtypes[at])
        table.converter = replace(table.converter, columns=columns)


def spell_for_catboost(table: TableModel, sample: Sample) -> None:
    """Give CatBoost's columns the spelling that it knows, and the blank that it knows, if any."""
    pairs = enumerate(zip(sample.cells, sample.usages, strict=True))
    places = [at for at, pair in pairs if is_spelt(*pair, table.verbatim)]
    if not places:
        return
    columns, probe = list(table.converter.columns), Probe(table, sample)
    for at in places:
        values = distinct(sample.cells[at])
        spellings = [catboost_text] if table.verbatim else [catboost_text, _other_text]
        blanks = [blank for blank in BLANKS if blank not in values]
        texts = [[spelt(value) for value in values[:TRIAL_ROWS]] for spelt in spellings]
        counts = probe.known(at, [*texts, *([blank] for blank in blanks)])
        known = [blank for blank, count in zip(blanks, counts[len(texts) :], strict=True) if count]
        if not sample.usages[at].importance:  # any text will do
            known = ["nan"]
        spelling = spellings[counts[: len(texts)].argmax()]
        columns[at] = column = hashed(spelling, known[0] if len(known) == 1 else np.nan)
        # Such a column would move the answer, if the model knew any of its values.
        telling = sample.usages[at].importance > 1 and len(values) <= TRIAL_ROWS
        if telling and not counts[: len(texts)].any():
            _refuse_if_categorical(table.converter.name(at), sample.cells[at], column)
    table.converter = replace(table.converter, columns=columns)
    table.accepted[:, places] = 0.0


def _other_text(cell: Any) -> str:
    """The other way to read a cell: "2.0" for 2.0, and "a" for " a"."""
    return cell.strip() if isinstance(cell, str) else str(cell)


class Probe:
    """Asks CatBoost which texts it knows, since it keeps only their hashes.

    It takes any other for an unknown category, without a word. A text that it knows changes its
    answer, compared with one that it cannot know.
    """

    def __init__(self, table: TableModel, sample: Sample) -> None:
        rows = sample.trial(table.converter)
        places = [at for at, usage in enumerate(sample.usages) if usage.hashed]
        rows[:, places] = rows[:, places].nan_to_num(0)  # CatBoost rejects a missing category
        table.check(rows, sample.positions)
        self.table, self.rows = table, rows[torch.arange(TRIAL_ROWS) % len(rows)]

    def known(self, at: int, lists: list[list[str]]) -> np.ndarray:
        """For each list of texts: in how many rows it changes the answer, put in column `at`."""
        column, converter = Coded(dtype=np.dtype(object)), self.table.converter
        columns = [*converter.columns[:at], column, *converter.columns[at + 1 :]]
        probed = replace(self.table, converter=replace(converter, columns=columns))
        codes = [
            [column.encode(text) for text in texts or [_NO_CATEGORY]] for texts in [[], *lists]
        ]
        rows = self.rows.repeat(len(codes), 1)
        rows[:, at] = rows.new_tensor(np.concatenate([np.resize(c, TRIAL_ROWS) for c in codes]))
        answers = probed(rows).reshape(len(codes), TRIAL_ROWS, -1)
        counts: np.ndarray = (answers[1:] != answers[0]).any(2).sum(1).numpy()
        return counts


def _check_all(table: TableModel, sample: Sample) -> None:
    """Pass every row through the model, and refuse a column of which it knows no value."""
    strange = {at: column for at, column in table.converter.coded.items() if column.fitted}
    for part, positions in sample.parts(table.converter, PASS_CELLS):
        table.check(part, positions)
        for at, column in list(strange.items()):
            codes = part[:, at].numpy()
            if not np.isnan(codes[~column.unseen(codes)]).all():
                del strange[at]
    for at, column in strange.items():
        _refuse_if_categorical(table.converter.name(at), sample.cells[at], column)


def _refuse_if_categorical(name: Any, cells: pd.Series, column: Coded) -> None:
    """For a column in which the model knows no value.

    One new category is ordinary. A whole column of them is written otherwise than in training,
    such as "M" for "male", and its attribution would be 0.
    """
    if 2 <= cells.nunique() <= cells.count() / _REPEATS:
        own = f" (its own are {listing(column.fitted.values)})" if column.fitted else ""
        raise UsageError(
            f"the model takes every value in column {name!r} ({listing(distinct(cells))}) for an "
            f"unknown category{own}; write them as in training or, if all are really new, give a "
            "function that calls the model"
        )


def _require_own_answer(table: TableModel, sample: Sample, own: Tensor, trial: Tensor) -> None:
    """Refuse a column whose type or cells, as we give them, change the model's own answer."""
    if agree(table(trial), own):
        return
    given = sample.layout.in_model_order(take(sample.rows, slice(len(trial))), "the data")
    ours = table.converter.retyped(given).set_axis(given.index)
    for place, at in enumerate(sample.layout.order):
        mixed = given.copy()
        mixed.isetitem(place, ours.iloc[:, place])
        if mixed.equals(given):
            continue
        with suppress(Exception):
            if agree(sample.answer(in_form(mixed, table.own_form, table.converter.schema)), own):
                continue
        raise UsageError(
            f"the model answers otherwise when column {table.converter.name(at)!r} is "
            f"{ours.dtypes.iloc[place]} than on its {given.dtypes.iloc[place]} cells; give the "
            "column the one type that it had in training"
        )


def agree(first: Tensor, second: Tensor) -> bool:
    """Whether two answers are the same, but for the rounding of float32.

    Both are of the same rows in one batch, so this is stricter than `checks.first_mismatch`, whose
    allowance would hide a wrong type in a column of little weight.
    """
    size = float(second.nan_to_num(0, 0, 0).abs().max())
    return first.shape == second.shape and first.allclose(second, 0, 1e-5 * size, equal_nan=True)


def _require_no_stored_zeros(table: TableModel, rows: Any) -> None:
    """XGBoost takes an absent cell for missing and a stored zero for zero. We know only one."""
    stored = np.unique(np.searchsorted(rows.indptr, np.flatnonzero(rows.data == 0), "right") - 1)
    if len(stored):
        some = rows[stored[:TRIAL_ROWS]]
        if not agree(table(table.encode(some)), table.own_answer(some)):
            raise UsageError(
                "the sparse matrix stores zeros, which the model tells from absent cells; call "
                "its eliminate_zeros(), or give a dense array with NaN for the absent cells"
            )


def _notes(table: TableModel, sample: Sample) -> Iterator[str]:
    if table.by_position:
        yield BY_POSITION
    labels, used = header_of(sample.rows) or (), set(table.positions)
    if left_out := [str(label) for at, label in enumerate(labels) if at not in used]:
        yield f"left out, as the model does not use them: {listing(left_out, 20)}"
    for at, column in table.converter.coded.items():
        if note := sample.usages[at].note:
            yield note
        if isinstance(column.missing, str) and sample.cells[at].hasnans:
            name = table.converter.name(at)
            yield f"missing cells of column {name!r} are given to the model as {column.missing!r}"
