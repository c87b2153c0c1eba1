"""Designs, their weights and a model's grids, kept between calls for whoever asks.

Nothing is kept by default, so the measured cost of a method always includes its set-up.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import Tensor

MOST_BYTES = 2**26

T = TypeVar("T")


class Setups:
    """The set-ups that were used last, up to `MOST_BYTES`."""

    def __init__(self) -> None:
        self._kept: OrderedDict[Hashable, Any] = OrderedDict()
        self._bytes = 0

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Methods that are called meanwhile keep their set-ups here."""
        token = _IN_USE.set(self)
        try:
            yield
        finally:
            _IN_USE.reset(token)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._kept:
            self._kept[key] = make()
            self._bytes += _size(self._kept[key])
        self._kept.move_to_end(key)
        while self._bytes > MOST_BYTES and len(self._kept) > 1:
            self._bytes -= _size(self._kept.popitem(last=False)[1])
        return self._kept[key]


_IN_USE: ContextVar[Setups | None] = ContextVar("setups", default=None)


def prepared(make: Callable[..., T], *arguments: Hashable) -> T:
    """`make(*arguments)`, from the set-ups in use if there are any. The result is only to read."""
    return kept((make, arguments), lambda: make(*arguments))


def kept(key: Hashable, make: Callable[[], T]) -> T:
    """As `prepared`, for what follows from `key` and from the one model that the set-ups serve."""
    setups = _IN_USE.get()
    return make() if setups is None else setups.get(key, make)


def same_rows(kept: Tensor, rows: Tensor) -> bool:
    """Whether what was worked out for the population `kept` holds for `rows`."""
    if kept is rows:
        return True
    alike = (kept.shape, kept.dtype, kept.device) == (rows.shape, rows.dtype, rows.device)
    return alike and kept.allclose(rows, rtol=0, atol=0, equal_nan=True)


def _size(setup: Any) -> int:
    parts = setup if isinstance(setup, tuple) else (setup,)
    return sum(getattr(part, "nbytes", 0) for part in parts)
