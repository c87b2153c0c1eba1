"""How near estimated interactions come to exact ones. Their speed is in test_treeshap.py.

The error is the squared error off the diagonal, as a share of the exact values' own squares.
"""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_diabetes, make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

import bench
from bench.shapley.trees import tables

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = 20


def boosted(table, answers):
    """Trees give the exact values, and their `predict` in a function is the black box."""
    model = HistGradientBoostingRegressor(max_iter=50, random_state=0).fit(table, answers)
    exact = bench.Explainer(model, table).interactions(table[:ROWS])
    return exact, bench.Explainer(lambda rows: model.predict(rows), table), table


def network():
    table, answers = load_diabetes(return_X_y=True)
    layers = MLPRegressor(hidden_layer_sizes=(32, 32), max_iter=300, random_state=0)
    model = make_pipeline(StandardScaler(), layers).fit(table, scale(answers))
    every = bench.Explainer(model, table, "shapley-exact", baseline=f"sample:{len(table)}")
    return every.interactions(table[:ROWS]), bench.Explainer(model, table), table


def wide_network():
    """Too wide to enumerate, so the truth is an estimate of its own, from 2 million rows each."""
    table, labels = load_breast_cancer(return_X_y=True)
    layers = MLPClassifier(hidden_layer_sizes=(32, 32), random_state=0)
    model = make_pipeline(StandardScaler(), layers).fit(table, labels)
    close = bench.Explainer(model, table, "shapley-surrogate[budget=133000]", seed=1)
    return close.interactions(table[:ROWS]), bench.Explainer(model, table), table


CASES = {
    "trees on Friedman, 20 columns": lambda: boosted(*make_friedman1(5000, 20, random_state=0)),
    "trees on breast cancer, 30 columns": lambda: boosted(*load_breast_cancer(return_X_y=True)),
    "a network on diabetes, 10 columns": network,
    "a network on breast cancer, 30 columns": wide_network,
}


def judge(found, exact, ratio, at_most):
    found, exact = (np.triu(one, 1).reshape(len(one), -1) for one in (found, exact))
    strongest = [set(np.abs(one).mean(0).argsort()[-5:]) for one in (found, exact)]
    ratio("of the five strongest pairs are found", len(set.intersection(*strongest)), at_least=4)
    same = np.abs(found).argmax(1) == np.abs(exact).argmax(1)
    ratio("of the rows get their strongest pair", same.mean())
    ratio("error", np.square(found - exact).sum() / np.square(exact).sum(), at_most=at_most)


@pytest.mark.parametrize("name", CASES)
def test_a_black_box(name, benchmark, ratio):
    """A probability makes every pair interact a little, which is the hardest case."""
    exact, explainer, table = CASES[name]()
    found = benchmark.pedantic(explainer.interactions, (table[:ROWS],))
    judge(found, exact, ratio, 0.4 if CASES[name] is wide_network else 0.05)


def test_a_forest_on_its_sample(benchmark, ratio, monkeypatch):
    table, answers = load_diabetes(return_X_y=True)
    model = RandomForestRegressor(random_state=0).fit(table, answers)
    exact = bench.Explainer(model, table).interactions(table[:ROWS])
    monkeypatch.setattr(tables, "MOST_ENTRIES", 0)
    sampled = bench.Explainer(model, table).interactions
    judge(benchmark.pedantic(sampled, (table[:ROWS],)), exact, ratio, 0.02)
