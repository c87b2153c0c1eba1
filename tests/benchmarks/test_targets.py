"""Rows of different targets share their passes: 200 targets cost at most twice what one does."""

from functools import cache

import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from torch import nn

import bench
from bench.core.calling import attribute, require
from bench.core.isolation import isolate
from bench.core.seeding import seeded
from bench.registry import plugins
from bench.registry.entries import METHODS, Bound
from bench.subjects.tables.adapting import adapt

TARGETS = 200

plugins.load()


def dense():
    layers = nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, TARGETS)
    return bench.Problem(isolate(nn.Sequential(*layers)), torch.randn(TARGETS, 10))


def convolutional():
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, TARGETS)
    return bench.Problem(isolate(nn.Sequential(*layers)), torch.randn(TARGETS, 3, 8, 8))


def attending():
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.Sequential(block, nn.Flatten(), nn.Linear(48, TARGETS))
    return bench.Problem(isolate(model), torch.randn(TARGETS, 6, 8))


def forest():
    return fitted(RandomForestRegressor(10, max_depth=4))


def linear():
    return fitted(Ridge())


def fitted(model):
    rows = np.random.randn(TARGETS, 10)
    table = adapt(model.fit(rows, rows @ np.random.randn(10, TARGETS)), rows)
    return bench.Problem(table, table.encode(rows))


@cache
def problem_on(build):
    with seeded(0):
        return build()


# Answers have no targets, and the surrogate fits a network for each output, by design.
LEFT_OUT = {"attention", "attention-gates", "contextcite", "shapley-surrogate"}


@pytest.mark.parametrize("name", [name for name in METHODS.all() if name not in LEFT_OUT])
def test_200_targets_against_one(name, race):
    """On the first of the models that the method takes."""
    method, each = Bound(METHODS[name]), torch.arange(TARGETS)
    for build in (dense, convolutional, attending, forest, linear):
        problem = problem_on(build)
        try:
            require(method.entry.needs, problem)
            attribute(method, problem.take(slice(2)), targets=each[:2])
        except bench.Skip:
            continue
        break
    else:
        pytest.fail(f"{name} takes none of the models")
    race(
        lambda: attribute(method, problem, targets=each),
        lambda: attribute(method, problem, targets=torch.zeros_like(each)),
        within=2,
        rounds=5,
    )
