import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import torch
from distributed import Client

import bench
from bench.storage import store

SWEEP = "noisy[pause=0.1,tag=[1,2,3,4,5,6]]"
# Two tasks that are trained alike, so that both workers come to want each trained model.
TASKS = "toy[rows=[40,50]]"
OWN = {
    "model": lambda rows: rows.prod(1),
    "data": torch.rand(30, 6, generator=bench.generator("cluster")),
    **{"methods": "perturbation", "baseline": "mean", "passes": 1500, "quiet": True},
}


def test_a_cluster_that_loses_a_worker_loses_and_doubles_nothing(
    start, toy, run_toy, scores, tmp_path, wait_until
):
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    card, journal, out = tmp_path / "scheduler.json", tmp_path / "journal", tmp_path / "out"
    start("-m", "dask", "scheduler", *loopback, "--port", 0, "--scheduler-file", card, **silent)
    wait_until(lambda: card.exists() and card.read_text().rstrip().endswith("}"))
    address = json.loads(card.read_text())["address"]
    expected = scores(run_toy(SWEEP, TASKS))

    with ThreadPoolExecutor(1) as background, Client(address, set_as_default=False) as client:
        running = background.submit(run_toy, SWEEP, TASKS, out=out, jobs=None, scheduler=address)
        wait_until(lambda: (out / "run.json").exists() or running.done())
        toy.unlink()  # the workers can have the plugin only by way of the scheduler
        workers = [
            start(
                *("-m", "dask", "worker", address, "--nthreads", 1, *loopback),
                env={"BENCH_CACHE_DIR": str(tmp_path / name), "TOY_JOURNAL": str(journal)},
                **silent,
            )
            for name in ("cache1", "cache2")
        ]

        def busy():
            lines = journal.read_text().splitlines() if journal.exists() else []
            return {line.split()[-1] for line in lines if line.startswith("ran")}

        wait_until(lambda: len(busy()) == 2 or running.done())
        assert not running.done()
        doomed = psutil.Process(workers[0].pid)
        for process in [doomed, *doomed.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        results = running.result(timeout=180)
        rounds = bench.run(**OWN, out=tmp_path / "there", scheduler=address)
        assert client.list_datasets() == ()

    assert scores(results) == expected
    assert scores(rounds) == scores(bench.run(**OWN, out=tmp_path / "here", jobs=0))
    assert len(store.read_ledger(tmp_path / "there").rounds) > 1
    assert len(list(out.glob("cells/*"))) == len(results.cells) == 28
    trained = [line.split()[1] for line in journal.read_text().splitlines() if "trained" in line]
    assert sorted(trained) == ["0", "1"]
    assert all(list((tmp_path / name).glob("entries/toy-*")) for name in ("cache1", "cache2"))
    left = {str(child.pid) for child in psutil.Process(workers[1].pid).children(recursive=True)}
    assert not left & busy()


def test_an_unreachable_scheduler_is_reported_and_leaves_no_folder(run_toy, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(bench.UsageError, match=f"no Dask scheduler answers at {address}"):
            run_toy("exact", jobs=None, scheduler=address, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
