"""What a removed feature of a table or an array becomes: one row, or a sample of real rows."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from bench.core import batching
from bench.core.models import Model
from bench.core.problem import Problem
from bench.core.removal import Blur, FromRows, Population, Removal
from bench.errors import UsageError, describe

from . import population, representatives
from .features import PATCHES_ACROSS, image_axes
from .files.sample import Sample
from .names import find
from .options import Options
from .rows import Names, as_tensor, is_pandas, is_sparse, listing, names_of, take

WORDS = ("sample", "mean", "median", "zero", "zeros", "blur")
FROM_ROWS = ("sample", "mean", "median")
LEAST_TO_SAMPLE = 20
USED_WHOLE = 100  # a background of up to so many rows
POOL_ROWS = 1000  # of a file, to choose a reference among
MEDIAN_ROWS = 10_000
POOL_VALUES = 2**21
LISTED_ROWS = 200  # of a sample:N, in its note
_DATA = "the data"  # in messages; its rows are treated otherwise than a background's


class Encoding(Protocol):
    """A model of tensors, and what turns the user's rows into its inputs.

    shape: of one encoded row.
    names: of the columns that the model uses. codes: those of them that hold categories.
    places: where those columns are in the data, unless they are all of them.
    by_position: the model is seen to know its columns only by their order.
    batch: model rows in one pass, if that is settled.
    """

    model: Model
    shape: tuple[int, ...]
    names: Names | None
    codes: tuple[str, ...]
    places: tuple[int, ...] | None
    by_position: bool
    batch: int | None

    def encode(self, rows: Any, what: str = ..., positions: Any = ...) -> Tensor: ...
    def check(self, inputs: Tensor, positions: Any, what: str) -> None: ...
    def check_baseline(self, baseline: Any, *, made_up: bool) -> None: ...


Chosen = tuple[Removal, tuple[int, ...] | None]
"""A removal and, if it is a sample that stands for the data, which rows were chosen."""


@dataclass(frozen=True, kw_only=True)
class Unchosen(FromRows):
    """A population, whose first rows stand in for the chosen ones until a method needs those.

    Choosing takes 65,000 model rows, which is more than a method on the population may cost.
    """

    choose: Callable[[Encoding], Chosen]


def pool_size(word: str | None, width: int, least: int = LEAST_TO_SAMPLE) -> int:
    """How many rows of a file to hold for the baseline `word`, by the width of a row."""
    most = MEDIAN_ROWS if word == "median" else POOL_ROWS
    return max(least, min(most, POOL_VALUES // width))


def not_fixed(need: str) -> UsageError:
    return UsageError(
        f"an explainer fixes its reference when it is built, so {need}, or a baseline row"
    )


def removal_of(
    encoding: Encoding,
    data: Sample,
    options: Options,
    default: str,
    groups: Tensor | None,
    chosen: tuple[int, ...] | None = None,
    *,
    may_wait: bool = False,
) -> Chosen:
    """The removal that the options ask for.

    default: the word that stands where neither a baseline nor a background is given.
    groups: as `Problem.groups`.
    chosen: the rows that an earlier call chose.
    may_wait: the removal may be `Unchosen`.
    """
    given = options.background
    if given is not None and np.ndim(getattr(given, "rows", given)) > len(encoding.shape) + 1:
        return _with_sets(encoding, data, options), None
    source, whose = _source(data, given)
    if encoding.by_position:
        _require_one_order(encoding.names or (), names_of(source.rows) or ())
    baseline = options.baseline
    if baseline is None:
        baseline = default if given is None else "sample"
    word = baseline if options.baseline is None else options.word
    if word == "sample":
        # Adapting the model passed the data's sample through it, and a worker repeats no check.
        is_sample = any(given is own for own in (None, data, data.rows)) and source.larger is None
        checked = is_sample or chosen is not None
        return _sample(encoding, source, whose, options, chosen, checked, may_wait)
    background = None if given is None else _encoded(encoding, source.rows, whose)
    if word == "blur":
        return _blur(encoding.shape, background), None
    if word in ("mean", "median"):
        row, about = _typical(encoding, source, word, whose, groups)
    else:
        row, about = _given(encoding, data.rows, baseline)
    if given is None and default != "zero":  # some rows of the data serve methods that draw on them
        size = pool_size(None, row[0].numel())
        background = encoding.encode(take(data.rows, slice(min(size, USED_WHOLE))))
    return FromRows(about, row, background), None


def _source(data: Sample, background: Any) -> tuple[Sample, str]:
    """The rows that a reference is taken from, and what messages call them."""
    if background is None:
        return data, _DATA
    return _rows_like(background, data.rows, "the background"), "the background"


def some_rows(encoding: Encoding, data: Sample, options: Options, count: int) -> Tensor:
    """Up to `count` encoded rows of the background or else the data: the population's first."""
    source, whose = _source(data, options.background)
    return _drawn(encoding, source, whose, min(count, len(source.larger or source)), True).rows


def _blur(shape: tuple[int, ...], background: Tensor | None) -> Blur:
    """Over half a default patch, which keeps little but its colour."""
    if (axes := image_axes(shape)) is None:
        raise UsageError(f"only images can be blurred, and a row has shape {shape}")
    width = max(1.0, max(shape[axis] for axis in axes) / PATCHES_ACROSS / 2)
    return Blur(f"each image itself, blurred over {width:.0f} pixels", axes, width, background)


def summarised_rows(background: Any) -> Any:
    """The rows of one of SHAP's maskers or k-means summaries. Anything else is left as it is."""
    if not type(background).__module__.startswith("shap."):
        return background
    kind = type(background).__name__
    if kind not in ("Independent", "Partition", "DenseData", "DenseDataWithIndex", "SparseData"):
        raise UsageError(f"SHAP's {kind} holds no rows to use as the background; give the rows")
    rows = background.data
    if hasattr(background, "weights"):
        rows = rows[np.repeat(np.arange(rows.shape[0]), _repeats(background.weights))]
    names = getattr(background, "feature_names", getattr(background, "group_names", None))
    if names is None or list(map(str, names)) == list(map(str, range(len(names)))):
        return rows
    import pandas as pd

    return pd.DataFrame(rows, columns=list(names)).infer_objects()


def _repeats(weights: np.ndarray) -> np.ndarray:
    """How often to repeat rows of these weights: exactly so, if a whole background has room."""
    shares = weights / weights.sum()
    most = max(USED_WHOLE, len(shares))
    for total in range(len(shares), most + 1):
        if np.allclose(shares * total, np.round(shares * total)):
            break
    return np.diff(np.round(shares.cumsum() * total).astype(int), prepend=0)


def _require_one_order(names: Names, background: Names) -> None:
    """For a model without names. Of two orders, one is not the model's, and nothing tells which."""
    places = [place for place in find(names, background) if place is not None]
    if len(places) == len(names) and places != sorted(places):
        raise UsageError(
            f"the model has no column names, and the data ({listing(names)}) and the background "
            f"({listing(background)}) differ in their order; give both in the model's order"
        )


def as_row(given: Any) -> Any:
    """A Series or a dict, as a DataFrame of one row."""
    import pandas as pd

    return pd.DataFrame([given]) if isinstance(given, dict) else given.to_frame().T.infer_objects()


def _rows_like(given: Any, like: Any, what: str) -> Sample:
    """Rows in a form like the data's: a list or an array takes the names of its columns."""
    if isinstance(given, Sample):
        larger = None if given.larger is None else _rows_like(given.larger, like, what)
        return replace(given, rows=_rows_like(given.rows, like, what).rows, larger=larger)
    if hasattr(given, "to_pandas"):  # a table of Arrow's or Polars'
        given = given.to_pandas()
    if is_pandas(given, "Series") or isinstance(given, dict):
        given = as_row(given)
    elif not is_pandas(given) and not is_sparse(given):
        given = _array_like(given, like, what)
    if given.shape[0] == 0:
        raise UsageError(f"{what} has no rows")
    return Sample.of(given)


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


def _encoded(encoding: Encoding, rows: Any, what: str, positions: Tensor | None = None) -> Tensor:
    encoded = encoding.encode(rows, what, positions)
    if what != _DATA:  # whose rows were checked when the model was adapted
        encoding.check(encoded, positions, what)
    return encoded


def _with_sets(encoding: Encoding, data: Sample, options: Options) -> Removal:
    """A background of its own for each row."""
    sets = as_tensor(options.background, "the background")
    background = _encoded(encoding, sets.flatten(0, 1), "the background")
    background = background.unflatten(0, sets.shape[:2])
    if options.sample_size:
        raise UsageError("sample:N takes one background for all rows, and each has its own")
    if options.baseline is None or options.word == "sample":
        return FromRows("each row's own background", None, background, averaged=True)
    row, about = _given(encoding, data.rows, options.baseline)
    return FromRows(about, row, background)


def _sample(
    encoding: Encoding,
    source: Sample,
    whose: str,
    options: Options,
    chosen: tuple[int, ...] | None,
    checked: bool,
    may_wait: bool,
) -> Chosen:
    """checked: the model is known to take all of the rows."""
    if whose == _DATA and len(source) < LEAST_TO_SAMPLE and not options.sample_size:
        raise UsageError(
            "the reference is by default a sample of the data, which takes at least "
            f"{LEAST_TO_SAMPLE} rows, not {len(source)}; give a background, such as the training "
            "rows, or a baseline"
        )
    is_table = len(encoding.shape) == 1 and options.defaults is None
    if options.sample_size:
        drawn = _drawn(encoding, source, whose, options.sample_size, checked)
        return _all_of(replace(drawn, total=len(drawn.rows)), is_table), None
    if whose != _DATA and source.total <= USED_WHOLE:
        rows = _encoded(encoding, source.rows, whose, source.positions)
        about = _all_rows(source.total, whose)
        return _all_of(Population(about, rows, source.positions, source.total), is_table), None
    whole = None
    if is_table:  # first, so that its categories get the same codes in every process
        size = min(population.size(encoding.shape[0]), len(source.larger or source))
        whole = _drawn(encoding, source, whose, size, checked)
    choose = partial(_with_chosen_rows, source, whose, whole, chosen)
    if whole is None or chosen is not None or not may_wait:
        return choose(encoding)
    first = whole.rows[: representatives.ROWS]
    return Unchosen(
        f"the first rows of {whole.about}", None, first, True, whole, choose=choose
    ), None


def _with_chosen_rows(
    source: Sample,
    whose: str,
    whole: Population | None,
    chosen: tuple[int, ...] | None,
    encoding: Encoding,
) -> Chosen:
    if chosen is None:
        cells = source.rows if whole is None else _used_columns(encoding, source.rows)
        chosen = _representatives(encoding, source, whose, representatives.by_content(cells))
    positions = source.positions[list(chosen)]
    rows = _encoded(encoding, take(source.rows, list(chosen)), whose, positions)
    about = f"{len(chosen)} real rows, chosen to stand for the {source.total:,} of {whose}"
    return FromRows(about, None, rows, True, whole, positions), chosen


def rows_note(removal: FromRows) -> str:
    """Which rows a sample holds."""
    assert removal.positions is not None
    numbers = removal.positions.sort().values.tolist()
    note = f"the sample's rows, counting from 0, are {', '.join(map(str, numbers[:LISTED_ROWS]))}"
    if (more := len(numbers) - LISTED_ROWS) > 0:
        note += f" and {more:,} more, which `bench.Explainer` gives as `reference_rows`"
    return note


def _all_of(whole: Population, is_table: bool) -> FromRows:
    """Every method gets all of these rows."""
    return FromRows(
        whole.about, None, whole.rows, True, whole if is_table else None, whole.positions
    )


def _all_rows(total: int, whose: str) -> str:
    return f"{whose}'s {total:,} {'row' if total == 1 else 'rows'}"


def _used_columns(encoding: Encoding, rows: Any) -> Any:
    """So that a column which the model ignores, such as an id, changes no choice of rows."""
    if len(encoding.shape) > 1:
        return rows
    return population.used_columns(rows, encoding.names, encoding.places)


def _drawn(encoding: Encoding, source: Sample, whose: str, count: int, checked: bool) -> Population:
    """So many of the rows, or all if there are no more, in a fixed random order."""
    held, count = source.larger or source, min(count, source.total)
    if count > len(held):
        raise UsageError(f"a sample of {whose} can have at most {len(held):,} rows, not {count:,}")
    if source.larger is not None and len(held) < held.total:
        order = torch.arange(count)  # they were drawn in random order
    else:
        by_content = representatives.by_content(_used_columns(encoding, held.rows))
        order = population.shuffled(by_content)[:count]
    positions = held.positions[order]
    # In torch's own memory, which a plugin's copy can share.
    rows = encoding.encode(take(held.rows, order), whose, positions).clone()
    if not checked:
        encoding.check(rows, positions, whose)
    about = f"a random sample of {count:,} of {_all_rows(held.total, whose)}"
    about = about if count < held.total else _all_rows(count, whose)
    return Population(about, rows, positions, held.total)


def _representatives(
    encoding: Encoding, source: Sample, whose: str, order: Tensor
) -> tuple[int, ...]:
    places = representatives.candidates(order)
    pool = _encoded(encoding, take(source.rows, places), whose, source.positions[places])
    problem = Problem(encoding.model, pool, batch=encoding.batch)
    try:
        best = representatives.choose(batching.fitted(problem), encoding.names)
    except Exception as error:
        raise UsageError(
            f"the model fails on rows that mix the cells of {whose}: {describe(error)}"
        ) from error
    return tuple(places[best].tolist())


def _typical(
    encoding: Encoding, source: Sample, word: str, whose: str, groups: Tensor | None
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


def _whole_mean(encoding: Encoding, source: Sample) -> Tensor | None:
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
            f"the baseline must be sample, mean, median, zero, sample:N, a number or a file, "
            f"not {baseline!r}"
        )
    about = "a given row"
    made_up = _is_number(baseline)
    if made_up:
        number = float(baseline)
        if not np.isfinite(number):
            raise UsageError("there is a missing or infinite value in the baseline")
        baseline, about = _filled(encoding, like, number), f"{number:g} everywhere"
    rows = _rows_like(baseline, like, "the baseline")
    encoding.check_baseline(rows.rows, made_up=made_up)
    encoded = _encoded(encoding, rows.rows, "the baseline")
    return encoded, about if len(rows) == 1 else "a given row for each row"


def _is_number(value: Any) -> bool:
    if isinstance(value, Sample | dict | list | tuple) or is_sparse(value):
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
