"""Speed and memory of the methods on coalitions."""

import functools
import time

import numpy as np
import pytest
import torch
from torch import nn

import bench
from bench.core.calling import attribute
from bench.core.models import RowCounter
from bench.core.seeding import seeded
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one
from bench.tasks.auction.setting import Sample, Setting
from bench.tasks.auction.tasks import bidder


def run(spec, problem, **more):
    return attribute(resolve_one(METHODS, spec), problem, **more).values


@functools.cache
def trained_bidder(dim):
    cases = bidder(0, setting=Setting(dim=dim), sample=Sample(rows=1000), reference_rows=100)
    return next(cases).problem


def mlp(features, width):
    layers = nn.Linear(features, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, 1), nn.Flatten(0))


def table(rows, features, width=64):
    with seeded(0):
        return bench.Problem(
            mlp(features, width).requires_grad_(False), torch.randn(rows, features)
        )


def images(rows, shown=1.0):
    """8 × 8 pixels, of which about the share `shown` differ from the baseline."""
    with seeded(0):
        layers = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Flatten()
        model = nn.Sequential(*layers, nn.Linear(256, 1), nn.Flatten(0)).requires_grad_(False)
        return bench.Problem(model, (torch.rand(rows, 1, 8, 8) - 1 + shown).relu())


def bare(spec, problem, rows=0):
    """The model's own passes on as many rows as the method takes, ready-made and in batches."""
    counter = RowCounter(rows)
    if not rows:
        run(spec, problem, counter=counter)
    gradients = "gradients" in resolve_one(METHODS, spec).entry.needs
    size = min(problem.batch_rows, len(problem.inputs) if gradients else counter.rows)
    batch = problem.inputs[torch.arange(size) % len(problem.inputs)].requires_grad_(gradients)

    def passes():
        for done in range(0, counter.rows, size):
            outputs = problem.model(batch[: counter.rows - done])
            if gradients:
                torch.autograd.grad(outputs.sum(), batch)

    return passes


def test_exact_against_shaps_exact_explainer(race):
    import shap

    problem = table(20, 14)
    masker = shap.maskers.Independent(np.zeros((1, 14)))
    explainer = shap.ExactExplainer(lambda x: problem.model(torch.from_numpy(x).float()), masker)

    def theirs():
        return explainer(problem.inputs.double().numpy(), silent=True).values

    found = race(lambda: run("shapley-exact", problem), theirs, faster=3)
    np.testing.assert_allclose(found, theirs(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("budget", [512, 2048])
def test_gp_against_kernelshap_on_the_bidder(budget, benchmark, ratio):
    problem = trained_bidder(20)
    benchmark.pedantic(run, (f"shapley-gp[budget={budget}]", problem), rounds=1)

    def seconds(spec, part):
        start = time.process_time()
        run(spec, part)
        return time.process_time() - start

    ours = min(seconds(f"shapley-gp[budget={budget}]", problem) for _ in range(3))
    # KernelExplainer takes a row at a time, so its time on 1,000 rows is 20 times that on 50.
    stock = f"kernelshap[budget={budget},stock=true]"
    theirs = 20 * min(seconds(stock, problem.take(slice(50))) for _ in range(2))
    ratio(f"({ours:.3g} s against {theirs:.3g} s) times faster", theirs / ours, at_least=40)


@pytest.mark.parametrize("budget", [512, 2048])
def test_gp_against_the_bare_cost_of_a_wide_mlp(budget, race):
    spec, problem = f"shapley-gp[budget={budget}]", table(1000, 30, width=256)
    race(lambda: run(spec, problem), bare(spec, problem, 1000 * budget), within=1.5, rounds=1)


def test_lime_against_captums_loop(race):
    problem = trained_bidder(20).take(slice(8))
    race(
        lambda: run("lime", problem), lambda: run("lime[stock=true]", problem), faster=20, rounds=2
    )


@pytest.mark.parametrize(("method", "faster"), [("kernelshap", 20), ("partitionshap", 15)])
def test_batches_against_shaps_own_loop(method, faster, race):
    problem = trained_bidder(20).take(slice(200))
    run(f"{method}[stock=true]", problem.take(slice(1)))  # SHAP compiles its masks
    race(
        lambda: run(method, problem),
        lambda: run(f"{method}[stock=true]", problem),
        faster=faster,
        rounds=2,
    )


def test_all_methods_on_all_tasks(benchmark, ratio, start, tmp_path, torch_import):
    """From an empty cache. Five minutes is about 300 imports of torch; use an idle machine."""

    def call():
        line = "-m bench run --tasks all --methods all --jobs 2"
        process = start(*line.split(), env={"BENCH_CACHE_DIR": str(tmp_path / "cache")})
        errors = process.communicate()[1]
        assert process.returncode == 0, errors

    benchmark.pedantic(call)
    seconds = benchmark.stats["min"]
    ratio(f"({seconds:.0f} s) torch imports", seconds / torch_import, at_most=300)


# For each method: rows of 7 features, rows of 200 features, and images, for about 0.1 s each.
LARGE = {
    "perturbation": (100_000, 1000, 500),
    "shapley-exact": (5000, None, 24),
    "shapley-gp": (5000, 600, 50),
    "shapley-sampling": (3000, 40, 12),
    "lime": (1000, 400, 50),
    "frank-wolfe": (5000, 1000, 200),
}


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        (method, kind)
        for method in LARGE
        for kind in ("ten rows", "narrow", "wide", "images")
        if (method, kind) != ("shapley-exact", "wide")
    ],
)
def test_against_the_bare_cost(method, kind, race):
    narrow, wide, pictures = LARGE[method]
    problem = {
        "ten rows": lambda: table(10, 7),
        "narrow": lambda: table(narrow, 7),
        "wide": lambda: table(wide, 200),
        "images": lambda: images(pictures, 0.15 if method == "shapley-exact" else 1),
    }[kind]()
    # On ten rows the fixed cost, under a millisecond or two, is most of the time.
    within = 20 if kind == "ten rows" else 2
    if (method, kind) == ("lime", "wide"):  # each row's own fit of 200 terms adds 0.3
        within = 2.5
    race(lambda: run(method, problem), bare(method, problem), within=within, rounds=2)


@pytest.mark.parametrize(
    ("spec", "rows"),
    [
        ("perturbation", 10_000),
        ("shapley-exact", 70),
        ("shapley-gp[budget=256]", 1100),
        ("shapley-sampling", 700),
        ("kernelshap[budget=128]", 2100),
        ("partitionshap[budget=128]", 1800),
        ("lime[budget=256]", 1100),
        ("frank-wolfe[steps=3]", 10_000),
    ],
)
def test_memory_stays_flat_as_rows_grow_tenfold(spec, rows, flat_memory):
    flat_memory(spec, *(table(count, 12, width=8) for count in (rows, 10 * rows)))
