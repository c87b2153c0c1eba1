"""Fitting a user's estimator, or function of tables, to a sample of their rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bench.errors import UsageError
from bench.subjects.models.estimators import estimator_of, own_margin, predictor_of
from bench.subjects.models.fitted import inputs_of

from ..rows import is_sparse, listing
from .converting import Converter, as_rows, labels_of
from .examined import TRIAL_ROWS, Examined, examine
from .matching import BY_POSITION, Inputs, are_names, layout_of
from .model import TableModel
from .trials import settled
from .unseen import all_unseen, looks_categorical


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
    layout = layout_of(inputs, labels_of(rows), rows.shape[1])
    numbers = range(rows.shape[0]) if positions is None else [int(row) for row in positions]
    sample = examine(estimator, inputs, rows, numbers, layout)
    adapted = settled(model, predictor, inputs, sample)
    unseen = _check_all(adapted, sample)
    trial = sample.first(adapted.converter)
    adapted.predictor = own_margin(predictor, lambda one: replace(adapted, predictor=one)(trial))
    if is_sparse(rows):
        _require_no_stored_zeros(adapted, rows)
    # Code of which nothing is known gets the data's names in a DataFrame, and may go by them.
    by_order = inputs.width is not None or adapted.converter.form != "frame"
    adapted.by_position = by_order and not layout.by_name and are_names(labels_of(rows))
    adapted.notes = (
        *_layout_notes(sample, adapted.by_position),
        *_column_notes(adapted.converter, sample, unseen),
    )
    return adapted


def _check_all(adapted: TableModel, sample: Examined) -> dict[int, set[float]]:
    """Pass every row through the model. Returns the codes of unseen categories, by column."""
    coded = adapted.converter.coded
    unseen: dict[int, set[float]] = {at: set() for at in coded}
    familiar = set()
    for part, where in sample.parts(adapted.converter):
        adapted.check(part, where)
        for at, column in coded.items():
            codes = part[:, at].numpy()
            new = column.unseen(codes)
            unseen[at].update(codes[new])
            if not np.isnan(codes[~new]).all():
                familiar.add(at)
    for at, column in coded.items():
        if column.fitted and at not in familiar and looks_categorical(sample.cells[at]):
            raise all_unseen(adapted.converter.name(at), sample.cells[at], column.fitted.values)
    return unseen


def _require_no_stored_zeros(adapted: TableModel, rows: Any) -> None:
    """XGBoost takes an absent cell for missing and a stored zero for zero. We know only one."""
    stored = np.unique(np.searchsorted(rows.indptr, np.flatnonzero(rows.data == 0), "right") - 1)
    if len(stored):
        some = rows[stored[:TRIAL_ROWS]].astype(np.float64)
        ours = adapted.predictor(adapted.given(adapted.encode(some)))
        if not np.allclose(adapted.predictor(some), ours):
            raise UsageError(
                "the sparse matrix stores zeros, which the model tells from absent cells; call "
                "its eliminate_zeros(), or give a dense array with NaN for the absent cells"
            )


def _layout_notes(sample: Examined, by_position: bool) -> Iterator[str]:
    labels, used = labels_of(sample.rows), set(sample.layout.positions)
    if by_position:
        yield BY_POSITION
    if left_out := [str(label) for at, label in enumerate(labels or ()) if at not in used]:
        yield f"left out, as the model does not use them: {listing(left_out, 20)}"


def _column_notes(
    converter: Converter, sample: Examined, unseen: dict[int, set[float]]
) -> Iterator[str]:
    for at, column in converter.coded.items():
        name = converter.name(at)
        if note := sample.uses[at].note:
            yield note
        if values := [column.cell(code) for code in sorted(unseen[at])]:
            yield f"column {name!r} has values that the model was not fitted on: {listing(values)}"
        if isinstance(column.missing, str) and sample.cells[at].hasnans:
            yield f"missing cells of column {name!r} are given to the model as {column.missing!r}"
