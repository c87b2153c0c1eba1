"""Where jobs run: in this process, in a supervised worker for each core, or on a cluster."""

import io
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from bench.core.models import ALL_ROWS
from bench.errors import UsageError
from bench.registry import plugins

from . import cells, shipping
from .cluster import Cluster
from .jobs import Job, JobResult, Pool, Setup, finished, sending
from .shipping import Parcel
from .workers import Workers, default_jobs

WAKE_SECONDS = 0.2  # on Windows, Ctrl-C does not end a wait
K = TypeVar("K")
T = TypeVar("T")


class _Tee(io.StringIO):
    """Keeps what is printed for the log, and shows it, since a debugger may be asking."""

    def __init__(self) -> None:
        super().__init__()
        self.shown = sys.stderr

    def write(self, text: str) -> int:
        self.shown.write(text)
        self.shown.flush()
        return super().write(text)


class InProcess:
    capacity = 1

    def __init__(self) -> None:
        self.rows_before = ALL_ROWS.rows

    def share(self, value: T) -> Parcel[T]:
        return Parcel(lambda: value)

    def submit(self, job: Job, timeout: float) -> Future[JobResult]:
        printed, errors = _Tee(), io.StringIO()
        with redirect_stdout(printed), redirect_stderr(errors):
            value = job()
        return finished(JobResult(value, log=printed.getvalue() + errors.getvalue()))

    def model_rows(self) -> int:
        return ALL_ROWS.rows - self.rows_before

    def close(self) -> None:
        cells.forget()


class Local:
    def __init__(self, setup: Setup, jobs: int) -> None:
        self.capacity = 2 * jobs
        self.workers = Workers(setup, jobs)
        self.threads = ThreadPoolExecutor(jobs)

    def share(self, value: T) -> Parcel[T]:
        return shipping.packed(value, self.workers.folder, lambda path: partial(Path, path))

    def submit(self, job: Job, timeout: float) -> Future[JobResult]:
        return sending(job, lambda packed: self.threads.submit(self.workers.run, packed, timeout))

    def model_rows(self) -> int:
        return self.workers.model_rows()

    def close(self) -> None:
        self.workers.close()
        self.threads.shutdown(cancel_futures=True)


def open_pool(
    jobs: int | None, threads: int = 1, memory_mb: float | None = None, scheduler: str | None = None
) -> Pool:
    setup = Setup(plugins.loaded(), threads, memory_mb)
    if scheduler is not None:
        return Cluster(scheduler, setup)
    jobs = default_jobs(threads) if jobs is None else jobs
    return Local(setup, jobs) if jobs else InProcess()


def drain(pool: Pool, waiting: deque[tuple[K, Job, float]]) -> Iterator[tuple[K, JobResult]]:
    """Run each (key, job, timeout), and yield as they finish. The caller may add more meanwhile."""
    done: SimpleQueue[tuple[K, Future[JobResult]]] = SimpleQueue()

    def report(key: K, future: Future[JobResult]) -> None:
        done.put((key, future))

    running = 0
    while waiting or running:
        while waiting and running < pool.capacity:
            key, job, timeout = waiting.popleft()
            pool.submit(job, timeout).add_done_callback(partial(report, key))
            running += 1
        try:
            key, future = done.get(timeout=WAKE_SECONDS)
        except Empty:
            continue
        running -= 1
        yield key, future.result()


def parallel_map(
    function: Callable[[Any], T], items: Iterable[Any], *, jobs: int | None = None
) -> Iterator[tuple[int, T]]:
    """Yield (index, function(item)) as each finishes. A job that is lost raises UsageError."""
    waiting: deque[tuple[int, Job, float]] = deque(
        (index, partial(function, item), math.inf) for index, item in enumerate(items)
    )
    with closing(open_pool(jobs)) as pool:
        for index, result in drain(pool, waiting):
            if result.status != "ok":
                raise UsageError(result.reason)
            yield index, result.value
