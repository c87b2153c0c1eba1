"""The same jobs on a Dask cluster, with no shared file system.

Each thread of a Dask worker supervises a worker process, just as a thread does on one machine, so a
crash or a timeout costs its cell and not the Dask worker. Dask reruns a lost worker's jobs.
"""

import logging
import multiprocessing
import pickle
import sys
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache as once
from functools import partial
from typing import Any

from bench.errors import UsageError, describe
from bench.storage import cache

from . import provenance
from .pools import Job, Workers, sending
from .workers import Outcome, Setup

CONNECT_SECONDS = 5


class Cluster:
    def __init__(self, address: str, setup: Setup) -> None:
        self.client = _connect(address)
        self.token = f"bench-{uuid.uuid4().hex}"
        self.call = partial(_run, self.token, setup, _environment())
        self.live: set[Any] = set()
        self.counted, self.threads = -float("inf"), 0
        if not self.client.nthreads():
            print(f"Waiting for a Dask worker to join {address}", file=sys.stderr)

    @property
    def capacity(self) -> int:
        if time.monotonic() - self.counted > 5:  # workers come and go
            with suppress(OSError):
                self.threads = sum(self.client.nthreads().values())
            self.counted = time.monotonic()
        return max(16, 3 * self.threads)

    def submit(self, job: Job, timeout: float) -> Future[Outcome]:
        return sending(job, partial(self._send, timeout))

    def _send(self, timeout: float, job: bytes) -> Future[Outcome]:
        from distributed import KilledWorker

        result: Future[Outcome] = Future()

        def collect(remote: Any) -> None:
            try:
                result.set_result(remote.result())
            except KilledWorker:
                result.set_result(Outcome(status="failed", reason="its Dask workers kept dying"))
            except BaseException as error:
                lost = "lost the Dask scheduler" if remote.cancelled() else describe(error)
                result.set_exception(UsageError(f"the cluster failed: {lost}"))
            self.live.discard(remote)

        try:
            remote = self.client.submit(self.call, job, timeout, key=f"bench-{uuid.uuid4().hex}")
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

_runs: dict[str, Workers] = {}
_lock = threading.Lock()


def _run(token: str, setup: Setup, wanted: dict[str, str], job: bytes, timeout: float) -> Outcome:
    from distributed import get_worker

    here = _environment()
    if differences := [
        f"{k} {here.get(k)}, not {v}" for k, v in wanted.items() if here.get(k) != v
    ]:
        return Outcome(status="failed", reason=f"a Dask worker has {'; '.join(differences)}")
    dask_worker = get_worker()
    with _lock:
        if token not in _runs:
            # Dask marks its workers as daemons, which Python forbids to have children. The rule
            # guards against orphans, and ours end themselves when their parent does.
            multiprocessing.current_process().daemon = False
            _runs[token] = Workers(setup, dask_worker.state.nthreads)
    shared = partial(_with_shared_cache, dask_worker.scheduler.address, token, job)
    return _runs[token].run(pickle.dumps(shared), timeout)


def _close(token: str) -> None:
    if token in _runs:
        _runs[token].close()


# And this in its worker process.


def _with_shared_cache(address: str, token: str, job: bytes) -> Any:
    cache.obtain = partial(_obtain, address, token)
    return pickle.loads(job)()


def _obtain(address: str, token: str, key: str, build: Callable[[], bytes]) -> bytes:
    """The first worker to miss an entry builds it, and leaves it on the scheduler for the rest."""
    from distributed import Lock

    client, name = _client(address), f"{token}-{key}"
    with client.as_current(), Lock(name):
        content: bytes | None = client.get_dataset(name, default=None)
        if content is None:
            content = build()
            client.publish_dataset(content, name=name, override=True)
    return content


_client = once(_connect)
