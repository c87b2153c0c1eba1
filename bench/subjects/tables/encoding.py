"""One way to see a user's model on a table or an array: rows as a tensor, and a model of it."""

import math
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bench.core.models import Model
from bench.core.seeding import seeded
from bench.errors import UsageError, describe
from bench.subjects import adapt, features, scales
from bench.subjects.foreign import Function, as_outputs
from bench.subjects.names import columns_in
from bench.subjects.options import Options
from bench.subjects.rows import (
    Names,
    Unfit,
    as_tensor,
    is_pandas,
    is_sparse,
    listing,
    names_of,
    probe_size,
    take,
)
from bench.subjects.targets import Outputs

from .outputs import default_method, is_estimator

_FOREIGN_VALUES = 2**21  # in a batch for an estimator, each call of which costs milliseconds
_FOREIGN_ROWS = 2**15


@dataclass(frozen=True)
class Encoding:
    """A model of tensors, and what turns the user's rows into its inputs.

    encode: (rows, what messages call them, their positions) -> a tensor.
    shape: of one encoded row.
    names: of the columns that the model uses.
    check: (encoded rows, their positions, what they are called); names a cell that is rejected.
    places: where those columns are in the data, unless they are all of them.
    """

    model: Model
    encode: Callable[..., Tensor]
    shape: tuple[int, ...]
    outputs: Outputs
    names: Names | None
    codes: tuple[str, ...] = ()
    batch: int | None = None
    check: Callable[..., None] = lambda *_: None
    places: tuple[int, ...] | None = None
    notes: list[str] = field(default_factory=list)


def encoding_of(
    model: Any, rows: Any, options: Options, positions: Tensor | None = None
) -> Encoding:
    # Seeded, so that a model that draws noise leaves the user's random state as it was.
    with seeded(0), torch.no_grad():
        if _takes_table(model, rows, options):
            return _of_table(model, rows, options, positions)
        return _of_numbers(model, rows, options)


def _takes_table(model: Any, rows: Any, options: Options) -> bool:
    """Whether the model is to get its columns in their own types, or a sparse matrix."""
    if adapt.is_module(model) or not (callable(model) or is_estimator(model)):
        return False
    if rows.ndim != 2 or options.shape is not None or isinstance(model, type):
        return False
    if is_estimator(model) or is_sparse(rows):
        return True
    if not is_pandas(rows):
        return False
    if any(dtype.kind not in "biuf" for dtype in rows.dtypes):
        return True
    apart = [0, -1, len(rows) // 2]
    return _prefers_frames(model, take(rows, apart[: probe_size(rows.shape[1])]))


def _prefers_frames(function: Any, frame: Any) -> bool:
    """A function of numbers gets DataFrames unless tensors or arrays serve it just as well."""
    numbers = as_tensor(frame, "the data")
    try:
        expected = as_outputs(function(frame.copy()), numbers)
    except Exception as error:
        if re.search("feature.names", str(error), re.IGNORECASE):
            # As an array, the same columns would pass unchecked.
            raise Unfit(f"the model fails on the data: {describe(error)}") from error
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
    return found is None or not adapt.same(found, expected)


def _of_table(model: Any, rows: Any, options: Options, positions: Any) -> Encoding:
    from . import estimators  # it needs pandas, which plain tensors do without

    options.refuse("an estimator or a function of tables", "precision")
    table = estimators.adapt(model, rows, options.output, positions)
    probe = table.encode(take(rows, slice(2)))
    count, width = table(probe).shape[1], probe.shape[1]
    default: Any = "largest"
    if table.classes is not None and len(table.classes) == 2:
        default = "second"
    elif table.output == "prediction" and is_estimator(model):
        default = "none"
    return Encoding(
        table,
        table.encode,
        (width,),
        Outputs((count,), table.about, table.classes, default),
        table.names,
        tuple(table.codes),
        max(32, min(_FOREIGN_ROWS, _FOREIGN_VALUES // width)),
        table.check,
        tuple(table.positions) if width < rows.shape[1] else None,
        list(table.notes),
    )


def _of_numbers(model: Any, rows: Any, options: Options) -> Encoding:
    names = names_of(rows)
    if is_estimator(model) and not callable(model):  # on rows that are not flat
        model = getattr(model, default_method(model))
    given = as_tensor(rows, "the inputs")
    shape = features.row_shape(options.shape, tuple(given.shape[1:]))
    given = given.reshape(-1, *shape)
    found = adapt.adapted(model, given, names, tensors=isinstance(rows, Tensor))
    like = found.like

    def encode(rows: Any, what: str = "the data", positions: Any = None) -> Tensor:
        values, own = as_tensor(rows, what), names_of(rows)
        if names and own and own != names:
            values = values[:, _order(names, own, what)]
        if math.prod(values.shape[1:]) != math.prod(shape) or (
            values.ndim > 2 and values.shape[1:] != shape
        ):
            raise UsageError(f"{what} has rows of shape {tuple(values.shape[1:])}, not {shape}")
        if adapt.rounded(values, like.dtype):
            raise UsageError(
                f"{what} holds whole numbers that the model's {like.dtype} would round"
            )
        if found.whole and not values.equal(values.round()):
            raise UsageError(f"the model takes only whole numbers, and {what} holds fractions")
        return values.reshape(-1, *shape).to(like)

    final, about = found.model, "the output"
    if isinstance(final, Function):
        about = f"the output (of a function of {final.form}s)"
    if options.output is not None:
        some = given[:16].to(like)
        final, about = scales.rescaled(
            final, options.output, as_outputs(adapt.call(final, some), some)
        )
    flat = len(shape) == 1
    by_position = "the model has no column names, so it gets the columns in the data's order"
    return Encoding(
        scales.in_precision(final, options.precision),
        encode,
        shape,
        Outputs(found.shape, about),
        names,
        ("the integer inputs",) if found.whole else (),
        notes=[by_position] if names and flat else [],
    )


def _order(names: Names, own: Names, what: str) -> list[int]:
    """Where the columns that the model was set up on are in other rows, which may hold no more."""
    owner = "the background" if what == "the data" else "the data"
    places = columns_in(names, own, what, owner)
    if extra := [name for at, name in enumerate(own) if at not in places]:
        raise UsageError(f"{what} has the column {listing(extra)}, which {owner} does not")
    return places
