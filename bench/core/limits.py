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
    """Raise OverLimit at once if so many passes would end after the deadline.

    This is for work in batches so long that `spend` would stop it too late. `run_rows(n)` makes n
    of the passes, up to `most_rows`, to time them.
    """
    deadline = min((meter.deadline for meter in _METERS.get()), default=math.inf)
    if deadline == math.inf:
        return
    needed = math.inf
    # A first call may be slow, and a small one is mostly overhead. So larger ones follow.
    for rows in (min(size, most_rows) for size in (1, 8, 64, most_rows)):
        with within() as call:
            run_rows(rows)
        needed = min(needed, passes * call.seconds / rows)
        if time.time() + needed <= deadline:
            return
        if rows > 1 and call.seconds > 1:  # long enough to be believed
            break
    raise OverLimit(needed)
