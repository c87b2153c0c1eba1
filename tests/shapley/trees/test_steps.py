"""A pipeline's values belong to its raw columns."""

import numpy as np
import pytest
from sklearn import preprocessing as steps
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.impute import KNNImputer, MissingIndicator, SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline, make_union

import bench
from bench.shapley import trees
from tests.optional import imported

NUMBERS, NAMES = ["debt", "age"], ["owner", "town", "size"]


def forest():
    return RandomForestRegressor(4, max_depth=8, random_state=0)


def by_type(numbers, names, **options):
    return make_column_transformer((names, NAMES), (numbers, NUMBERS), **options)


class Inherits(steps.StandardScaler):
    pass


class Reverses(steps.StandardScaler):
    def transform(self, rows, copy=None):
        return super().transform(rows)[:, ::-1]


PREPARED = {
    "one-hot": [
        by_type(steps.StandardScaler(), steps.OneHotEncoder(drop="first"), sparse_threshold=0)
    ],
    "rare categories": [by_type("passthrough", steps.OneHotEncoder(max_categories=6))],
    "target": [by_type(steps.RobustScaler(), steps.TargetEncoder(target_type="continuous"))],
    "imputed and selected": [
        by_type(SimpleImputer(add_indicator=True), steps.OneHotEncoder(sparse_output=False)),
        SelectKBest(f_regression, k=12),
        "passthrough",
        Inherits(),
    ],
    "nested": [
        by_type(
            make_union(
                make_pipeline(SimpleImputer(), steps.KBinsDiscretizer(3, strategy="uniform")),
                make_pipeline(SimpleImputer(), steps.SplineTransformer()),
                MissingIndicator(),
                steps.FunctionTransformer(np.tanh),
            ),
            steps.OrdinalEncoder(),
        )
    ],
    "frames, a remainder and a dropped column": [
        make_column_transformer(
            ("drop", ["size"]),
            (steps.OrdinalEncoder(), make_column_selector("town|owner")),
            remainder="passthrough",
        ).set_output(transform="pandas"),
        make_column_transformer((steps.MinMaxScaler(), slice(2, 4)), remainder="passthrough"),
    ],
}


@pytest.mark.parametrize("name", PREPARED)
def test_raw_columns_are_exact(name, data, problem_of, brute_force):
    model = make_pipeline(*PREPARED[name], forest()).fit(data.frame, data.amount)
    problem = problem_of(model, data.frame)
    np.testing.assert_allclose(trees.exact(problem), brute_force(problem), atol=1e-12)


def test_columns_in_another_order_than_in_training(data, problem_of, brute_force):
    model = make_pipeline(*PREPARED["one-hot"], forest()).fit(data.frame, data.amount)
    problem = problem_of(model, data.frame.iloc[:, ::-1])
    np.testing.assert_allclose(trees.exact(problem), brute_force(problem), atol=1e-12)


@pytest.mark.parametrize("place", [0, 1])
def test_a_sampler_is_ignored(place, data, problem_of, brute_force):
    parts = [*PREPARED["one-hot"], RandomForestClassifier(4, max_depth=4, random_state=0)]
    imblearn = imported("imblearn")
    parts.insert(place, imblearn.under_sampling.RandomUnderSampler(random_state=0))
    model = imblearn.pipeline.make_pipeline(*parts).fit(
        data.frame, data.amount > data.amount.mean()
    )
    problem = problem_of(model, data.frame)
    np.testing.assert_allclose(trees.exact(problem), brute_force(problem), atol=1e-12)


@pytest.mark.filterwarnings("ignore:Skipping features without any observed")
def test_a_search_around_an_imputer_that_drops_a_column(data, problem_of, brute_force):
    emptied = np.where(np.arange(5) == 1, np.nan, data.holed)
    inner = make_pipeline(SimpleImputer(add_indicator=True), make_pipeline(forest()))
    model = GridSearchCV(inner, {}, cv=2).fit(emptied, data.amount)
    problem = problem_of(model, data.holed)
    np.testing.assert_allclose(trees.exact(problem), brute_force(problem), atol=1e-12)


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (PCA(5), "PCA"),
        (steps.Normalizer(), "Normalizer"),
        (steps.PolynomialFeatures(), "PolynomialFeatures"),
        (KNNImputer(), "KNNImputer"),
        (Reverses(), "Reverses"),
        (steps.FunctionTransformer(np.fliplr), r"FunctionTransformer\(fliplr\)"),
        (make_column_transformer((PCA(1), [0, 1]), remainder="passthrough"), "PCA"),
    ],
)
def test_any_other_step_is_named(step, name, data, problem_of):
    problem = problem_of(make_pipeline(step, forest()).fit(data.plain, data.amount), data.plain)
    assert not trees.suits(problem)
    with pytest.raises(bench.Skip, match=f"step {name} is not known"):
        trees.explain(problem)
