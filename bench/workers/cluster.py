"""The same jobs on a Dask cluster, with no shared file system.

Each thread of a Dask worker supervises a worker process, just as a thread does on one machine, so a
crash or a timeout costs its cell and not the Dask worker. Dask reruns a lost worker's jobs.
"""

import logging
import pickle
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache as once
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from bench.errors import UsageError, describe
from bench.storage import cache, provenance
from bench.subjects.models import parcel

from . import shipping
from .jobs import Job, JobResult, Setup, sending
from .shipping import Fetch, Parcel
from .supervisor import Workers
from .worker import scratch

CONNECT_SECONDS = 5
IDLE_SECONDS = 600  # then a Dask worker ends a run's processes, in case its client has gone
PIECE_BYTES = 2**22  # of a parcel on the scheduler, which copies each message as it passes it on
T = TypeVar("T")


class Cluster:
    def __init__(self, address: str, setup: Setup) -> None:
        self.client = _connect(address)
        self.token = f"bench-{uuid.uuid4().hex}"
        self.call = partial(_run, self.token, setup, _environment())
        self.live: set[Any] = set()
        self.counted, self.threads = -float("inf"), 0
        self.rows: dict[str, int] = {}  # by Dask worker
        if not self.client.nthreads():
            print(f"Waiting for a Dask worker to join {address}", file=sys.stderr)

    @property
    def capacity(self) -> int:
        if time.monotonic() - self.counted > 5:  # workers come and go
            with suppress(OSError):
                self.threads = sum(self.client.nthreads().values())
            self.counted = time.monotonic()
        return max(16, 3 * self.threads)

    def share(self, value: T) -> Parcel[T]:
        with tempfile.TemporaryDirectory(prefix="bench-") as folder:
            return shipping.packed(value, Path(folder), self._publish)

    def _publish(self, path: Path) -> Fetch:
        names: list[str] = []
        with path.open("rb") as file:
            while piece := file.read(PIECE_BYTES):
                names.append(f"{self.token}-{path.name}-{len(names)}")
                try:
                    self.client.publish_dataset(piece, name=names[-1])
                except Exception as error:
                    raise UsageError(f"the cluster failed: {describe(error)}") from error
        return partial(_fetch, names)

    def model_rows(self) -> int:
        with suppress(Exception):  # a scheduler that has gone is reported by the jobs
            self.rows |= self.client.run(_rows, self.token, on_error="ignore", callback_timeout=2)
        return sum(self.rows.values())

    def submit(self, job: Job) -> Future[JobResult]:
        return sending(job, partial(self._send, job.timeout, job.deadline))

    def _send(self, timeout: float, deadline: float, job: bytes) -> Future[JobResult]:
        from distributed import KilledWorker

        result: Future[JobResult] = Future()

        def collect(remote: Any) -> None:
            try:
                result.set_result(remote.result())
            except KilledWorker:
                result.set_result(JobResult(status="failed", reason="its Dask workers kept dying"))
            except BaseException as error:
                lost = "lost the Dask scheduler" if remote.cancelled() else describe(error)
                result.set_exception(UsageError(f"the cluster failed: {lost}"))
            self.live.discard(remote)

        try:
            # As bytes, or the scheduler would open the call, and import torch to do so.
            call = pickle.dumps(partial(self.call, job, timeout, deadline))
            key = f"bench-{uuid.uuid4().hex}"
            remote = self.client.submit(lambda sent: pickle.loads(sent)(), call, key=key)
        except Exception as error:
            raise UsageError(f"the cluster failed: {describe(error)}") from error
        self.live.add(remote)
        remote.add_done_callback(collect)
        return result

    def close(self) -> None:
        with suppress(Exception):  # a scheduler that has gone has nothing to tidy
            if self.client.status == "running":
                self.client.cancel(list(self.live))
                self.client.run(_close, self.token, on_error="ignore", callback_timeout=5)
                for name in self.client.list_datasets():
                    if str(name).startswith(self.token):
                        self.client.unpublish_dataset(name)
        # A client that is trying to reconnect logs a traceback as it closes.
        log = logging.getLogger("distributed.client")
        was_disabled, log.disabled = log.disabled, True
        try:
            self.client.close(timeout=5)
        finally:
            log.disabled = was_disabled


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise UsageError('--scheduler needs Dask: install with pip install ".[cluster]"') from None
    try:
        return Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"no Dask scheduler answers at {address}: {describe(error)}") from None


def _environment() -> dict[str, str]:
    """What must be equal on every machine for their cells to be mixed."""
    found = {name: text.partition("+")[0] for name, text in provenance.versions().items()}
    found["python"] = found["python"].rpartition(".")[0]
    return found | {"the source of attribution-bench": provenance.own_source()[:8]}


# What follows runs on a Dask worker.


@dataclass
class _Run:
    workers: Workers
    jobs_running: int = 0
    idle: threading.Timer | None = None


_runs: dict[str, _Run] = {}
_lock = threading.Lock()


def _run(
    token: str, setup: Setup, wanted: dict[str, str], job: bytes, timeout: float, deadline: float
) -> JobResult:
    from distributed import get_worker

    here = _environment()
    if differences := [
        f"{k} {here.get(k)}, not {v}" for k, v in wanted.items() if here.get(k) != v
    ]:
        return JobResult(status="failed", reason=f"a Dask worker has {'; '.join(differences)}")
    dask_worker = get_worker()
    with _lock:
        if token not in _runs:
            _runs[token] = _Run(Workers(setup, dask_worker.state.nthreads))
        run = _runs[token]
        run.jobs_running += 1
    try:
        connected = partial(_connected, dask_worker.scheduler.address, token, job)
        return run.workers.run(parcel.pack(connected), timeout, deadline)
    finally:
        with _lock:
            run.jobs_running -= 1
            if run.idle is not None:
                run.idle.cancel()
            run.idle = threading.Timer(IDLE_SECONDS, _close_if_idle, [token])
            run.idle.daemon = True
            run.idle.start()


def _close_if_idle(token: str) -> None:
    with _lock:
        if token in _runs and not _runs[token].jobs_running:
            _runs.pop(token).workers.close()


def _close(token: str) -> None:
    if run := _runs.get(token):
        run.workers.close()


def _rows(token: str) -> int:
    run = _runs.get(token)
    return run.workers.model_rows() if run else 0


# And this in its worker process.

_scheduler = ""  # its address, as this machine reaches it
_client = once(_connect)


def _connected(address: str, token: str, job: bytes) -> Any:
    global _scheduler
    _scheduler = address
    with cache.shared_through(partial(_obtain, token)):
        return parcel.unpack(job)()


def _obtain(token: str, key: str, build: Callable[[], bytes]) -> bytes:
    """The first worker to miss an entry builds it, and leaves it on the scheduler for the rest."""
    from distributed import Lock

    client, name = _client(_scheduler), f"{token}-{key}"
    with client.as_current(), Lock(name):
        content: bytes | None = client.get_dataset(name, default=None)
        if content is None:
            content = build()
            client.publish_dataset(content, name=name, override=True)
    return content


def _fetch(names: list[str]) -> Path:
    """A parcel's pieces, as a file that all the processes of this Dask worker share."""
    path = scratch().parent / names[0]
    if not path.exists():
        partly = scratch() / names[0]
        with partly.open("wb") as file:
            for name in names:
                file.write(_client(_scheduler).get_dataset(name))
        with suppress(PermissionError):  # on Windows, another process is reading the same
            partly.replace(path)
    return path
