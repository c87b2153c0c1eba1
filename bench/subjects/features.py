"""What counts as one feature of a table or an array: a number, a group, a slice or a patch."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench import terminal
from bench.core.case import unlike
from bench.errors import UsageError, describe, unknown

from . import related
from .names import spelt_as
from .options import Options
from .rows import Names, listing

LARGE_IMAGE = 32 * 32  # pixels; beyond this, patches are the default
PATCHES_ACROSS = 7
NOTED_SETS = 8  # of related columns, in a note
NOTED_LETTERS = 400  # of the columns of one such set


@dataclass(frozen=True)
class Features:
    """A row's features. `groups` are as in `Problem`, or None where each number is one."""

    groups: Tensor | None
    names: Names | None
    note: str = ""


def choose(options: Options, shape: tuple[int, ...], names: Names | None) -> Features:
    """The features that the options ask for, of rows of this shape with these column names."""
    groups = _parsed(options.named_groups) if options.named_groups else options.groups
    if (groups is not None or options.group) and options.by is not None:
        raise UsageError("give by or groups, not both")
    if isinstance(groups, Mapping):
        return _by_name(groups, shape, names)
    if groups is not None:
        return _by_number(groups, shape, names)
    if options.by is None:
        return Features(None, names)
    kind, _, number = options.by.strip().lower().partition(":")
    if kind == "axis" and number.removeprefix("-").isdecimal():
        return _by_axis(int(number), shape, names)
    if kind == "pixel" and not number:
        return patches(shape, 1)
    if kind == "patch" and (not number or (number.isdecimal() and int(number) > 0)):
        return patches(shape, int(number) if number else None)
    raise UsageError(f"by must be axis:N, patch:N or pixel for these rows, not {options.by!r}")


def row_shape(shape: str | Sequence[int] | None, own: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that the option `shape` gives to rows of their `own`."""
    if shape is None:
        return own
    text = shape if isinstance(shape, str) else ",".join(map(str, shape))
    parts = re.split(r"\s*[,x×]\s*", text.strip("()[], "))
    if not all(part.isdecimal() for part in parts):
        raise UsageError(f"shape must be whole numbers, such as 1,8,8, not {shape!r}")
    row = tuple(map(int, parts))
    if math.prod(row) != math.prod(own):
        raise UsageError(
            f"shape {row} holds {math.prod(row):,} numbers, but a row has {math.prod(own):,}; "
            "drop any column that is not a feature"
        )
    return row


def image_axes(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """Where the height and the width are in a row of this shape, if it is an image."""
    if len(shape) == 3 and shape[0] <= 4:
        return 1, 2
    return (0, 1) if len(shape) == 3 and shape[2] <= 4 else None


def is_large_image(shape: tuple[int, ...]) -> bool:
    axes = image_axes(shape)
    return axes is not None and math.prod(shape[axis] for axis in axes) > LARGE_IMAGE


def patches(shape: tuple[int, ...], side: int | None = None) -> Features:
    """Squares of `side` pixels, with all their channels; by default seven along the longer edge."""
    if len(shape) not in (2, 3):
        raise UsageError(f"only images have patches and pixels, and a row has shape {shape}")
    down, across = image_axes(shape) or (len(shape) - 2, len(shape) - 1)
    side = side or math.ceil(max(shape[down], shape[across]) / PATCHES_ACROSS)
    lines, columns = (torch.arange(shape[axis]) // side for axis in (down, across))
    height, width = int(lines[-1]) + 1, int(columns[-1]) + 1
    sizes = [size if axis in (down, across) else 1 for axis, size in enumerate(shape)]
    groups = (lines[:, None] * width + columns).view(1, *sizes)
    if side == 1:
        return Features(groups, None, "a feature is a pixel")
    names = tuple(f"patch {line},{column}" for line in range(height) for column in range(width))
    return Features(groups, names, f"a feature is a patch of {side} × {side} pixels")


def _by_axis(axis: int, shape: tuple[int, ...], names: Names | None) -> Features:
    if not 1 <= abs(axis) <= len(shape):
        raise UsageError(
            f"the data has shape (rows, {', '.join(map(str, shape))}), "
            f"so the axis must be from 1 to {len(shape)}, not {axis}"
        )
    if len(shape) == 1:
        return Features(None, names)
    within = axis - 1 if axis > 0 else len(shape) + axis
    sizes = [size if at == within else 1 for at, size in enumerate(shape)]
    steps = torch.arange(shape[within])
    note = f"a feature is a position along axis {within + 1}, with the rows on axis 0"
    return Features(steps.view(1, *sizes), tuple(map(str, steps.tolist())), note)


def related_sets(
    features: Features, rows: Tensor, names: Names | None, codes: Names
) -> dict[str, list[str]]:
    """By a name for each, the related columns among those of `rows` that are in no group."""
    columns = _columns(names, rows.shape[1])
    alone = np.arange(len(columns))
    if features.groups is not None:
        owners = features.groups[0].expand(len(columns)).numpy()
        alone = alone[np.bincount(owners)[owners] == 1]
    own = [columns[at] for at in alone]
    cells = rows[: related.rows_wanted(len(columns))].double().numpy(force=True)[:, alone]
    found: dict[str, list[str]] = {}
    taken = {*columns, *(features.names or ())}
    for places in related.sets(cells, np.isin(own, codes), own) if own else ():
        members = [own[at] for at in places]
        found[name := unlike(related.title(members), taken)] = members
        taken.add(name)
    return found


def with_sets(
    options: Options, sets: dict[str, list[str]], width: int, names: Names | None
) -> Features:
    """The features of the options' own groups, with one more for each of the related `sets`."""
    groups = _parsed(options.named_groups) | sets
    if not groups:
        return Features(None, names, "no columns are related enough to be grouped")
    listed = [f"{name} is {listing(members, 8)}" for name, members in sets.items()]
    more = [f"and {len(listed) - NOTED_SETS:,} more"] if len(listed) > NOTED_SETS else []
    features = _by_name(groups, (width,), names)
    return replace(features, note="; ".join([features.note, *listed[:NOTED_SETS], *more]))


def related_note(sets: dict[str, list[str]], width: int, names: Names | None) -> str:
    """With the options that group the first of the `sets`."""
    columns, words, shown = _columns(names, width), [], 0
    for name, members in sets.items():
        patterns = _patterns(members, columns)
        if shown < NOTED_SETS and sum(map(len, patterns)) <= NOTED_LETTERS:
            words += [word for pattern in patterns for word in ("--group", f"{name}={pattern}")]
            shown += 1
    note = "related columns can get large values of opposite signs; to make one feature of each set"
    if not shown:
        return f"{note}, such as {listing(next(iter(sets.values())))}, add --group auto"
    others = f", which also joins {len(sets) - shown:,} more" if shown < len(sets) else ""
    return f"{note}, add {terminal.command_line(words)} (or --group auto{others})"


def _patterns(members: list[str], columns: Names) -> list[str]:
    """The fewest patterns that match just these columns."""
    for pattern in (related.shared_start(members) + "*", ",".join(members)):
        with suppress(UsageError):
            if pattern != "*" and _matches(pattern, columns) == members:
                return [pattern]
    return members


def _columns(names: Names | None, width: int) -> Names:
    return names or tuple(map(str, range(width)))


def _parsed(texts: Sequence[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for text in texts:
        name, _, pattern = text.partition("=")
        if not name.strip() or not pattern:
            raise UsageError(
                f"write a group as NAME=PATTERN, such as Home=Home_*, or auto, not {text!r}"
            )
        groups.setdefault(name.strip(), []).append(pattern)
    return groups


def _by_name(groups: Mapping[Any, Any], shape: tuple[int, ...], names: Names | None) -> Features:
    if len(shape) > 1:
        raise UsageError("only a table's columns group by name; give integers in a row's shape")
    columns = _columns(names, shape[0])
    owners: dict[str, str] = {}
    for group, patterns in groups.items():
        for pattern in [patterns] if isinstance(patterns, str | int) else patterns:
            for column in _matches(str(pattern), columns):
                if owners.setdefault(column, str(group)) != str(group):
                    raise UsageError(
                        f"column {column!r} is in two groups, {owners[column]!r} and {group!r}"
                    )
    if taken := [name for name in columns if name not in owners and name in owners.values()]:
        raise UsageError(f"the group {taken[0]!r} has the name of a column outside it")
    each = [owners.get(column, column) for column in columns]
    number = {name: at for at, name in enumerate(dict.fromkeys(each))}
    note = f"{len(owners):,} columns are grouped as {listing([str(name) for name in groups], 20)}"
    return Features(torch.tensor([[number[name] for name in each]]), tuple(number), note)


def _matches(pattern: str, columns: Names) -> list[str]:
    """The columns that a name stands for, or a pattern with * and ?, or several with commas."""
    if pattern in columns:
        return [pattern]
    if (name := spelt_as([pattern], columns)[0]) in columns:
        return [name]
    literal = pattern.replace("[", "[[]")  # brackets are common in names, as in age[years]
    found = [column for column in columns if fnmatchcase(column, literal)]
    found = found or [c for c in columns if fnmatchcase(c.casefold(), literal.casefold())]
    if found:
        return found
    if len(parts := re.split(r"\s*,\s*", pattern)) > 1:
        return [column for part in parts for column in _matches(part, columns)]
    if len(columns) <= 20:
        raise unknown("column", pattern, columns)
    raise UsageError(f"no column matches {pattern!r} in {listing(columns)}")


def _by_number(groups: Any, shape: tuple[int, ...], names: Names | None) -> Features:
    try:
        given = torch.as_tensor(groups).cpu()
        fits = torch.broadcast_shapes(given.shape, (1, *shape)) == (1, *shape)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"groups must be in a row's shape, {shape}: {describe(error)}") from None
    if not fits or given.is_floating_point():
        raise UsageError(f"groups must be integers in a row's shape, {shape}")
    labels, numbers = given.unique(return_inverse=True)
    while numbers.ndim <= len(shape):
        numbers = numbers[None]
    own = [f"group {label}" for label in labels.tolist()]
    if names and numbers.shape == (1, len(names)):
        sizes = numbers[0].bincount().tolist()
        for name, number in zip(names, numbers[0].tolist(), strict=True):
            if sizes[number] == 1:
                own[number] = name
    return Features(numbers, tuple(own), f"the numbers of a row form {len(own):,} groups")


def cells_of_groups(table: Any, groups: Tensor, names: Names | None) -> Any:
    """A DataFrame with a column for each feature, from the cells (rows, columns) of a table.

    A group shows its one filled column, as when one-hot, or else how many it holds.
    """
    import pandas as pd

    frame = pd.DataFrame(table).reset_index(drop=True)
    labels = np.array(names or range(frame.shape[1]), dtype=object)
    owners = groups[0].expand(len(labels)).numpy()
    shown = {}
    for group in range(owners.max() + 1):
        (members,) = (owners == group).nonzero()
        some = frame.iloc[:, members]
        if len(members) == 1:
            shown[group] = some.iloc[:, 0]
            continue
        filled = ~some.isin([0, False, "0"]).to_numpy(bool)
        one = labels[members][filled.argmax(1)]
        shown[group] = np.where(filled.sum(1) == 1, one, f"{len(members)} columns")
    return pd.DataFrame(shown)


def pixels_of(values: Tensor) -> Tensor | None:
    """An image's numbers, stretched to bytes for display."""
    if (axes := image_axes(tuple(values.shape))) is None:
        return None
    pixels = (values if axes == (0, 1) else values.permute(1, 2, 0)).float().cpu()
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].expand(-1, -1, 3)
    low, high = pixels.aminmax()
    return ((pixels - low) / (high - low).clamp(min=1e-12) * 255).round().to(torch.uint8)


def maps_of(values: Tensor, shape: tuple[int, ...], groups: Tensor | None) -> np.ndarray | None:
    """(rows, height, width): features' values, spread evenly over the pixels of images."""
    if (axes := image_axes(shape)) is None:
        return None
    numbers = values.detach().float().cpu()
    if groups is not None:
        owners = groups.cpu().expand(1, *shape)[0]
        numbers = (numbers / owners.flatten().bincount(minlength=numbers.shape[1]))[:, owners]
    return numbers.sum(3 if axes == (0, 1) else 1).numpy()
