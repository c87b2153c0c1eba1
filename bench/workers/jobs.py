"""What every kind of pool takes and gives."""

import math
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

from bench.registry.plugins import Plugins
from bench.subjects.models import parcel

from .shipping import Parcel, cannot_send

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    """A call for a worker to make.

    timeout: seconds from its start.
    group: a worker that has run one job of a group has less to do for the others.
    deadline: the `time.time()` at which it is killed, however long it had to wait.
    """

    call: Callable[[], Any]
    timeout: float = math.inf
    group: Hashable = None
    deadline: float = math.inf


@dataclass(frozen=True)
class Setup:
    """What a worker needs before its first job."""

    plugins: Plugins = field(default_factory=dict)
    threads: int = 1
    memory_mb: float | None = None


@dataclass(frozen=True)
class JobResult:
    """A job's value, or else why it has none; and what it printed.

    seconds: for which it ran, if it was killed for taking too long.
    """

    value: Any = None
    status: Literal["ok", "failed", "timeout"] = "ok"
    reason: str = ""
    log: str = ""
    seconds: float = 0.0


class Pool(Protocol):
    @property
    def capacity(self) -> int:
        """How many jobs to hand over before waiting for one."""

    def share(self, value: T) -> Parcel[T]:
        """Pack once what many jobs will carry."""

    def submit(self, job: Job) -> Future[JobResult]: ...

    def model_rows(self) -> int:
        """How many the jobs have evaluated so far, the running ones included."""

    def close(self) -> None:
        """Stop at once, and leave no process behind."""


def finished(result: JobResult) -> Future[JobResult]:
    future: Future[JobResult] = Future()
    future.set_result(result)
    return future


def sending(job: Job, send: Callable[[bytes], Future[JobResult]]) -> Future[JobResult]:
    try:
        packed = parcel.pack(job.call)
    except Exception as error:
        return finished(JobResult(status="failed", reason=cannot_send(error)))
    return send(packed)
