"""Every kind of model against a brute force on its own predictions."""

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor, early_stopping
from scipy import sparse
from sklearn import ensemble, tree
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from xgboost import XGBClassifier, XGBRegressor, XGBRFRegressor

import bench
from bench.core import coalitions
from bench.shapley import trees
from bench.shapley.trees import readers

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")


def xgb(kind=XGBRegressor, **options):
    return kind(**{"n_estimators": 6, "n_jobs": 1, "enable_categorical": True} | options)


def lgb(kind=LGBMRegressor, **options):
    small = {"min_data_per_group": 5, "cat_smooth": 1, "min_child_samples": 5}
    return kind(**{"n_estimators": 6, "n_jobs": 1, "verbose": -1} | small | options)


def cat(kind=CatBoostRegressor, **options):
    quiet = {"silent": True, "allow_writing_files": False, "thread_count": 1}
    return kind(**{"iterations": 12, "depth": 4} | quiet | options)


def few(kind, **options):
    return kind(n_estimators=5, random_state=0, **options)


def histogram(kind=ensemble.HistGradientBoostingRegressor, **options):
    return kind(max_iter=6, min_samples_leaf=5, **options)


NAMED = {"cat_features": ["town", "size", "owner"]}
COMBINED = NAMED | {"max_ctr_complexity": 3, "depth": 6, "model_size_reg": 0}
BAGGED = {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1}

# By name: the model, its rows, and what it learns.
SUMS = {
    "tree": (tree.DecisionTreeRegressor(), "holed", "amount"),
    "tree of classes": (tree.DecisionTreeClassifier(), "plain", "three"),
    "pruned tree": (tree.DecisionTreeRegressor(ccp_alpha=0.02), "plain", "both"),
    "forest": (few(ensemble.RandomForestClassifier), "holed", "two"),
    "extra trees": (few(ensemble.ExtraTreesRegressor), "plain", "both"),
    "bagging": (few(ensemble.BaggingClassifier, max_features=3, max_samples=4), "plain", "three"),
    "boosting": (few(ensemble.GradientBoostingRegressor, loss="huber"), "plain", "amount"),
    "histogram": (histogram(), "holed", "amount"),
    "histogram with categories": (histogram(), "frame", "amount"),
    "xgboost": (xgb(), "holed", "amount"),
    "xgboost, deep": (
        xgb(max_depth=30, tree_method="exact", gamma=0.3, enable_categorical=False),
        "holed",
        "amount",
    ),
    "xgboost with categories": (xgb(), "frame", "amount"),
    "xgboost, zero is missing": (xgb(missing=0.0), "plain", "amount"),
    "xgboost, dart": (xgb(booster="dart", rate_drop=0.5), "holed", "amount"),
    "xgboost, two outputs": (xgb(), "holed", "both"),
    "xgboost, vector leaves": (xgb(multi_strategy="multi_output_tree"), "holed", "both"),
    "xgboost, forest": (xgb(XGBRFRegressor), "plain", "amount"),
    "xgboost, no splits": (xgb(gamma=1e9), "plain", "amount"),
    "lightgbm": (lgb(), "holed", "amount"),
    "lightgbm with categories": (lgb(), "frame", "amount"),
    "lightgbm, zero is missing": (lgb(zero_as_missing=True), "holed", "amount"),
    "lightgbm, forest": (lgb(**BAGGED), "plain", "amount"),
    "lightgbm, no splits": (lgb(min_split_gain=1e9), "plain", "amount"),
    "catboost": (cat(), "holed", "amount"),
    "catboost, missing is large": (cat(nan_mode="Max"), "holed", "amount"),
    "catboost, two outputs": (cat(loss_function="MultiRMSE"), "holed", "both"),
    "catboost by loss": (cat(grow_policy="Lossguide", **NAMED), "frame", "amount"),
    "catboost with categories": (cat(**NAMED), "frame", "amount"),
    "catboost with combinations": (cat(**COMBINED), "frame", "amount"),
}
CLASSIFIERS = {
    "boosting": (few(ensemble.GradientBoostingClassifier), "plain"),
    "adaboost": (few(ensemble.AdaBoostClassifier), "plain"),
    "histogram": (histogram(ensemble.HistGradientBoostingClassifier), "frame"),
    "xgboost": (xgb(XGBClassifier), "frame"),
    "lightgbm": (lgb(LGBMClassifier, sigmoid=0.7), "frame"),
    "lightgbm, forest": (lgb(LGBMClassifier, **BAGGED), "holed"),
    "catboost": (cat(CatBoostClassifier, **COMBINED), "frame"),
}
LINKED = {
    "exponential loss": (few(ensemble.GradientBoostingClassifier, loss="exponential"), "two"),
    "histogram, poisson": (histogram(loss="poisson"), "positive"),
    "xgboost, poisson": (xgb(objective="count:poisson"), "positive"),
    "xgboost, tweedie": (xgb(objective="reg:tweedie"), "positive"),
    "xgboost, logistic": (xgb(objective="reg:logistic"), "two"),
    "lightgbm, gamma": (lgb(objective="gamma"), "positive"),
    "lightgbm, square root": (lgb(reg_sqrt=True), "amount"),
    "lightgbm, softplus": (lgb(objective="cross_entropy_lambda"), "two"),
    "lightgbm, one against all": (lgb(LGBMClassifier, objective="multiclassova"), "three"),
    "catboost, poisson": (cat(loss_function="Poisson"), "positive"),
    "catboost, one against all": (
        cat(CatBoostClassifier, loss_function="MultiClassOneVsAll"),
        "three",
    ),
}


@pytest.fixture
def assert_exact(brute_force):
    def check(problem):
        answer = trees.explain(problem)
        assert not answer.notes
        np.testing.assert_allclose(answer.values, brute_force(problem), rtol=0, atol=3e-6)

    return check


def assert_rescaled(problem):
    answer = trees.explain(problem)
    change = problem.outputs(problem.inputs) - coalitions.base_values(problem)
    np.testing.assert_allclose(answer.values.sum(1), change, rtol=0, atol=3e-6)
    assert "rescaled" in answer.notes[0]
    assert not trees.suits(problem) and trees.exact(problem) is None


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_of_trees_is_exact(name, data, problem_of, assert_exact):
    model, rows, learnt = SUMS[name]
    table = getattr(data, rows)
    assert_exact(problem_of(model.fit(table, getattr(data, learnt)), table))


@pytest.mark.parametrize("classes", ["two", "three"])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_margin_is_exact_and_a_probability_adds_up(name, classes, data, problem_of, assert_exact):
    model, rows = CLASSIFIERS[name]
    table = getattr(data, rows)
    model = type(model)(**model.get_params()).fit(table, getattr(data, classes))
    assert_exact(problem_of(model, table, "margin"))
    assert_rescaled(problem_of(model, table))


@pytest.mark.parametrize("name", LINKED)
def test_values_add_up_through_a_link(name, data, problem_of):
    model, learnt = LINKED[name]
    assert_rescaled(problem_of(model.fit(data.plain, getattr(data, learnt)), data.plain))


@pytest.mark.parametrize("make", [xgb, lgb, cat, histogram, tree.DecisionTreeRegressor])
def test_missing_cells_that_training_never_saw(make, data, problem_of, assert_exact):
    assert_exact(problem_of(make().fit(data.plain, data.amount), data.holed))


@pytest.mark.parametrize("model", [lgb(), cat(**COMBINED), histogram()], ids=type)
def test_categories_that_training_never_saw(model, data, problem_of, assert_exact):
    towns = data.frame.town.astype(str).mask(data.frame.index % 3 == 0, "Zürich")
    table = data.frame.assign(town=towns.astype("category"))
    assert_exact(problem_of(model.fit(data.frame, data.amount), table))


@pytest.mark.parametrize("model", [xgb(), lgb(), cat(**NAMED), histogram()], ids=type)
@pytest.mark.parametrize("steps", [[], [FunctionTransformer()]], ids=["alone", "in a pipeline"])
def test_categories_listed_otherwise_than_in_training(steps, model, data, problem_of, assert_exact):
    model = make_pipeline(*steps, model) if steps else model
    towns = data.frame.town[:11].astype(str)
    table = data.frame[:11].assign(town=pd.Categorical(towns, towns.unique())).iloc[:, ::-1]
    assert_exact(problem_of(model.fit(data.frame, data.amount), table))


@pytest.mark.parametrize("model", [xgb(), lgb(), cat(**NAMED)], ids=type)
def test_categories_that_are_not_ascii(model, data, problem_of, assert_exact):
    table = data.frame.assign(town=data.frame.town.cat.rename_categories(lambda name: f"é{name}"))
    assert_exact(problem_of(model.fit(table, data.amount), table))


@pytest.mark.parametrize("kind", [tree.DecisionTreeRegressor, ensemble.ExtraTreesRegressor])
def test_the_categories_of_scikit_learns_trees(kind, data, problem_of, assert_exact):
    if "categorical_features" not in kind().get_params():
        pytest.skip("they came with scikit-learn 1.10")
    model = kind(categorical_features="from_dtype", max_depth=6).fit(data.frame, data.amount)
    assert_exact(problem_of(model, data.frame))


def test_catboost_combines_categories_in_these_tests(data, problem_of):
    model = cat(**COMBINED).fit(data.frame, data.amount)
    joints = readers.reader_for(model)(model).joints.values()
    assert {len(set(joint.parts)) for joint in joints} >= {1, 2, 3}
    assert trees.combines_categories(problem_of(model, data.frame))
    apart = cat(**NAMED, max_ctr_complexity=1).fit(data.frame, data.amount)
    assert not trees.combines_categories(problem_of(apart, data.frame))


def test_early_stopping_and_bare_boosters(data, problem_of, assert_exact):
    rows, held_out = (data.holed, data.amount), [(data.holed[:99], data.amount[99:198])]
    first = xgb(n_estimators=50, early_stopping_rounds=3).fit(*rows, eval_set=held_out, verbose=0)
    stop = [early_stopping(3, verbose=False)]
    second = lgb(n_estimators=50).fit(*rows, eval_set=held_out, callbacks=stop)
    third = cat(early_stopping_rounds=3).fit(*rows, eval_set=held_out)
    assert first.best_iteration + 1 < first.get_booster().num_boosted_rounds()
    for model in (first, first.get_booster(), second, second.booster_, third):
        assert_exact(problem_of(model, data.holed))


@pytest.mark.parametrize("make", [xgb, lgb, cat, tree.DecisionTreeRegressor])
def test_a_sparse_matrix_from_an_encoder(make, data, problem_of, assert_exact):
    """XGBoost takes what is not stored for missing, and the others for zero."""
    table = data.frame[["town", "size", "owner"]]
    model = make_pipeline(OneHotEncoder(), make()).fit(table, data.amount)
    assert sparse.issparse(model[0].transform(table))
    assert_exact(problem_of(model, table))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Ridge(), "needs the trees of"),
        (few(ensemble.AdaBoostRegressor), "needs the trees of"),
        (few(ensemble.BaggingRegressor, estimator=Ridge()), "holds Ridge"),
        (few(ensemble.GradientBoostingRegressor, init=Ridge()), "starts from a Ridge"),
        (XGBRegressor(booster="gblinear", n_jobs=1), "is linear"),
        (lgb(linear_tree=True), "linear_tree"),
        (make_pipeline(FunctionTransformer(), Ridge()), "needs the trees of"),
    ],
)
def test_what_is_no_sum_of_trees_is_skipped(model, reason, data, problem_of):
    problem = problem_of(model.fit(data.plain, data.amount), data.plain)
    assert not trees.suits(problem) and trees.exact(problem) is None
    with pytest.raises(bench.Skip, match=reason):
        trees.explain(problem)
