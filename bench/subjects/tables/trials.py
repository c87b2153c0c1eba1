"""Finding out by trial what a model does not tell of the rows that it wants."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bench.errors import UsageError, describe
from bench.subjects.models import boosters
from bench.subjects.models.estimators import Predictor, estimator_of
from bench.subjects.models.fitted import refuse_if_final, takes_floats, unwrapped

from ..rows import Unfit, is_sparse, probe_size
from .catboost_spelling import respelt
from .cells import as_truth
from .choosing import column_for, other_reading
from .columns import Coded, Column, Quantity
from .converting import Converter, Form, labels_of
from .examined import TRIAL_ROWS, Examined
from .matching import Inputs, are_names, described
from .model import TableModel


def settled(model: Any, predictor: Predictor, inputs: Inputs, sample: Examined) -> TableModel:
    """The model with its rows in a form and in types that it is seen to take."""
    forms = _forms(estimator_of(model), inputs, sample)
    adapted = _first_that_works(model, predictor, sample, forms)
    _code_booleans(adapted)
    _respell(adapted, sample)
    return adapted


def _forms(estimator: Any, inputs: Inputs, sample: Examined) -> list[Form]:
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
    # Code that tells nothing of its columns may go by their names, and an array would hide them.
    untold = isinstance(rows, pd.DataFrame) and inputs.width is None
    if mixed or ((numbered or untold) and not takes_floats(estimator)):
        return ["frame", "array"]
    return ["array", "frame"]


def _readings(model: Any, sample: Examined) -> Iterator[list[Column]]:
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
    model: Any, predictor: Predictor, sample: Examined, forms: list[Form]
) -> TableModel:
    errors: list[Exception] = []
    for columns in _readings(model, sample):
        try:
            rows = sample.first(Converter(sample.layout, columns, forms[0]))
        except UsageError as error:
            errors.append(error)
            continue
        for probe, single, form in product(_probes(rows, columns), (False, True), forms):
            converter = Converter(sample.layout, columns, form, single)
            adapted = TableModel(model, converter, predictor, probe[:1].clone())
            try:
                adapted(probe)
                answer = predictor(converter.given(probe))
            except Exception as error:
                refuse_if_final(error, named=form == "frame")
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
    chosen = torch.linspace(0, len(rows) - 1, min(len(rows), 5)).long()
    mended = rows[chosen]
    for at in mended.isfinite().all(0).logical_not().nonzero()[:, 0].tolist():
        column, present = columns[at], rows[:, at][rows[:, at].isfinite()]
        if len(present) or isinstance(column, Quantity) or column.values:
            mended[~mended[:, at].isfinite(), at] = present[0] if len(present) else 0.0
    for at, column in enumerate(columns):
        if isinstance(column, Coded):
            mended[column.unseen(mended[:, at].numpy()), at] = 0.0
    return [row.repeat(probe_size(len(row)), 1) for row in mended]


def _code_booleans(adapted: TableModel) -> None:
    """Truth values are quantities only for a model that takes a half in their place."""
    columns = list(adapted.converter.columns)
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
        adapted.converter = replace(adapted.converter, columns=columns)


def _respell(adapted: TableModel, sample: Examined) -> None:
    places = [at for at, use in enumerate(sample.uses) if use.hashed and use.categories is None]
    if not places:
        return
    rows = sample.first(adapted.converter)
    adapted.check(rows, sample.positions)
    rows = rows[torch.arange(TRIAL_ROWS) % len(rows)]
    columns = list(adapted.converter.columns)
    for at in places:
        columns[at] = respelt(adapted, at, sample.cells[at], rows, sample.uses[at].weighty)
    adapted.converter = replace(adapted.converter, columns=columns)
    adapted.accepted[:, places] = 0.0
