"""References, groups, paths and links, against brute forces and the libraries' own values."""

import gc
import pickle
from dataclasses import replace

import numpy as np
import pytest
import shap
import torch
import xgboost
from catboost import CatBoostRegressor, Pool
from lightgbm import LGBMRegressor
from scipy import special
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.tree import DecisionTreeRegressor

import bench
from bench.core.models import Output
from bench.shapley import trees
from bench.shapley.trees import explaining, links, reading, values

QUIET = {"silent": True, "allow_writing_files": False, "thread_count": 1}


@pytest.fixture(scope="module")
def forest(data):
    return RandomForestClassifier(5, random_state=0).fit(data.holed, data.three)


@pytest.fixture(scope="module")
def boosted(data):
    return xgboost.XGBClassifier(n_estimators=20, n_jobs=1).fit(data.holed, data.two)


@pytest.fixture(scope="module")
def combined(data):
    options = {"max_ctr_complexity": 3, "model_size_reg": 0, "cat_features": [1, 3, 4]}
    return CatBoostRegressor(12, **options, **QUIET).fit(data.frame, data.amount)


@pytest.fixture(params=[True, False], ids=["masks", "pairs"])
def either_kernel(request, monkeypatch):
    def choice(some, *_):
        return ~some["joint"] & request.param

    monkeypatch.setattr(values, "_masks_are_quicker", choice)


def for_target(problem, target):
    return replace(problem, model=Output(problem.adapter, target))


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("others", [1, 64, 130])
def test_both_kernels_on_any_background(others, forest, data, problem_of, brute_force):
    problem = problem_of(forest, data.holed, others=others)
    np.testing.assert_allclose(trees.exact(problem), brute_force(problem), atol=1e-12)


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("groups", [[2, 0, 2, 1, 0], [0, 0, 3, 0, 0], np.eye(6, 5, dtype=int)])
def test_groups_are_players(groups, forest, combined, data, problem_of, brute_force):
    for model, table in ((forest, data.holed), (combined, data.frame)):
        problem = problem_of(model, table, groups=groups)
        np.testing.assert_allclose(trees.exact(problem), brute_force(problem), atol=1e-12)


def test_a_column_of_no_feature(forest, data, problem_of, brute_force):
    table = np.where(np.arange(5) == 1, 0.5, data.holed)
    problem = problem_of(forest, table, groups=[0, -1, 1, 2, 3])
    np.testing.assert_allclose(trees.exact(problem), brute_force(problem), atol=1e-12)


@pytest.mark.parametrize("each", [1, 3])
def test_a_reference_for_each_row(
    each, forest, combined, data, problem_of, brute_force, monkeypatch
):
    monkeypatch.setattr(explaining, "CHUNK_ROWS", 69)  # leaves a last chunk of one row
    for model, table in ((forest, data.holed), (combined, data.frame)):
        problem = problem_of(model, table, rows=70, others=70 * each)
        problem = replace(problem, background=problem.background.view(70, each, 5))
        np.testing.assert_allclose(trees.exact(problem), brute_force(problem), atol=1e-12)


def test_a_baseline_comes_before_a_background(forest, data, problem_of, brute_force):
    problem = problem_of(forest, data.holed, baseline=data.plain[50], averaged=False)
    np.testing.assert_allclose(trees.exact(problem), brute_force(problem), atol=1e-12)


def test_a_path_of_a_hundred_features(problem_of):
    """The tree is 1 where all features are 0, so those that a row changes share the loss."""
    table = np.vstack([np.zeros(100), np.eye(100)])
    model = DecisionTreeRegressor().fit(table, table.sum(1) == 0)
    assert model.get_depth() == 100
    rows = np.tri(100)[[0, 30, 69, 99]]
    problem = problem_of(model, np.vstack([rows, np.zeros(100)]), rows=4, others=1)
    np.testing.assert_allclose(trees.exact(problem), -rows / rows.sum(1)[:, None], atol=1e-12)
    answer = trees.explain(problem, paths=True)
    np.testing.assert_allclose(answer.values.sum(1), -1 / 101, atol=1e-12)


def test_paths_by_their_definition_with_groups(data, problem_of, shapley_of):
    model = DecisionTreeRegressor(max_depth=9, random_state=0).fit(data.plain, data.amount)
    tree, groups = model.tree_, [0, 1, 2, 1, 3]

    def worth(row, coalition, node=0):
        left, right = tree.children_left[node], tree.children_right[node]
        if left < 0:
            return tree.value[node, 0, 0]
        if coalition >> groups[tree.feature[node]] & 1:
            goes_left = np.float32(row[tree.feature[node]]) <= tree.threshold[node]
            return worth(row, coalition, left if goes_left else right)
        covers = tree.n_node_samples[[left, right]]
        return np.average([worth(row, coalition, c) for c in (left, right)], weights=covers)

    worths = np.array(
        [[worth(row, coalition) for coalition in range(16)] for row in data.plain[:6]]
    )
    answer = trees.explain(problem_of(model, data.plain, groups=groups), paths=True)
    np.testing.assert_allclose(answer.values, shapley_of(worths), atol=1e-12)
    np.testing.assert_allclose(answer.base_value, worths[:, 0], atol=1e-12)


def test_paths_equal_the_libraries_own(data, boosted, problem_of):
    light = LGBMRegressor(n_estimators=9, n_jobs=1, verbose=-1).fit(data.frame, data.amount)
    cat = CatBoostRegressor(9, depth=3, **QUIET).fit(data.holed, data.amount)
    matrix = xgboost.DMatrix(data.holed)
    for model, table, output, own in (
        (boosted, data.holed, "margin", boosted.get_booster().predict(matrix, pred_contribs=True)),
        (light, data.frame, None, light.predict(data.frame, pred_contrib=True)),
        (cat, data.holed, None, cat.get_feature_importance(Pool(data.holed), type="ShapValues")),
    ):
        problem = for_target(problem_of(model, table, output, rows=300), int(model is boosted))
        answer = trees.explain(problem, paths=True)
        found = np.column_stack([answer.values, answer.base_value])
        np.testing.assert_allclose(found, np.asarray(own)[:300], rtol=0, atol=1e-5)


def test_paths_refuse_combined_categories(combined, data, problem_of):
    with pytest.raises(bench.Skip, match="max_ctr_complexity=1"):
        trees.explain(problem_of(combined, data.frame), paths=True)


@pytest.mark.parametrize(("output", "scale"), [("margin", "raw"), ("probability", "probability")])
def test_equal_to_shap(output, scale, boosted, data, problem_of):
    model, table = boosted, data.holed
    explainer = shap.TreeExplainer(model, table[50:100], model_output=scale)
    problem = for_target(problem_of(model, table, output, rows=50, others=50), 1)
    found = trees.explain(problem).values
    np.testing.assert_allclose(found, explainer.shap_values(table[:50]), rtol=0, atol=1e-5)


@pytest.mark.parametrize("paths", [False, True])
def test_stock_agrees(paths, forest, boosted, data, problem_of):
    """On rows that lie off the thresholds: on them, SHAP's values for a forest may not add up."""
    for model, output in ((forest, None), (boosted, "margin"), (boosted, None)):
        problem = problem_of(model, data.plain + 0.03, output, others=120)
        if paths and model is boosted and output is None:
            with pytest.raises(bench.Skip, match="only the margin"):
                trees.explain(problem, paths=True, stock=True)
            continue
        ours, stock = (trees.explain(problem, paths=paths, stock=s) for s in (False, True))
        np.testing.assert_allclose(ours.values, stock.values, rtol=0, atol=1e-5)
        np.testing.assert_allclose(ours.base_value, stock.base_value, rtol=0, atol=1e-5)
        assert ours.notes == stock.notes


def test_stock_values_that_do_not_add_up_are_refused(forest, data, problem_of, monkeypatch):
    monkeypatch.setattr(shap.TreeExplainer, "shap_values", lambda *_, **__: np.zeros((6, 5, 3)))
    with pytest.raises(bench.Skip, match="SHAP misses the output: its values add up to"):
        trees.explain(problem_of(forest, data.plain), stock=True)


def test_paths_on_a_probability_start_from_the_mean_margin(boosted, data, problem_of):
    margin, chance = (
        trees.explain(problem_of(boosted, data.holed, output), paths=True)
        for output in ("margin", None)
    )
    torch.testing.assert_close(chance.base_value, margin.base_value.sigmoid())
    shares = [answer.values / answer.values.sum(1, keepdim=True) for answer in (margin, chance)]
    torch.testing.assert_close(*shares)


def test_the_softmax_of_two_classes_rescales_as_the_sigmoid():
    start, end = np.array([[0.3], [2.0], [-900.0], [1.0]]), np.array([[-1.0], [2.0], [900], [40]])
    two = links.Softmax().slopes(np.hstack([0 * start, start]), np.hstack([0 * end, end]), 1)
    np.testing.assert_allclose(two[1], links.SIGMOID.slopes(start, end, 0)[0], rtol=1e-8)
    np.testing.assert_allclose(two[1][1], special.expit(2) * special.expit(-2))


def test_values_that_would_not_add_up_are_refused(data, problem_of):
    class Clipped(RandomForestRegressor):
        def predict(self, rows):
            return np.where(rows[:, 0] > 90, 0, super().predict(rows))

    table = data.plain.copy()
    table[80, 0] = 99  # beyond the rows on which the trees are first tried
    model = Clipped(3).fit(data.plain, data.amount)
    for rows, others in ((90, 5), (70, 20)):
        problem = problem_of(model, table, rows=rows, others=others)
        with pytest.raises(bench.Skip, match="Clipped do not add up"):
            trees.explain(problem)
        assert trees.exact(problem) is None


def test_an_unknown_way_of_storing_trees_is_a_skip(boosted, data, problem_of, monkeypatch):
    problem = problem_of(boosted, data.holed)
    monkeypatch.setattr(xgboost.Booster, "save_raw", lambda *_: b'{"model": {}}')
    assert not trees.suits(problem)
    with pytest.raises(bench.Skip, match="cannot read this model's trees"):
        trees.explain(problem)


def test_trees_are_read_once_and_kept_beside_the_adapter(
    boosted, data, problem_of, brute_force, monkeypatch
):
    gc.collect()
    before, kept = pickle.dumps(boosted), len(reading._readings)
    problem = problem_of(boosted, data.holed, "margin")
    whole = trees.exact(problem)
    with monkeypatch.context() as patch:
        patch.setattr(xgboost.Booster, "save_raw", None)
        patch.setattr(reading, "Layout", None)
        patch.setattr(reading, "Reference", None)
        torch.testing.assert_close(trees.exact(problem.take(slice(2, 3))), whole[2:3])
    problem.background.neg_()  # what was kept of the old one must not be used
    np.testing.assert_allclose(trees.exact(problem), brute_force(problem), atol=1e-5)
    assert pickle.dumps(boosted) == before
    del problem
    gc.collect()
    assert len(reading._readings) == kept
