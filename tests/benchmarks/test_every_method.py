"""Every registered method on every task, and each tuned library call beside `stock=true`."""

from functools import cache

import pytest
import torch

import bench
from bench.registry import plugins
from bench.registry.entries import METHODS, TASKS, Bound
from bench.running.calling import attribute, require
from bench.running.prepare import prepare

ROWS = 16

plugins.load()
VARIANTS = [
    Bound(method, options)
    for method in METHODS.all().values()
    for options in ({}, *([{"stock": True}] if "stock" in method.options else []))
]


@cache
def first_case(task):
    case = prepare(Bound(TASKS[task]), 0, []).cases[0].case
    return case.take(torch.arange(min(ROWS, len(case.problem.inputs))))


@pytest.mark.parametrize("method", VARIANTS, ids=lambda method: method.label)
@pytest.mark.parametrize("task", TASKS.all())
def test_method(benchmark, task, method):
    case = first_case(task)
    benchmark.group = f"{task}, {ROWS} rows"

    def call():
        return attribute(method, case.problem, targets=case.targets).values

    try:
        require(method.entry.needs, case.problem)
        first = call()
    except bench.Skip as reason:
        pytest.skip(str(reason))
    assert torch.equal(benchmark.pedantic(call, rounds=2), first)
