"""`shapley-surrogate` against enumeration on the whole population."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import bench
from bench.core.calling import attribute
from bench.core.models import RowCounter
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one
from bench.shapley import enumeration
from bench.shapley.setups import Setups
from bench.shapley.surrogate import network


@pytest.fixture(autouse=True)
def short_fits(monkeypatch):
    """A worse network costs accuracy, and must cost nothing else."""
    monkeypatch.setattr(network, "LEAST_STEPS", 40)
    monkeypatch.setattr(network, "MOST_STEPS", 120)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).double()


def bent(x):
    return (x[:, 0] * x[:, 1] + x[:, 2:].sum(1) - x[:, 1:4].amax(1)).sigmoid()


def problem_of(model, inputs, population, **more):
    reference = {"background": population[:16], "averaged": True, "population": population}
    return bench.Problem(model, inputs, **reference, **more)


def run(problem, budget=256, **more):
    method = resolve_one(METHODS, f"shapley-surrogate[budget={budget}]")
    return attribute(method, problem, **more)


def exact(problem):
    return enumeration.exact(replace(problem, background=problem.population))


def assert_within_errors(answer, truth):
    """The errors are neither too small nor too large, and the values are close."""
    missed = answer.values - truth
    assert 0.4 < missed.square().sum() / answer.errors.square().sum() < 2.5
    assert missed.square().sum() < 0.03 * truth.square().sum()


def test_the_intervals_cover_the_values_and_these_add_up():
    population, inputs = normal(300, 6), normal(100, 6, seed=1)
    problem = problem_of(bent, inputs, population)
    answer, truth = run(problem), exact(problem)
    assert_within_errors(answer, truth)
    assert 0.92 < ((answer.values - truth).abs() < 1.96 * answer.errors).double().mean() < 0.98
    assert answer.on_population
    torch.testing.assert_close(answer.base_value, bent(population).mean().expand(100))
    torch.testing.assert_close(answer.base_value + answer.values.sum(1), bent(inputs))


def test_it_is_unbiased_on_few_orders_and_skewed_columns():
    population = (normal(200, 5) * 2).round().clamp(min=0) ** 2 / 4
    population[:, 4] = normal(200, seed=3)
    # The rows differ only in a column that the model ignores, so each has draws of its own.
    inputs = torch.tensor([1.0, 0, 4, 0.25, 0]).double().repeat(600, 1)
    inputs[:, 4] = 1.05 ** torch.arange(600)
    problem = problem_of(lambda x: bent(x[:, :4] - 1) + x[:, 0] * x[:, 3], inputs, population)
    found = torch.stack(
        [run(problem.take(slice(at, None, 12)), 25, seed=at).values for at in range(12)]
    )
    by_seed = found.mean(1)[:, :4] - exact(problem.take(slice(1)))[:, :4]
    assert (by_seed.mean(0).abs() < 3.5 * by_seed.std(0) / 12**0.5).all()


def test_the_network_takes_most_of_the_error_away():
    population, inputs = normal(400, 8), normal(20, 8, seed=1)
    problem = problem_of(lambda x: x.sin().sum(1) + x[:, 0] * x[:, 1], inputs, population)
    truth = inputs.sin() - population.sin().mean(0)
    (a, b), (z, w) = inputs[:, :2].T, population[:, :2].T
    alone, both = a * w.mean() - b * z.mean(), a * b - (z * w).mean()
    truth[:, :2] += torch.stack([both + alone, both - alone], 1) / 2
    # Without it, each of 146 orders would bring the whole variance of a background row.
    plain = len(inputs) * population.sin().var(0).sum() / (1024 // 7)
    assert (run(problem, 1024).values - truth).square().sum() < plain / 3


def test_a_row_gets_the_same_in_any_batch_and_only_the_seed_changes_it():
    problem = problem_of(bent, normal(6, 6, seed=1), normal(300, 6))
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    whole = run(problem, owns_process=False)
    assert torch.get_rng_state().equal(before[0])
    assert (np.random.get_state()[1] == before[1]).all()
    part = run(problem.take(torch.tensor([4, 1])))
    assert part.values.equal(whole.values[[4, 1]])
    assert part.errors.equal(whole.errors[[4, 1]])
    assert not run(problem, seed=1).values.equal(whole.values)


def test_groups_categories_and_missing_cells():
    table = normal(340, 7)
    table[:, 4] = torch.arange(340) % 5
    table[::3, 5] = torch.nan
    table[:, 6] = torch.nan
    effects = torch.tensor([2.0, -1, 0, 3, -2]).double()

    def model(x):
        return bent(x[:, :4]) * effects[x[:, 4].long()] + x[:, 5].nan_to_num(2)

    groups = [0, 1, 0, 2, 3, 4, 4]
    problem = problem_of(model, table[:40], table[40:], groups=groups, codes=["4"])
    assert_within_errors(run(problem), exact(problem))


def test_each_row_has_its_own_target_and_each_output_its_own_columns():
    def model(x):
        return torch.stack([bent(x[:, :4]), 5 * bent(x[:, 1:]), 0 * x[:, 0]], 1)

    problem, targets = (
        problem_of(model, normal(45, 5, seed=1), normal(200, 5)),
        torch.arange(45) % 3,
    )
    answer = run(problem, targets=targets)
    assert_within_errors(answer, exact(bench.Case("", problem, targets=targets).scored_problem))
    torch.testing.assert_close(answer.base_value, model(problem.population).mean(0)[targets])
    for target, unread in enumerate([4, 0, slice(None)]):
        assert not answer.values[targets == target, unread].any()


def test_an_unread_column_gets_0_though_outputs_are_rounded_by_their_place_in_the_batch():
    def model(x):
        return bent(x[:, :4]).float() + 1e-7 * (torch.arange(len(x)) % 16 == 15)

    answer = run(problem_of(model, normal(10, 9, seed=1), normal(300, 9)))
    assert not answer.values[:, 4:].any()
    assert not answer.errors[:, 4:].any()
    assert answer.values[:, :4].all()


def test_a_column_that_is_read_only_for_a_rare_row_keeps_its_share():
    inputs = torch.tensor([[1.0, 9, 2, 1], [1, 0, 2, 1]]).double()
    problem = problem_of(lambda x: x[:, 0] + (x[:, 1] > 8) * x[:, 2], inputs, normal(300, 4))
    answer = run(problem, 1024)
    torch.testing.assert_close(answer.values, exact(problem), rtol=0, atol=0.15)
    assert answer.values[0, 2] > 0.8
    assert not answer.values[:, 3].any()


def test_a_tiny_effect_is_no_rounding():
    population = normal(300, 3)
    problem = problem_of(lambda x: x[:, 0] + 1e-8 * x[:, 1], 5 + normal(3, 3), population)
    truth = 1e-8 * (problem.inputs[:, 1] - population[:, 1].mean())
    torch.testing.assert_close(run(problem).values[:, 1], truth, rtol=0.1, atol=0)


def test_a_model_that_only_one_row_of_the_population_moves():
    population = normal(500, 4)
    population[77, 2] = 50
    problem = problem_of(lambda x: (x[:, 2] > 40).double(), normal(5, 4, seed=1), population)
    torch.testing.assert_close(run(problem, 64).values, exact(problem))


@pytest.mark.parametrize("features", [1, 2, 1500])
def test_few_and_many_features(features):
    weights, population, inputs = (
        normal(features, seed=2),
        normal(700, features),
        normal(2, features),
    )
    problem = problem_of(lambda x: x @ weights, inputs + 1, population)
    answer = run(problem, max(256, 8 * features))
    truth = (problem.inputs - population.mean(0)) * weights
    assert (answer.values - truth).square().sum() < 0.06 * truth.square().sum()
    torch.testing.assert_close(answer.values.sum(1), truth.sum(1))


def test_it_is_exact_where_the_budget_pays_for_that():
    problem = problem_of(bent, normal(3, 4, seed=1), normal(120, 4))
    answer = run(problem, 2048)
    assert answer.values.equal(exact(problem))
    assert not answer.errors.any()


def test_the_errors_include_that_of_a_sampled_population():
    everyone = normal(50_000, 40)
    inputs, total = normal(3, 40, seed=1), len(everyone)
    problem = problem_of(lambda x: x.sum(1), inputs, everyone[:30], population_total=total)
    answer = run(problem, 2048)
    missed = answer.values - (inputs - everyone.mean(0))
    assert 0.6 < missed.square().sum() / answer.errors.square().sum() < 1.6


def test_the_errors_include_that_of_the_sample_which_a_small_budget_affords():
    population, inputs = normal(20_000, 1), normal(1, 1, seed=1)
    problem = problem_of(lambda x: x[:, 0], inputs, population)
    answers = [run(problem, 40, seed=seed) for seed in range(20)]
    missed = torch.cat([answer.values for answer in answers]) - (inputs - population.mean())
    errors = torch.cat([answer.errors for answer in answers])
    assert 0.4 < missed.square().sum() / errors.square().sum() < 2
    assert "600 of the 20,000 background rows" in answers[0].notes[0]


@pytest.mark.parametrize(("budget", "rows"), [(25, 200), (25, 5000), (300, 200), (300, 9000)])
def test_the_set_up_is_done_once_for_all_targets_and_is_declared(budget, rows):
    problem = problem_of(lambda x: x[:, :5].softmax(1), normal(4, 6), normal(rows, 6, seed=1))
    first, second, targets = RowCounter(), RowCounter(), torch.arange(4)
    with Setups().in_use():
        run(problem, budget, targets=targets % 2, counter=first)
        run(problem, budget, targets=targets, counter=second)
    assert 3 * budget < second.rows <= 4 * budget
    assert first.rows - second.rows <= 30 * budget
    declared = 4 * METHODS["shapley-surrogate"].passes(problem, 6, budget=budget)
    assert 0.9 * declared < first.rows <= declared


def test_what_it_cannot_do_is_named():
    with pytest.raises(bench.Skip, match="the least is 25"):
        run(problem_of(bent, normal(1, 6), normal(300, 6)), 24)
    with pytest.raises(bench.Skip, match="use shapley-gp"):
        run(bench.Problem(bent, normal(1, 6)))


@pytest.mark.parametrize(("rows", "method"), [(100, "shapley-gp"), (101, "shapley-surrogate")])
def test_it_is_the_default_beyond_a_background_that_is_used_whole(rows, method):
    table = pd.DataFrame({"size": normal(rows).numpy(), "town": np.resize(list("abc"), rows)})
    table = table.assign(**{f"other{at}": normal(rows, seed=at + 1).numpy() for at in range(4)})

    def model(frame):
        return frame["size"].to_numpy() * (frame["town"] == "a").to_numpy()

    explanation = bench.Explainer(model, background=table)(table[:3])
    assert explanation.method == method
    np.testing.assert_allclose(explanation.base_value, model(table).mean())
    assert not np.asarray(explanation.values)[:, 2:].any()
