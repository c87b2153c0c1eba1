import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch

import bench
from bench.registry import plugins
from bench.registry.entries import METHODS, METRICS, TASKS

ROOT = Path(__file__).parents[1]


def pytest_addoption(parser):
    parser.addoption(
        "--targets",
        action="store_true",
        help="with --benchmark-only: also compare with peers, and check every target",
    )


def pytest_configure(config):
    """A bare `pytest --benchmark-only` times methods on tasks, and holds them to no bound."""
    if config.getoption("targets") and not config.getoption("benchmark_only"):
        raise pytest.UsageError("--targets goes with --benchmark-only")
    no_path_given = config.args_source != pytest.Config.ArgsSource.ARGS
    if config.getoption("benchmark_only") and no_path_given:
        folder = ROOT / "tests" / "benchmarks"
        chosen = folder if config.getoption("targets") else folder / "test_every_method.py"
        config.args = [str(chosen)]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One cache for the whole test run, shared by its workers, and never the user's own."""
    root = tmp_path_factory.getbasetemp()
    shared = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BENCH_CACHE_DIR", str(shared / "cache"))
        torch.set_num_threads(1)
        yield


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """Under `&` or nohup, the commands that tests interrupt would inherit ignored signals."""
    if os.name != "posix" or threading.current_thread() is not threading.main_thread():
        return
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)  # which a new program does not inherit


@pytest.fixture(autouse=True)
def private_registries(monkeypatch):
    """What a test registers or loads is gone after it."""
    for registry in (METHODS, TASKS, METRICS):
        monkeypatch.setattr(registry, "entries", dict(registry.all()))
    monkeypatch.setattr(plugins, "_loaded", {})
    monkeypatch.setattr(plugins, "_sources", {})


@pytest.fixture
def toy(tmp_path):
    """The path of a private copy of tests/data/toy.py."""
    (tmp_path / "plugin").mkdir()
    return Path(shutil.copy(ROOT / "tests" / "data" / "toy.py", tmp_path / "plugin"))


@pytest.fixture
def run_toy(toy, tmp_path):
    """bench.run with the toy plugin, in this process, into a new folder."""
    numbers = itertools.count()

    def run(methods, tasks="toy", **options):
        defaults = {"out": tmp_path / f"run{next(numbers)}", "jobs": 0, "quiet": True}
        return bench.run(tasks, methods, plugins=toy, **defaults | options)

    return run


@pytest.fixture
def scores():
    """A run's values, less the costs that vary from call to call, in a fixed order."""

    def of(results):
        frame = results.frame
        steady = frame[~frame.metric.isin(["cpu_seconds", "wall_seconds", "peak_memory_mb"])]
        assert len(steady)
        keys = ["task", "method", "seed", "unit", "metric"]
        return sorted(steady[[*keys, "value"]].itertuples(index=False, name=None))

    return of


@pytest.fixture
def start(tmp_path):
    """Start `python ARGUMENTS` outside the checkout, as a process that ends with the test."""
    started = []
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

    def popen(*arguments, env=None, **options):
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": tmp_path}
        started.append(
            subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=os.environ | {"PYTHONPATH": paths} | (env or {}),
                encoding="utf-8",
                start_new_session=True,
                **piped | options,
            )
        )
        return started[-1]

    yield popen
    for process in started:
        with contextlib.suppress(psutil.Error):
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
        process.kill()
        process.wait()


@pytest.fixture
def wait_until():
    def wait(condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "waited in vain"
            time.sleep(0.02)

    return wait
