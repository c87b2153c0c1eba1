import numpy as np
import pytest
import torch

import bench
from bench.ranking.leaderboard import build
from bench.ranking.sources import TaskResults
from bench.storage.records import (
    CaseInfo,
    CellRecord,
    Machine,
    MethodInfo,
    MetricInfo,
    TaskInfo,
    TaskRecord,
)

UNITS = 10
KINDS = {
    "quality": ("higher", "quality"),
    "error": ("lower", "quality"),
    "up": ("higher", "decides"),
    "down": ("lower", "decides"),
    "blind": ("higher", "decides"),
    "local_accuracy": ("lower", "informs"),
    "cpu_seconds": ("lower", "cost"),
    "model_rows": ("lower", "cost"),
}


@pytest.fixture
def board_of():
    """board_of(metric={method: a score or ten}, ...): a leaderboard of made-up scores.

    A unit has 50 rows. `error` and `local_accuracy` are 1 for all zeros.
    """

    def make(**metrics):
        def values(method):
            return [
                (str(unit), metric, value)
                for metric, scores in metrics.items()
                if method in scores
                for unit, value in enumerate(np.zeros(UNITS) + scores[method])
                if not np.isnan(value)
            ]

        names = {name for scores in metrics.values() for name in scores} - {"yardstick"}
        rank_by = next((name for name in ("quality", "error") if name in metrics), None)
        shown = {"metrics": [*metrics], "shown": [*metrics]}
        record = TaskRecord(
            task="made-up",
            seed=0,
            values=values("yardstick"),
            zeros=[("0", "error", 1), ("0", "local_accuracy", 1)],
            cases={str(u): CaseInfo(unit=str(u), rows=50, digest="") for u in range(UNITS)},
        )
        every = {case: [] for case in record.cases}
        place = {"task": "made-up", "seed": 0, "machine": Machine(processor="any", threads=1)}
        return build(
            TaskResults(
                "made-up",
                TaskInfo(name="made-up", rank_by=rank_by, units="", shared_units=False, **shown),
                {
                    n: MethodInfo(name=n, spec=n, procedure=None, control=n == "random")
                    for n in names
                },
                {
                    name: MetricInfo(name=name, better=better, role=role, procedure=None)
                    for name, (better, role) in KINDS.items()
                },
                {
                    name: {
                        0: CellRecord(method=name, values=values(name), zero_rows=every, **place)
                    }
                    for name in names
                },
                {0: record},
            )
        )

    return make


@pytest.fixture
def run_model(run_toy):
    """run_model(model, rows, methods): a run on one model, whose units are 20 blocks of rows."""

    def run(model, rows, methods, name="model", **options):
        def task(seed, *, baseline: float = 0.0):
            problem = bench.Problem(model, rows, baseline)
            yield bench.Case("rows", problem, blocks=torch.arange(len(rows)) % 20)

        plain = name.partition("[")[0]
        bench.task(plain, seeds=1, shared_units=True, extra_metrics=("infidelity",))(task)
        return run_toy(methods, name, **options)

    return run


@pytest.fixture
def mlp():
    """A small network whose features interact, and 100 rows for it."""
    torch.manual_seed(0)
    first, last = torch.nn.Linear(8, 16), torch.nn.Linear(16, 1)
    first.weight.data *= 3
    return torch.nn.Sequential(first, torch.nn.Tanh(), last), torch.randn(100, 8)
