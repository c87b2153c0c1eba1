"""Every built-in method, beside a thread that trains."""

import random
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor
from torch import nn

import bench
from bench.core.calling import attribute
from bench.registry import plugins
from bench.registry.entries import METHODS, Bound

plugins.load()
BUILT_IN = [method for method in METHODS.all().values() if method.builtin]
ESTIMATORS_ONLY = {"treeshap", "linearshap"}
ANSWERS_ONLY = {"attention", "attention-gates", "contextcite"}  # see tests/subjects/answers
VARIANTS = [Bound(method) for method in BUILT_IN]
VARIANTS += [Bound(method, {"stock": True}) for method in BUILT_IN if "stock" in method.options]


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def draws():
    return float(torch.rand(())), np.random.rand(), random.random()


def settings():
    backends = torch.backends
    return (
        backends.mkldnn.enabled,
        backends.cudnn.enabled,
        backends.mha.get_fastpath_enabled(),
        backends.cuda.flash_sdp_enabled(),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        list(warnings.filters),
    )


class Trainer:
    """Takes a step in a thread of its own whenever the explained model is called."""

    def __init__(self, pool):
        self.pool, self.net = pool, nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))
        self.draws, self.settings, self.untouched = [], [], []

    def __call__(self, *_):
        self.pool.submit(self.step).result()

    def step(self):
        self.draws.append(draws())
        self.settings.append(settings())
        output = weakref.ref(self.net(torch.ones(2, 1, 3, 3)))  # a hook that records it keeps it
        self.untouched.append(output() is None and all(m.training for m in self.net.modules()))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.LSTM(4, 4, batch_first=True)
        self.block = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)

    def forward(self, rows):
        return self.block(rows + self.memory(rows)[0])[:, 0, 0]


def problems():
    """Each has more coalitions than a default budget."""
    torch.manual_seed(0)
    cnn = nn.Sequential(nn.Conv2d(1, 2, 2), nn.ReLU(), nn.Flatten(), nn.Linear(12, 1))
    for model, shape in ((Attending(), (3, 4)), (cnn, (1, 3, 4))):
        rows = torch.randn(6, *shape)
        yield bench.Problem(model.eval().requires_grad_(False), rows[:2], background=rows[2:])


def table():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 4), nn.Tanh(), nn.Linear(4, 1)).requires_grad_(False)
    rows = torch.randn(200, 12)
    return bench.Problem(model, rows[:2], background=rows[2:6], averaged=True, population=rows)


def values(method, problem):
    return attribute(method, problem, seed=3, owns_process=False).values


def explainable(method):
    found = []
    for problem in [table()] if method.entry.name == "shapley-surrogate" else problems():
        with suppress(bench.Skip):
            found.append((problem, values(method, problem)))
    assert found
    return found


@pytest.mark.parametrize(
    "method",
    [each for each in VARIANTS if each.entry.name not in ESTIMATORS_ONLY | ANSWERS_ONLY],
    ids=lambda m: m.label,
)
def test_a_method_leaves_the_process_alone_and_follows_its_own_seed(method):
    for problem, first in explainable(method):
        with ThreadPoolExecutor(1) as pool:
            trainer = Trainer(pool)
            problem.model.register_forward_pre_hook(trainer)
            before = settings()
            seed_all(1)
            again = values(method, problem)
            trainer()
        assert torch.equal(again, first)
        assert all(seen == before for seen in trainer.settings)
        assert all(trainer.untouched)
        seed_all(1)
        assert trainer.draws == [draws() for _ in trainer.draws]


@pytest.mark.parametrize("spec", ["treeshap", "treeshap[stock=true]", "linearshap"])
def test_a_method_for_estimators_leaves_the_random_states_alone(spec):
    rows = np.random.default_rng(0).normal(size=(30, 3))
    model = Ridge() if spec == "linearshap" else DecisionTreeRegressor(max_depth=3, random_state=0)
    model.fit(rows, rows.prod(1))
    explainer, found = bench.Explainer(model, rows[:8], spec), []
    for seed in (1, 2):
        seed_all(seed)
        found.append(explainer(rows[:2]).values)
        after = draws()
        seed_all(seed)
        assert after == draws()
    assert np.array_equal(*found)
