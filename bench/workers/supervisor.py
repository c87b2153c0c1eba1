"""Supervised worker processes, which a job can hang, crash or fill and harm nothing else."""

import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import psutil
from loky import cpu_count

from bench.errors import describe

from .jobs import JobResult, Setup
from .processes import Launcher, Process, environment
from .worker import GREETING, Arrival

POLL_SECONDS = 0.02
WORKER_BYTES = 10**9  # about what one holds with torch, Captum and SHAP loaded
LOG_BYTES = 2**16  # the end of a job's output that is kept
_STOPPED = JobResult(status="failed", reason="the run was stopped")


class Workers:
    """A worker for each thread that asks, made on its first job, and a folder for their files."""

    def __init__(self, setup: Setup, count: int) -> None:
        self.setup = replace(setup, memory_mb=setup.memory_mb or default_memory_mb(count))
        self.launcher = Launcher(setup.threads)
        self.folder = Path(tempfile.mkdtemp(prefix="bench-"))
        self.by_thread: dict[int, _Worker] = {}
        self.closed = False
        self.lock = threading.Lock()

    def run(self, job: bytes, timeout: float, deadline: float) -> JobResult:
        if time.time() > deadline:
            return JobResult(status="timeout", reason="its turn came after the deadline")
        with self.lock:
            if self.closed:
                return _STOPPED
            thread = threading.get_ident()
            if thread not in self.by_thread:
                folder = self.folder / str(len(self.by_thread))
                self.by_thread[thread] = _Worker(self.setup, self.launcher, folder)
        return self.by_thread[thread].run(job, timeout, deadline)

    def model_rows(self) -> int:
        with self.lock:
            return sum(worker.rows for worker in self.by_thread.values())

    def close(self) -> None:
        with self.lock:
            self.closed = True
        for worker in self.by_thread.values():
            worker.close()
        self.launcher.close()
        shutil.rmtree(self.folder, ignore_errors=True)


class _Worker:
    """Runs packed jobs one at a time, and starts a new process after losing one."""

    def __init__(self, setup: Setup, launcher: Launcher, folder: Path) -> None:
        self.setup = setup
        self.launcher = launcher
        self.memory_bytes = (setup.memory_mb or 0) * 1e6
        self.tidy_bytes = 0.0
        self.log = folder / "log"
        self.rows = 0
        self.process: Process | None = None
        self.family: list[psutil.Process] = []  # the process, and any that it has started
        self.replies: SimpleQueue[tuple[str, Any]] = SimpleQueue()
        self.closed = False
        self.lock = threading.Lock()

    def run(self, job: bytes, timeout: float, deadline: float) -> JobResult:
        try:
            self.log.parent.mkdir(exist_ok=True)
            self.log.write_bytes(b"")
            # Starting up is not the job's time.
            result = JobResult() if self.process else self._start()
            if result.status == "ok":
                result = self._ask(job, min(timeout, deadline - time.time()))
        except Exception as error:
            result = JobResult(status="failed", reason=describe(error))
        # What a job leaves behind must not push the next one over the limit.
        if result.status != "ok" or _resident(self.family) > self.tidy_bytes:
            self._kill()
        return replace(result, log=self._read_log())

    def _start(self) -> JobResult:
        process = self.launcher.start(self.log)
        with self.lock:
            self.process, self.family = process, [psutil.Process(process.pid)]
        self.replies = SimpleQueue()
        threading.Thread(target=self._listen, args=(process, self.replies), daemon=True).start()
        if self.closed:
            return _STOPPED
        here = str(Path.cwd()), list(sys.path), environment(self.setup.threads)
        result = self._ask(Arrival(os.getpid(), self.log.parent, *here, self.setup.plugins), None)
        self._find_family()  # on Windows, a virtual environment's Python starts the real one
        self.tidy_bytes = (_resident(self.family) + self.memory_bytes) / 2
        return result

    def _listen(self, process: Process, replies: SimpleQueue[tuple[str, Any]]) -> None:
        with process.replies as pipe, suppress(EOFError, OSError, pickle.UnpicklingError):
            while (line := pipe.readline()) and not line.endswith(GREETING):
                pass
            while True:
                kind, content = pickle.load(pipe)
                if kind == "rows":
                    self.rows += content
                else:
                    replies.put((kind, content))
        replies.put(("gone", None))

    def _ask(self, message: Arrival | bytes, timeout: float | None) -> JobResult:
        process = self.process
        if process is None:
            return _STOPPED
        with suppress(OSError):  # if it has died, its replies will say so
            pickle.dump(message, process.jobs)
            process.jobs.flush()
        begun, polls = time.monotonic(), 0
        while True:
            with suppress(Empty):
                return self._result(*self.replies.get(timeout=POLL_SECONDS))
            polls += 1
            if polls % 25 == 0:
                # A child that outlives it would keep its pipe open.
                if not self._find_family():
                    return self._result("gone", None)
                if self.log.stat().st_size > 100 * LOG_BYTES:
                    self.log.write_bytes(self._read_log().encode())
            if _resident(self.family) > self.memory_bytes:
                reason = f"went over the memory limit of {self.setup.memory_mb:,.0f} MB (--memory)"
                return JobResult(status="failed", reason=reason)
            if timeout is not None and time.monotonic() - begun > timeout:
                self._log_stack()
                reason = f"still running after {timeout:g} s (--timeout)"
                return JobResult(status="timeout", reason=reason, seconds=timeout)

    def _result(self, kind: str, content: Any) -> JobResult:
        if kind == "value":
            return JobResult(pickle.loads(content))
        return JobResult(
            status="failed", reason=_death(self._kill()) if kind == "gone" else content
        )

    def _find_family(self) -> bool:
        """Whether the process still lives."""
        with self.lock, suppress(psutil.Error):
            if self.family and self.family[0].status() != psutil.STATUS_ZOMBIE:
                self.family = [self.family[0], *self.family[0].children(recursive=True)]
                return True
        return False

    def _log_stack(self) -> None:
        if sys.platform != "win32":
            for process in self.family[:1]:
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGUSR1)
                    time.sleep(0.1)

    def _read_log(self) -> str:
        with suppress(OSError), self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - LOG_BYTES))
            return file.read().decode(errors="replace")
        return ""

    def _kill(self) -> int | None:
        """Returns the exit code, which is the process's own if it had already ended."""
        self._find_family()
        with self.lock:
            process, family = self.process, self.family
            self.process, self.family = None, []
        if process is None:
            return None
        for member in family:
            with suppress(psutil.Error):
                member.kill()
        code = process.wait()
        with suppress(OSError):
            process.jobs.close()
        return code

    def close(self) -> None:
        """Stop at once, even in the middle of a job. Safe from any thread."""
        self.closed = True
        self._kill()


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


def _death(code: int | None) -> str:
    if code is None:
        return "its process died"
    with suppress(ValueError):
        return f"its process died: {signal.Signals(-code).name}({code})"
    return f"its process died: EXIT({code})"
