"""Telling tables, text and images apart, and opening the data and the subject of each.

A kind beyond tables is a package here with a module `subject` that has:
    recognises(model, data, options) -> bool, which must be quick and import nothing heavy
    open_data(data, options) -> a context manager of a `Source`, whose chunks are arrays of objects
    build(model, sample, options) -> Subject
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from bench.core import devices
from bench.errors import UsageError

from . import features
from .files.opening import open_file
from .files.sample import Sample, draw
from .files.source import Reading, Source, from_object
from .models.estimators import is_estimator
from .options import Options
from .reference import WORDS, Rows
from .rows import Unfit, is_pandas, is_sparse, take
from .subject import Subject
from .tables.subject import Table, plain_rows

OTHER_KINDS: tuple[str, ...] = ("tensors.inputs", "images.subject", "text.subject")
POOL_ROWS = 1000  # of a file, to choose a reference among
MEDIAN_ROWS = 10_000
POOL_VALUES = 2**21


def kind_of(model: Any, data: Any, options: Options) -> str:
    """The name of the package that deals with this model and data."""
    numbers = isinstance(data, Tensor) or (isinstance(data, np.ndarray) and data.dtype.kind == "f")
    for kind in OTHER_KINDS:
        if kind == "text.subject" and numbers:  # whatever the options say, which are then refused
            continue
        if _module(kind).recognises(model, data, options):
            return kind
    return "tables"


def _module(kind: str) -> Any:
    return import_module(f"{__package__}.{kind}")


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def open_data(kind: str, data: Any, options: Options) -> AbstractContextManager[Source]:
    if kind != "tables":
        opened: AbstractContextManager[Source] = _module(kind).open_data(data, options)
        return opened
    return _open_table(
        data, Reading(options.dropped, keeps_index=options.keeps_index), options, "the data"
    )


def _open_table(
    data: Any, drop: Reading, options: Options, what: str, *, one_row: bool = False
) -> AbstractContextManager[Source]:
    if not is_path(data):
        return nullcontext(from_object(data, drop, what))
    drop = replace(drop, encoding=options.encoding, decimal=options.decimal)
    return open_file(Path(data), drop, one_row=one_row)


def in_memory(kind: str, data: Any, options: Options) -> Any:
    """All of the user's rows, in the form of a sample's. A table is not copied if that can be."""
    if kind == "tables":
        return plain_rows(data, options)
    with open_data(kind, data, options) as source:
        return in_order(draw(source, lambda _: sys.maxsize // 4)).rows


def pool_size(options: Options) -> Callable[[int], int]:
    """How many rows of a file to hold for its reference, by the width of a row."""
    most = MEDIAN_ROWS if options.word == "median" else POOL_ROWS
    return lambda width: max(20, min(most, POOL_VALUES // width))


def read_references(kind: str, data: Any, options: Options) -> Options:
    """The same options, with a table's baseline and background read and their columns dropped."""
    if kind != "tables":
        return options
    files = [str(v).lower() for v in (data, options.baseline, options.background) if is_file(v)]
    if all(name.endswith((".parquet", ".pq", ".npy", ".npz")) for name in files):
        options.refuse("data that is not a text file or a sheet", "encoding", "decimal")
    drop = Reading(options.dropped, optional=True, keeps_index=options.keeps_index)
    read: dict[str, Any] = {}
    baseline, background = options.baseline, options.background
    if is_pandas(baseline, "Series"):
        baseline = baseline.to_frame().T.infer_objects()
    if (is_file(baseline) and options.word not in WORDS) or (is_pandas(baseline) and drop.drop):
        with _open_table(baseline, drop, options, "the baseline", one_row=True) as source:
            found = draw(source, lambda _: 1_000_000 if is_pandas(baseline) else 1)
        if found.total > 1 and not is_pandas(baseline):
            raise UsageError(
                f"the baseline must be one row, not {found.total:,}; give rows as --background"
            )
        read["baseline"] = Rows(in_order(found).rows)
    is_table = getattr(background, "ndim", None) == 2
    if is_path(background) or (is_table and drop.drop):
        with _open_table(background, drop, options, "the background") as source:
            found = draw(source, lambda width: max(100, pool_size(options)(width)))
        read["background"] = Rows(in_order(found).rows, found.mean, found.total)
    return replace(options, **read)


def is_file(value: Any) -> bool:
    return is_path(value) and os.path.isfile(value)  # noqa: PTH113 (Path's raises on a long word)


def in_order(sample: Sample) -> Sample:
    positions, order = sample.positions.sort()
    return replace(sample, rows=take(sample.rows, order), positions=positions)


def build(kind: str, model: Any, sample: Sample, options: Options, *, command: bool) -> Subject:
    """`options` come from `read_references`.

    command: it is for `run` or the command `explain`, whose defaults suit real data. In Python,
        tensors and arrays on a network keep zeros as their baseline, and every number as a feature.
    """
    devices.require(options.device)
    with devices.arithmetic():
        if kind == "tables":
            subject = _table(model, sample, options, command)
        else:
            subject = _module(kind).build(model, sample, options)
    subject.precision = options.precision
    return subject


def _table(model: Any, sample: Sample, options: Options, command: bool) -> Subject:
    rows = sample.rows
    shape = tuple(rows.shape[1:])
    flat = len(shape) == 1 and options.shape is None
    if is_sparse(rows):
        default = "zero"
    elif command:
        default = "sample" if flat else "mean"
    else:
        real = is_pandas(rows) or is_estimator(model)
        default = "sample" if real and flat and options.baseline is None else "zero"
    plain = options.by is None and options.groups is None and not options.group
    if command and plain and features.is_large_image(features.row_shape(options.shape, shape)):
        options = replace(options, by="patch")
    with _advising(command):
        return Table(
            model, Rows(rows, sample.mean, sample.total), options, default, sample.positions
        )


@contextmanager
def _advising(command: bool) -> Iterator[None]:
    try:
        yield
    except Unfit as error:
        if not command:
            raise
        raise UsageError(f"{error}; --drop leaves out columns, and --shape makes images") from error
