"""How often a run holds a large model. Sums of resident memory count shared pages many times."""

import contextlib
import json
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

MODEL = """
from torch import nn
def load():
    layers = [nn.Linear(8, 1024)] + [nn.Linear(1024, 1024) for _ in range({layers})]
    return nn.Sequential(*layers, nn.Linear(1024, 1))
"""
LAYER_MB = 4.2
RUN = "-m bench run --model big.py:load --data rows.npy --baseline zero --metrics local_accuracy"


def write_model(folder, megabytes):
    (folder / "big.py").write_text(MODEL.format(layers=round(megabytes / LAYER_MB)))
    np.save(folder / "rows.npy", np.random.default_rng(0).random((4, 8), dtype=np.float32))


def megabytes(pid, children=True):
    total = 0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *(root.children(recursive=True) if children else ())]:
            total += process.memory_info().rss
    return total / 1e6


def peak_while(running, reading):
    peak = 0.0
    while running.poll() is None:
        peak = max(peak, reading())
        time.sleep(0.02)
    assert running.returncode == 0, running.communicate()[1]
    return peak


@pytest.fixture(scope="module")
def torch_mb():
    """What a process holds once it has imported torch, which depends on torch's build."""
    code = "import psutil, torch; print(psutil.Process().memory_info().rss / 1e6)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def test_a_200_mb_model_on_two_workers(benchmark, ratio, start, tmp_path, torch_mb):
    write_model(tmp_path, 200)

    def run():
        methods = "gradient,deeplift,deeplift-complete,ig[steps=4]"
        running = start(*RUN.split(), "--methods", methods, "--jobs", 2, stdout=subprocess.DEVNULL)
        return peak_while(running, lambda: megabytes(running.pid))

    peak = benchmark.pedantic(run, rounds=1)
    ratio(f"({peak:.0f} MB in all) MB beyond three torches", peak - 3 * torch_mb, at_most=1800)


def test_a_dask_scheduler_holds_a_model_once(benchmark, ratio, start, tmp_path, wait_until):
    write_model(tmp_path, 50)
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    card = tmp_path / "scheduler.json"
    scheduler = start(
        "-m", "dask", "scheduler", *loopback, "--port", 0, "--scheduler-file", card, **silent
    )
    wait_until(lambda: card.exists() and card.read_text().rstrip().endswith("}"))
    address = json.loads(card.read_text())["address"]
    start("-m", "dask", "worker", address, "--nthreads", 2, *loopback, **silent)
    idle = megabytes(scheduler.pid, children=False)

    def run():
        sweep = f"ig[steps=[{','.join(map(str, range(2, 18)))}]]"  # 17 cells, with the control
        words = *RUN.split(), "--methods", sweep, "--scheduler", address
        running = start(*words, stdout=subprocess.DEVNULL)
        return peak_while(running, lambda: megabytes(scheduler.pid, children=False))

    ratio("times the model", (benchmark.pedantic(run, rounds=1) - idle) / 50, at_most=1.5)


TRANSFORMER = """
import torch
from torch import nn
class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.directions = nn.Parameter(torch.randn(30, 192))
        layer = nn.TransformerEncoderLayer(192, 8, 384, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 3)
        self.head = nn.Linear(192, 2)
    def forward(self, rows):
        return self.head(self.layers(rows[..., None] * self.directions).mean(1))
model = Tabular()
"""


def test_a_tabular_transformer_in_a_worker(benchmark, ratio, start, tmp_path, torch_mb):
    """Its weights take 3.6 MB, but the 2,000 rows of ig would hold gigabytes in one pass."""
    (tmp_path / "tabular.py").write_text(TRANSFORMER)
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).random((40, 30), dtype=np.float32))

    def run():
        words = RUN.replace("big.py:load", "tabular.py:model").split()
        running = start(*words, "--methods", "ig[steps=50]", "--jobs", 1, stdout=subprocess.DEVNULL)

        def largest():
            with contextlib.suppress(psutil.Error):
                workers = psutil.Process(running.pid).children(recursive=True)
                return max((megabytes(one.pid, children=False) for one in workers), default=0)
            return 0

        return peak_while(running, largest)

    beyond = benchmark.pedantic(run, rounds=1) - torch_mb
    ratio("MB beyond torch in the largest worker", beyond, at_least=10, at_most=750)
