"""One supervised worker process, which a job can hang, crash or fill and harm nothing else."""

import faulthandler
import os
import pickle
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, Literal

import psutil
from loky import ProcessPoolExecutor, cpu_count, process_executor

from bench.errors import describe
from bench.registry.plugins import Plugin, by_name, install

POLL_SECONDS = 0.02
IDLE_SECONDS = 600  # then a process ends itself, in case a cluster's client has gone
WORKER_BYTES = 10**9  # about what one holds with torch, Captum and SHAP loaded
LOG_BYTES = 2**16  # the end of a job's output that is kept
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Setup:
    """What a worker needs before its first job."""

    plugins: list[Plugin] = field(default_factory=list)
    threads: int = 1
    memory_mb: float | None = None


@dataclass(frozen=True)
class Outcome:
    """A job's value, or else why it has none; and what it printed."""

    value: Any = None
    status: Literal["ok", "failed", "timeout"] = "ok"
    reason: str = ""
    log: str = ""


class Worker:
    """Runs pickled jobs one at a time, and starts a new process after losing one."""

    def __init__(self, setup: Setup, neighbours: int) -> None:
        self.setup = setup
        self.memory_mb = setup.memory_mb or default_memory_mb(neighbours)
        self.folder = Path(tempfile.mkdtemp(prefix="bench-"))
        self.log = self.folder / "log"
        self.pool: ProcessPoolExecutor | None = None
        self._tidy_bytes = 0.0
        self.closed = False
        self.lock = threading.Lock()

    def run(self, job: bytes, timeout: float) -> Outcome:
        try:
            self.log.write_bytes(b"")
            # Starting up is not the job's time.
            if not self._processes():
                self._submit(_set_up, self.setup).result()
                self._tidy_bytes = (_resident(self._processes()) + self.memory_mb * 1e6) / 2
            outcome = self._watch(self._submit(_call, self.setup, job), timeout)
        except process_executor.TerminatedWorkerError as error:
            outcome = Outcome(status="failed", reason=_death(error))
        except Exception as error:
            outcome = Outcome(status="failed", reason=describe(error))
        # What a job leaves behind must not push the next one over the limit.
        if outcome.status != "ok" or _resident(self._processes()) > self._tidy_bytes:
            self._kill()
        return Outcome(outcome.value, outcome.status, outcome.reason, self._read_log())

    def _submit(self, function: Any, *arguments: Any) -> Future[Any]:
        with self.lock:
            if self.closed:
                raise RuntimeError("the run was stopped")
            if self.pool is None:
                self.pool = ProcessPoolExecutor(
                    1,
                    timeout=IDLE_SECONDS,
                    initializer=_start,
                    initargs=(os.getpid(), self.folder),
                    env=dict.fromkeys(_THREAD_VARIABLES, str(self.setup.threads)),
                )
            with _without_interrupts():
                future: Future[Any] = self.pool.submit(function, *arguments)
            return future

    def _watch(self, future: Future[Any], timeout: float) -> Outcome:
        deadline, polls, family = time.monotonic() + timeout, 0, self._processes()
        while not wait([future], POLL_SECONDS).done:
            polls += 1
            if polls % 25 == 0:
                family = self._processes(children=True)
                if self.log.stat().st_size > 100 * LOG_BYTES:
                    self.log.write_text(self._read_log())
            if _resident(family) > self.memory_mb * 1e6:
                reason = f"went over the memory limit of {self.memory_mb:,.0f} MB (--memory)"
                return Outcome(status="failed", reason=reason)
            if time.monotonic() > deadline:
                self._log_stack()
                reason = f"still running after {timeout:g} s (--timeout)"
                return Outcome(status="timeout", reason=reason)
        return Outcome(future.result())

    def _processes(self, children: bool = False) -> list[psutil.Process]:
        found: list[psutil.Process] = []
        # loky has no public way to say which processes are its own.
        for pid in list(getattr(self.pool, "_processes", None) or ()):
            with suppress(psutil.Error):
                found.append(psutil.Process(pid))
                found += found[-1].children(recursive=True) if children else []
        return found

    def _log_stack(self) -> None:
        for process in self._processes():
            with suppress(psutil.Error, AttributeError):
                process.send_signal(signal.SIGUSR1)
                time.sleep(0.1)

    def _read_log(self) -> str:
        with suppress(OSError), self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - LOG_BYTES))
            return file.read().decode(errors="replace")
        return ""

    def _kill(self) -> None:
        with self.lock:
            pool, self.pool = self.pool, None
        if pool is not None:
            pool.shutdown(kill_workers=True)

    def close(self) -> None:
        """Stop at once, even in the middle of a job. Safe from any thread."""
        self.closed = True
        self._kill()
        shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def _without_interrupts() -> Iterator[None]:
    """A process started in here is born deaf to Ctrl-C, which would break it while it imports."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # started any later, it would lift the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def default_jobs(threads: int) -> int:
    """As many workers as the cores and the memory have room for."""
    return max(1, min(int(cpu_count()) // threads, _memory_bytes() // WORKER_BYTES))


def default_memory_mb(workers: int) -> float:
    """A share of 80% of the memory, but on many cores enough for one large cell."""
    return max(0.8 / workers, 0.25) * _memory_bytes() / 1e6


@cache
def _memory_bytes() -> int:
    """The machine's memory, or the container's where that is less."""
    total = int(psutil.virtual_memory().total)
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def _resident(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def _death(error: Exception) -> str:
    codes = re.search(r"exit codes of the workers are \{(.+?)\}", str(error))
    return f"its process died: {codes[1]}" if codes else "its process died"


# What follows runs in the worker.

_scratch = Path()


def scratch() -> Path:
    """This worker's folder for copies of files. It goes when the run ends."""
    return _scratch


def _start(parent: int, folder: Path) -> None:
    global _scratch
    _scratch = folder
    # loky would restart a worker that has grown by 300 MB, as importing a few libraries does.
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    if hasattr(signal, "SIGUSR1"):
        faulthandler.register(signal.SIGUSR1, all_threads=False)
    threading.Thread(target=_die_with, args=(parent, folder), daemon=True).start()


def _die_with(parent: int, folder: Path) -> None:
    """A parent that is killed outright cannot stop its workers, so they watch for it."""
    with suppress(psutil.Error):
        watched = psutil.Process(parent)
        while watched.is_running() and watched.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _set_up(setup: Setup) -> None:
    by_name("bench.running.cells:run_cell")  # torch, and all else that a cell needs
    for plugin in setup.plugins:
        install(plugin, scratch())


def _call(setup: Setup, job: bytes) -> Any:
    _set_up(setup)  # anything to do only in a process that replaces an idle one
    try:
        return pickle.loads(job)()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
