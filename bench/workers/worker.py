"""What runs inside a worker process, and inside the server that forks them.

A worker reads pickles from its standard input: an `Arrival`, then jobs. On its standard output it
writes `GREETING`, then pickles of (kind, content): "rows" now and then, and "value" or "error" for
each job.
"""

import faulthandler
import importlib
import io
import os
import pickle
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import cloudpickle
import psutil

from bench.errors import describe
from bench.registry import plugins, sources
from bench.terminal import quick_imports

from .processes import FORK, NUMBER

GREETING = b"a worker of attribution-bench\n"  # what Python's start-up may print comes before it
BEAT_SECONDS = 0.5


@dataclass(frozen=True)
class Arrival:
    """The supervisor's state, which may have changed since the fork server started.

    folder: the worker's own, inside one that all the workers of the run share.
    """

    supervisor: int
    folder: Path
    directory: str
    path: list[str]
    environment: dict[str, str]
    plugins: plugins.Plugins


_scratch = Path()


def scratch() -> Path:
    """This worker's folder for copies of files. It goes when the run ends."""
    return _scratch


@quick_imports()
def _import_what_cells_need(*more: str) -> None:
    for module in ("bench.running.cells", *more):
        importlib.import_module(module)
    for package in ("bench.methods", "bench.metrics", "bench.tasks"):
        plugins.load_builtins(package)


def serve_forks() -> None:
    _import_what_cells_need("captum.attr")  # for most runs' methods, while the caller plans
    if psutil.Process().num_threads() > 1:
        return  # a fork could inherit a lock that another thread holds
    requests = socket.socket(fileno=os.dup(0))
    while True:
        message, pipes, _, _ = socket.recv_fds(requests, NUMBER.size, 2)
        if not message:
            return
        (request,) = NUMBER.unpack(message)
        if request != FORK:
            answer = os.waitstatus_to_exitcode(os.waitpid(request, 0)[1])
        elif (answer := os.fork()) == 0:
            requests.close()
            for number, pipe in enumerate(pipes):
                os.dup2(pipe, number)
                os.close(pipe)
            serve_jobs()
        for pipe in pipes:
            os.close(pipe)
        requests.sendall(NUMBER.pack(answer))


def serve_jobs() -> NoReturn:
    jobs, replies = os.fdopen(os.dup(0), "rb"), _Replies(os.fdopen(os.dup(1), "wb"))
    try:
        arrival: Arrival = pickle.load(jobs)
    except (EOFError, pickle.UnpicklingError):
        os._exit(1)
    try:
        _settle(arrival)
        threading.Thread(target=_beat, args=(arrival, replies), daemon=True).start()
        replies.answer(lambda: plugins.install(arrival.plugins))
        while True:
            replies.answer(partial(_run, pickle.load(jobs)))
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        _leave(arrival)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _settle(arrival: Arrival) -> None:
    global _scratch
    _scratch = arrival.folder
    log = os.open(arrival.folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    faulthandler.enable()
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR1, all_threads=False)
    os.chdir(arrival.directory)
    os.environ.clear()
    os.environ.update(arrival.environment)
    sys.path[:] = arrival.path
    _import_what_cells_need()
    sources.become_worker()


def _run(job: bytes) -> Any:
    from bench.subjects.models import parcel

    return parcel.unpack(job)()


class _Replies:
    def __init__(self, pipe: BinaryIO) -> None:
        self.pipe = pipe
        self.lock = threading.Lock()
        self.rows_told = 0
        pipe.write(GREETING)
        pipe.flush()

    def answer(self, job: Callable[[], Any]) -> None:
        reply: tuple[str, bytes | str]
        try:
            reply = "value", cloudpickle.dumps(job())
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            reply = "error", describe(error)
        sys.stdout.flush()
        sys.stderr.flush()
        self.tell_rows()
        with self.lock:
            self._send(reply)

    def tell_rows(self) -> None:
        from bench.core.models import ALL_ROWS

        with self.lock:
            if new := ALL_ROWS.rows - self.rows_told:
                self.rows_told += new
                self._send(("rows", new))

    def _send(self, message: tuple[str, Any]) -> None:
        pickle.dump(message, self.pipe)
        self.pipe.flush()


def _beat(arrival: Arrival, replies: _Replies) -> None:
    """Report progress, and watch the supervisor: one that is killed outright cannot stop us."""
    with suppress(psutil.Error, OSError):
        supervisor = psutil.Process(arrival.supervisor)
        while supervisor.is_running() and supervisor.status() != psutil.STATUS_ZOMBIE:
            time.sleep(BEAT_SECONDS)
            replies.tell_rows()
    _leave(arrival)


def _leave(arrival: Arrival) -> NoReturn:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    shutil.rmtree(arrival.folder.parent, ignore_errors=True)
    os._exit(1)
