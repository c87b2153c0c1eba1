"""What a removed feature of a table or an array becomes: one row, or a sample of real rows."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.core import batching
from bench.core.problem import Problem
from bench.errors import UsageError, describe

from . import representatives
from .images.tensors import blur_width
from .names import find
from .options import Options
from .rows import Names, as_tensor, is_pandas, is_sparse, listing, names_of, take
from .tables.encoding import Encoding

WORDS = ("sample", "mean", "median", "zero", "zeros", "blur")
_BACKGROUND_VALUES = 2**21


@dataclass(frozen=True)
class Rows:
    """Some of the user's rows and, where they are a sample of a file, the mean of all of that."""

    rows: Any
    mean: Tensor | None = None
    total: int | None = None

    def __len__(self) -> int:
        return int(self.rows.shape[0])


@dataclass(frozen=True)
class Reference:
    """The fields of `Problem` that say what a removed feature becomes.

    about: follows "the reference is". picks: for `Options.picks`.
    blurs: each row is its own, blurred.
    """

    about: str
    baseline: Tensor | None = None
    background: Tensor | None = None
    averaged: bool = False
    picks: tuple[int, ...] | None = None
    blurs: bool = False


def reference_of(
    encoding: Encoding, data: Rows, options: Options, default: str, groups: Tensor | None
) -> Reference:
    """The reference that the options ask for.

    default: the word that stands where neither a baseline nor a background is given.
    groups: as `Problem.groups`.
    """
    given = options.background
    if given is not None and np.ndim(getattr(given, "rows", given)) > len(encoding.shape) + 1:
        return _with_sets(encoding, data, options)
    source = data if given is None else rows_like(given, data.rows, "the background")
    if encoding.by_position:
        _require_one_order(encoding.names or (), names_of(source.rows) or ())
    baseline = options.baseline
    if baseline is None:
        baseline = default if given is None else "sample"
    word = baseline.strip().lower() if isinstance(baseline, str) else None
    if word == "sample":
        return _sample(encoding, source, options, own=given is None)
    if word == "blur":
        about = f"each image itself, blurred over {blur_width(encoding.shape):.0f} pixels"
        rows = None if given is None else _encoded(encoding, source.rows, "the background")
        return Reference(about, None, rows, blurs=True)
    whose = "the data" if given is None else "the background"
    if word in ("mean", "median"):
        row, about = _typical(encoding, source, word, whose, groups)
    else:
        row, about = _given(encoding, data.rows, baseline)
    if given is not None:
        return Reference(about, row, _encoded(encoding, source.rows, "the background"))
    if default == "zero" or is_sparse(data.rows):
        return Reference(about, row)
    size = max(representatives.LEAST_TO_SAMPLE, _BACKGROUND_VALUES // row[0].numel())
    return Reference(about, row, encoding.encode(take(data.rows, slice(min(size, 100)))))


def _require_one_order(names: Names, background: Names) -> None:
    """For a model without names. Of two orders, one is not the model's, and nothing tells which."""
    places = [place for place in find(names, background) if place is not None]
    if len(places) == len(names) and places != sorted(places):
        raise UsageError(
            f"the model has no column names, and the data ({listing(names)}) and the background "
            f"({listing(background)}) differ in their order; give both in the model's order"
        )


def rows_like(given: Any, like: Any, what: str) -> Rows:
    """Rows in a form like the data's: a list or an array takes the names of its columns."""
    if isinstance(given, Rows):
        return Rows(rows_like(given.rows, like, what).rows, given.mean, given.total)
    if is_pandas(given, "Series"):
        given = given.to_frame().T.infer_objects()
    elif isinstance(given, dict):
        import pandas as pd

        given = pd.DataFrame([given])
    elif not is_pandas(given) and not is_sparse(given):
        given = _array_like(given, like, what)
    if given.shape[0] == 0:
        raise UsageError(f"{what} has no rows")
    return Rows(given)


def _array_like(given: Any, like: Any, what: str) -> Any:
    numbers = not is_pandas(like) or all(dtype.kind in "biuf" for dtype in like.dtypes)
    array = as_tensor(given, what) if numbers else np.array(given, dtype=object)
    row = tuple(like.shape[1:])
    if array.ndim <= 1 or tuple(array.shape) == row:
        array = array[None]
    if len(row) == 1 and int(np.prod(array.shape)) == row[0]:
        array = array.reshape(1, -1)
    if not is_pandas(like) or tuple(array.shape[1:]) != row:
        return array
    import pandas as pd

    values = array.numpy(force=True) if isinstance(array, Tensor) else array
    return pd.DataFrame(values, columns=like.columns).infer_objects()


def _encoded(encoding: Encoding, rows: Any, what: str) -> Tensor:
    encoded = encoding.encode(rows, what)
    if what != "the data":  # whose rows were checked when the model was adapted
        encoding.check(encoded, None, what)
    return encoded


def _with_sets(encoding: Encoding, data: Rows, options: Options) -> Reference:
    """A background of its own for each row."""
    sets = as_tensor(options.background, "the background")
    background = _encoded(encoding, sets.flatten(0, 1), "the background")
    background = background.unflatten(0, sets.shape[:2])
    if options.baseline is None or options.word == "sample":
        return Reference("each row's own background", None, background, averaged=True)
    row, about = _given(encoding, data.rows, options.baseline)
    return Reference(about, row, background)


def _sample(encoding: Encoding, source: Rows, options: Options, *, own: bool) -> Reference:
    what, total = "the data" if own else "the background", source.total or len(source)
    if own and len(source) < representatives.LEAST_TO_SAMPLE:
        raise UsageError(
            f"the reference is by default a sample of the data, which takes at least "
            f"{representatives.LEAST_TO_SAMPLE} rows, not {len(source)}; give a background, "
            "such as the training rows, or a baseline"
        )
    if not own and total <= representatives.USED_WHOLE:
        rows = _encoded(encoding, source.rows, what)
        about = "the background's 1 row" if total == 1 else f"the background's {total:,} rows"
        return Reference(about, None, rows, averaged=True)
    picks = options.picks
    if picks is None:
        positions = representatives.candidates(source.rows)
        pool = _encoded(encoding, take(source.rows, positions), what)
        problem = Problem(encoding.model, pool, batch=options.batch or encoding.batch)
        try:
            chosen = representatives.choose(batching.fitted(problem), encoding.names)
        except Exception as error:
            raise UsageError(
                f"the model fails on rows that mix the cells of {what}: {describe(error)}"
            ) from error
        picks = tuple(positions[chosen].tolist())
    rows = _encoded(encoding, take(source.rows, list(picks)), what)
    about = f"{len(picks)} real rows, chosen to stand for the {total:,} of {what}"
    return Reference(about, None, rows, averaged=True, picks=picks)


def _typical(
    encoding: Encoding, source: Rows, word: str, whose: str, groups: Tensor | None
) -> tuple[Tensor, str]:
    """The mean or the median. A column of categories has neither, and takes its commonest value."""
    rows = _encoded(encoding, source.rows, whose)
    flat = rows.flatten(1)
    if word == "median":
        # The lower median is a value of its column.
        row, about = flat.nanmedian(0).values, f"the median of {len(rows):,} rows of {whose}"
    else:
        origin = flat[0].nan_to_num(0).double()  # so that a constant column stays exact
        row, about = origin + (flat - origin).nanmean(0), f"{whose}'s mean"
        if (whole := _whole_mean(encoding, source)) is not None:
            row = whole.to(row).where(whole.isfinite().to(row.device), row)
    names = encoding.names or tuple(map(str, encoding.places or range(flat.shape[1])))
    coded = [at for at, name in enumerate(names) if name in encoding.codes]
    if encoding.codes:
        for at in coded or range(flat.shape[1]):
            filled = flat[:, at][~flat[:, at].isnan()]
            row[at] = filled.mode().values if len(filled) else torch.nan
        about += f", with the commonest value of {', '.join(encoding.codes[:6])}"
        about += f" and {len(encoding.codes) - 6} more" if len(encoding.codes) > 6 else ""
    if groups is not None and len(encoding.shape) == 1 and (hot := _one_hot(flat, groups)):
        for members in hot:
            patterns, counts = flat[:, members].unique(dim=0, return_counts=True)
            row[members] = patterns[counts.argmax()].to(row)
        about += ", with the commonest category of each one-hot group"
    return row.to(rows).view(1, *encoding.shape), about


def _one_hot(rows: Tensor, groups: Tensor) -> list[Tensor]:
    """The masks (columns,) of the groups whose columns hold zeros and at most a single 1 a row."""
    owners = groups[0].expand(rows.shape[1]).to(rows.device)
    found = []
    for group in owners.unique():
        cells = rows[:, owners == group]
        binary = ((cells == 0) | (cells == 1)).all()
        if cells.shape[1] > 1 and binary and (cells.sum(1) <= 1).all():
            found.append(owners == group)
    return found


def _whole_mean(encoding: Encoding, source: Rows) -> Tensor | None:
    """The mean of all of a file's rows, in the columns that the model uses."""
    if source.mean is None:
        return None
    names = names_of(source.rows)
    if names and encoding.names:
        known = set(names) >= set(encoding.names)
        return source.mean[[names.index(name) for name in encoding.names]] if known else None
    mean = source.mean.flatten()
    if len(mean) == np.prod(encoding.shape):
        return mean
    return mean[list(encoding.places)] if encoding.places else None


def _given(encoding: Encoding, like: Any, baseline: Any) -> tuple[Tensor, str]:
    if isinstance(baseline, str):
        word = baseline.strip().lower()
        with suppress(ValueError):
            baseline = 0.0 if word in ("zero", "zeros") else float(word)
    if isinstance(baseline, str):
        raise UsageError(
            f"the baseline must be sample, mean, median, zero, a number or a file, not {baseline!r}"
        )
    about = "a given row"
    made_up = _is_number(baseline)
    if made_up:
        number = float(baseline)
        if not np.isfinite(number):
            raise UsageError("there is a missing or infinite value in the baseline")
        baseline, about = _filled(encoding, like, number), f"{number:g} everywhere"
    rows = rows_like(baseline, like, "the baseline")
    encoding.check_baseline(rows.rows, made_up=made_up)
    encoded = _encoded(encoding, rows.rows, "the baseline")
    return encoded, about if len(rows) == 1 else "a given row for each row"


def _is_number(value: Any) -> bool:
    if isinstance(value, Rows | dict | list | tuple) or is_sparse(value):
        return False
    return np.ndim(value) == 0


def _filled(encoding: Encoding, like: Any, number: float) -> Any:
    if not is_pandas(like):
        return np.full((1, *like.shape[1:]), number)
    for at, (name, cells) in enumerate(like.items()):
        used = encoding.places is None or at in encoding.places
        if used and cells.dtype.kind not in "biuf":
            raise UsageError(
                f"the baseline {number:g} is no value of the column {name!r}; "
                "use sample, median or a row of your own"
            )
    return np.full((1, like.shape[1]), number)
