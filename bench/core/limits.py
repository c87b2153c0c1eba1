"""Limits on the time and the passes of a piece of work, which are checked before each pass."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


class OverLimit(BaseException):
    """The next pass would break a limit. It is no Exception, so that a method cannot swallow it."""


@dataclass
class Meter:
    """What the work has taken. `seconds` is known once it has ended."""

    deadline: float
    most_passes: float
    passes: int = 0
    seconds: float = 0.0


_METERS: ContextVar[tuple[Meter, ...]] = ContextVar("meters", default=())


@contextmanager
def within(deadline: float = math.inf, passes: float = math.inf) -> Iterator[Meter]:
    """`deadline` is a `time.time()`, which other processes can read too. Outer limits still hold."""
    meter, start = Meter(deadline, passes), time.perf_counter()
    token = _METERS.set((*_METERS.get(), meter))
    try:
        yield meter
    finally:
        _METERS.reset(token)
        meter.seconds = time.perf_counter() - start


def spend(passes: int) -> None:
    """Call this before giving the model so many rows."""
    meters = _METERS.get()
    for meter in meters:
        if meter.passes + passes > meter.most_passes or time.time() > meter.deadline:
            raise OverLimit
    for meter in meters:
        meter.passes += passes
