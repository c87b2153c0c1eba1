"""Limits on the time and the passes of a piece of work, which are checked before each pass."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


class OverLimit(BaseException):
    """The next pass would break a limit. It is no Exception, so that a method cannot swallow it.

    seconds: what the work would take, if that is known.
    """

    def __init__(self, seconds: float = 0.0) -> None:
        self.seconds = seconds


@dataclass
class Meter:
    """What the work has taken."""

    deadline: float
    most_passes: float
    start: float
    passes: int = 0
    end: float | None = None

    @property
    def seconds(self) -> float:
        return (self.end or time.perf_counter()) - self.start


_METERS: ContextVar[tuple[Meter, ...]] = ContextVar("meters", default=())


@contextmanager
def within(deadline: float = math.inf, passes: float = math.inf) -> Iterator[Meter]:
    """`deadline` is a `time.time()`, which holds in any process. Outer limits still apply."""
    meter = Meter(deadline, passes, time.perf_counter())
    token = _METERS.set((*_METERS.get(), meter))
    try:
        yield meter
    finally:
        _METERS.reset(token)
        meter.end = time.perf_counter()


def spend(passes: int) -> None:
    """Call this before giving the model so many rows."""
    meters = _METERS.get()
    for meter in meters:
        if meter.passes + passes > meter.most_passes or time.time() > meter.deadline:
            raise OverLimit
    for meter in meters:
        meter.passes += passes


def require_time(passes: int, run_rows: Callable[[int], object], most_rows: int) -> None:
    """Before so many passes in batches that cannot be stopped. `run_rows(n)` times n of them."""
    deadline = min((meter.deadline for meter in _METERS.get()), default=math.inf)
    rows, each = 1, math.inf
    # Ever larger calls, until the passes are seen to fit: a small one is mostly overhead.
    while time.time() + passes * each > deadline:
        with within() as call:
            run_rows(rows)
        before, each = each, min(each, call.seconds / rows)
        is_sure = before < math.inf and (rows == most_rows or call.seconds > 1)
        if is_sure and time.time() + passes * each > deadline:
            raise OverLimit(passes * each)
        rows = min(most_rows, 8 * rows)
