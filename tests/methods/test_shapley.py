"""What the methods on coalitions have to get right: known values, axioms, budgets and limits."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import bench
from bench.core import problem as problem_module
from bench.core.calling import attribute
from bench.core.models import RowCounter
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one
from bench.shapley import solvers

ADAPTIVE = "shapley-gp[adaptive=true,budget=128]"
SHAPLEY = [
    "shapley-exact",
    "shapley-gp",
    ADAPTIVE,
    "shapley-gradient",
    "shapley-sampling",
    "kernelshap",
]
ALL = [*SHAPLEY, "lime", "lime[stock=true,budget=64]", "perturbation"]
seeded_examples = settings(max_examples=12, deadline=None, derandomize=True)


def network(features, seed=0):
    draws = torch.Generator().manual_seed(seed)
    hidden = torch.randn(features, 8, generator=draws).double() / features**0.5
    out = torch.randn(8, generator=draws).double()
    return lambda rows: (rows.flatten(1) @ hidden + 0.3).relu() @ out


def normal(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).double()


def linear(weights):
    return lambda rows: (rows.flatten(1) * torch.as_tensor(weights, dtype=rows.dtype)).sum(1)


def error(found, expected):
    return float((found - expected).square().sum() / expected.square().sum())


def model_rows(method, inputs):
    counter, problem = RowCounter(), bench.Problem(lambda rows: rows.sum(1).sin(), inputs)
    attribute(resolve_one(METHODS, method), problem, counter=counter)
    return counter.rows


@pytest.mark.parametrize("method", ALL)
@pytest.mark.parametrize(
    ("weights", "row", "baseline", "right"),
    [
        ([1, 2, 3], [0.5, 0.5, 0.5], [0, 0, 0], [0.5, 1, 1.5]),
        ([1, 2, 3], [1e6 + 5, 1, 1], [1e6, 0, 0], [5, 2, 3]),
        ([0.01, 0.02, 0.03], [1, 1, 1], [0, 0, 0], [0.01, 0.02, 0.03]),
        ([1e-12, 2e-12], [1, 1], [0, 0], [1e-12, 2e-12]),
        ([1, 2], [1e-12, 1e-12], [0, 0], [1e-12, 2e-12]),
        ([4], [2], [-1], [12]),
    ],
    ids=["integer baseline", "large input", "small weights", "tiny output", "tiny input", "one"],
)
def test_a_linear_model_gets_weight_times_change(method, weights, row, baseline, right):
    found = bench.explain(linear(weights), torch.tensor([row]).float(), method, np.array(baseline))
    torch.testing.assert_close(found, torch.tensor([right]).float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("method", ALL)
def test_all_of_twenty_features_keep_their_weight(method):
    weights = torch.arange(1.0, 21)
    found = bench.explain(linear(weights), torch.ones(1, 20), method)
    torch.testing.assert_close(found[0], weights, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("method", ALL)
def test_rows_with_their_own_baselines_and_numbers_of_players(method, monkeypatch):
    monkeypatch.setattr(problem_module, "BATCH_ROWS", 100)
    monkeypatch.setattr(solvers, "TABLE_VALUES", 64)
    weights, baseline = normal(12), normal(6, 2, 2, 3, seed=2)
    plays = normal(6, 12, seed=3).argsort(1) < torch.tensor([0, 1, 11, 4, 12, 4])[:, None]
    change = normal(6, 2, 2, 3, seed=4) * plays.view_as(baseline)
    found = bench.explain(linear(weights), baseline + change, method, baseline)
    torch.testing.assert_close(found, change * weights.view(2, 2, 3), rtol=0, atol=1e-4)
    assert found[change == 0].eq(0).all()


@pytest.mark.parametrize("method", [*ALL, "frank-wolfe"])
def test_a_model_in_train_mode_is_explained_in_eval_mode_and_left_alone(method):
    model = nn.Sequential(nn.Linear(10, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 1))
    inputs = normal(2, 10).float()
    found = bench.explain(model, inputs, method)
    assert model.training
    assert model[1].running_mean.eq(0).all()
    assert found.equal(bench.explain(model.eval(), inputs, method))


@pytest.mark.parametrize("method", [*SHAPLEY[1:], "lime"])
def test_the_seed_alone_decides_the_draws(method):
    first, other, again = (
        bench.explain(network(14), normal(2, 14), method, seed=seed) for seed in (0, 1, 0)
    )
    assert first.equal(again)
    assert not first.equal(other)


@pytest.mark.parametrize("method", ["shapley-exact", "shapley-gp", "kernelshap"])
def test_enumeration_equals_the_mean_over_all_orders(method):
    model, (row, baseline) = network(5), normal(2, 5)
    expected = torch.zeros(5).double()
    for order in map(torch.tensor, itertools.permutations(range(5))):
        path = torch.where(order.argsort() < torch.arange(6)[:, None], row, baseline)
        expected[order] += model(path).diff() / math.factorial(5)
    torch.testing.assert_close(bench.explain(model, row[None], method, baseline)[0], expected)


def test_exact_values_beyond_the_listed_coalitions():
    inputs = normal(1, 18).abs() + 0.5
    found = bench.explain(lambda x: x[:, 3:].prod(1) + x[:, 0], inputs, "shapley-exact")
    expected = torch.cat([inputs[0, :1], torch.zeros(2), (inputs[0, 3:].prod() / 15).expand(15)])
    torch.testing.assert_close(found[0], expected)


@pytest.mark.parametrize("method", SHAPLEY)
@seeded_examples
@given(features=st.integers(1, 13), seed=st.integers(0, 999))
def test_values_add_up_to_the_change_in_output(method, features, seed):
    model, (inputs, baseline) = network(features, seed), normal(2, 2, features, seed=seed)
    found = bench.explain(model, inputs, method, baseline, seed=seed)
    torch.testing.assert_close(found.sum(1), model(inputs) - model(baseline))


@pytest.mark.parametrize(
    "method", ["shapley-exact", "shapley-gradient", "shapley-sampling", "perturbation"]
)
@seeded_examples
@given(features=st.integers(1, 10), seed=st.integers(0, 999))
def test_a_dummy_gets_nothing(method, features, seed):
    model = network(features, seed)
    found = bench.explain(lambda x: model(x[:, 1:]), normal(3, features + 1, seed=seed), method)
    assert found[:, 0].abs().max() < 1e-12


@pytest.mark.parametrize("method", ["shapley-exact", "perturbation"])
@seeded_examples
@given(order=st.integers(2, 9).flatmap(lambda size: st.permutations(range(size))))
def test_the_order_of_features_does_not_matter(method, order):
    model, inputs, back = network(len(order)), normal(3, len(order)), np.argsort(order)
    found = bench.explain(lambda x: model(x[:, back]), inputs[:, order], method)
    torch.testing.assert_close(found, bench.explain(model, inputs, method)[:, order])


@seeded_examples
@given(features=st.integers(1, 9), seed=st.integers(0, 999))
def test_interchangeable_features_get_the_same(features, seed):
    model, inputs = network(features, seed), normal(3, features, seed=seed)
    twice = torch.cat([inputs[:, :1], inputs], 1)

    def merged(x):
        return model(torch.cat([x[:, :2].amax(1, keepdim=True), x[:, 2:]], 1))

    found = bench.explain(merged, twice, "shapley-exact")
    torch.testing.assert_close(found[:, 0], found[:, 1])


@pytest.mark.parametrize(("features", "budget"), [(30, 62), (30, 513), (13, 5000), (300, 700)])
def test_gp_is_exact_on_pairwise_games(features, budget):
    pairs, inputs = normal(features, features, seed=5), normal(2, features)
    spec = f"shapley-gp[budget={budget}]"
    found = bench.explain(lambda x: ((x @ pairs) * x).sum(1), inputs, spec)
    torch.testing.assert_close(found, inputs * (inputs @ (pairs + pairs.T)) / 2)


def test_gp_improves_with_every_budget_and_beats_kernelshap():
    model, inputs = network(14), normal(20, 14)
    exact = bench.explain(model, inputs, "shapley-exact")
    errors = [
        error(bench.explain(model, inputs, f"shapley-gp[budget={budget}]"), exact)
        for budget in (30, 128, 512, 2048, 4096, 12_000, 2**14)
    ]
    assert errors == sorted(errors, reverse=True)
    assert errors[0] < 0.1
    assert errors[-1] == 0
    assert 2 * errors[2] < error(bench.explain(model, inputs, "kernelshap"), exact)


@pytest.mark.parametrize("method", ["shapley-gp[budget=64]", "shapley-sampling[permutations=4]"])
def test_errors_of_different_rows_cancel(method):
    model, row = network(12), normal(1, 12)
    exact = bench.explain(model, row, "shapley-exact")
    # The rows differ only in a feature that the model ignores.
    rows = torch.cat([row.expand(400, 12), normal(400, 1)], 1)
    found = bench.explain(lambda x: model(x[:, :12]), rows, method)[:, :12]
    assert error(found.mean(0), exact[0]) < error(found, exact.expand(400, 12)) / 4


@pytest.mark.parametrize(
    ("method", "each"),
    [
        ("shapley-exact", 2**12),
        ("shapley-gp[budget=101]", 100),
        ("shapley-gp[budget=100,adaptive=true]", 100),
        ("shapley-gradient[budget=101]", 100),
        ("kernelshap[budget=100]", 100),
        ("lime[budget=100]", 100),
        ("shapley-sampling[permutations=7]", 2 + 7 * 11),
        ("perturbation", 13),
    ],
)
def test_only_players_cost_model_rows(method, each):
    assert model_rows(method, torch.cat([normal(3, 12), torch.zeros(3, 30)], 1)) == 3 * each


@pytest.mark.parametrize("method", ["kernelshap", "shapley-gp", "lime"])
def test_the_least_budget_is_named_and_is_enough(method):
    weights = torch.arange(1.0, 21).double()
    inputs = torch.ones(40, 20).double()
    for budget in (25, 41):
        with pytest.raises(bench.Skip, match="the least is 42"):
            bench.explain(linear(weights), inputs, f"{method}[budget={budget}]")
    found = bench.explain(linear(weights), inputs, f"{method}[budget=42]")
    torch.testing.assert_close(found, weights.expand(40, 20))


@pytest.mark.parametrize("features", [2, 3, 4, 5, 6])
def test_kernelshap_solves_few_features_on_the_least_budget(features):
    inputs = normal(20, features)
    spec = f"kernelshap[budget={min(2 * features + 2, 2**features)}]"
    torch.testing.assert_close(bench.explain(lambda x: x.sum(1), inputs, spec), inputs)


@pytest.mark.parametrize(
    ("method", "shape", "message"),
    [
        ("shapley-exact", (1, 25), "25 features .* the limit is 24"),
        ("shapley-exact", (1, 200), "200 features .* the limit is 24"),
        ("shapley-exact", (2000, 16), "131,072,000 model rows, and the limit is 100,000,000"),
        ("shapley-exact[limit=15]", (2, 3), "16 model rows, and the limit is 15"),
        ("shapley-gp[budget=20000]", (1, 5000), "the limit is 4,096"),
        ("shapley-gp[budget=1000000000000]", (1, 30), "the limit is 24"),
        ("shapley-gp[budget=10000000]", (1, 64), "the most is 1,048,576"),
        ("shapley-gradient[budget=4]", (1, 3), "the least is 5"),
        ("shapley-sampling[epsilon=1e-200]", (1, 3), "the limit is 10,000,000"),
    ],
)
def test_limits_are_named(method, shape, message):
    with pytest.raises(bench.Skip, match=message):
        bench.explain(lambda x: x.sum(1), torch.ones(shape), method)


def test_hoeffding_gives_the_published_number_of_permutations():
    published = 26_492  # "about 26,500" in the slides
    for options in ("epsilon=0.01,range=1", "epsilon=0.02"):
        assert model_rows(f"shapley-sampling[{options}]", normal(1, 2) / 9) == 2 + published
    with pytest.raises(bench.UsageError, match="not both"):
        model_rows("shapley-sampling[permutations=3,epsilon=0.1]", normal(1, 2))


@pytest.mark.parametrize("height", [1, 6])
def test_sampling_keeps_its_promise_on_xor_of_any_height(height):
    def xor(x):
        return height * ((x[:, 0] > 0) ^ (x[:, 1] > 0)).double()

    spec, problem = "shapley-sampling[epsilon=0.2]", bench.Problem(xor, torch.ones(1, 2))
    found = torch.cat(
        [attribute(resolve_one(METHODS, spec), problem, seed=seed).values for seed in range(200)]
    )
    # Both Shapley values are 0. At delta = 1%, more than 5 misses in 200 have a chance below 2%.
    assert (found[:, 0].abs() > 0.2).sum() <= 5


@pytest.mark.parametrize("method", [name for name in SHAPLEY if name != "shapley-gradient"])
def test_values_too_large_to_add_up_are_refused(method):
    def model(x):
        # 0 at the baseline and 3.3 on the row, but huge wherever the two are mixed.
        return x[:, 0] * 3.3 + 1e12 * (x[:, 1] - x[:, 2]) * (1 + x[:, 3:].sum(1).sin())

    with pytest.raises(bench.Skip, match=r"do not add up to a change of 3\.3"):
        bench.explain(model, torch.ones(1, 10), method)


@pytest.mark.parametrize(("features", "each"), [(30, 512), (128, 512), (300, 1200)])
def test_the_default_budget_grows_with_the_features(features, each):
    one_order = features + 1  # which shows that the model reads them all
    assert model_rows("shapley-gp", normal(1, features)) == each + one_order


@pytest.mark.parametrize("factor", [0, 0.5, 1, 1.5, -1])
def test_perturbation_moves_a_feature_by_its_factor(factor):
    inputs, baseline = normal(2, 3, 4)
    spec = f"perturbation[factor={factor}]"
    found = bench.explain(lambda x: x.square().sum(1), inputs, spec, baseline)
    torch.testing.assert_close(found, inputs**2 - (baseline + factor * (inputs - baseline)) ** 2)


@pytest.mark.parametrize("zeros", [True, False])
def test_batched_lime_equals_captums(zeros):
    inputs = normal(3, 2, 3)
    baseline = normal(3, 2, 3, seed=2) * (not zeros)
    baseline[1, 0] = inputs[1, 0]
    ours, stock = (
        bench.explain(network(6), inputs, f"lime[budget=64,stock={stock}]", baseline)
        for stock in ("false", "true")
    )
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-5)
