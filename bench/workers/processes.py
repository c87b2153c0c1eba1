"""Starting worker processes, each with a pipe for its jobs and one for its replies.

On Linux they are forked from a server that has imported torch, once for all of them and while the
caller plans. That is safe because the server is a new interpreter with one thread, which runs no
model and none of the user's code. Elsewhere, each worker is a new interpreter.

This module imports nothing heavy, so that the command line can start the server first of all.
"""

import os
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

CAN_FORK = sys.platform == "linux"  # macOS's own libraries do not survive a fork
NUMBER = struct.Struct("q")
FORK = 0  # a request to the server; any other number asks how that process ended
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",  # Apple's Accelerate, which reads it only as it loads
    "NUMBA_NUM_THREADS",
)


def environment(threads: int) -> dict[str, str]:
    found = os.environ | dict.fromkeys(_THREAD_VARIABLES, str(threads))
    # Dask sets it for its workers. It makes cells up to 2.3 times slower than on the same machine.
    found.pop("MALLOC_TRIM_THRESHOLD_", None)
    # Arrow, which pandas imports, would start a thread, and the server could not fork.
    return found | {"JE_ARROW_MALLOC_CONF": "background_thread:false"}


def _python(function: str, threads: int, **streams: Any) -> subprocess.Popen[bytes]:
    """Run one of `worker`'s functions, in a process group that a terminal's Ctrl-C misses."""
    program = (
        "import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
        f"from bench.workers import worker; worker.{function}()"
    )
    if sys.platform == "win32":
        streams["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
    else:
        streams["process_group"] = 0
    words = [sys.executable, "-c", program, *map(str, sys.path)]
    return subprocess.Popen(words, env=environment(threads), **streams)


@dataclass(frozen=True)
class Process:
    """A worker process, with our ends of its pipes.

    wait: gives its exit code once it has been killed, if that can be told.
    """

    pid: int
    jobs: IO[bytes]
    replies: IO[bytes]
    wait: Callable[[], int | None]


class _ForkServer:
    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        self.socket.settimeout(None)
        self.lock = threading.Lock()
        with theirs:
            # If it cannot start, neither can a new interpreter, whose error is logged.
            silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            self.popen = _python("serve_forks", 1, stdin=theirs, **silent)

    def fork(self) -> Process | None:
        """None if the server has gone, as it does when it finds that forking is not safe."""
        (their_jobs, jobs), (replies, their_replies) = os.pipe(), os.pipe()
        pid = self._ask(FORK, [their_jobs, their_replies])
        os.close(their_jobs)
        os.close(their_replies)
        if pid is None:
            os.close(jobs)
            os.close(replies)
            return None
        return Process(pid, os.fdopen(jobs, "wb"), os.fdopen(replies, "rb"), lambda: self._ask(pid))

    def _ask(self, request: int, pipes: list[int] | None = None) -> int | None:
        with self.lock, suppress(OSError, struct.error):
            socket.send_fds(self.socket, [NUMBER.pack(request)], pipes or [])
            return int(NUMBER.unpack(self.socket.recv(NUMBER.size, socket.MSG_WAITALL))[0])
        return None

    def close(self) -> None:
        self.popen.kill()
        self.popen.wait()
        with self.lock:
            self.socket.close()


_started_early: list[_ForkServer] = []


def _forks(threads: int) -> bool:
    """With more threads, libraries start theirs as they are imported."""
    return CAN_FORK and threads == 1


@contextmanager
def head_start(jobs: int | None, threads: int | None, scheduler: str | None) -> Iterator[None]:
    """Have the workers' imports done beside the caller's own, for a pool that is opened in here."""
    if jobs == 0 or scheduler is not None or not _forks(threads or 1):
        yield
        return
    with closing(_ForkServer()) as server:
        _started_early[:] = [server]
        try:
            yield
        finally:
            _started_early.clear()


class Launcher:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.server: _ForkServer | None = None
        self.closed = False
        if _forks(threads):
            self.server = _started_early.pop() if _started_early else _ForkServer()

    def start(self, log: Path) -> Process:
        if self.server is not None and (forked := self.server.fork()):
            return forked
        if self.closed:
            raise RuntimeError("the run was stopped")
        with log.open("ab") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            popen = _python("serve_jobs", self.threads, stderr=errors, **pipes)
        assert popen.stdin is not None and popen.stdout is not None
        return Process(popen.pid, popen.stdin, popen.stdout, popen.wait)

    def close(self) -> None:
        self.closed = True
        if self.server is not None:
            self.server.close()
