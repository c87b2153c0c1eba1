"""The whole check of a GPU, which prints its figures:

    pytest tests/devices --benchmark-only -s

It skips without one. With BENCH_SIMULATED_GPU=1 it runs on the simulation and tiny models instead,
where times mean nothing and are not checked.
"""

import os
import time
from dataclasses import replace

import pytest
import torch

from bench.core import devices
from bench.core.calling import attribute
from bench.core.models import RowCounter
from bench.registry import plugins
from bench.registry.entries import METHODS, METRICS, TASKS
from bench.registry.specs import resolve_one
from bench.running.study import Study
from bench.subjects.options import Options

SIMULATED = os.environ.get("BENCH_SIMULATED_GPU") == "1"
pytestmark = pytest.mark.skipif(
    not (SIMULATED or torch.cuda.is_available()), reason="there is no GPU"
)

plugins.load()
# Small enough for the CPU to repeat it all.
SMALLER = {
    "allocator": "rows=4,ads=1,dim=5,agents=2,iterations=2,rounds=500",
    "axioms": "sets=1,rows=2",
    "bidder": "rows=4,dim=5,agents=2,iterations=2,rounds=500,reference_rows=100",
    "breast-cancer-decoys": "rows=2,decoys=2",
    "connect-four": "games=4",
    "frank-wolfe": "steps=3",
    "gradientshap": "samples=4",
    "ig": "steps=4",
    "rise": "budget=32",
    "shapley-exact": "limit=5000",
    "smoothgrad": "samples=4",
    "max_sensitivity": "draws=1",
}


def smaller(name, otherwise=None):
    options = SMALLER.get(name, otherwise)
    return f"{name}[{options}]" if options else name


EVERYTHING = {
    "methods": [smaller(name) for name in METHODS.all()],
    "metrics": [smaller(name) for name in METRICS.all()],
}
# Rounding differs between the devices, and now and then swaps two features in a ranking.
SHARE = 1e-4 if SIMULATED else 0.02


@pytest.fixture(autouse=True)
def gpu(request, benchmark):
    """Using `benchmark` keeps these out of ordinary test runs."""
    benchmark.pedantic(lambda: None)
    card = request.getfixturevalue("card") if SIMULATED else None
    yield
    assert card is None or not card.refused


@pytest.mark.parametrize("task", [name for name, task in TASKS.all().items() if not task.downloads])
def test_every_method_and_metric_agrees_with_the_cpu_on_a_task(task, on_both):
    on_both(SHARE, tasks=smaller(task, "rows=2"), **EVERYTHING)


@pytest.mark.parametrize("name", ["lstm", "resnet", "bert"])
def test_every_method_and_metric_agrees_with_the_cpu_on_a_network(name, own_model, on_both):
    results = on_both(SHARE, **own_model(name, full_size=not SIMULATED), rows=2, **EVERYTHING)
    ran = results.cells.query("status == 'ok'").method
    assert {"deeplift-complete", "shapley-gp"} <= set(ran)


def least_seconds(call):
    times = []
    for _ in range(1 if SIMULATED else 4):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def bare(problem, forward, backward):
    """So many rows through the model, with and without gradients, in the problem's batches."""
    size = min(problem.batch_rows, forward)
    part = problem.take(torch.arange(size, device="cuda") % len(problem.inputs))
    whole, rest = divmod(forward, size)
    batches = [part] * whole + ([part.take(slice(rest))] if rest else [])

    def passes():
        for batch in batches:
            with torch.no_grad():
                batch.model(batch.inputs)
            if backward:
                rows = batch.inputs.detach().requires_grad_()
                torch.autograd.grad(batch.model(rows).sum(), rows)

    return passes


def captum(spec, problem, budget):
    """Captum's nearest method, on the same rows, features and number of passes."""
    from captum.attr import KernelShap

    def deep_lift():
        for part in problem.chunks(2):
            attribute(resolve_one(METHODS, "deeplift[stock=true]"), part)

    def kernel_shap():
        for row in replace(problem, batch=1).chunks():
            KernelShap(row.model).attribute(
                row.inputs,
                row.baseline,
                feature_mask=row.groups.clamp(min=0),
                n_samples=budget,
                perturbations_per_eval=problem.batch_rows,
            )

    return ("DeepLift", deep_lift) if spec == "deeplift-complete" else ("KernelShap", kernel_shap)


@pytest.mark.parametrize(("spec", "rows"), [("deeplift-complete", 128), ("shapley-gp", 8)])
@pytest.mark.parametrize("name", ["resnet", "bert"])
@devices.arithmetic()
def test_a_method_is_near_its_bare_passes(name, spec, rows, own_model):
    rows, sizes = 2 if SIMULATED else rows, {"words": 12 if SIMULATED else 64}
    given = own_model(name, rows, full_size=not SIMULATED, **sizes if name == "bert" else {})
    if name == "resnet":
        given["by"] = "patch:8" if SIMULATED else "patch:32"
    model, data = given.pop("model"), given.pop("data")
    study = Study.of(model, data, Options(**given, rows=rows, device="cuda"))
    problem, method = study.case(rows)[0].scored_problem, resolve_one(METHODS, spec)

    counter = RowCounter()
    attribute(method, problem, counter=counter)
    ours = least_seconds(lambda: attribute(method, problem))
    backward = spec == "deeplift-complete"  # two passes forward and one back
    floor = least_seconds(bare(problem, rows if backward else counter.rows, backward))
    peer, call = captum(spec, problem, counter.rows // rows)
    theirs = least_seconds(call)
    print(
        f"\n{torch.cuda.get_device_name()}, {name}, {rows} rows in batches of "
        f"{problem.batch_rows}: {spec} {ours:.3g} s, {ours / floor:.2f} times its bare passes; "
        f"Captum's {peer} {theirs:.3g} s"
    )
    assert SIMULATED or ours <= 1.5 * floor
