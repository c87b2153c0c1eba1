"""Runs in worker processes: bad methods, kills, Ctrl-C and full disks."""

import contextlib
import errno
import json
import os
import signal
import threading
import time
from collections import deque

import numpy as np
import psutil
import pytest

import bench
from bench.cli import main
from bench.core.models import ALL_ROWS
from bench.running import runner
from bench.running.cells import forget, run_cell
from bench.storage import store
from bench.workers import supervisor
from bench.workers.jobs import Job
from bench.workers.pools import drain, open_pool

SWEEP = "noisy[pause=0.06,tag=[1,2,3,4,5,6]]"
posix = pytest.mark.skipif(os.name != "posix", reason="sends signals to a process group")


def saved(folder):
    return {path.name: path.read_bytes() for path in folder.glob("cells/*.json")}


def gone(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, processes))


@pytest.fixture
def start_sweep(start, toy):
    def begin(*more):
        new = ("--plugin", toy, "--tasks", "toy", "--methods", SWEEP, "--out", "out")
        return start("-m", "bench", "run", "--jobs", "2", *(more or new))

    return begin


def test_scores_are_equal_for_any_number_of_jobs(run_toy, scores):
    tasks = "toy,bidder[dim=5,iterations=5,rounds=2000,reference_rows=5000,rows=50]"
    found = [scores(run_toy("vandal,noisy", tasks, jobs=jobs, seeds=2)) for jobs in (0, 1, 2)]
    assert found[0] == found[1] == found[2]


def test_a_hang_a_crash_and_a_glutton_cost_only_their_own_cells(toy, tmp_path):
    line = f"run --plugin {toy} --tasks toy --seeds 1 --jobs 2 --timeout 8 --memory 1500"
    methods = "bad[how=[hang,segfault,exit,eat]],exact,noisy"
    assert main([*line.split(), "--methods", methods, "--out", str(tmp_path / "out")]) == 1
    cells = bench.load(tmp_path / "out").cells.set_index("method")
    assert cells.status[["exact", "noisy", "random"]].tolist() == ["ok"] * 3
    assert cells.status["bad[how=hang]"] == "timeout"
    reasons = {"hang": "after 8 s", "segfault": "SIGSEGV", "exit": "EXIT(3)", "eat": "1,500 MB"}
    if os.name != "posix":  # ctypes catches the fault there, and no signal asks for the stack
        del reasons["segfault"]
    for how, reason in reasons.items():
        assert reason in cells.reason[f"bad[how={how}]"]
        (log,) = (tmp_path / "out" / "logs").glob(f"*how-{how}*")
        assert "last words" in log.read_text()
        if os.name == "posix" and how in ("hang", "segfault"):
            assert "toy.py" in log.read_text()  # where it stood


def test_a_run_killed_again_and_again_ends_with_the_same_scores(
    start_sweep, run_toy, scores, tmp_path, wait_until
):
    out, kept = tmp_path / "out", {}
    moments = [
        lambda: (out / "run.json").exists(),
        lambda: len(saved(out)) >= 2,
        lambda: len(saved(out)) >= 7,
    ]
    for moment in moments:
        process = start_sweep("--resume", out) if out.exists() else start_sweep()
        wait_until(moment)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        wait_until(lambda children=children: gone(children))
        assert kept.items() <= saved(out).items()
        kept = saved(out)
    partial = bench.load(out)
    assert (partial.cells.status == "unfinished").sum() == 14 - len(kept) > 0
    assert "unfinished" in partial.text()
    assert main(["report", str(out)]) == 0
    assert start_sweep("--resume", out).wait() == 0
    assert kept.items() <= saved(out).items()
    assert scores(bench.load(out)) == scores(run_toy(SWEEP))


@posix
@pytest.mark.parametrize("stop", ["ctrl-c", "sigterm"])
def test_a_signal_stops_everything_and_says_how_to_go_on(start, toy, tmp_path, wait_until, stop):
    line = f"-m bench run --plugin {toy} --tasks toy --seeds 1 --methods exact,bad[how=hang]"
    process = start(*line.split(), "--jobs", "2", "--out", "out")
    wait_until(lambda: len(saved(tmp_path / "out")) == 2)
    children = psutil.Process(process.pid).children(recursive=True)
    with pytest.raises(bench.UsageError, match="another process"):
        bench.resume(tmp_path / "out")
    os.killpg(process.pid, signal.SIGINT if stop == "ctrl-c" else signal.SIGTERM)
    _, err = process.communicate(timeout=30)
    assert process.returncode == 130
    assert "2 of 3 cells finished" in err
    assert err.endswith("python -m bench run --resume out\n")
    assert "Traceback" not in err and "Warning" not in err
    wait_until(lambda: gone(children), 10)


@posix
def test_ctrl_c_while_a_worker_starts_is_as_quiet(start_sweep, tmp_path, wait_until):
    process = start_sweep()

    def importing():
        with contextlib.suppress(psutil.Error):
            return any(
                "bench.workers" in " ".join(child.cmdline()) and child.memory_info().rss > 12e6
                for child in psutil.Process(process.pid).children()
            )

    wait_until(lambda: (tmp_path / "out" / "run.json").exists() and importing())
    os.killpg(process.pid, signal.SIGINT)
    _, err = process.communicate(timeout=30)
    assert (process.returncode, err.count("\n")) == (130, 2), err


def test_a_method_in_an_unguarded_script_runs_on_workers(start, toy, tmp_path):
    (tmp_path / "script.py").write_text(
        "import bench\n"
        "FACTOR = 3\n"
        "@bench.method('scripted')\n"
        "def scripted(problem): return FACTOR * problem.inputs\n"
        f"print(bench.run('toy', 'scripted', plugins={str(toy)!r}, jobs=1).failed)\n"
    )
    assert start("script.py").communicate()[0] == "0\n"


def test_a_task_that_ignores_its_seed_cannot_unpair_the_methods(run_toy):
    @bench.task("unseeded", metrics="local_accuracy", seeds=1)
    def unseeded(seed):
        yield bench.Case(
            "f", bench.Problem(lambda x: x.sum(1), np.random.default_rng().random((9, 3)))
        )

    # The crash brings a new worker, which prepares the task again.
    cells = run_toy("exact,bad[how=exit]", "unseeded", jobs=1).cells.set_index("method")
    assert cells.status["exact"] == "ok"
    assert "without its seed" in cells.reason["random"]


def test_many_cores_and_little_memory_do_not_starve_every_worker(monkeypatch):
    monkeypatch.setattr(supervisor, "cpu_count", lambda: 64)
    monkeypatch.setattr(supervisor, "_memory_bytes", lambda: 16 * 10**9)
    assert (supervisor.default_jobs(1), supervisor.default_jobs(8)) == (16, 8)
    assert (supervisor.default_memory_mb(16), supervisor.default_memory_mb(2)) == (4000, 6400)


def test_what_cannot_be_sent_to_a_worker_says_so(run_toy):
    lock = threading.Lock()
    bench.method("locked")(lambda problem: lock and problem.inputs)
    cells = run_toy("locked", jobs=1, seeds=1).cells.set_index("method")
    assert "--jobs 0" in cells.reason["locked"]
    assert cells.status["random"] == "ok"


def test_resume_retries_only_what_failed_or_is_damaged(run_toy, tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_FIXED", str(tmp_path / "fixed"))
    (folder,) = run_toy("bad[how=until-fixed],exact").folders
    next(folder.glob("cells/toy_exact_0*")).write_text('{"task": "to')
    before = saved(folder)
    (tmp_path / "fixed").touch()
    assert set(bench.resume(folder, jobs=0, quiet=True).cells.status) == {"ok"}
    assert len(before.items() & saved(folder).items()) == 3


@pytest.mark.parametrize("what", ["plugin", "library", "data"])
def test_resume_names_what_changed_and_mixes_nothing(run_toy, toy, tmp_path, what):
    bench.method("reader")(lambda problem, *, file="": problem.inputs)
    (tmp_path / "data").write_text("1")
    (folder,) = run_toy(f"bad,reader[file={tmp_path / 'data'}]").folders
    if what == "plugin":
        toy.write_text(toy.read_text().replace("def note(line):", "def note(line=''):"))
    elif what == "data":
        (tmp_path / "data").write_text("2")
    else:
        manifest = json.loads((folder / "run.json").read_text())
        manifest["versions"]["captum"] = "0.1"
        (folder / "run.json").write_text(json.dumps(manifest))
    before = saved(folder)
    named = {
        "plugin": "file toy.py, of toy",
        "library": r"captum \(0.1 then",
        "data": "file file, of reader",
    }
    with pytest.raises(bench.UsageError, match=named[what]):
        bench.resume(folder, jobs=0)
    assert saved(folder) == before


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
def test_a_disk_that_stops_taking_files_leaves_finished_cells_whole(
    run_toy, scores, tmp_path, monkeypatch, code
):
    out = tmp_path / "out"

    def refuse(descriptor):
        if len(saved(out)) == 3:
            raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch, pytest.raises(bench.UsageError) as caught:
        patch.setattr(os, "fsync", refuse)
        run_toy("exact,noisy", out=out)
    assert os.strerror(code) in str(caught.value)
    assert "--resume" in str(caught.value)
    assert len(store.read_cells(out)) == len(list((out / "cells").iterdir())) == 3
    assert scores(bench.resume(out, jobs=0, quiet=True)) == scores(run_toy("exact,noisy"))


def test_shared_outputs_are_not_found_again_by_another_worker(run_toy, monkeypatch):
    def rows_evaluated(forgetting):
        if forgetting:  # as a worker that meets the task for the first time in a cell
            monkeypatch.setattr(runner, "run_cell", lambda *a, **k: forget() or run_cell(*a, **k))
        before = ALL_ROWS.rows
        run_toy("exact", "toy[rows=20]", metrics="faithfulness_correlation", seeds=1)
        return ALL_ROWS.rows - before

    # Each of 2 cells evaluates 3 models on the rows and the baseline, and on none of the subsets.
    alone = rows_evaluated(False)
    assert 0 < rows_evaluated(True) - alone <= 2 * 3 * 2 * 20


def test_workers_keep_to_their_groups_and_then_help_the_others(tmp_path):
    def meet():
        """Ends only once as many jobs have begun in the other worker."""
        with (tmp_path / str(os.getpid())).open("a") as mine:
            count = mine.write("x") and mine.tell()
        while sum(path.stat().st_size >= count for path in tmp_path.glob("[0-9]*")) < 2:
            time.sleep(0.01)
        return os.getpid()

    waiting = deque((group, Job(meet, 60, group)) for group in "abaabb" + "cc")
    with contextlib.closing(open_pool(2)) as pool:
        ran = {(group, result.value) for group, result in drain(pool, waiting)}
    assert sorted(group for group, _ in ran) == ["a", "b", "c", "c"]
