"""Setting up the subject of an explainer, from rows in memory or from a sample of a file."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.errors import UsageError
from bench.registry.entries import Bound, Method
from bench.subjects import kinds
from bench.subjects.files.sample import Sample
from bench.subjects.names import spelt_as
from bench.subjects.options import Options
from bench.subjects.reference import Rows, rows_like
from bench.subjects.rows import is_pandas, is_sparse, names_of, take
from bench.subjects.subject import Subject
from bench.subjects.tables.subject import Table
from bench.subjects.tensors.batches import Batch

FROM_ROWS = ("sample", "mean", "median")


def of_background(model: Any, options: Options) -> Subject:
    """The subject for rows like those of the background."""
    kind = kinds.kind_of(model, options.background, options)
    options = kinds.read_references(kind, None, options)
    rows = options.background.rows if isinstance(options.background, Rows) else options.background
    whole = kinds.in_memory(kind, rows, replace(options, drop=()) if kind == "tables" else options)
    return _built(kind, model, whole, options)


def of_rows(
    model: Any, rows: Any, options: Options, method: Bound[Method] | None, *, sampling: bool
) -> Subject:
    """The subject for rows like these. With `sampling`, its reference may be taken from them."""
    kind = kinds.kind_of(model, rows, options)
    options = kinds.read_references(kind, None, options)
    whole = kinds.in_memory(kind, rows, options)
    if needs_no_reference(kind, options, method):
        return _unreferenced(_built(kind, model, whole, with_stand_in(options, whole)))
    if kind == "tables" and not sampling and options.baseline is None:
        flat = whole.ndim == 2 and options.shape is None
        if flat and not is_sparse(whole):
            raise no_reference("on a table it needs a background, such as the training rows")
    return _built(kind, model, whole, options)


def no_reference(need: str) -> UsageError:
    return UsageError(
        f"an explainer fixes its reference when it is built, so {need}, or a baseline row"
    )


def needs_no_reference(kind: str, options: Options, method: Bound[Method] | None) -> bool:
    """Whether none is given, and the method would not use one."""
    if kind != "tables" or options.baseline is not None or options.background is not None:
        return False
    return method is not None and method.entry.name == "treeshap" and method.resolved["paths"]


def with_stand_in(options: Options, rows: Any) -> Options:
    """A problem must have a baseline, even where its method will not read it."""
    return replace(options, baseline=Rows(snapshot(take(rows, slice(1)))))


def of_sample(
    kind: str, model: Any, sample: Sample, options: Options, method: Bound[Method] | None
) -> Subject:
    """With the defaults of `run`. `options` come from `kinds.read_references`."""
    if not needs_no_reference(kind, options, method):
        return kinds.build(kind, model, sample, options, command=True)
    options = with_stand_in(options, sample.rows)
    return _unreferenced(kinds.build(kind, model, sample, options, command=True))


def _unreferenced(subject: Subject) -> Subject:
    subject.reference = "the training data, as the trees recorded it"
    return subject


def _built(kind: str, model: Any, rows: Any, options: Options) -> Subject:
    count = rows.shape[0]
    with torch.inference_mode(False):
        sample = Sample(rows, torch.arange(count), None, count)
        return kinds.build(kind, model, sample, options, command=False)


def prepared(subject: Subject, rows: Any, options: Options) -> Any:
    """The user's rows for a subject that is set up. They need not hold the columns to drop."""
    if type(subject) is Table and (is_pandas(rows, "Series") or isinstance(rows, dict)):
        rows = rows_like(rows, None, "the row").rows
    if options.dropped and not kinds.is_path(rows):
        options = replace(options, drop=_still_there(subject, rows, options.dropped))
    return subject.prepared(rows, options)


def _still_there(subject: Subject, rows: Any, dropped: list[str]) -> list[str]:
    if names := names_of(rows):
        parts = [
            part for name in dropped for part in ([name] if name in names else name.split(","))
        ]
        return [name for name in spelt_as(parts, names) if name in names]
    if not isinstance(subject, Table):
        return dropped if is_pandas(rows) else []
    return [] if np.shape(rows)[1:] == (int(np.prod(subject.encoding.shape)),) else dropped


def snapshot(value: Any) -> Any:
    """A copy of rows that the user's later edits do not reach. Anything else is left as it is."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray) or is_sparse(value):
        return value.copy()
    if is_pandas(value) or is_pandas(value, "Series"):
        return value.copy()
    if type(value) is dict:
        return {key: snapshot(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(snapshot, value))
    if isinstance(value, Batch):
        return value.take(slice(None))
    return value
