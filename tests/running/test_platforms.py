"""What Windows, macOS and other libraries do, simulated on whatever runs the tests."""

import io
import math
import os
import subprocess
import sys
import time
import warnings
from collections import deque
from concurrent.futures import Future
from queue import SimpleQueue
from types import SimpleNamespace

import psutil
import pytest
import torch

import bench
from bench import terminal
from bench.core import threads
from bench.running import measure, progress
from bench.storage import provenance
from bench.subjects.models import parcel
from bench.workers import pools, processes
from bench.workers.jobs import Job
from bench.workers.pools import parallel_map


def pretend(monkeypatch, module, platform):
    monkeypatch.setattr(module, "sys", SimpleNamespace(**vars(sys) | {"platform": platform}))


def test_piped_output_is_utf_8_whatever_the_code_page(monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    monkeypatch.setattr(sys, "stdout", pipe)
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    terminal.set_up()
    print("größe ↑", end="", flush=True)
    assert pipe.buffer.getvalue().decode() == "größe ↑"


def test_a_worker_that_is_not_forked_prints_and_warns_into_its_log(run_toy, monkeypatch):
    monkeypatch.setattr(processes, "CAN_FORK", False)
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")

    @bench.method("chatty")
    def chatty(problem):
        print("up ↑", sys.stdout.isatty())
        warnings.warn("down ↓", stacklevel=1)
        return problem.inputs

    results = run_toy("chatty", jobs=1, seeds=1)
    (log,) = results.folders[0].glob("logs/*chatty*")
    assert results.failed == 0
    assert "up ↑ False" in log.read_text("utf-8") and "down ↓" in log.read_text("utf-8")


@pytest.mark.skipif(not processes.CAN_FORK, reason="only Linux forks")
def test_workers_are_forked_from_the_server_that_had_a_head_start():
    """This fails if something that cells import has begun to start a thread."""
    with processes.head_start(1, 1, None):
        (server,) = processes._started_early
        assert dict(parallel_map(lambda _: os.getppid(), [0], jobs=1)) == {0: server.popen.pid}
    assert not psutil.pid_exists(server.popen.pid)


def test_workers_start_anew_when_forking_is_not_safe(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import threading, time\n"
        "print('noise', end='', flush=True)\n"
        "threading.Thread(target=time.sleep, args=[99], daemon=True).start()\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    ((_, words),) = parallel_map(lambda _: psutil.Process().cmdline(), [0], jobs=1)
    assert "serve_jobs" in " ".join(words)


def test_workers_bind_accelerate_and_drop_the_allocator_setting_of_dask(monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    # As the process was born with it: both libraries read theirs before any of our code runs.
    ((_, born),) = parallel_map(lambda _: psutil.Process(os.getpid()).environ(), [0], jobs=1)
    assert born["VECLIB_MAXIMUM_THREADS"] == "1"
    assert "MALLOC_TRIM_THRESHOLD_" not in born


@pytest.mark.parametrize(
    ("start", "busy", "idle", "expected"),
    [(0, 0.003, 0, 0.003), (0.014, 0.003, 0, 0.003), (0, 2, 0, 2), (0, 0, 2, 0)],
)
def test_a_coarse_cpu_clock_still_times_short_calls(monkeypatch, start, busy, idle, expected):
    tick, now = 1 / 64, {"cpu": start, "wall": 0.0}
    clocks = SimpleNamespace(
        process_time=lambda: math.floor(now["cpu"] / tick) * tick, perf_counter=lambda: now["wall"]
    )
    monkeypatch.setattr(measure, "time", clocks)
    monkeypatch.setattr(measure, "CPU_TICK", tick)
    meter = measure._Meter(torch.device("cpu"))
    with meter.running():
        now.update(cpu=start + busy, wall=busy + idle)
    assert meter.cpu == pytest.approx(expected, abs=tick if idle else 1e-9)


def test_ctrl_c_is_seen_where_it_cannot_end_a_wait(monkeypatch):
    class Deaf(SimpleQueue):
        def get(self, block=True, timeout=None):
            assert timeout is not None and timeout <= 1
            raise KeyboardInterrupt  # as Python does on Windows, once the wait is over

    monkeypatch.setattr(pools, "SimpleQueue", Deaf)
    pool = SimpleNamespace(capacity=1, submit=lambda job: Future())
    with pytest.raises(KeyboardInterrupt):
        next(pools.drain(pool, deque([("key", Job(print))])))


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"runs\2027-01", r"runs\2027-01"),
        (r"C:\My runs\a", r'"C:\My runs\a"'),
        ("My runs\\", r'"My runs\\"'),
        ("ig[steps=[4,8]]", '"ig[steps=[4,8]]"'),
        ("a&b", '"a&b"'),
    ],
)
def test_commands_are_quoted_for_windows(monkeypatch, word, quoted):
    pretend(monkeypatch, terminal, "win32")
    assert terminal.command_line(["--resume", word]) == f"--resume {quoted}"


def test_apple_chips_have_their_own_names(monkeypatch):
    pretend(monkeypatch, provenance, "darwin")
    chips = {"machdep.cpu.brand_string": "Apple M3 Pro\n"}
    monkeypatch.setattr(subprocess, "check_output", lambda words, text: chips[words[-1]])
    assert provenance.machine.__wrapped__(1, "cpu").processor == "Apple M3 Pro"


@pytest.mark.parametrize(
    ("platform", "runtimes", "expected"), [("darwin", 2, 1), ("darwin", 1, 2), ("linux", 2, 2)]
)
def test_two_openmp_runtimes_on_macos_get_one_thread(monkeypatch, platform, runtimes, expected):
    found = threads.ThreadpoolController()
    found.select = lambda user_api: SimpleNamespace(info=lambda: [{}] * runtimes)
    monkeypatch.setattr(threads, "_thread_pools", lambda _: found)
    pretend(monkeypatch, threads, platform)
    with threads.pinned(2):
        assert torch.get_num_threads() == expected


def test_the_command_on_macos_loads_models_with_one_openmp_thread(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    monkeypatch.setattr(os, "environ", {})
    pretend(monkeypatch, terminal, "darwin")
    terminal.set_up()
    assert os.environ == {"OMP_NUM_THREADS": "1"}


def test_a_model_travels_without_torchscript(monkeypatch):
    monkeypatch.setattr(torch, "jit", SimpleNamespace())
    net = torch.nn.Linear(2, 1)
    assert torch.equal(parcel.unpack(parcel.pack(net)).weight, net.weight)


@pytest.mark.parametrize("jobs", [0, 1])
def test_rows_move_the_progress_within_a_cell(run_toy, monkeypatch, capsys, jobs):
    monkeypatch.setattr(progress, "LOG_SILENCE", 0.2)

    @bench.method("slow")
    def slow(problem):
        for _ in range(8 * (len(problem.inputs) > 2)):
            problem.model(problem.inputs)
            time.sleep(0.1)
        return problem.inputs

    run_toy("slow", jobs=jobs, seeds=1, quiet=False)
    lines = [line for line in capsys.readouterr().err.splitlines() if line.endswith("model rows")]
    assert len({line.split()[-3] for line in lines if line.startswith("Running 1/3")}) >= 3
