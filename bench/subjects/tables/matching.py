"""Which of a table's columns is which of a model's."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from bench.errors import UsageError

from ..rows import Names, listing


class Unfit(UsageError):
    """The model does not take rows like these."""


@dataclass(frozen=True)
class Inputs:
    """What a model tells of its columns.

    unused: the places of those that it drops unread.
    underscores: whether it has put "_" for each space in the names, as LightGBM does.
    """

    names: Names | None = None
    width: int | None = None
    unused: frozenset[int] = frozenset()
    underscores: bool = False


def are_names(labels: Sequence[Any] | None) -> bool:
    """Whether a table has names, and not the numbers that pandas gives a file without a header."""
    return labels is not None and not all(isinstance(label, Integral) for label in labels)


def find(
    wanted: Sequence[str], labels: Sequence[Any], underscores: bool = False
) -> list[int | None]:
    """Where each name is among `labels`: exactly, or else but for case and outer spaces."""
    spellings: list[Callable[[str], str]] = [str, lambda name: name.strip().casefold()]
    if underscores:
        spellings.append(lambda name: name.strip().casefold().replace(" ", "_").strip("_"))
    found: list[int | None] = [None] * len(wanted)
    for spelt in spellings:
        free, taken = defaultdict(list), set(found)
        for place, label in enumerate(labels):
            if place not in taken:
                free[spelt(str(label))].append(place)
        for index, name in enumerate(wanted):
            places = free[spelt(name)] if found[index] is None else []
            if len(places) > 1:
                raise Unfit(f"the data has more than one column named {name!r}")
            if places:
                found[index] = places.pop()
    return found


def lacking(
    wanted: Sequence[str], found: Sequence[int | None], labels: Sequence[Any], what: str
) -> Unfit:
    missing = [name for name, place in zip(wanted, found, strict=True) if place is None]
    message = f"{what} lacks the column {listing(missing)}, which the model has"
    if extra := [label for place, label in enumerate(labels) if place not in found]:
        message += f", and has the column {listing(extra)}, which the model does not"
    return Unfit(message)


def described(labels: Sequence[Any] | None, width: int) -> str:
    return f"{width} columns ({listing(labels or ())})" if are_names(labels) else f"{width} columns"


def match(inputs: Inputs, labels: Sequence[Any] | None, width: int) -> dict[int, int] | None:
    """For each column that the model uses, its place in the table. None if they go by position."""
    if inputs.names is not None and labels is not None:
        used = [place for place in range(len(inputs.names)) if place not in inputs.unused]
        wanted = [inputs.names[place] for place in used]
        found = find(wanted, labels, inputs.underscores)
        # Boosters number the columns of an array, and such numbers need not be the table's.
        numbered = inputs.names == tuple(map(str, range(len(inputs.names))))
        if None not in found and (not numbered or width == len(wanted)):
            return {own: place for own, place in zip(used, found, strict=True) if place is not None}
        if are_names(labels) and not numbered:
            raise lacking(wanted, found, labels, "the data")
    if inputs.width not in (None, width):
        raise Unfit(
            f"the model takes {inputs.width} columns, but the data has {described(labels, width)}"
        )
    return None
