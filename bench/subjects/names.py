"""Finding names among others, whatever their letter case and outer spaces."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from bench.errors import UsageError

from .rows import listing


def find(
    wanted: Sequence[str], labels: Sequence[Any], underscores: bool = False
) -> list[int | None]:
    """Where each name is among `labels`, or None if it matches none or several.

    Exact matches come first, and no label is matched twice.
    underscores: a space or sign also matches "_", which LightGBM and skl2onnx put in its place.
    """
    spellings: list[Callable[[str], str]] = [str, _folded]
    if underscores:
        spellings.append(lambda name: re.sub(r"\W", "_", _folded(name)).strip("_"))
    found: list[int | None] = [None] * len(wanted)
    for spelt in spellings:
        free, taken = defaultdict(list), set(found)
        for place, label in enumerate(labels):
            if place not in taken:
                free[spelt(str(label))].append(place)
        for index, name in enumerate(wanted):
            if found[index] is None and len(free[spelt(name)]) == 1:
                found[index] = free[spelt(name)].pop()
    return found


def _folded(name: str) -> str:
    return name.strip().casefold()


def spelt_as(asked: Sequence[str], names: Sequence[str]) -> list[str]:
    """`asked` in the spelling of `names`. What is not found stays as it is."""
    distinct = list(dict.fromkeys(asked))
    places = zip(distinct, find(distinct, names), strict=True)
    spelt = {name: names[place] for name, place in places if place is not None}
    return [spelt.get(name, name) for name in asked]


def columns_in(
    wanted: Sequence[str],
    labels: Sequence[Any],
    what: str,
    owner: str = "the model",
    underscores: bool = False,
) -> list[int]:
    """Where each of the owner's columns is among the labels of `what`, which must have them all."""
    found = find(wanted, labels, underscores)
    missing = [name for name, place in zip(wanted, found, strict=True) if place is None]
    if not missing:
        return [place for place in found if place is not None]
    counts = Counter(_folded(str(label)) for label in labels)
    if twice := [name for name in missing if counts[_folded(name)] > 1]:
        raise UsageError(f"{what} has more than one column named {listing(twice)}")
    message = f"{what} lacks the column {listing(missing)}, which {owner} has"
    if extra := [label for place, label in enumerate(labels) if place not in found]:
        message += f", and has the column {listing(extra)}, which {owner} does not"
    raise UsageError(message)
