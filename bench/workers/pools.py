"""Where jobs run: in this process, in a supervised worker for each core, or on a cluster."""

import io
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from bench.core.models import ALL_ROWS
from bench.errors import UsageError
from bench.registry import plugins

from . import shipping
from .cluster import Cluster
from .jobs import Job, JobResult, Pool, Setup, finished, sending
from .shipping import Parcel
from .supervisor import Workers, default_jobs

JOBS_IN_VIEW = 32  # for each worker to choose among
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

    def submit(self, job: Job) -> Future[JobResult]:
        printed, errors = _Tee(), io.StringIO()
        with redirect_stdout(printed), redirect_stderr(errors):
            value = job.call()
        return finished(JobResult(value, log=printed.getvalue() + errors.getvalue()))

    def model_rows(self) -> int:
        return ALL_ROWS.rows - self.rows_before

    def close(self) -> None:
        pass


class Local:
    """Each worker keeps to the groups that it has begun, for as long as they have jobs."""

    def __init__(self, setup: Setup, jobs: int) -> None:
        self.capacity = JOBS_IN_VIEW * jobs
        self.workers = Workers(setup, jobs)
        self.threads = ThreadPoolExecutor(jobs)
        self.queue: list[tuple[Job, bytes, Future[JobResult]]] = []
        self.begun_by: dict[Hashable, set[int]] = defaultdict(set)  # threads, by group
        self.lock = threading.Lock()

    def share(self, value: T) -> Parcel[T]:
        return shipping.packed(value, self.workers.folder, lambda path: partial(Path, path))

    def submit(self, job: Job) -> Future[JobResult]:
        return sending(job, partial(self._enqueue, job))

    def _enqueue(self, job: Job, packed: bytes) -> Future[JobResult]:
        future: Future[JobResult] = Future()
        with self.lock:
            self.queue.append((job, packed, future))
        self.threads.submit(self._run_one)
        return future

    def _run_one(self) -> None:
        me = threading.get_ident()
        with self.lock:
            others = [self.begun_by[job.group] for job, _, _ in self.queue]
            suited = (place for place, begun in enumerate(others) if me in begun or not begun)
            job, packed, future = self.queue.pop(next(suited, 0))
            self.begun_by[job.group].add(me)
        try:
            future.set_result(self.workers.run(packed, job.timeout, job.deadline))
        except Exception as error:
            future.set_exception(error)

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


def drain(pool: Pool, waiting: deque[tuple[K, Job]]) -> Iterator[tuple[K, JobResult]]:
    """Run each (key, job), and yield as they finish. The caller may add more meanwhile."""
    done: SimpleQueue[tuple[K, Future[JobResult]]] = SimpleQueue()

    def report(key: K, future: Future[JobResult]) -> None:
        done.put((key, future))

    running = 0
    while waiting or running:
        while waiting and running < pool.capacity:
            key, job = waiting.popleft()
            pool.submit(job).add_done_callback(partial(report, key))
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
    waiting = deque((index, Job(partial(function, item))) for index, item in enumerate(items))
    with closing(open_pool(jobs)) as pool:
        for index, result in drain(pool, waiting):
            if result.status != "ok":
                raise UsageError(result.reason)
            yield index, result.value
