"""Every registered method on every task that needs no download, and beside it any `stock=true`."""

from functools import cache

import pytest
import torch

import bench
from bench.core.calling import attribute, require
from bench.registry import plugins
from bench.registry.entries import METHODS, TASKS, Bound
from bench.registry.specs import everything
from bench.running.prepare import prepare

ROWS = 16
# Where a row takes about a second or more.
FEWER_ROWS = {("credit", "shapley-exact"): 1, ("credit", "partitionshap[stock=true]"): 1}

plugins.load()
VARIANTS = [Bound(method) for method in METHODS.all().values()]
VARIANTS += [Bound(m, {"stock": True}) for m in METHODS.all().values() if "stock" in m.options]

GRADIENTS = {name for name, method in METHODS.all().items() if "gradients" in method.needs}
IMAGES, RELEVANCE = {"gradcam", "rise"}, {"lrp", "deep-taylor"}
ESTIMATORS = {"treeshap", "linearshap"}
NOT_ON_A_CNN = ESTIMATORS | {"attention-rollout", "contextcite"}
NOT_ON_AN_MLP = IMAGES | NOT_ON_A_CNN
TOO_WIDE = {"shapley-exact"}
# No task without a download has a population, or answers.
ON_OWN_DATA = {"shapley-surrogate", "attention", "attention-gates"}
# By task, the methods that must skip it. A name stands for its `stock=true` too.
SKIPS = {
    "allocator": NOT_ON_AN_MLP,
    "axioms": NOT_ON_AN_MLP,
    "bidder": NOT_ON_AN_MLP | RELEVANCE | {"guided-backprop"},
    "breast-cancer": NOT_ON_AN_MLP | TOO_WIDE,
    "breast-cancer-decoys": NOT_ON_AN_MLP | TOO_WIDE,
    "connect-four": NOT_ON_A_CNN | TOO_WIDE,
    "credit": GRADIENTS | IMAGES | {"treeshap[stock=true]", "linearshap", "contextcite"},
    "diabetes": NOT_ON_AN_MLP,
    "digits": NOT_ON_A_CNN | TOO_WIDE,
    "shortcut": IMAGES | RELEVANCE | ESTIMATORS | {"guided-backprop[stock=true]"},
}


@cache
def first_case(task):
    return prepare(Bound(TASKS[task]), 0, []).cases[0].case


@pytest.mark.parametrize("method", VARIANTS, ids=lambda method: method.label)
@pytest.mark.parametrize("task", [task.name for task in everything(TASKS)])
def test_method(benchmark, task, method):
    whole, rows = first_case(task), FEWER_ROWS.get((task, method.label), ROWS)
    case = whole.take(torch.arange(min(rows, len(whole.problem.inputs))))
    benchmark.group = f"{task}, {rows} rows"

    def explain():
        return attribute(method, case.problem, targets=case.targets).values

    def checked_and_explained():
        require(method.entry.needs, case.problem)
        return explain()

    if {method.entry.name, method.label} & (SKIPS[task] | ON_OWN_DATA):
        with pytest.raises(bench.Skip) as expected:
            checked_and_explained()
        pytest.skip(str(expected.value))
    first = checked_and_explained()
    assert torch.equal(benchmark.pedantic(explain, rounds=1), first)
