"""Where jobs run: in this process, or in a supervised worker for each core."""

import io
import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, redirect_stderr, redirect_stdout
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

import cloudpickle

from bench.errors import UsageError, describe
from bench.registry import plugins

from . import cells
from .workers import Outcome, Setup, Worker, default_jobs

Job = Callable[[], Any]
K = TypeVar("K")
T = TypeVar("T")


class Pool(Protocol):
    @property
    def capacity(self) -> int:
        """How many jobs to hand over before waiting for one."""

    def submit(self, job: Job, timeout: float) -> Future[Outcome]: ...

    def close(self) -> None:
        """Stop at once, and leave no process behind."""


def finished(outcome: Outcome) -> Future[Outcome]:
    future: Future[Outcome] = Future()
    future.set_result(outcome)
    return future


def sending(job: Job, send: Callable[[bytes], Future[Outcome]]) -> Future[Outcome]:
    try:
        pickled = cloudpickle.dumps(job)
    except Exception as error:
        reason = f"cannot be sent to a worker ({describe(error)}); --jobs 0 runs it in this process"
        return finished(Outcome(status="failed", reason=reason))
    return send(pickled)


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

    def submit(self, job: Job, timeout: float) -> Future[Outcome]:
        printed, errors = _Tee(), io.StringIO()
        with redirect_stdout(printed), redirect_stderr(errors):
            value = job()
        return finished(Outcome(value, log=printed.getvalue() + errors.getvalue()))

    def close(self) -> None:
        cells.forget()


class Workers:
    """A worker for each thread that asks, made on its first job."""

    def __init__(self, setup: Setup, count: int) -> None:
        self.make = partial(Worker, setup, count)
        self.by_thread: dict[int, Worker] = {}
        self.closed = False
        self.lock = threading.Lock()

    def run(self, job: bytes, timeout: float) -> Outcome:
        with self.lock:
            if self.closed:
                return Outcome(status="failed", reason="the run was stopped")
            thread = threading.get_ident()
            if thread not in self.by_thread:
                self.by_thread[thread] = self.make()
        return self.by_thread[thread].run(job, timeout)

    def close(self) -> None:
        with self.lock:
            self.closed = True
        for worker in self.by_thread.values():
            worker.close()


class Local:
    def __init__(self, setup: Setup, jobs: int) -> None:
        self.capacity = 2 * jobs
        self.workers = Workers(setup, jobs)
        self.threads = ThreadPoolExecutor(jobs)

    def submit(self, job: Job, timeout: float) -> Future[Outcome]:
        return sending(job, lambda pickled: self.threads.submit(self.workers.run, pickled, timeout))

    def close(self) -> None:
        self.workers.close()
        self.threads.shutdown(cancel_futures=True)


def open_pool(
    jobs: int | None, threads: int = 1, memory_mb: float | None = None, scheduler: str | None = None
) -> Pool:
    setup = Setup(plugins.loaded(), threads, memory_mb)
    if scheduler is not None:
        from .cluster import Cluster

        return Cluster(scheduler, setup)
    jobs = default_jobs(threads) if jobs is None else jobs
    return Local(setup, jobs) if jobs else InProcess()


def drain(pool: Pool, waiting: deque[tuple[K, Job, float]]) -> Iterator[tuple[K, Outcome]]:
    """Run each (key, job, timeout), and yield as they finish. The caller may add more meanwhile."""
    done: SimpleQueue[tuple[K, Future[Outcome]]] = SimpleQueue()

    def report(key: K, future: Future[Outcome]) -> None:
        done.put((key, future))

    running = 0
    while waiting or running:
        while waiting and running < pool.capacity:
            key, job, timeout = waiting.popleft()
            pool.submit(job, timeout).add_done_callback(partial(report, key))
            running += 1
        key, future = done.get()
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
        for index, outcome in drain(pool, waiting):
            if outcome.status != "ok":
                raise UsageError(outcome.reason)
            yield index, outcome.value
