"""Fitting a user's estimator, or function of tables, to a sample of their rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bench.errors import UsageError, describe

from ..rows import listing
from . import boosters
from .cells import as_truth
from .choosing import column_for, other_reading
from .columns import Coded, Column, Quantity
from .fitted import inputs_of, takes_floats, unwrapped, uses_by_column
from .matching import Inputs, Unfit, are_names, described, match
from .model import PASS_CELLS, TableModel
from .outputs import Predictor, estimator_of, own_margin, predictor_of
from .spelling import respelt
from .stored import Use
from .table import Form, Layout, Table, as_rows, is_sparse, labels_of

__all__ = ["TableModel", "Unfit", "adapt", "is_estimator"]

# How many of the sample's rows are used to find out how the model wants them.
_TRIAL_ROWS = 64


def is_estimator(model: Any) -> bool:
    """Whether it is a scikit-learn-style estimator, a native booster, or a method of either."""
    return estimator_of(model) is not None


@dataclass(frozen=True)
class _Sample:
    """The user's rows, with the cells of each column in use and what the model does with them.

    A sparse matrix, which may be very wide, has neither.
    """

    rows: Any
    positions: Sequence[int]
    layout: Layout
    cells: list[pd.Series]
    uses: list[Use]

    def parts(self, table: Table) -> Iterator[tuple[Tensor, Sequence[int]]]:
        """The rows encoded, a pass at a time, with their positions."""
        step = max(2, PASS_CELLS // self.layout.width)
        by_row = getattr(self.rows, "iloc", self.rows)
        for start in range(0, len(self.positions), step):
            positions = self.positions[start : start + step]
            yield table.encode(by_row[start : start + step], "the data", positions), positions


def adapt(
    model: Any, rows: Any, output: str | None = None, positions: Sequence[int] | None = None
) -> TableModel:
    """`model` as a function of float64 rows, once it is known to take all of `rows`.

    rows: a sample of the user's data, as a DataFrame, an array, a tensor or a sparse matrix.
    output: "probability" or "margin". By default, the first of `predict_proba`,
        `decision_function` and `predict` that the estimator has.
    positions: the rows' numbers in the user's data, for errors.
    """
    rows, estimator = as_rows(rows, "the data"), estimator_of(model)
    inputs = Inputs() if estimator is None else inputs_of(estimator)
    predictor = predictor_of(model, output)
    layout, notes = _layout(inputs, labels_of(rows), rows.shape[1], estimator is not None)
    numbers = range(rows.shape[0]) if positions is None else [int(row) for row in positions]
    sample = _sample(estimator, inputs, rows, numbers, layout)
    adapted = _first_that_works(model, predictor, sample, _forms(estimator, inputs, sample))
    _code_booleans(adapted)
    _respell(adapted, sample)
    unseen: dict[int, set[float]] = {at: set() for at in adapted.table.coded}
    for part, where in sample.parts(adapted.table):
        adapted.check(part, where)
        for at, column in adapted.table.coded.items():
            codes = part[:, at].numpy()
            unseen[at].update(codes[column.unseen(codes)])
    trial = next(sample.parts(adapted.table))[0][:_TRIAL_ROWS]
    adapted.predictor = own_margin(predictor, lambda one: replace(adapted, predictor=one)(trial))
    if adapted.classes is not None and len(adapted.classes) != adapted(adapted.accepted).shape[1]:
        adapted.predictor.classes = None
    if is_sparse(rows):
        _require_no_stored_zeros(adapted, rows)
    adapted.notes = (*notes, *_column_notes(adapted.table, sample, unseen))
    return adapted


def _layout(
    inputs: Inputs, labels: list[Any] | None, width: int, is_fitted: bool
) -> tuple[Layout, list[str]]:
    places, notes = match(inputs, labels, width), []
    everything = tuple(range(width))
    if places is None or labels is None:
        names = None if labels in (None, list(everything)) else tuple(map(str, labels or ()))
        if not are_names(labels) and inputs.names not in (None, tuple(map(str, everything))):
            names = inputs.names
        if are_names(labels) and is_fitted:
            notes.append("the model has no column names, so the columns are matched by position")
        own = None if labels is None else tuple(labels)
        return Layout(
            width, everything, own, names, everything, inputs.names or own or everything
        ), notes
    positions = sorted(places.values())
    column_at = {at: column for column, at in enumerate(positions)}
    if left_out := [str(labels[at]) for at in everything if at not in column_at]:
        notes.append(f"left out, as the model does not use them: {listing(left_out, 20)}")
    own = tuple(labels[at] for at in positions)
    names = None if own == tuple(range(len(own))) else tuple(map(str, own))
    fitted = tuple((inputs.names or ())[place] for place in places)
    if inputs.underscores:  # other members of an ensemble know the names with their spaces
        fitted = tuple(labels[at] for at in places.values())
    order = tuple(column_at[at] for at in places.values())
    return Layout(width, tuple(positions), own, names, order, fitted), notes


def _sample(
    estimator: Any, inputs: Inputs, rows: Any, positions: Sequence[int], layout: Layout
) -> _Sample:
    if is_sparse(rows):
        return _Sample(rows, positions, layout, [], [])
    frame = rows if isinstance(rows, pd.DataFrame) else _as_frame(rows)
    cells = [frame.iloc[:, at] for at in layout.positions]
    cells = [_inferred(column) for column in cells]
    uses = [Use()] * len(cells)
    if estimator is not None:
        own = list(range(inputs.width or len(cells)))
        if len(own) != len(cells):
            own = [place for place in own if place not in inputs.unused]
        column_of = dict(zip(own, layout.order, strict=True))
        by_place = {place: cells[at] for place, at in column_of.items()}
        for place, use in uses_by_column(estimator, by_place, inputs).items():
            if place in column_of:
                uses[column_of[place]] = use
    return _Sample(rows, positions, layout, cells, uses)


def _as_frame(rows: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(rows.astype(rows.dtype.newbyteorder("="), copy=False), copy=False)


def _inferred(cells: pd.Series) -> pd.Series:
    """Numbers that are held as objects, as in an array with text, in a type of their own."""
    if cells.dtype != object:
        return cells
    kind = pd.api.types.infer_dtype(cells)
    if kind == "integer" and cells.hasnans:
        return cells.astype("Int64")
    numeric = kind in ("integer", "floating", "mixed-integer-float")
    return pd.to_numeric(cells) if numeric else cells


def _forms(estimator: Any, inputs: Inputs, sample: _Sample) -> list[Form]:
    """The forms in which the model may want its rows, the likeliest first."""
    rows = sample.rows
    if is_sparse(rows):
        return ["csr_array" if type(rows).__name__ == "csr_array" else "csr_matrix"]
    if estimator is None:
        return ["frame", "array"] if isinstance(rows, pd.DataFrame) else ["array"]
    library = boosters.library_of(unwrapped(estimator))
    if library in ("xgboost", "lightgbm") and takes_floats(unwrapped(estimator)):
        return ["codes", "frame"]  # both take a DataFrame apart slowly, to reach this array
    if library == "catboost" and all(use.numbers for use in sample.uses):
        return ["array"]
    if inputs.names is not None:
        return ["frame"]
    # scikit-learn keeps no names from a DataFrame whose labels are numbers.
    numbered = isinstance(rows, pd.DataFrame) and not are_names(labels_of(rows))
    mixed = any(cells.dtype.kind not in "biuf" for cells in sample.cells)
    if mixed or (numbered and not takes_floats(estimator)):
        return ["frame", "array"]
    return ["array", "frame"]


def _readings(model: Any, sample: _Sample) -> Iterator[list[Column]]:
    """The columns as they are. Then with the types that a file may have lost: all, and each."""
    if not sample.cells:
        yield [Quantity()] * sample.layout.width
        return
    casts = takes_floats(unwrapped(estimator_of(model)))
    pairs = list(zip(sample.cells, sample.uses, strict=True))
    columns = [column_for(cells, use, casts) for cells, use in pairs]
    yield columns
    others = {at: other for at, pair in enumerate(pairs) if (other := other_reading(*pair))}
    if others:
        yield [others.get(at, column) for at, column in enumerate(columns)]
    if len(others) > 1:
        for at, other in others.items():
            yield [*columns[:at], other, *columns[at + 1 :]]


def _first_that_works(
    model: Any, predictor: Predictor, sample: _Sample, forms: list[Form]
) -> TableModel:
    errors: list[Exception] = []
    for columns in _readings(model, sample):
        try:
            rows = next(sample.parts(Table(sample.layout, columns, forms[0])))[0]
        except UsageError as error:
            errors.append(error)
            continue
        for probe, single, form in product(_probes(rows, columns), (False, True), forms):
            table = Table(sample.layout, columns, form, single)
            adapted = TableModel(model, table, predictor, probe[:1].clone())
            try:
                adapted(probe)
                answer = predictor(table.given(probe))
            except Exception as error:
                errors.append(error)
                continue
            if getattr(answer, "dtype", None) in (np.float32, torch.float32):
                adapted.precision = torch.float32
            return adapted
    if ours := [error for error in errors if isinstance(error, UsageError)]:
        raise ours[0]
    given = described(labels_of(sample.rows), sample.layout.width)
    raise Unfit(f"the model fails on the data's {given}: {describe(errors[0])}") from errors[0]


def _probes(rows: Tensor, columns: list[Column]) -> list[Tensor]:
    """A few small batches without missing cells or unseen categories, so that one should pass."""
    # Not as many rows as columns, or a function of one row could pass for one of a batch.
    size = 3 if rows.shape[1] == 2 else 2
    chosen = torch.linspace(0, len(rows) - 1, min(len(rows), 5)).long()
    mended = rows[chosen]
    for at in mended.isfinite().all(0).logical_not().nonzero()[:, 0].tolist():
        column, present = columns[at], rows[:, at][rows[:, at].isfinite()]
        if len(present) or isinstance(column, Quantity) or column.values:
            mended[~mended[:, at].isfinite(), at] = present[0] if len(present) else 0.0
    for at, column in enumerate(columns):
        if isinstance(column, Coded):
            mended[column.unseen(mended[:, at].numpy()), at] = 0.0
    return [row.repeat(size, 1) for row in mended]


def _code_booleans(adapted: TableModel) -> None:
    """Truth values are quantities only for a model that takes a half in their place."""
    columns = list(adapted.table.columns)
    booleans = [at for at, column in enumerate(columns) if column == Quantity(bool)]
    if not booleans:
        return
    halves = adapted.accepted.clone()
    halves[:, booleans] = 0.5
    try:
        adapted.check(halves)
    except UsageError:
        for at in booleans:
            columns[at] = coded = Coded(read=as_truth)
            for truth in (False, True):  # so that the codes are the numbers they were
                coded.encode(truth)
        adapted.table = replace(adapted.table, columns=columns)


def _respell(adapted: TableModel, sample: _Sample) -> None:
    places = [at for at, use in enumerate(sample.uses) if use.hashed and use.categories is None]
    if not places:
        return
    rows = adapted.accepted.repeat(_TRIAL_ROWS, 1)
    real = next(sample.parts(adapted.table))[0][:_TRIAL_ROWS]
    rows[: len(real)] = real.where(real.isfinite(), adapted.accepted)
    columns = list(adapted.table.columns)
    for at in places:
        columns[at] = respelt(adapted, at, sample.cells[at], rows)
    adapted.table = replace(adapted.table, columns=columns)
    adapted.accepted[:, places] = 0.0


def _require_no_stored_zeros(adapted: TableModel, rows: Any) -> None:
    """XGBoost takes an absent cell for missing and a stored zero for zero. We know only one."""
    stored = np.unique(np.searchsorted(rows.indptr, np.flatnonzero(rows.data == 0), "right") - 1)
    if len(stored):
        some = rows[stored[:_TRIAL_ROWS]].astype(np.float64)
        ours = adapted.predictor(adapted.given(adapted.encode(some)))
        if not np.allclose(adapted.predictor(some), ours):
            raise UsageError(
                "the sparse matrix stores zeros, which the model tells from absent cells; call "
                "its eliminate_zeros(), or give a dense array with NaN for the absent cells"
            )


def _column_notes(table: Table, sample: _Sample, unseen: dict[int, set[float]]) -> Iterator[str]:
    for at, column in table.coded.items():
        name = table.name(at)
        if note := sample.uses[at].note:
            yield note
        if values := [column.cell(code) for code in sorted(unseen[at])]:
            yield f"column {name!r} has values that the model was not fitted on: {listing(values)}"
        if isinstance(column.missing, str) and sample.cells[at].hasnans:
            yield f"missing cells of column {name!r} are given to the model as {column.missing!r}"
