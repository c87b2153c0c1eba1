"""Values against a whole background: by tables, by a sample, and the errors of both."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import xgboost
from catboost import CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.tree import DecisionTreeRegressor

import bench
from bench.core.models import Output
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one
from bench.running.prices import of_method
from bench.shapley import trees
from bench.shapley.trees import reading, tables
from tests.inner import explained

CAT = {"silent": True, "allow_writing_files": False, "thread_count": 1, "cat_features": [1, 3, 4]}
LIGHT = {"n_estimators": 8, "n_jobs": 1, "verbose": -1}
COMBINED = {"max_ctr_complexity": 3, "model_size_reg": 0, **CAT}

# name: the estimator, its table, what it learns, and the output.
MODELS = {
    "two classes": (xgboost.XGBClassifier(n_estimators=9, n_jobs=1), "holed", "two", "margin"),
    "three classes": (LGBMClassifier(**LIGHT), "holed", "three", "margin"),
    "categories": (LGBMRegressor(**LIGHT), "frame", "amount", None),
    "symmetric": (CatBoostRegressor(9, max_ctr_complexity=1, **CAT), "frame", "amount", None),
    "forest": (RandomForestClassifier(20, random_state=0), "holed", "three", None),
    "one tree": (DecisionTreeRegressor(random_state=0), "plain", "both", None),
}


@pytest.fixture
def whole(data, problem_of):
    """Some rows, with all 600 as their population and five as their reference."""

    def make(estimator, form, learnt, output, **options):
        table = getattr(data, form)
        problem = problem_of(estimator.fit(table, getattr(data, learnt)), table, output, **options)
        return replace(problem, population=problem.adapter.encode(table))

    return make


@pytest.fixture
def no_tables(monkeypatch):
    monkeypatch.setattr(tables, "MOST_ENTRIES", 0)


def on_all(problem):
    return replace(problem, background=problem.population, population=None)


def mean_output(problem):
    return problem.adapter(problem.population).mean(0)[problem.targets]


@pytest.mark.parametrize("groups", [None, [2, 0, 2, 1, 0]])
@pytest.mark.parametrize("name", MODELS)
def test_equal_to_brute_force(name, groups, whole, brute_force, monkeypatch):
    monkeypatch.setattr(tables, "COUNTED_ROWS", 599)  # leaves a last chunk of one row
    monkeypatch.setattr(tables, "MOST_BITS", 2**16)
    problem = whole(*MODELS[name], groups=groups)
    answer = trees.explain(problem)
    np.testing.assert_allclose(answer.values, brute_force(on_all(problem)), atol=2e-6)
    np.testing.assert_allclose(answer.base_value, mean_output(problem), atol=2e-6)
    assert answer.on_population
    assert not answer.errors.any()
    assert not answer.notes
    assert trees.exact(problem).equal(answer.values)


def test_a_hundred_thousand_rows_equal_brute_force(shapley_of):
    table = np.random.default_rng(0).normal(size=(100_000, 4))
    amount = table[:, 0] * table[:, 1] + np.sin(table[:, 2]) + 20 * (table[:, 3] > 2.5)
    model = xgboost.XGBRegressor(n_estimators=8, n_jobs=1).fit(table[:5000], amount[:5000])
    present = np.arange(16)[:, None] >> np.arange(4) & 1 == 1
    worths = np.array(
        [
            [model.predict(np.where(kept, row, table)).mean(dtype=float) for kept in present]
            for row in table[:2]
        ]
    )
    explanation = bench.Explainer(model, table)(table[:2])
    assert explanation.method == "treeshap"
    np.testing.assert_allclose(explanation.values, shapley_of(worths), rtol=0, atol=1e-5)


def test_trees_without_a_split(data):
    model = DecisionTreeRegressor().fit(data.plain, np.full(600, 3.0))
    explanation = bench.Explainer(model, data.plain)(data.plain[:2])
    assert explanation.method == "treeshap"
    assert not explanation.values.any()
    assert (explanation.base_value == 3).all()


def test_a_small_population_is_exact_at_any_depth(whole, brute_force, no_tables):
    problem = whole(*MODELS["forest"])
    problem = replace(problem, population=problem.population[:100])
    answer = trees.explain(problem)
    np.testing.assert_allclose(answer.values, brute_force(on_all(problem)), atol=1e-12)
    assert answer.on_population
    assert not answer.errors.any()


def assert_honest(answer, truth):
    """The errors are of the size of the real ones."""
    errors, gaps = answer.errors.numpy(), np.abs(answer.values.numpy() - truth)
    assert (gaps <= 1.96 * errors + 1e-6).mean() > 0.88
    assert 0.6 < np.sqrt(np.square(gaps).mean() / np.square(errors).mean()) < 1.4


@pytest.mark.parametrize("name", ["two classes", "three classes", "forest", "one tree"])
def test_a_sample_reports_its_errors(name, whole, monkeypatch):
    truth = trees.exact(whole(*MODELS[name], rows=150)).numpy()
    monkeypatch.setattr(tables, "MOST_ENTRIES", 0)
    problem = whole(*MODELS[name], rows=150)
    # All rows share one sample, and so its luck. Each order of the population gives another.
    orders = (torch.randperm(600, generator=torch.Generator().manual_seed(n)) for n in range(8))
    answers = [trees.explain(replace(problem, population=problem.population[at])) for at in orders]
    values, errors = (
        torch.stack([getattr(one, part) for one in answers]) for part in ("values", "errors")
    )
    assert_honest(bench.Attribution(values, errors=errors), truth)
    answer = answers[0]
    np.testing.assert_allclose(answer.base_value, mean_output(problem), atol=1e-12)
    totals = answer.base_value + answer.values.sum(1)
    np.testing.assert_allclose(totals, problem.outputs(problem.inputs), atol=2e-6)
    assert "too deep, so they take a fixed sample" in answer.notes[0]
    assert trees.exact(problem) is None


def test_combined_categories_take_a_sample_beside_the_tables(whole):
    problem = whole(CatBoostRegressor(40, **COMBINED), "frame", "amount", None, rows=60)
    answer = trees.explain(problem)
    assert_honest(answer, trees.exact(on_all(problem)).numpy())
    sampled, _, count = answer.notes[0].split()[:3]
    assert 0 < int(sampled) < int(count)
    assert "combine categories" in answer.notes[0]


@pytest.mark.parametrize("name", ["two classes", "three classes"])
def test_a_population_that_is_a_sample_adds_its_error(name, whole):
    problem = whole(*MODELS[name], rows=60)
    truth, draw = trees.exact(problem), torch.Generator().manual_seed(0)
    gaps, errors = [], []
    for _ in range(20):
        some = problem.population[torch.randperm(600, generator=draw)[:300]]
        answer = trees.explain(replace(problem, population=some, population_total=600))
        gaps.append(answer.values - truth)
        errors.append(answer.errors)
    ratio = torch.stack(gaps).square().mean() / torch.stack(errors).square().mean()
    assert 0.8 < ratio.sqrt() < 1.2


@pytest.mark.parametrize("entries", [0, tables.MOST_ENTRIES], ids=["sample", "tables"])
def test_batches_and_unread_columns(entries, data, problem_of, monkeypatch):
    monkeypatch.setattr(tables, "MOST_ENTRIES", entries)
    model = RandomForestRegressor(3, random_state=0).fit(data.plain * [1, 0, 1, 1, 1], data.amount)

    def explained(rows):
        problem = problem_of(model, data.plain, rows=590, population_total=10_000)
        population = torch.from_numpy(data.plain)
        return trees.explain(replace(problem, population=population).take(rows))

    every, one = explained(slice(None)), explained(slice(550, 551))
    torch.testing.assert_close(one.values, every.values[550:551], rtol=0, atol=1e-14)
    torch.testing.assert_close(one.errors, every.errors[550:551], rtol=0, atol=1e-14)
    assert not every.values[:, 1].any()
    assert not every.errors[:, 1].any()
    assert every.errors[:, 0].all()


def test_a_column_that_is_the_same_in_all_rows_gets_zero(whole):
    problem = whole(*MODELS["two classes"])
    problem.population[:, 2] = problem.inputs[:, 2] = 0.5
    assert not trees.exact(problem)[:, 2].any()


def test_the_background_is_counted_once(whole, brute_force, monkeypatch):
    problem = whole(*MODELS["one tree"])
    found = trees.exact(problem)
    with monkeypatch.context() as patch:
        patch.setattr(reading, "Population", None)
        assert trees.exact(replace(problem, population=problem.population.clone())).equal(found)
    other = replace(problem, population=-problem.population)
    np.testing.assert_allclose(trees.exact(other), brute_force(on_all(other)), atol=1e-12)


def test_a_model_that_leaves_its_trees_on_a_background_row_is_refused(data, problem_of):
    class Capped(DecisionTreeRegressor):
        def predict(self, rows):
            return np.where(rows[:, 0] > 90, 1000, super().predict(rows))

    population = torch.from_numpy(np.tile(data.plain, (3, 1)))
    population[-1, 0] = 99
    model = Capped(max_depth=3).fit(data.plain, data.amount)
    with pytest.raises(bench.Skip, match="Capped do not add up"):
        trees.explain(problem_of(model, data.plain, population=population))


def test_rescaled_values_do_not_suit_and_stay_on_the_reference(whole):
    margin = whole(*MODELS["two classes"])
    probability = whole(*MODELS["two classes"][:3], "probability")
    assert METHODS["treeshap"].suits(margin)
    assert not METHODS["treeshap"].suits(probability)
    answer = trees.explain(probability)
    assert answer.values.equal(trees.explain(replace(probability, population=None)).values)
    assert answer.errors is None
    assert not answer.on_population
    assert "rescaled" in answer.notes[0]


def test_paths_have_no_errors(whole):
    problem = whole(*MODELS["two classes"], population_total=10_000)
    answer = trees.explain(replace(problem, model=Output(problem.adapter, 1)), paths=True)
    assert answer.errors.shape == answer.values.shape
    assert not answer.errors.any()
    assert not answer.on_population


def test_deep_trees_declare_a_higher_price(monkeypatch):
    table = np.random.default_rng(0).normal(size=(300, 4))
    model = RandomForestRegressor(3, random_state=0).fit(table, table.sum(1))
    problem = explained(bench.Explainer(model, table), table[:2]).case.scored_problem
    method = resolve_one(METHODS, "treeshap")
    with_tables = of_method(method, problem)
    monkeypatch.setattr(tables, "MOST_ENTRIES", 0)
    assert of_method(method, problem) > 5 * with_tables
