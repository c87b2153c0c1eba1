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

    @property
    def numbered(self) -> bool:
        """CatBoost numbers the columns of an array, and such names need not be the table's."""
        return self.names == tuple(map(str, range(self.width or 0)))


def are_names(labels: Sequence[Any] | None) -> bool:
    """Whether a table has names, and not the numbers that pandas gives a file without a header."""
    return labels is not None and not all(isinstance(label, Integral) for label in labels)


def _find(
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


def _lacking(
    wanted: Sequence[str], found: Sequence[int | None], labels: Sequence[Any], what: str
) -> Unfit:
    missing = [name for name, place in zip(wanted, found, strict=True) if place is None]
    message = f"{what} lacks the column {listing(missing)}, which the model has"
    if extra := [label for place, label in enumerate(labels) if place not in found]:
        message += f", and has the column {listing(extra)}, which the model does not"
    return Unfit(message)


def described(labels: Sequence[Any] | None, width: int) -> str:
    return f"{width} columns ({listing(labels or ())})" if are_names(labels) else f"{width} columns"


def _match(inputs: Inputs, labels: Sequence[Any] | None, width: int) -> dict[int, int] | None:
    """For each column that the model uses, its place in the table. None if they go by position."""
    if inputs.names is not None and labels is not None:
        used = [place for place in range(len(inputs.names)) if place not in inputs.unused]
        wanted = [inputs.names[place] for place in used]
        found = _find(wanted, labels, inputs.underscores)
        if None not in found and (not inputs.numbered or width == len(wanted)):
            return {own: place for own, place in zip(used, found, strict=True) if place is not None}
        if are_names(labels) and not inputs.numbered:
            raise _lacking(wanted, found, labels, "the data")
    if inputs.width not in (None, width):
        raise Unfit(
            f"the model takes {inputs.width} columns, but the data has {described(labels, width)}"
        )
    return None


@dataclass(frozen=True)
class Layout:
    """Where the columns in use lie. All but `order` and `fitted` go in the data's order.

    width, positions, labels: the sample's width, their places in it, and its labels for them.
    names: what reports call them.
    order, fitted: the model's order of them, and its own labels in that order.
    by_name: whether they were matched to the model's by name, and not by position.
    """

    width: int
    positions: tuple[int, ...]
    labels: tuple[Any, ...] | None
    names: Names | None
    order: tuple[int, ...]
    fitted: tuple[Any, ...]
    by_name: bool

    def places(self, labels: list[Any] | None, width: int, what: str) -> Sequence[int]:
        """Where they lie in other rows."""
        if labels is not None:
            if tuple(labels) == self.labels:
                return range(width)
            named = are_names(labels) and self.names is not None
            wanted = self.names if named else self.labels
            if wanted is not None and (named or not are_names(self.labels)):
                wanted = tuple(map(str, wanted))
                found = _find(wanted, labels)
                if None not in found and (named or width in (len(wanted), self.width)):
                    return [place for place in found if place is not None]
                if named:
                    raise _lacking(wanted, found, labels, what)
        if width == len(self.positions):
            return range(width)
        if width == self.width:
            return self.positions
        raise Unfit(
            f"the model takes {len(self.positions)} columns, "
            f"but {what} has {described(labels, width)}"
        )


def layout_of(inputs: Inputs, labels: Sequence[Any] | None, width: int) -> Layout:
    places = _match(inputs, labels, width)
    if places is None or labels is None:
        everything = tuple(range(width))
        own = None if labels is None else tuple(labels)
        names = _names(own)
        if not are_names(labels) and inputs.names is not None and not inputs.numbered:
            names = inputs.names
        fitted = inputs.names or own or everything
        return Layout(width, everything, own, names, everything, fitted, by_name=False)
    positions = tuple(sorted(places.values()))
    column_at = {at: column for column, at in enumerate(positions)}
    own = tuple(labels[at] for at in positions)
    fitted = tuple((inputs.names or ())[place] for place in places)
    if inputs.underscores:  # other members of an ensemble know the names with their spaces
        fitted = tuple(labels[at] for at in places.values())
    order = tuple(column_at[at] for at in places.values())
    return Layout(width, positions, own, _names(own), order, fitted, by_name=True)


def _names(labels: tuple[Any, ...] | None) -> Names | None:
    if labels is None or labels == tuple(range(len(labels))):
        return None
    return tuple(map(str, labels))
