"""Speed, accuracy and memory of the gradient-free methods. With -s, the accuracy table prints."""

import functools
import statistics
import time

import numpy as np
import pytest
import torch
from torch import nn

import bench
from bench.core.case import ShapleyPlan
from bench.core.models import RowCounter
from bench.core.seeding import seeded
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one
from bench.running.calling import attribute
from bench.shapley.reference import reference
from bench.tasks.auction.setting import Sample, Setting
from bench.tasks.auction.tasks import bidder

SCORED_ROWS = 40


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

    def seconds(method, part):
        start = time.process_time()
        run(f"{method}[budget={budget}]", part)
        return time.process_time() - start

    ours = min(seconds("shapley-gp", problem) for _ in range(3))
    # KernelExplainer takes a row at a time, so its time on 1,000 rows is 20 times that on 50.
    theirs = 20 * min(seconds("kernelshap", problem.take(slice(50))) for _ in range(2))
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
    within = None if kind == "ten rows" else 2
    race(lambda: run(method, problem), bare(method, problem), within=within, rounds=2)


@pytest.mark.parametrize(
    ("spec", "rows"),
    [
        ("perturbation", 10_000),
        ("shapley-exact", 70),
        ("shapley-gp[budget=256]", 1100),
        ("shapley-sampling", 700),
        ("kernelshap[budget=128]", 40),
        ("lime[budget=256]", 1100),
        ("frank-wolfe[steps=3]", 10_000),
    ],
)
def test_memory_stays_flat_as_rows_grow_tenfold(spec, rows, flat_memory):
    flat_memory(spec, *(table(count, 12, width=8) for count in (rows, 10 * rows)))


def five_models():
    from sklearn.datasets import load_breast_cancer
    from sklearn.ensemble import GradientBoostingClassifier

    data, labels = load_breast_cancer(return_X_y=True)
    data = torch.from_numpy((data - data.mean(0)) / data.std(0)).float()
    with seeded(0):
        network = mlp(30, 64)
        rows = data[torch.randperm(len(data))]
        weights, normal = torch.randn(16), torch.randn(SCORED_ROWS, 16)
    optimiser, wanted = torch.optim.Adam(network.parameters(), 3e-3), torch.tensor(labels).float()
    for _ in range(150):
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(network(data), wanted).backward()
        optimiser.step()
    trees = GradientBoostingClassifier(n_estimators=50, max_depth=4, random_state=0)
    trees.fit(data.numpy(), labels)
    return {
        "bidder, dim=20": trained_bidder(20),
        "bidder, dim=50": trained_bidder(50),
        "MLP": bench.Problem(network.requires_grad_(False), rows),
        "boosted trees": bench.Problem(
            lambda x: torch.tensor(trees.decision_function(x.numpy())), rows
        ),
        "threshold": bench.Problem(lambda x: (x @ weights > 1).float(), normal),
    }


def paired_shapiq(problem, budget):
    import shapiq

    def explain(seed, row):
        def game(present):
            mixed = torch.where(torch.from_numpy(present).bool(), row, problem.baseline)
            return problem.outputs(mixed).double().numpy()

        peer = shapiq.KernelSHAP(problem.features, pairing_trick=True, random_state=seed)
        return peer.approximate(budget, game).get_n_order_values(1)

    return torch.tensor(np.array([explain(*numbered) for numbered in enumerate(problem.inputs)]))


def error(found, known):
    return float((found - known).square().sum() / known.square().sum())


@pytest.mark.filterwarnings("ignore:::shapiq")
def test_gp_error_against_the_better_peer(benchmark, ratio):
    gains = {128: [], 512: [], 2048: []}
    print("\nmodel, budget: shapley-gp, kernelshap, shapiq, gain")
    for name, whole in benchmark.pedantic(five_models, rounds=1).items():
        problem = whole.take(slice(SCORED_ROWS))
        known = reference(bench.Case(name, problem, shapley=ShapleyPlan(SCORED_ROWS, 2**17)))
        blur = 0 if known.yardstick is None else error(known.yardstick, known.values)
        for budget, so_far in gains.items():
            # Rows share a design, so ours is a mean over several; the peers draw one for each row.
            draws = (run(f"shapley-gp[budget={budget}]", problem, seed=seed) for seed in range(4))
            ours = statistics.mean(error(found, known.values) for found in draws)
            peers = run(f"kernelshap[budget={budget}]", problem), paired_shapiq(problem, budget)
            kernel, paired = (error(found, known.values) for found in peers)
            so_far.append(min(kernel, paired) / ours)
            print(f"{name}, {budget}: {ours:.2g}, {kernel:.2g}, {paired:.2g}, {so_far[-1]:.1f}")
            assert blur < ours / 10, "the reference is too coarse to judge by"
    for budget, so_far in gains.items():
        least = 2 if budget == 2048 else 1
        ratio(f"times lower error at {budget}", statistics.geometric_mean(so_far), at_least=least)
