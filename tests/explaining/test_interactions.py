"""`Explainer.interactions` against the definition, on the user's own model."""

import itertools
import math
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from catboost import CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import bench
from bench.shapley import interactions
from bench.shapley.trees import pairwise, tables

pytestmark = pytest.mark.filterwarnings("ignore:treeshap")

DRAW = np.random.default_rng(0)
PLAIN = pd.DataFrame(DRAW.normal(size=(300, 5)).round(1), columns=list("abcde"))
HOLED = PLAIN.mask(DRAW.random(PLAIN.shape) < 0.15)
CODED = HOLED.assign(
    b=pd.Categorical(DRAW.choice(list("uvwxyz"), 300)),
    d=pd.Categorical(DRAW.choice(["yes", "no"], 300)),
)
AMOUNT = PLAIN.a * PLAIN.c + CODED.b.isin(["u", "x"]) * (CODED.d == "yes") * (2 + PLAIN.e)
AMOUNT += HOLED.a.isna() * PLAIN.e + PLAIN.b * (PLAIN.d > 0)
THREE = np.digitize(AMOUNT, AMOUNT.quantile([0.3, 0.7]))
LIGHT = {"n_estimators": 6, "n_jobs": 1, "verbose": -1, "min_data_per_group": 5}
CAT = {"silent": True, "allow_writing_files": False, "thread_count": 1, "cat_features": [1, 3]}


def brute_force(answer, rows, background, groups=None):
    """Lundberg, Erion and Lee (2018), equations 3 to 5. `answer` gives one number for each row."""
    groups = groups or [[name] for name in rows]
    count = len(groups)
    worth = {}
    for present in itertools.product([False, True], repeat=count):
        mixed = pd.concat([background] * len(rows), ignore_index=True)
        for name in itertools.chain(*itertools.compress(groups, present)):
            mixed[name] = rows[name].repeat(len(background)).array
        members = frozenset(itertools.compress(range(count), present))
        worth[members] = np.asarray(answer(mixed), float).reshape(len(rows), -1).mean(1)
    found = np.zeros((len(rows), count, count))
    for some, (i, j) in itertools.product(worth, itertools.product(range(count), repeat=2)):
        if i == j and i not in some:
            found[:, i, i] += (
                (worth[some | {i}] - worth[some]) / count / math.comb(count - 1, len(some))
            )
        elif not some & {i, j}:
            effect = worth[some | {i, j}] - worth[some | {i}] - worth[some | {j}] + worth[some]
            half = effect / 2 / (count - 1) / math.comb(count - 2, len(some))
            found[:, i, j] += half
            found[:, i, i] -= half
    return found


def missing_cells():
    model = xgboost.XGBClassifier(n_estimators=8, n_jobs=1).fit(HOLED, AMOUNT > 0)
    return model, HOLED, lambda rows: -model.predict(rows, output_margin=True), False


def categories():
    model = LGBMRegressor(**LIGHT).fit(CODED, AMOUNT)
    return model, CODED, model.predict, None


def one_hot():
    table = CODED.fillna({"a": 0, "c": 0, "e": 0})
    step = make_column_transformer((OneHotEncoder(), ["b", "d"]), remainder="passthrough")
    model = make_pipeline(step, GradientBoostingRegressor(n_estimators=8, max_depth=5))
    return model.fit(table, AMOUNT), table, model.predict, None


def three_classes():
    model = LGBMClassifier(**LIGHT).fit(HOLED, THREE)
    centred = np.array([-1, -1, 2]) / 3
    return model, HOLED, lambda rows: model.predict(rows, raw_score=True) @ centred, 2


def forest():
    model = RandomForestClassifier(4, random_state=0).fit(HOLED, THREE)
    return model, HOLED, lambda rows: model.predict_proba(rows)[:, 1], 1


def combined_categories():
    model = CatBoostRegressor(20, max_ctr_complexity=2, model_size_reg=0, **CAT).fit(CODED, AMOUNT)
    return model, CODED, model.predict, None


TREES = [missing_cells, categories, one_hot, three_classes, forest]


@pytest.mark.parametrize("make", TREES)
def test_trees_equal_brute_force_against_the_whole_background(make):
    model, table, answer, target = make()
    explainer = bench.Explainer(model, table, target=None if target is None else int(target))
    found = explainer.interactions(table[:40])
    assert explainer.method == "treeshap"
    assert np.abs(np.triu(found, 1)).max() > 0.02
    np.testing.assert_allclose(found[:3], brute_force(answer, table[:3], table), atol=2e-6)
    np.testing.assert_allclose(found.sum(2), explainer(table[:40]).values, atol=1e-12)
    np.testing.assert_array_equal(found, found.swapaxes(1, 2))
    np.testing.assert_allclose(explainer.interactions(table[2:3]), found[2:3], atol=1e-12)


@pytest.mark.parametrize("entries", [0, 3, 1000])
@pytest.mark.parametrize("make", [three_classes, forest, combined_categories])
def test_a_small_background_is_exact_with_tables_or_without(make, entries, monkeypatch):
    monkeypatch.setattr(pairwise, "WALK_ENTRIES", entries)
    monkeypatch.setattr(pairwise, "CHUNK_ROWS", 2)
    model, table, answer, target = make()
    found = bench.Explainer(model, table[10:40]).interactions(table[:3], target)
    np.testing.assert_allclose(found, brute_force(answer, table[:3], table[10:40]), atol=2e-6)


def test_groups_and_another_order_of_columns():
    model, table, answer, _ = categories()
    explainer = bench.Explainer(model, table[list("edcba")], groups={"both": ["a", "d"]})
    names = explainer(table[:1]).feature_names
    groups = [["a", "d"] if name == "both" else [name] for name in names]
    expected = brute_force(answer, table[:3], table, groups)
    np.testing.assert_allclose(explainer.interactions(table[:3]), expected, atol=1e-9)


def test_each_row_keeps_its_own_target():
    model, table, *_ = three_classes()
    explainer, targets = bench.Explainer(model, table), [2, 0, 1, 0]
    each = [explainer.interactions(table[at : at + 1], one) for at, one in enumerate(targets)]
    np.testing.assert_allclose(explainer.interactions(table[:4], targets), np.concatenate(each))


@pytest.mark.parametrize("method", ["treeshap", "shapley-exact"])
def test_a_baseline_for_each_row(method, monkeypatch):
    monkeypatch.setattr(pairwise, "CHUNK_ROWS", 2)
    model, table, answer, _ = categories()
    found = bench.Explainer(model, table, method, baseline=table[5:8]).interactions(table[:3])
    for at in range(3):
        expected = brute_force(answer, table[at : at + 1], table[5 + at : 6 + at])
        np.testing.assert_allclose(found[at : at + 1], expected, atol=1e-9)


def squared_error(found, expected):
    """Off the diagonal, and relative to the truth."""
    return np.square(np.triu(found - expected, 1)).sum() / np.square(np.triu(expected, 1)).sum()


def test_deep_trees_take_the_sample_that_their_values_take(monkeypatch):
    model, table, *_ = forest()
    exact = bench.Explainer(model, table).interactions(table[:20])
    monkeypatch.setattr(tables, "MOST_ENTRIES", 0)
    explainer = bench.Explainer(model, table)
    found = explainer.interactions(table[:20])
    assert 0 < squared_error(found, exact) < 0.01
    np.testing.assert_allclose(found.sum(2), explainer(table[:20]).values, atol=1e-12)


def black_box(rows):
    """It never reads e, and only adds d."""
    return np.tanh(rows.a * rows.b + rows.c) + np.sin(rows.d)


@pytest.mark.parametrize(("method", "others"), [(None, 20), (None, 1), ("shapley-exact", 100)])
def test_a_small_black_box_equals_brute_force(method, others):
    background = PLAIN[50 : 50 + others]
    found = bench.Explainer(black_box, background, method).interactions(PLAIN[:3])
    np.testing.assert_allclose(found, brute_force(black_box, PLAIN[:3], background), atol=1e-9)
    assert not found[:, 4, :4].any()
    assert not found[:, 3, :3].any()


def test_a_wide_black_box_is_estimated_against_the_whole_background():
    """A product's interaction is the mean of (x − z)(x′ − z′) over the background's rows z."""
    table, asked = np.random.default_rng(1).normal(size=(2000, 20)), []

    def model(rows):
        asked.append(len(rows))
        return rows[:, 0] * rows[:, 1] - rows[:, 7] * rows[:, 19] / 2 + rows[:, 2:10].sum(1)

    explainer = bench.Explainer(model, table, "shapley-surrogate[budget=500]")
    values = explainer(table[:4]).values
    asked.clear()
    found = explainer.interactions(table[:4])
    assert sum(asked) <= 4 * 500 * (1 + 20 / 2) + 20
    gaps, expected = table[:4, None] - table, np.zeros((4, 20, 20))
    for i, j, weight in (0, 1, 1), (7, 19, -0.5):
        expected[:, i, j] = weight * (gaps[..., i] * gaps[..., j]).mean(1) / 2
    assert squared_error(found, expected) < 0.02
    assert np.count_nonzero(np.triu(found, 1)) == 2 * 4
    np.testing.assert_allclose(found.sum(2), values, atol=1e-12)
    np.testing.assert_array_equal(explainer.interactions(table[3:4]), found[3:])


def test_sampling_converges_on_effects_of_many_features():
    def model(rows):
        return rows.abs().add(0.5).prod(axis=1) ** 0.5 * (rows.a > 0)

    wide = pd.concat([PLAIN, PLAIN[::-1].reset_index(drop=True).add_suffix("2")], axis=1)
    exact = bench.Explainer(model, wide[20:60], "shapley-exact")
    sampled = bench.Explainer(model, wide[20:60], "shapley-gp[budget=8000]")
    error = squared_error(sampled.interactions(wide[:4]), exact.interactions(wide[:4]))
    assert 0 < error < 0.01


def test_a_noisy_estimate_takes_more_rows_or_else_says_so():
    """Through a steep sigmoid every pair adds much, and its effects nearly cancel."""
    table, asked = np.random.default_rng(1).normal(size=(100, 16)), []

    def model(rows):
        asked.append(len(rows))
        return np.tanh(np.asarray(rows).sum(1) / 2)

    with pytest.warns(UserWarning, match="rough estimates"):
        bench.Explainer(model, table, "shapley-gp[budget=1700]").interactions(table[:2])
    explainer = bench.Explainer(model, table)
    explainer(table[:2])
    asked.clear()
    with warnings.catch_warnings(action="ignore"):
        explainer.interactions(table[:2])
    assert 4 < sum(asked) / (2 * 2048 * 16 / 2) < 8.5


def test_a_network_by_its_default_method():
    torch.manual_seed(0)
    layers = torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)
    network = torch.nn.Sequential(*layers).double().requires_grad_(False)
    explainer = bench.Explainer(network, PLAIN[10:30])
    found = explainer.interactions(PLAIN[:2])
    assert explainer.method == "deeplift-complete"
    expected = brute_force(lambda rows: network(torch.tensor(rows.values)), PLAIN[:2], PLAIN[10:30])
    assert squared_error(found, expected) < 1e-12
    np.testing.assert_allclose(found.sum(2), explainer(PLAIN[:2]).values, atol=1e-12)


def test_a_linear_model_has_only_a_diagonal():
    explainer = bench.Explainer(Ridge().fit(PLAIN, AMOUNT), PLAIN)
    found = pickle.loads(pickle.dumps(explainer)).interactions(PLAIN[:3])
    np.testing.assert_array_equal(found, explainer(PLAIN[:3]).values[:, None] * np.eye(5))


def test_too_large_a_result_is_refused_before_any_work():
    rows, asked = np.zeros((300, 1000)), []
    explainer = bench.Explainer(lambda rows: asked.append(len(rows)) or rows.sum(1), rows[:2])
    with pytest.raises(bench.UsageError, match=r"300 × 1,000 × 1,000 would take 2.4 GB.* 250 rows"):
        explainer.interactions(rows)
    assert sum(asked) < 100


def test_too_many_model_rows_are_refused(monkeypatch):
    monkeypatch.setattr(interactions, "MOST_MODEL_ROWS", 1000)
    with pytest.raises(bench.UsageError, match="2 rows would take 1,280 model rows"):
        bench.Explainer(black_box, PLAIN[:20]).interactions(PLAIN[:2])


@pytest.mark.parametrize(
    ("method", "output", "message"),
    [
        ("lime", None, "Shapley values, which lime does not give"),
        ("treeshap[paths=true]", None, "no interactions with paths=true"),
        ("treeshap", "probability", "rescaled to the probability"),
    ],
)
def test_values_of_another_kind_are_refused(method, output, message):
    model, table, *_ = missing_cells()
    with pytest.raises(bench.UsageError, match=message):
        bench.Explainer(model, table, method, output=output).interactions(table[:2])
