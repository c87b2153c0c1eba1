"""One way to see a user's model on a table or an array: rows as a tensor, and a model of it."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bench.core.models import Model
from bench.core.seeding import seeded
from bench.errors import UsageError
from bench.subjects import features
from bench.subjects.models import networks, scales
from bench.subjects.models.estimators import default_method, is_estimator
from bench.subjects.models.fitted import refuse_if_final
from bench.subjects.models.wrappers import Function, as_outputs
from bench.subjects.names import columns_in
from bench.subjects.options import Options
from bench.subjects.rows import (
    BY_POSITION,
    Names,
    as_tensor,
    is_pandas,
    is_sparse,
    listing,
    names_of,
    probe_size,
    take,
)
from bench.subjects.targets import Outputs

_FOREIGN_VALUES = 2**21  # in a batch for an estimator, each call of which costs milliseconds
_FOREIGN_ROWS = 2**15
_COMPARED_ROWS = 31


@dataclass(frozen=True)
class Encoding:
    """A model of tensors, and what turns the user's rows into its inputs.

    encode: (rows, what messages call them, their positions) -> a tensor.
    shape: of one encoded row.
    names: of the columns that the model uses.
    check: (encoded rows, their positions, what they are called); names a cell that is rejected.
    check_baseline: (the user's row, made_up=...); refuses a number that is no category.
    places: where those columns are in the data, unless they are all of them.
    by_position: whether the model is seen to know its columns only by their order.
    """

    model: Model
    encode: Callable[..., Tensor]
    shape: tuple[int, ...]
    outputs: Outputs
    names: Names | None
    codes: tuple[str, ...] = ()
    batch: int | None = None
    check: Callable[..., None] = lambda *_: None
    check_baseline: Callable[..., None] = lambda *_, **__: None
    places: tuple[int, ...] | None = None
    by_position: bool = False
    notes: list[str] = field(default_factory=list)


def encoding_of(
    model: Any, rows: Any, options: Options, positions: Tensor | None = None
) -> Encoding:
    # Seeded, so that a model that draws noise leaves the user's random state as it was.
    with seeded(0), torch.no_grad():
        if _takes_table(model, rows, options):
            return _of_table(model, rows, options, positions)
        return _of_numbers(model, rows, options, positions)


def _takes_table(model: Any, rows: Any, options: Options) -> bool:
    """Whether the model is to get its columns in their own types, or a sparse matrix."""
    if networks.is_module(model) or not (callable(model) or is_estimator(model)):
        return False
    if rows.ndim != 2 or options.shape is not None or isinstance(model, type):
        return False
    if is_estimator(model) or is_sparse(rows):
        return True
    if not is_pandas(rows):
        return False
    if any(dtype.kind not in "biuf" for dtype in rows.dtypes):
        return True
    # Two rows may agree by chance, and many may hold one that the function rejects.
    sizes = (probe_size(rows.shape[1]), _COMPARED_ROWS)
    spreads = (torch.linspace(0, len(rows) - 1, size, dtype=torch.float64).long() for size in sizes)
    return any(_prefers_frames(model, take(rows, spread)) for spread in spreads)


def _prefers_frames(function: Any, frame: Any) -> bool:
    """A function of numbers gets DataFrames unless tensors or arrays serve it just as well."""
    numbers = as_tensor(frame, "the data")
    try:
        expected = as_outputs(function(frame.copy()), numbers)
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


def _of_table(model: Any, rows: Any, options: Options, positions: Any) -> Encoding:
    from . import adapting  # it needs pandas, which plain tensors do without

    options.refuse("an estimator or a function of tables", "precision")
    options.refuse_gpu("an estimator or a function of tables")
    table = adapting.adapt(model, rows, options.output, positions)
    probe = table.encode(take(rows, slice(2)))
    count, width = table(probe).shape[1], probe.shape[1]
    return Encoding(
        model=table,
        encode=table.encode,
        shape=(width,),
        outputs=Outputs((count,), table.about, table.classes, table.predictor.default),
        names=table.names,
        codes=tuple(table.codes),
        batch=max(32, min(_FOREIGN_ROWS, _FOREIGN_VALUES // width)),
        check=table.check,
        check_baseline=table.require_categories,
        places=tuple(table.positions) if width < rows.shape[1] else None,
        by_position=table.by_position,
        notes=list(table.notes),
    )


def _of_numbers(model: Any, rows: Any, options: Options, positions: Any) -> Encoding:
    names = names_of(rows)
    if is_estimator(model) and not callable(model):  # on rows that are not flat
        model = getattr(model, default_method(model))
    given = as_tensor(rows, "the inputs")
    shape = features.row_shape(options.shape, tuple(given.shape[1:]))
    given = given.reshape(-1, *shape)
    tensors = isinstance(rows, Tensor)
    found = networks.adapted(model, given, names, tensors=tensors, device=options.device)
    numbers = _Numbers(found, names)
    numbers.check(given, positions, "the inputs")
    final, about = found.model, "the output"
    if isinstance(final, Function):
        about = f"the output (of a function of {final.form}s)"
        if final.form == "array":
            options.refuse_gpu("a function that takes arrays, or tensors only on the CPU")
    if options.output is not None:
        outputs = scales.telling_outputs(final, given[:64].to(found.like))
        final, about = scales.rescaled(final, options.output, outputs)
    by_position = names is not None and len(shape) == 1
    return Encoding(
        model=scales.in_precision(final, options.precision),
        encode=numbers.encode,
        shape=shape,
        outputs=Outputs(found.shape, about),
        names=names,
        codes=("the integer inputs",) if found.whole else (),
        check=numbers.check,
        by_position=by_position,
        notes=[BY_POSITION] if by_position else [],
    )


@dataclass(frozen=True)
class _Numbers:
    """`Encoding.encode` and `Encoding.check` for a model of plain numbers."""

    adapted: networks.Adapted
    names: Names | None

    def encode(self, rows: Any, what: str = "the data", positions: Any = None) -> Tensor:
        like = self.adapted.like
        values, own, shape = as_tensor(rows, what), names_of(rows), tuple(like.shape[1:])
        if self.names and own and own != self.names:
            values = values[:, _order(self.names, own, what)]
        fits = values.shape[1:] == shape or values.shape[1:] == (math.prod(shape),)
        if not fits and not (values.ndim == 1 and math.prod(shape) == 1):
            raise UsageError(f"{what} has rows of shape {tuple(values.shape[1:])}, not {shape}")
        if networks.rounded(values, like.dtype):
            raise UsageError(
                f"{what} holds whole numbers that the model's {like.dtype} would round"
            )
        if self.adapted.whole and not values.equal(values.round()):
            raise UsageError(f"the model takes only whole numbers, and {what} holds fractions")
        return values.reshape(-1, *shape).to(like)

    def check(self, rows: Tensor, positions: Any, what: str) -> None:
        """Refuse the first row with a missing cell, unless the model has an answer for it."""
        if rows.sum().isfinite():  # the quick test
            return
        gaps = rows.flatten(1).isfinite().logical_not().nonzero()
        if not len(gaps):
            return
        row, column = gaps[0].tolist()
        one = rows[row : row + 1].to(self.adapted.like)
        with suppress(Exception), torch.no_grad():
            if networks.call_on_copy(self.adapted.model, one).isfinite().any():
                return
        raise UsageError(
            f"there is a missing or infinite value in {what} in row "
            f"{row if positions is None else int(positions[row])}, column "
            f"{repr(self.names[column]) if self.names else column} (counting from 0), and the "
            "model has no finite answer for it; fill it or remove the row"
        )


def _order(names: Names, own: Names, what: str) -> list[int]:
    """Where the columns that the model was set up on are in other rows, which may hold no more."""
    owner = "the background" if what == "the data" else "the data"
    places = columns_in(names, own, what, owner)
    if extra := [name for at, name in enumerate(own) if at not in places]:
        raise UsageError(f"{what} has the column {listing(extra)}, which {owner} does not")
    return places
