"""Which of a table's columns is which of a model's."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from ..names import columns_in, find
from ..rows import Names, Unfit, listing

BY_POSITION = "the model has no column names, so the columns are matched by position"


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


def described(labels: Sequence[Any] | None, width: int) -> str:
    return f"{width} columns ({listing(labels or ())})" if are_names(labels) else f"{width} columns"


def _match(inputs: Inputs, labels: Sequence[Any] | None, width: int) -> dict[int, int] | None:
    """For each column that the model uses, its place in the table. None if they go by position."""
    if inputs.names is not None and labels is not None:
        used = [place for place in range(len(inputs.names)) if place not in inputs.unused]
        wanted = [inputs.names[place] for place in used]
        has_all = None not in find(wanted, labels, inputs.underscores)
        if inputs.numbered:
            by_name = has_all and width == len(wanted)
        else:
            by_name = has_all or are_names(labels)
        if by_name:
            places = columns_in(wanted, labels, "the data", underscores=inputs.underscores)
            return dict(zip(used, places, strict=True))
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
            if are_names(labels) and self.names is not None:
                return columns_in(self.names, labels, what)
            # Numbers as labels, such as 0, 1, 3 once column 2 is dropped.
            if self.labels and not are_names(self.labels):
                wanted = [str(label) for label in self.labels]
                if width in (len(wanted), self.width) and None not in find(wanted, labels):
                    return columns_in(wanted, labels, what)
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
